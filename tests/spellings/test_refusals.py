"""A refusal names the feature, the way out, and the first node that departs. It says so once."""

import random
from dataclasses import replace as with_fields

import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.core.framework.graph_pb2 import GraphDef

from model_modifier.errors import RefusalError
from model_modifier.replace import replace
from tests.spellings.checks import changed, refusal, seeds
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.saving import frozen_graph, save_frozen


def odd(op, *inputs, **attributes):
    """Names a node, so that the test can tell it in the message."""
    return getattr(tf.raw_ops, op)(*inputs, **attributes, name="odd")


def rotary(self, x):
    angles = tf.cast(tf.range(self.length), tf.float32)[:, None, None] * tf.constant([1.0, 0.1, 1.0, 0.1])

    def turned(x):
        return tf.multiply(x, tf.cos(angles), "odd") + tf.concat([x[..., 2:], -x[..., :2]], -1) * tf.sin(angles)

    queries, keys, values = Encoder.project(self, x)
    return turned(queries), turned(keys), values


def adapter(self, x, change):
    down = tf.matmul(change, self.parameter("down", 12, 3), name="odd")
    return x + (change + self.dense("up", tf.nn.gelu(down), 12))


def relative(self, x):
    queries, keys, values = self.project(x)
    bias = tf.reverse(
        tf.einsum("bqhd,kd->bhqk", queries, self.parameter("table", 8, 4)[: self.length], name="odd"), [3]
    )
    return self.merge(self.context(self.probabilities(self.scores(queries, keys) + bias), values), x)


def cross(self, x):
    return Encoder.project(self, x)[0], *Encoder.project(
        self, tf.gather(self.weight("other", 2, 12), tf.cast(self.mask, tf.int32))
    )[1:]


FEATURES = {
    "an adapter": {"add": adapter},
    "rotary positions of another kind": {"project": rotary},
    "a bias that depends on the queries": {"attend": relative},
    "an activation that BertOp lacks, Elu": {"activate": lambda self, x: tf.nn.elu(x, "odd")},
    "a step that an encoder layer does not have, Softplus": {
        "activate": lambda self, x: x * tf.tanh(tf.nn.softplus(x, "odd"))
    },
    "dropout that is on": {"softmax": lambda self, s: tf.nn.dropout(tf.nn.softmax(s), 0.1, name="odd")},
    "a factor of 1.4 ": {"add": lambda self, x, change: tf.multiply(x, 1.4, "odd") + change},
    "a cast to float16": {"activate": lambda self, x: tf.cast(tf.cast(tf.nn.relu(x), tf.float16, "odd"), tf.float32)},
    "simulated quantisation": {"add": lambda self, x, change: x + odd("FakeQuantWithMinMaxArgs", inputs=change)},
    "another function than a softmax": {"softmax": lambda self, s: tf.sigmoid(s, "odd")},
    "keys, values or a residual from another tensor": {"project": cross},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_refusal_names_the_feature_and_the_node_once(feature, tmp_path):
    first_line, *_ = refusal(save_frozen(changed(Spelling(layers=3), **FEATURES[feature]), tmp_path)).splitlines()

    assert first_line.count(f"3 layers stay in TensorFlow because of {feature}") == 1
    _, node = first_line.split("The first node that departs from an encoder layer is ")
    assert node.startswith("odd") or "another tensor" in feature


def test_one_odd_layer_among_many_is_named_in_the_report(tmp_path):
    def activate(self, x):
        return tf.tanh(tf.nn.relu(x), "odd") if self.index == 4 else tf.nn.relu(x)

    report = replace(save_frozen(changed(Spelling(layers=6), activate=activate), tmp_path), tmp_path / "fused.pb")

    (reason,) = report.functions[0].left
    assert reason.startswith("1 layer stays in TensorFlow") and "is odd (Tanh)" in reason


def test_layers_that_are_read_inside_get_one_reason(tmp_path):
    def outputs(self, x):
        return {"result": x, **{f"layer_{index}": self.seen["probabilities", index] for index in (1, 2, 3)}}

    report = replace(save_frozen(changed(Spelling(layers=4), outputs=outputs), tmp_path), tmp_path / "fused.pb")

    (reason,) = report.functions[0].left
    assert "with 2 more like it" in reason and "--outputs" in reason


def test_a_model_from_jax_is_sent_to_the_other_back_end(tmp_path):
    def compute(weight, ids, mask):
        (result,) = gen_xla_ops.xla_call_module(args=[ids], version=9, module="", Sout=[None], Tout=[tf.float32])
        return {"result": result}

    assert "Export it from Keras's TensorFlow back end" in refusal(save_frozen(compute, tmp_path))


def test_a_model_without_attention_is_told_so(tmp_path):
    assert "no self-attention" in refusal(save_frozen(changed(attend=Encoder.feed), tmp_path))


PLANTED = ["Sin", "Softplus", "Abs", "Floor", "Sinh", "Atan", "Elu", "Log1p", "Tanh", "Sigmoid", "Relu", "Erf", "Exp"]


def planted(seed):
    """A graph with one more op in its last layer, before one reader of a tensor or before all."""
    chance, marks = random.Random(seed), []

    def layer(self, x):
        marks[:] = [x, Encoder.layer(self, x)]
        return marks[1]

    spelling = Spelling.draw(seed)
    graph_def = frozen_graph(changed(with_fields(spelling, layers=min(spelling.layers, 2)), layer=layer))
    inside, nodes = {marks[0].op.name}, {node.name: node for node in graph_def.node}
    for op in marks[0].graph.get_operations():
        sources = op.inputs[:1] if op.type in ("Reshape", "Fill") else op.inputs
        is_float = op.outputs and op.outputs[0].dtype == tf.float32 and op.type not in ("OnesLike", "ZerosLike")
        if op.name in nodes and is_float and any(tensor.op.name in inside for tensor in sources):
            inside.add(op.name)
        if op is marks[1].op:
            break
    edges = [(name, at) for name in sorted(inside) for at, source in enumerate(nodes[name].input) if source in inside]
    name, at = chance.choice(edges)
    source = nodes[name].input[at]
    is_shared = source != marks[0].op.name and chance.random() < 0.5
    for reader, position in edges:
        if nodes[reader].input[position] == source and (is_shared or (reader, position) == (name, at)):
            nodes[reader].input[position] = "planted"
    result = GraphDef(node=graph_def.node)
    result.node.add(name="planted", op=chance.choice(PLANTED), input=[source], attr={"T": {"type": "DT_FLOAT"}})
    return result


@pytest.mark.parametrize("count", [20, pytest.param(300, marks=pytest.mark.slow)])
def test_a_planted_op_is_named(count, tmp_path):
    """An op that is planted where it changes nothing, or outside of what the op computes, leaves no reason to give."""
    reasons = {}
    for seed in seeds(count):
        (tmp_path / "model.pb").write_bytes(planted(seed).SerializeToString())
        try:
            report = replace(tmp_path / "model.pb", tmp_path / "fused.pb", check=False, force=True)
            reasons[seed] = " ".join(report.functions[0].left)
        except RefusalError as error:
            reasons[seed] = str(error)
    given = {seed: reason for seed, reason in reasons.items() if reason}
    wrong = {seed: reason for seed, reason in given.items() if "encoder layer is planted (" not in reason}

    print(len(reasons), len(given), len(wrong), *wrong.items(), sep="\n")
    assert len(given) >= 0.85 * len(reasons)
    assert len(wrong) <= 0.05 * len(given)
