"""Judges a rewrite from outside: by the nodes in the written file, and by the answers of both models."""

from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from model_modifier.model import read_model
from model_modifier.model.calls import nodes_behind
from model_modifier.model.entry_points import session_ends
from model_modifier.op.library import pack_count
from model_modifier.op.node import description_of

TOLERANCE = 2e-4
# Adding -1e4 to every score of a row rounds them to 0.001, so the order of summation shows.
FULLY_MASKED_TOLERANCE = 5e-3
PLUMBING = {
    *("BertOp", "Placeholder", "Const", "VarHandleOp", "ReadVariableOp", "Identity", "IdentityN", "NoOp"),
    *("PartitionedCall", "StatefulPartitionedCall"),
}


def masks(length):
    """Batches of three sequences, by what is special about their masks."""
    positions = np.arange(length)
    right = positions < np.array([[length], [length // 2], [1]])
    holes = np.array([positions % 2 == 0, positions % 3 != 0, positions != 1])
    fully_masked = np.array([right[1], positions < 0, right[0]])
    found = {"right padding": right, "left padding": right[:, ::-1], "holes": holes, "fully masked": fully_masked}
    return {name: mask.astype(np.int32) for name, mask in found.items()}


def batches(length=16, *, any_length=True, any_batch=True):
    found = masks(length)
    if any_length:
        found["one token"] = np.ones((3, 1), np.int32)
    if any_batch:
        found["empty batch"] = np.ones((0, length), np.int32)
    return found


def feed(specs, mask):
    """Random inputs to go with a mask, by the inputs' names and types."""
    random = np.random.default_rng(0)

    def value(name, dtype):
        if dtype == tf.string:
            return _examples(
                {feature: value(feature, tf.int64) for feature in ("input_ids", "input_mask", "segment_ids")}
            )
        if "mask" in name:
            return mask.astype(dtype.as_numpy_dtype)
        is_segment = "type" in name or "segment" in name
        return random.integers(*((0, 2) if is_segment else (4, 50)), mask.shape).astype(dtype.as_numpy_dtype)

    return {name: value(name, specs[name].dtype) for name in sorted(specs)}


def _examples(features):
    examples = [tf.train.Example() for _ in features["input_ids"]]
    for name, rows in features.items():
        for example, row in zip(examples, rows, strict=True):
            example.features.feature[name].int64_list.value.extend(row)
    return np.array([example.SerializeToString() for example in examples], dtype=object)


class Loaded:
    """A signature as `tf.saved_model.load` gives it."""

    def __init__(self, path, signature="serving_default", tags=None):
        self.root = tf.saved_model.load(str(path), tags)
        self.signature = self.root.signatures[signature]
        self.specs = self.signature.structured_input_signature[1]

    def __call__(self, inputs):
        outputs = self.signature(**{name: tf.constant(value, self.specs[name].dtype) for name, value in inputs.items()})
        return {name: value.numpy() for name, value in outputs.items()}


class InSession:
    """A signature, or a frozen graph, as a session runs it."""

    def __init__(self, path, signature="serving_default", tags=("serve",)):
        model = read_model(path)
        self.session = tf.compat.v1.Session(graph=tf.Graph())
        with self.session.graph.as_default():
            if model.is_frozen:
                tf.import_graph_def(model.proto, name="")
            else:
                tf.compat.v1.saved_model.loader.load(self.session, tags, str(path))
        self.inputs, self.outputs = _ends(model, signature, tags)[1]
        self.specs = {name: self.session.graph.get_tensor_by_name(tensor) for name, tensor in self.inputs.items()}

    def __call__(self, inputs):
        return self.session.run(self.outputs, {self.inputs[name]: value for name, value in inputs.items()})


def _ends(model, signature, tags):
    graph = next(graph for graph in model.graphs if model.is_frozen or set(graph.tags) == set(tags))
    ends = session_ends(graph)
    return graph, ends["graph" if model.is_frozen else signature]


def signature_nodes(path, signature="serving_default", tags=("serve",)):
    graph, (_, outputs) = _ends(read_model(path), signature, tags)
    return nodes_behind(graph, outputs.values())


def nodes_of(path, op, **signature):
    return [node for node in signature_nodes(path, **signature) if node.op == op]


def descriptions(path, **signature):
    return [description_of(node) for node in nodes_of(path, "BertOp", **signature)]


def fused_runs(path, **signature):
    """How many layers each BertOp of a signature holds, fewest first."""
    return sorted(len(description["layers"]) for description in descriptions(path, **signature))


def rows_read(path, **signature):
    """The ways in which a signature's BertOps drop rows."""
    ways = set()
    for description in descriptions(path, **signature):
        rows, settings = description.get("rows", {}), description.get("settings", {})
        found = {"first_row_only": rows.get("first"), "num_row_masks": rows.get("masks")}
        ways |= {name for name, holds in (found | {"skip_padding": settings.get("skip_padding")}).items() if holds}
    return ways


def work_outside(path, **signature):
    """The kinds of node, other than BertOp, with which a signature does more than hand tensors on."""
    return {node.op for node in signature_nodes(path, **signature)} - PLUMBING


def assert_same_answers(original, fused, cases=None, *, tolerance=TOLERANCE, make_feed=feed):
    """Compares wherever the original answers: it may refuse an empty batch, or give NaN on a fully masked row."""
    for case, mask in (cases or batches()).items():
        inputs = make_feed(original.specs, mask)
        try:
            expected = original(inputs)
        except tf.errors.InvalidArgumentError:
            if case == "empty batch":
                continue
            raise
        actual = fused(inputs)
        assert actual.keys() == expected.keys()
        for name, wanted in expected.items():
            assert actual[name].shape == wanted.shape, f"{name} on {case}"
            answered = np.isfinite(wanted)
            allowed = FULLY_MASKED_TOLERANCE if case == "fully masked" else tolerance
            np.testing.assert_allclose(
                actual[name][answered], wanted[answered], rtol=0, atol=allowed, err_msg=f"{name} on {case}"
            )


def randomise(variables, seed=0):
    """Draws every weight, biases and norms included, so that mixing any two of them up changes the answer."""
    random = np.random.default_rng(seed)
    for variable in variables:
        if tf.as_dtype(variable.dtype).is_floating:
            variable.assign(random.normal("gamma" in variable.name, 0.25, variable.shape))


@contextmanager
def packings():
    """Yields a function that says how often weights have been packed inside the block."""
    before = pack_count()
    yield lambda: pack_count() - before
