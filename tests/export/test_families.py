"""Models that PyTorch traced give PyTorch's answers as TensorFlow graphs."""

import numpy as np
import pytest
import tensorflow as tf

from model_modifier import hub
from model_modifier.export.pytorch import has_pytorch
from model_modifier.model import entry_points, read_model
from tests.export.families import FAMILIES, export_family
from tests.fixtures.archives import unpack


def run(export, inputs):
    model = tf.saved_model.load(str(export))
    return {name: value.numpy() for name, value in model.signatures["serving_default"](**inputs).items()}


@pytest.mark.parametrize(
    ("name", "route"),
    [
        *((name, "onnx") for name in FAMILIES),
        ("t5", "keras"),
        pytest.param(
            "qwen3", None, marks=[pytest.mark.slow, pytest.mark.skipif(not has_pytorch(), reason="no PyTorch")]
        ),
    ],
)
def test_a_family_matches_pytorch_on_a_padded_batch(name, route, tmp_path):
    export, inputs, hidden = export_family(name, tmp_path, route=route)
    real = inputs.get("attention_mask", np.ones(hidden.shape[:2])) > 0
    np.testing.assert_allclose(run(export, inputs)["last_hidden_state"][real], hidden[real], atol=2e-5)


def test_weights_are_variables_and_the_graph_is_plain(tmp_path):
    export, _, _ = export_family("qwen3", tmp_path)
    (graph,) = read_model(export).graphs
    assert len(entry_points(graph)[0].variables) == 2 + 2 * 11
    assert not {node.op for node in graph.nodes()} & {"GatherNd", "If", "StatelessIf", "Unpack"}


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_each_pooling_reads_its_tokens(pooling, tmp_path):
    export, inputs, hidden = export_family("qwen3", tmp_path, pooling)
    rows = [states[mask > 0] for states, mask in zip(hidden, inputs["attention_mask"], strict=True)]
    expected = [{"mean": row.mean(0), "cls": row[0], "last": row[-1]}[pooling] for row in rows]
    (actual,) = run(export, inputs).values()
    padded_on_the_right = slice(3 if pooling == "cls" else None)
    np.testing.assert_allclose(actual[padded_on_the_right], expected[padded_on_the_right], atol=2e-5)


def test_a_frozen_graph_has_only_the_exports_outputs(tmp_path):
    frozen = hub.export(unpack("onnx_qwen3", tmp_path), tmp_path / "frozen", hub.Variant(frozen=True, route="onnx"))
    (entry,) = entry_points(read_model(frozen).graphs[0])
    assert (set(entry.inputs), set(entry.outputs)) == ({"input_ids", "attention_mask"}, {"last_hidden_state"})
