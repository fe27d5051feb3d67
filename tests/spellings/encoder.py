"""A hand-written encoder, in whichever spelling is asked for."""

import math
import random
from dataclasses import dataclass, field, fields, replace
from functools import partial

import tensorflow as tf

from tests.spellings import parts
from tests.spellings.parts import dims


def _one_of(*choices):
    """A field whose default is the first choice."""
    return field(default=choices[0], metadata={"choices": choices})


@dataclass(frozen=True)
class Spelling:
    product: str = _one_of(*parts.PRODUCTS)
    bias: str = _one_of("add", *parts.BIASES)
    projections: str = _one_of("three", "three, by head", "split", "sliced", "unstacked", "interleaved")
    attention: str = _one_of("matmul", "keys transposed", "heads in the batch", "einsum", "einsum, keys first")
    scale: str = _one_of("scores", "divided", "queries", "keys", "both", "from the shape", "after the mask", "none")
    reach: str = _one_of(*parts.REACHES)
    masking: str = _one_of("add -1e4", *parts.MASKINGS)
    softmax: str = _one_of(*parts.SOFTMAXES)
    norm: str = _one_of(*parts.NORMS)
    activation: str = _one_of(*parts.ACTIVATIONS)
    residual: str = _one_of(*parts.SUMS)
    no_op: str = _one_of(*parts.NO_OPS)
    head: str = _one_of(*parts.HEADS)
    epsilon: float = _one_of(1e-5, 1e-12, 1e-2)
    norm_first: bool = _one_of(False, True)
    position_bias: bool = _one_of(False, False, True)
    shared: bool = _one_of(False, False, True)
    flat: bool = _one_of(False, False, True)
    static_batch: bool = _one_of(False, False, True)
    static_length: bool = _one_of(False, True)
    sizes: tuple = _one_of((12, 3, 4, 20), (8, 2, 4, 8), (10, 2, 3, 7), (6, 1, 6, 9), (9, 3, 3, 9))
    """Hidden, heads, head size, intermediate."""
    layers: int = _one_of(2, 1, 3)

    @classmethod
    def draw(cls, seed):
        chance = random.Random(seed)
        drawn = cls(**{choice.name: chance.choice(choice.metadata["choices"]) for choice in fields(cls)})
        if drawn.masking == "add -inf" and drawn.reach in parts.REACHES_WITH_EMPTY_ROWS:
            drawn = replace(drawn, reach="keys")  # Every answer would be NaN.
        if drawn.masking == "add -1e4" and drawn.reach in parts.REACHES_WITH_EMPTY_ROWS:
            drawn = replace(drawn, masking="add where")  # Every batch would need the wider tolerance.
        return drawn

    def __str__(self):
        changed = (choice.name for choice in fields(self) if getattr(self, choice.name) != choice.default)
        return f"Spelling({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


