"""From the last layer to a sentence embedding: a pooling, and then any dense layers and norms."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

Step: TypeAlias = Callable[[tf.Tensor], tf.Tensor]


class Dense(tf.Module):
    def __init__(self, kernel: np.ndarray, bias: np.ndarray | None, activation: Step) -> None:
        super().__init__()
        self.kernel = tf.Variable(kernel, name="dense_kernel")
        self.bias = None if bias is None else tf.Variable(bias, name="dense_bias")
        self.activation = activation

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        x = tf.matmul(x, self.kernel)
        return self.activation(x if self.bias is None else x + self.bias)


class LayerNorm(tf.Module):
    def __init__(self, scale: np.ndarray, shift: np.ndarray) -> None:
        super().__init__()
        self.scale, self.shift = tf.Variable(scale, name="norm_scale"), tf.Variable(shift, name="norm_shift")

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-5) * self.scale + self.shift


def normalize(x: tf.Tensor) -> tf.Tensor:
    return x / tf.maximum(tf.sqrt(tf.reduce_sum(tf.square(x), -1, keepdims=True)), 1e-12)


def _sum(hidden: tf.Tensor, weights: tf.Tensor, divisor: Step = tf.identity) -> tf.Tensor:
    weights = tf.cast(weights, hidden.dtype)[:, :, None]
    return tf.reduce_sum(hidden * weights, axis=1) / divisor(tf.maximum(tf.reduce_sum(weights, axis=1), 1e-9))


def _last(hidden: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.gather(hidden, tf.reduce_max(mask * tf.range(tf.shape(mask)[1]), axis=1), batch_dims=1)


# Each takes the last layer and int32 weights, which are 0 for padding. The names are those of sentence-transformers.
POOLERS: dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    "cls": lambda hidden, mask: tf.gather(hidden, tf.argmax(mask, 1, tf.int32), batch_dims=1),
    "max": lambda hidden, mask: tf.reduce_max(tf.where(mask[:, :, None] > 0, hidden, -np.inf), axis=1),
    "mean": _sum,
    "mean_sqrt_len_tokens": lambda hidden, mask: _sum(hidden, mask, tf.sqrt),
    "weightedmean": _sum,
    "lasttoken": _last,
}


class Embedding:
    """The results of several `modes` are joined."""

    def __init__(self, modes: Sequence[str], steps: Sequence[Step] = (), pools_prompt: bool = True) -> None:
        self.modes, self.steps, self.pools_prompt = modes, steps, pools_prompt

    @property
    def variables(self) -> list[tf.Variable]:
        return [variable for step in self.steps if isinstance(step, tf.Module) for variable in step.variables]

    def __call__(self, hidden: tf.Tensor, mask: tf.Tensor | None, pads_left: bool, prompt_tokens: int) -> tf.Tensor:
        """`prompt_tokens` counts the special tokens before the prompt too."""
        mask = tf.ones(tf.shape(hidden)[:2], tf.int32) if mask is None else tf.cast(mask, tf.int32)
        positions = tf.cumsum(mask, axis=1)
        if skipped := 0 if self.pools_prompt else prompt_tokens:
            mask *= tf.cast(positions > skipped, tf.int32)

        def pool(mode: str) -> tf.Tensor:
            if mode == "cls" and not pads_left and not skipped:
                return hidden[:, 0]
            return POOLERS[mode](hidden, mask * positions if mode == "weightedmean" else mask)

        parts = list(map(pool, self.modes))
        x = parts[0] if len(parts) == 1 else tf.concat(parts, -1)
        for step in self.steps:
            x = step(x)
        return x
