"""Random described models, and a float64 reference that reads a description as docs/op.md does."""

import functools
import json
import math

import numpy as np
from numpy.testing import assert_allclose

from model_modifier import _native, ops
from tests.op.encoders import ACTIVATIONS, softmax

IDS = {"input": 0, "axes": ["batch", "token"]}
KEEP = {"input": 1, "axes": ["batch", "token"]}
QUERY, KEY, DISTANCE = ({"position": name} for name in ("query", "key", "distance"))
PRECISIONS = [{}, {"bfloat16": True}, {"quantization": True}]
AXES = {"batch": 0, "head": 1, "query": 2, "key": 3, "token": 3}
OPERATIONS = {
    "add": lambda *terms: sum(terms),
    "multiply": lambda *factors: math.prod(factors),
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "truncate": np.trunc,
    "cumsum": functools.partial(np.cumsum, axis=3),
} | {name: functools.partial(getattr(np, name), axis=3, keepdims=True) for name in ("sum", "max", "min", "argmax")}


def op(name, *operands, **fields):
    return {"op": name, "of": list(operands), **fields}


def mean_pooling():
    return {"from": 0, "op": "pool", "kind": "sum", "weight": KEEP, "divisor": op("maximum", op("sum", KEEP), 1e-9)}


def assert_matches(model, inputs, read=True):
    for got, expected in zip(model(inputs), model.reference(inputs), strict=True):
        assert got.shape == expected.shape
        assert_allclose(
            got, expected * np.asarray(read)[..., None] if got.ndim == 3 else expected, atol=3e-5, rtol=1e-5
        )


def rows_computed(model, inputs):
    before = ops.row_count()
    model(inputs)
    return ops.row_count() - before


