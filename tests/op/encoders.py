"""Random encoders for calling BertOp directly, with a float64 reference of docs/op.md."""

import dataclasses
import math

import numpy as np

from model_modifier import ops

ACTIVATIONS = {
    "gelu": lambda x: x * 0.5 * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_sigmoid": lambda x: x / (1 + np.exp(-1.702 * x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layer_norm(x, scale, shift, epsilon):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon) * scale + shift


def padding_mask(keep, value=-1e4):
    """An additive mask from `keep` [batch, length]."""
    return ("add", value, 1 - np.asarray(keep, np.float32)[:, None, None, :])


@dataclasses.dataclass
class Encoder:
    layers: int = 2
    hidden: int = 20
    heads: int = 3
    head_size: int = 5
    intermediate: int = 70
    activation: str = "gelu"
    norm_first: bool = False
    seed: int = 0

    def __post_init__(self):
        self.random = np.random.default_rng(self.seed)
        hidden, heads, inner = (self.hidden,), (self.heads, self.head_size), (self.intermediate,)
        self.weights = []
        for _ in range(self.layers):
            for kind in [(hidden, heads)] * 3 + [(heads, hidden), None, (hidden, inner), (inner, hidden), None]:
                if kind:
                    self.weights += [self.normal(kind[0] + kind[1]) / math.sqrt(math.prod(kind[0]))]
                else:
                    self.weights += [1 + 0.2 * self.normal(hidden)]
                self.weights += [0.2 * self.normal(kind[1] if kind else hidden)]

    def normal(self, shape):
        return self.random.standard_normal(shape, np.float32)

    def input(self, batch=3, length=7):
        return self.normal((batch, length, self.hidden))

    def attributes(self):
        views = [[i, 0, *(s // 4 for s in w.strides), 0, 0][:5] for i, w in enumerate(self.weights)]
        return {
            "format_version": 1,
            "num_layers": self.layers,
            "hidden_size": self.hidden,
            "num_heads": self.heads,
            "head_size": self.head_size,
            "intermediate_size": self.intermediate,
            "activation": self.activation,
            "norm_first": self.norm_first,
            "scale": self.head_size**-0.5,
            "attention_epsilon": 1e-3,
            "output_epsilon": 1e-2,
            "weight_shapes": [w.shape for w in self.weights],
            "weight_views": [number for view in views for number in view],
        }

    def op(self, x, masks=(), row_masks=(), weights=None, **attributes):
        """`masks` are (kind, value, array)."""
        of_masks = {"mask_kinds": [m[0] for m in masks], "mask_values": [m[1] for m in masks]}
        weights = self.weights if weights is None else weights
        return ops.bert_op(x, [m[2] for m in masks], row_masks, weights, **(self.attributes() | of_masks | attributes))

    def __call__(self, *arguments, **attributes):
        return self.op(*arguments, **attributes).numpy()

    def reference(self, x, masks=()):
        x = x.astype(np.float64)
        for first in range(0, len(self.weights), 16):
            w = self.weights[first : first + 16]

            def attend(x, w=w):
                q, k, v = (np.einsum("blh,hnd->blnd", x, w[i]) + w[i + 1] for i in (0, 2, 4))
                scores = np.einsum("bqnd,bknd->bnqk", q, k) * self.head_size**-0.5
                gate = 1
                for kind, value, mask in masks:
                    if kind == "gate":
                        gate = gate * value * mask
                    elif kind == "select":
                        scores = np.where(mask != 0, scores, value)
                    else:
                        scores = scores + value * mask if kind == "add" else scores * value * mask
                return np.einsum("bqnd,ndh->bqh", np.einsum("bnqk,bknd->bqnd", softmax(scores) * gate, v), w[6]) + w[7]

            def feed(x, w=w):
                return ACTIVATIONS[self.activation](x @ w[10] + w[11]) @ w[12] + w[13]

            for sublayer, norm in ((attend, (*w[8:10], 1e-3)), (feed, (*w[14:16], 1e-2))):
                x = x + sublayer(layer_norm(x, *norm)) if self.norm_first else layer_norm(x + sublayer(x), *norm)
        return x
