"""A graph that is damaged, hostile or foreign gets a clear refusal or a right answer, and quickly."""

import os
import random

import pytest
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from model_modifier.errors import RefusalError
from model_modifier.graph import inline
from model_modifier.model import read_model, write_in_place
from model_modifier.replace import replace
from tests.exporters.judge import fused_runs, nodes_of
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.saving import frozen_graph, save_module

ONE_LAYER = Spelling(layers=1, head="masked mean")


def fuse(graph_def, folder, **options):
    (folder / "model.pb").write_bytes(graph_def.SerializeToString())
    return replace(folder / "model.pb", folder / "fused.pb", **options)


def calling(callees):
    """A graph that calls f0. Each function passes its argument through those that `callees` lists for it."""
    graph = GraphDef()
    graph.node.add(name="x", op="Placeholder", attr={"dtype": {"type": "DT_FLOAT"}})
    graph.node.add(name="y", op="f0", input=["x"])
    for number, called in enumerate(callees):
        arguments = {
            "input_arg": [{"name": "x", "type": "DT_FLOAT"}],
            "output_arg": [{"name": "y", "type": "DT_FLOAT"}],
        }
        function = graph.library.function.add(signature={"name": f"f{number}", **arguments}, ret={"y": "x"})
        for position, callee in enumerate(called):
            function.node_def.add(name=f"call{position}", op=f"f{callee}", input=[function.ret["y"]])
            function.ret["y"] = f"call{position}:y:0"
    return graph


def test_a_cycle_is_refused_with_one_of_its_nodes(tmp_path):
    graph = frozen_graph(Encoder(ONE_LAYER))
    graph.node.add(name="back", op="Identity", input=["Softmax"])
    next(node for node in graph.node if node.name == "Softmax").input.append("^back")
    with pytest.raises(RefusalError, match=r"(Softmax|back).* depends on itself"):
        fuse(graph, tmp_path)


@pytest.mark.parametrize(
    ("callees", "message"),
    [
        ([[1], [0]], "calls itself"),
        ([[number + 1] for number in range(2000)] + [[]], "nest more than 100 deep"),
        ([[number + 1] * 2 for number in range(60)] + [[]], "more than 2,000,000 nodes"),
    ],
    ids=["recursion", "nesting", "exponential growth"],
)
def test_calls_without_a_reasonable_end_are_refused(callees, message, tmp_path):
    with pytest.raises(RefusalError, match=message):
        fuse(calling(callees), tmp_path)


def test_a_graph_past_the_limit_of_size_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(inline, "MAX_NODES", 50)
    with pytest.raises(RefusalError, match="more than 50 nodes"):
        fuse(frozen_graph(Encoder(ONE_LAYER)), tmp_path)


def test_an_encoder_fuses_between_ops_of_another_library(tmp_path):
    path = save_module(Encoder(Spelling(head="first row")), tmp_path)
    model = read_model(path)
    for node in model.graphs[0].nodes():
        if node.op in ("ResourceGather", "Tanh"):
            node.op = f"Foreign{node.op}"
    write_in_place(model)

    replace(path, tmp_path / "fused")

    assert fused_runs(tmp_path / "fused") == [2]
    assert nodes_of(tmp_path / "fused", "ForeignResourceGather") and nodes_of(tmp_path / "fused", "ForeignTanh")


def damage(chance, nodes):
    node, other = chance.choice(nodes), chance.choice(nodes)
    attr = node.attr[chance.choice([*sorted(node.attr), "T"])]
    changes = [
        lambda: node.input.pop() if node.input else None,
        lambda: node.input.append(chance.choice([*other.input, "nowhere", f"^{other.name}", f"{other.name}:7"])),
        lambda: node.input.reverse(),
        lambda: setattr(node, "op", chance.choice([other.op, "", "Split", "Switch", "StatefulPartitionedCall"])),
        lambda: setattr(node, "name", other.name),
        lambda: attr.CopyFrom(chance.choice([*other.attr.values(), type(attr)(i=-(2**40))])),
        lambda: attr.tensor.tensor_shape.dim.add(size=chance.choice([-3, 0, 2**40])),
        lambda: setattr(attr.tensor, "tensor_content", b"odd"),
        lambda: node.attr.clear(),
    ]
    chance.choice(changes)()


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    encoder = Encoder(Spelling(layers=1, head="masked mean", product="tensordot", projections="split"))
    (folder / "frozen.pb").write_bytes(frozen_graph(encoder).SerializeToString())
    return folder / "frozen.pb", save_module(encoder, folder) / "saved_model.pb"


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 40))))
def test_random_damage_is_refused_or_harmless(seed, originals, tmp_path):
    graph_file = originals[seed % 2]
    model = read_model(graph_file)
    (graph,) = model.graphs
    largest = max(graph.graph_def.library.function, key=lambda function: len(function.node_def), default=None)
    damage(random.Random(seed), largest.node_def if largest else graph.graph_def.node)
    (tmp_path / "variables").symlink_to(graph_file.parent / "variables")
    (tmp_path / "damaged.pb").write_bytes(model.proto.SerializeToString())

    try:
        replace(tmp_path / "damaged.pb", tmp_path / "fused.pb", check=seed % 4 < 2)
    except RefusalError:
        assert not (tmp_path / "fused.pb").exists()
    else:
        assert any(node.op == "BertOp" for node in read_model(tmp_path / "fused.pb").graphs[0].nodes())


def test_nothing_but_the_layers_is_run(tmp_path):
    def compute(weight, ids, mask):
        written = tf.io.write_file(str(tmp_path / "ran"), "ran")

        def layer(self, x):
            with tf.control_dependencies([written]):
                return Encoder.layer(self, x)

        return type("Guarded", (Encoder,), {"layer": layer})(ONE_LAYER)(weight, ids, mask)

    report = fuse(frozen_graph(compute), tmp_path)

    assert report.functions[0].encoders[0].error < 1e-4
    assert not (tmp_path / "ran").exists()
    assert nodes_of(tmp_path / "fused.pb", "WriteFile")