class Encoder:
    """Called with `weight(name, *shape)`, ids and a mask. Tests of look-alikes override one step at a time."""

    MAX_LENGTH = 8

    def __init__(self, spelling=None, name="encoder"):
        self.spelling = spelling or Spelling()
        self.name = name
        self.hidden, self.heads, self.head_size, self.intermediate = self.spelling.sizes

    def __call__(self, weight, ids, mask):
        self.weight = lambda name, *shape: weight(f"{self.name}/{name}", *shape)
        self.mask = tf.cast(mask, tf.float32)
        self.seen = {}
        x = tf.gather(self.weight("embeddings", 50, self.hidden), ids)
        self.batch, self.length = dims(x)[:2]
        if self.spelling.flat:
            x = tf.reshape(x, [-1, self.hidden])
        for index in range(self.spelling.layers):
            self.index = index
            x = self.see("output", self.layer(x))
        if self.spelling.flat:
            x = tf.reshape(x, [self.batch, self.length, self.hidden])
        return self.outputs(x)

    def outputs(self, x):
        return {"result": parts.HEADS[self.spelling.head](x, self.mask)}

    def see(self, name, tensor):
        self.seen[name, self.index] = tensor
        return tensor

    def parameter(self, name, *shape):
        return self.weight(f"{0 if self.spelling.shared else self.index}/{name}", *shape)

    def layer(self, x):
        for name, sublayer in (("attention", self.attend), ("output", self.feed)):
            if self.spelling.norm_first:
                x = self.see(f"{name} sum", self.add(x, sublayer(self.norm(name, x))))
            else:
                x = self.see(f"{name} norm", self.norm(name, self.see(f"{name} sum", self.add(x, sublayer(x)))))
        return x

    def add(self, x, change):
        return parts.SUMS[self.spelling.residual](x, parts.NO_OPS[self.spelling.no_op](change))

    def norm(self, name, x):
        scale, shift = (partial(self.parameter, f"{name}/{part}", self.hidden) for part in ("gamma", "beta"))
        return parts.NORMS[self.spelling.norm](x, self.spelling.epsilon, scale, shift)

    def dense(self, name, x, size):
        product = parts.PRODUCTS[self.spelling.product](x, partial(self.parameter, f"{name}/kernel"), x.shape[-1], size)
        return parts.BIASES[self.spelling.bias](product, partial(self.parameter, f"{name}/bias"))

    def feed(self, x):
        inner = self.see("activation", self.activate(self.dense("intermediate", x, self.intermediate)))
        return self.dense("output", inner, self.hidden)

    def activate(self, x):
        return parts.ACTIVATIONS[self.spelling.activation](x)

    def attend(self, x):
        queries, keys, values = self.project(x)
        if self.spelling.scale in ("queries", "both"):
            queries *= self.head_size ** (-0.25 if self.spelling.scale == "both" else -0.5)
        if self.spelling.scale in ("keys", "both"):
            keys /= self.head_size ** (0.25 if self.spelling.scale == "both" else 0.5)
        scores = self.see("scores", self.scaled(self.scores(queries, self.see("keys", keys)), keys))
        if self.spelling.position_bias:
            table = self.weight("positions", self.heads, self.MAX_LENGTH, self.MAX_LENGTH)
            scores += table[:, : self.length, : self.length]
        probabilities = self.see("probabilities", self.probabilities(scores))
        return self.merge(self.context(parts.NO_OPS[self.spelling.no_op](probabilities), values), x)

    def by_head(self, x, *sizes):
        return tf.reshape(x, [self.batch, self.length, *(sizes or (self.heads, self.head_size))])

    def project(self, x):
        """Queries, keys and values, each [batch, length, heads, head size]."""
        names, width = ("query", "key", "value"), self.heads * self.head_size
        if self.spelling.projections == "three":
            return [self.by_head(self.dense(name, x, width)) for name in names]
        if self.spelling.projections == "three, by head":
            x = self.by_head(x, self.hidden) if self.spelling.flat else x
            return [
                tf.einsum("abc,cde->abde", x, self.parameter(f"{name}/kernel", self.hidden, self.heads, self.head_size))
                + self.parameter(f"{name}/bias", self.heads, self.head_size)
                for name in names
            ]
        together = self.dense("qkv", x, 3 * width)
        if self.spelling.projections == "split":
            return [self.by_head(part) for part in tf.split(together, 3, -1)]
        if self.spelling.projections == "sliced":
            return [self.by_head(together[..., i * width : (i + 1) * width]) for i in range(3)]
        if self.spelling.projections == "unstacked":
            return tf.unstack(self.by_head(together, 3, self.heads, self.head_size), axis=2)
        return tf.split(self.by_head(together, self.heads, 3 * self.head_size), [self.head_size] * 3, 3)

    def heads_first(self, x):
        x = tf.transpose(x, [0, 2, 1, 3])
        in_batch = self.spelling.attention == "heads in the batch"
        return tf.reshape(x, [self.batch * self.heads, self.length, self.head_size]) if in_batch else x

    def scores(self, queries, keys):
        """[batch, heads, queries, keys]"""
        if self.spelling.attention == "einsum":
            return tf.einsum("bqhd,bkhd->bhqk", queries, keys)
        if self.spelling.attention == "einsum, keys first":
            return tf.einsum("aecd,abcd->acbe", keys, queries)
        if self.spelling.attention == "keys transposed":
            return self.heads_first(queries) @ tf.transpose(keys, [0, 2, 3, 1])
        scores = tf.matmul(self.heads_first(queries), self.heads_first(keys), transpose_b=True)
        return (
            scores if scores.shape.rank == 4 else tf.reshape(scores, [self.batch, self.heads, self.length, self.length])
        )

    def scaled(self, scores, keys):
        if self.spelling.scale == "scores":
            return scores * self.head_size**-0.5
        if self.spelling.scale == "divided":
            return scores / math.sqrt(self.head_size)
        if self.spelling.scale == "from the shape":
            return scores / tf.sqrt(tf.cast(tf.shape(keys)[-1], tf.float32))
        return scores

    def probabilities(self, scores):
        return parts.MASKINGS[self.spelling.masking](
            scores, parts.REACHES[self.spelling.reach](self.mask), self.softmax
        )

    def softmax(self, scores):
        if self.spelling.scale == "after the mask":
            scores /= math.sqrt(self.head_size)
        return parts.SOFTMAXES[self.spelling.softmax](scores)

    def context(self, probabilities, values):
        """[batch, length, heads, head size]"""
        if self.spelling.attention.startswith("einsum"):
            return tf.einsum("bhqk,bkhd->bqhd", probabilities, values)
        if self.spelling.attention == "heads in the batch":
            stacked = tf.reshape(probabilities, [-1, self.length, self.length]) @ self.heads_first(values)
            return tf.transpose(
                tf.reshape(stacked, [self.batch, self.heads, self.length, self.head_size]), [0, 2, 1, 3]
            )
        return tf.transpose(probabilities @ self.heads_first(values), [0, 2, 1, 3])

    def merge(self, context, x):
        if self.spelling.projections == "three, by head" and not self.spelling.flat:
            kernel = self.parameter("merge/kernel", self.heads, self.head_size, self.hidden)
            return tf.tensordot(context, kernel, 2) + self.parameter("merge/bias", self.hidden)
        return self.dense("merge", tf.reshape(context, [*dims(x)[:-1], self.heads * self.head_size]), self.hidden)