class Described:
    """A small BERT from ids and a mask to hidden states, whose `description` a test then changes."""

    def __init__(self, hidden=20, words=50, seed=0, **settings):
        self.random, self.weights, self.hidden, self.words = np.random.default_rng(seed), [], hidden, words
        lookups = [self.lookup(words, IDS), self.lookup(64, {"position": "token"})]
        self.description = {
            "format_version": 2,
            "hidden_size": hidden,
            "embeddings": {"size": hidden, "lookups": lookups, "steps": [{"op": "norm", **self.norm()}]},
            "masks": [{"kind": "add", "value": -1e4, "formula": op("subtract", 1, KEEP)}],
            "layers": [self.layer(), self.layer()],
            "outputs": [0],
            "settings": settings,
        }

    def view(self, *shape, deviation=0.2, mean=0.0):
        """Of a new weight, whose axes lie in a drawn order."""
        order = self.random.permutation(len(shape))
        weight = np.float32(self.random.normal(mean, deviation, np.take(shape, order)))
        self.weights.append(weight)
        strides = [weight.strides[axis] // 4 for axis in np.argsort(order)]
        return {"weight": len(self.weights) - 1, "offset": 0, "strides": strides}

    def dense(self, inputs, outputs):
        return {
            "kernel": self.view(*inputs, *outputs, deviation=math.prod(inputs) ** -0.5),
            "bias": self.view(*outputs),
        }

    def dense_step(self, width, units):
        return {"op": "dense", "units": units, **self.dense([width], [units])}

    def norm(self, *shape):
        shape = shape or [self.hidden]
        return {"epsilon": 1e-3, "scale": self.view(*shape, mean=1), "shift": self.view(*shape)}

    def lookup(self, rows, index, size=None):
        return {"table": self.view(rows, size or self.hidden, deviation=1), "rows": rows, "index": index}

    def layer(self, heads=3, head_size=5, size=70, activation="gelu", norms=(["after"], ["after"]), masks=(0,)):
        hidden = [self.hidden]
        attention = {"heads": heads, "head_size": head_size, "scale": head_size**-0.5, "masks": list(masks)}
        attention |= {name: self.dense(hidden, [heads, head_size]) for name in ("query", "key", "value")}
        attention["output"] = self.dense([heads, head_size], hidden)
        feed = {
            "size": size,
            "activation": activation,
            "up": self.dense(hidden, [size]),
            "down": self.dense([size], hidden),
        }
        for sublayer, places in zip((attention, feed), norms, strict=True):
            sublayer |= {f"norm_{place}": self.norm() for place in places}
        return {"attention": attention, "feed_forward": feed}

    def inputs(self, lengths=(7, 3, 5), length=None):
        """Ids and a mask, padded on the right."""
        keep = np.arange(length or max(lengths)) < np.array(lengths)[:, None]
        return [np.int32(self.random.integers(1, self.words, keep.shape) * keep), np.int64(keep)]

    def json(self):
        weights = [{"dtype": "float32", "shape": weight.shape} for weight in self.weights]
        return json.dumps({"weights": weights} | self.description)

    def __call__(self, inputs):
        return _native.Model(self.json(), self.weights, 2).run(inputs)

    def reference(self, inputs):
        """With every row read."""
        return Reference(self.description, self.weights, inputs).outputs()


class Reference:
    def __init__(self, description, weights, inputs):
        self.description, self.weights, self.inputs = description, weights, inputs
        self.batch, self.length = inputs[0].shape[:2]

    def view(self, view, *shape, absent=0):
        if view is None:
            return np.full(shape, absent)
        flat = self.weights[view["weight"]].ravel()[view["offset"] :]
        return np.float64(np.lib.stride_tricks.as_strided(flat, shape, [4 * stride for stride in view["strides"]]))

    def formula(self, formula, heads=1):
        """As [batch, heads, queries, keys]."""
        shape = (self.batch, heads, self.length, self.length)
        _, head, query, key = indices = np.indices(shape, sparse=True)
        if not isinstance(formula, dict):
            value = float(formula)
        elif "input" in formula:
            tensor = np.array(self.inputs[formula["input"]], ndmin=len(formula["axes"]))
            places = zip(formula["axes"], tensor.shape, strict=True)
            value = tensor[tuple(indices[AXES[axis]] if size != 1 else 0 for axis, size in places)]
        elif "position" in formula:
            value = {"query": query, "distance": key - query}.get(formula["position"], key)
        elif "size" in formula:
            value = shape[AXES[formula["size"]]]
        else:
            operands = [self.formula(operand, heads) for operand in formula["of"]]
            if formula["op"] == "steps":
                value = np.take(formula["values"], np.searchsorted(formula["thresholds"], operands[0], "right"))
            elif formula["op"] == "lookup":
                value = self.view(formula["table"], formula["rows"], heads)[np.int64(operands[0]), head]
            else:
                value = (OPERATIONS.get(formula["op"]) or getattr(np, formula["op"]))(*operands)
        return np.broadcast_to(np.float64(value), shape)

    def per_token(self, formula):
        return self.formula(formula)[:, 0, 0, :, None]

    def dense(self, x, dense, inputs, outputs):
        kernel = self.view(dense["kernel"], *inputs, *outputs)
        return np.tensordot(x, kernel, len(inputs)) + self.view(dense.get("bias"), *outputs)

    def norm(self, x, norm):
        if norm is None:
            return x
        shape = x.shape[2:] or x.shape[1:]
        if norm.get("kind") != "rms":
            x = x - x.mean(-1, keepdims=True)
        scale = self.view(norm.get("scale"), *shape, absent=1) + norm.get("scale_offset", 0)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + norm["epsilon"]) * scale + self.view(
            norm.get("shift"), *shape
        )

    def step(self, x, step):
        match step["op"]:
            case "norm":
                return self.norm(x, step)
            case "dense":
                return self.dense(x, step, x.shape[-1:], [step["units"]])
            case "activation":
                return ACTIVATIONS[step["name"]](x)
            case "scale":
                return x * step["factor"]
            case "softmax":
                return softmax(x)
            case "log_softmax":
                return np.log(softmax(x))
            case "l2_normalize":
                squares = np.maximum(
                    (x * x).sum(-1, keepdims=True) + step.get("epsilon", 0), step.get("least_square", 0)
                )
                return x / (np.maximum(np.sqrt(squares), step.get("least_norm", 0)) + step.get("added", 0))
        if step["kind"] == "sum":
            return (x * self.per_token(step.get("weight", 1))).sum(1) / self.per_token(step.get("divisor", 1))[:, 0]
        if step["kind"] == "max":
            return np.where(self.per_token(step.get("keep", 1)), x, float(step.get("fill", "-inf"))).max(1)
        position = 0 if step["kind"] == "first" else step.get("position", self.length - 1)
        return x[np.arange(self.batch), np.int64(self.per_token(position)[:, 0, 0])]

    def embed(self):
        if "input" in self.description:
            return np.float64(self.inputs[self.description["input"]])
        embeddings, x = self.description["embeddings"], 0
        for lookup in embeddings["lookups"]:
            one_hot = self.per_token(lookup["index"]) == np.arange(lookup["rows"])
            x = x + one_hot @ self.view(lookup["table"], lookup["rows"], embeddings["size"]) * lookup.get("factor", 1)
        x = functools.reduce(self.step, embeddings.get("steps", []), x)
        return x * self.per_token(embeddings.get("row_factor", 1))

    def turn(self, x, rotary):
        if rotary is None:
            return x
        size, pairs = rotary["size"], rotary["size"] // 2
        if "frequencies" in rotary:
            angles = np.float64(np.float32(np.outer(np.arange(self.length), self.view(rotary["frequencies"], pairs))))
            turns = np.exp(1j * angles)
        else:
            cos, sin = (self.view(rotary[name], self.length, pairs) for name in ("cos", "sin"))
            turns = cos + 1j * sin
        real, imaginary = (
            (np.s_[..., :pairs], np.s_[..., pairs:size])
            if rotary["layout"] == "halves"
            else (np.s_[..., :size:2], np.s_[..., 1:size:2])
        )
        turned = (x[real] + 1j * x[imaginary]) * turns[:, None] * rotary.get("factor", 1)
        x[real], x[imaginary] = turned.real, turned.imag
        return x

    def relative_scores(self, q, k, relative):
        scores = 0
        for name, vectors, equation in (("keys", q, "bqnd,qknd->bnqk"), ("queries", k, "bknd,qknd->bnqk")):
            if term := relative.get(name):
                rows = self.view(term["table"], relative["rows"], *q.shape[2:])[
                    np.int64(self.formula(term["index"])[0, 0])
                ]
                scores = scores + term["scale"] * np.einsum(equation, vectors, rows)
        return scores

    def attend(self, x, attention):
        hidden, heads = x.shape[-1:], [attention["heads"], attention["head_size"]]
        shared = [attention.get("key_value_heads", heads[0]), heads[1]]
        q, k, v = (
            self.dense(x, attention[name], hidden, shape)
            for name, shape in (("query", heads), ("key", shared), ("value", shared))
        )
        q = self.turn(self.norm(q, attention.get("query_norm")), attention.get("rotary"))
        k = self.turn(self.norm(k, attention.get("key_norm")), attention.get("rotary"))
        k, v = (np.repeat(part, heads[0] // shared[0], 2) for part in (k, v))
        scores, gate = np.einsum("bqnd,bknd->bnqk", q, k) * attention["scale"], 1
        scores += self.relative_scores(q, k, attention.get("relative", {}))
        for mask in (self.description["masks"][index] for index in attention.get("masks", [])):
            values, value = self.formula(mask["formula"], heads[0]), float(mask["value"])
            if window := mask.get("window"):
                distance = self.formula(DISTANCE)
                inside = (-distance <= window.get("before", np.inf)) & (distance <= window.get("after", np.inf))
                values = np.where(inside, values, float(window["outside"]))
            if mask["kind"] == "gate":
                gate = gate * value * values
            elif mask["kind"] == "select":
                scores = np.where(values != 0, scores, value)
            else:
                scores = scores + value * values if mask["kind"] == "add" else scores * value * values
        context = np.einsum("bnqk,bknd->bqnd", softmax(scores) * gate, v)
        return self.dense(context, attention["output"], heads, hidden)

    def feed(self, x, feed):
        hidden, size = x.shape[-1:], [feed["size"]]
        up, activate = self.dense(x, feed["up"], hidden, size), ACTIVATIONS[feed["activation"]]
        wide = activate(self.dense(x, feed["gate"], hidden, size)) * up if "gate" in feed else activate(up)
        return self.dense(wide, feed["down"], size, hidden)

    def outputs(self):
        x = self.embed()
        for layer in self.description["layers"]:
            for compute, part in ((self.attend, layer["attention"]), (self.feed, layer["feed_forward"])):
                added = self.norm(compute(self.norm(x, part.get("norm_before")), part), part.get("output_norm"))
                added *= self.view(part.get("layer_scale"), x.shape[-1], absent=1)
                x = self.norm(x + added * self.per_token(part.get("row_factor", 1)), part.get("norm_after"))
        values = [x]
        for step in self.description.get("head", []):
            values.append(self.step(values[step["from"]], step))
        return [values[index] for index in self.description["outputs"]]
