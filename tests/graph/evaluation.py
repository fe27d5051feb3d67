"""Evaluates the normal form with NumPy, as its docstrings define it, to compare it with TensorFlow."""

import math
from functools import cache, reduce

import numpy as np
import tensorflow as tf

from model_modifier.graph.inline import Library, read_top_level
from model_modifier.graph.store import in_graph
from model_modifier.model import Graph, entry_points
from model_modifier.normal.form import NormalForm
from model_modifier.shapes.sizes import parts

FUNCTIONS = {
    "abs": np.abs,
    "cast": lambda x: x,
    "clipbyvalue": np.clip,
    "divnonan": lambda x, y: np.where(y == 0, 0, x / np.where(y == 0, 1, y)),
    "equal": np.equal,
    "floor": np.floor,
    "greaterequal": np.greater_equal,
    "minimum": np.minimum,
    "relu6": lambda x: np.clip(x, 0, 6),
    "erf": np.vectorize(math.erf),
    "exp": np.exp,
    "greater": np.greater,
    "less": np.less,
    "log": np.log,
    "maximum": np.maximum,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "where": np.where,
}


class Traced:
    """The normal form of `compute`, whose inputs have the given shapes. The first `dynamic` sizes are left unknown."""

    def __init__(self, compute, *shapes, dynamic=0, **options):
        with tf.Graph().as_default() as self.graph:
            inputs = [tf.compat.v1.placeholder(tf.float32, [None] * dynamic + list(shapes[0][dynamic:]))]
            inputs += [tf.compat.v1.placeholder(tf.float32, shape) for shape in shapes[1:]]
            results = [tf.identity(result) for result in tf.nest.flatten(compute(*inputs))]
        stored = Graph(self.graph.as_graph_def(), None, None)
        body = read_top_level(Library(stored), stored, entry_points(stored))
        self.results = [body.outputs[result.name] for result in results]
        self.form = NormalForm(body.behind(result.node for result in self.results), self.results, **options)
        self.values = [self.form.value(result) for result in self.results]
        random = np.random.default_rng(0)
        self.feeds = {tensor: random.normal(size=shape) for tensor, shape in zip(inputs, shapes, strict=True)}

    def opaque_ops(self):
        return {node.op for node in self.form.opaque} - {"Placeholder", "Const"}

    def assert_keeps_values(self):
        """Checks every tensor of the graph, and not only its results."""
        computed = dict(self.form.computed())
        tensors = {*computed, *(term.view.tensor for term in self.form.algebra if term.op == "leaf")}
        with tf.compat.v1.Session(graph=self.graph) as session:
            names = {tensor: f"{tensor.node.name}:{tensor.port}" for tensor in tensors}
            actual = session.run(names, self.feeds)
        evaluate = _evaluator(self.form, actual)
        for tensor, value in computed.items():
            np.testing.assert_allclose(evaluate(value), actual[tensor], rtol=1e-3, atol=1e-4, err_msg=in_graph(tensor))


def _evaluator(form, actual):
    lengths = {}
    for tensor, array in actual.items():
        for size, length in zip(form.shapes.shape(tensor), np.shape(array), strict=True):
            factor, symbols = parts(size)
            if len(symbols) == 1:
                lengths[symbols[0]] = length // factor

    def length(size):
        factor, symbols = parts(size)
        return factor * math.prod(lengths[symbol] for symbol in symbols)

    def spread(array, axes, rank):
        """Moves the array's axes to the given places among `rank`."""
        return np.moveaxis(array.reshape(array.shape + (1,) * (rank - array.ndim)), range(array.ndim), axes)

    @cache
    def elements(term):
        if term.op == "constant":
            return np.array(term.number)
        if term.op == "leaf":
            index = list(term.view.offsets)
            grids = np.indices([length(size) for size in term.sizes])
            for grid, (dim, stride) in zip(grids, term.view.steps, strict=True):
                index[dim] = index[dim] + grid * length(stride)
            return np.asarray(np.asarray(actual[term.view.tensor], np.float64)[tuple(index)])
        rank = max(len(term.sizes), *(len(axes) for _, axes in term.operands))
        operands = [spread(elements(operand), axes, rank) for operand, axes in term.operands]
        if term.op == "+":
            return np.asarray(sum(map(np.multiply, term.weights, operands)))
        if term.op == "*":
            return np.asarray(reduce(np.multiply, map(np.power, operands, term.weights), term.number))
        if term.op in ("sum", "max", "mean"):
            return np.asarray(getattr(np, term.op)(operands[0], tuple(range(len(term.sizes), rank))))
        return np.asarray(FUNCTIONS[term.op](*operands))

    def evaluate(value):
        places = [(dim, place) for dim, sizes in enumerate(value.dims) for place in range(len(sizes))]
        array = spread(elements(value.term), [places.index(place) for place in value.places], len(places))
        whole = np.broadcast_to(array, [length(size) for sizes in value.dims for size in sizes])
        return whole.reshape([length(size) for size in value.shape])

    return evaluate
