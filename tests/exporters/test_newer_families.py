"""Small models of the newer families, from their real exporters: each becomes one op, and keeps its answers."""

import numpy as np
import pytest

from model_modifier.export import exporter
from model_modifier.extract_pattern import extract_pattern
from model_modifier.match.recipe_pb2 import Recipe
from model_modifier.op import summary
from model_modifier.replace import replace
from tests.export.families import export_family
from tests.exporters.judge import (
    TOLERANCE,
    Loaded,
    assert_same_answers,
    batches,
    descriptions,
    fused_runs,
    rows_read,
    work_outside,
)
from tests.fixtures.archives import unpack

WINDOWS = {
    "deberta_v3": [None, None],
    "gemma3": [(5, 0), (None, 0)],
    "gemma3_bidirectional": [(3, 3), None],
    "modernbert": [None, (4, 4)],
    "qwen3": [(None, 0)],
    "roformer": [None],
    "t5": [None, None],
    "t5_gated": [None, None],
}
"""For each mask of a family, how far a query sees before and after itself."""
KERAS_HUB_WINDOWS = {
    "deberta_v3": [None, None],
    "gemma3": [(5, 0), (5, 0)],
    "gemma3_bidirectional": [(2, 3), None, (2, 3), None],
    "qwen3": [(None, 0), (None, 0)],
    "roformer_v2": [None],
    "t5": [None, None],
}


def windows_of(path):
    (description,) = descriptions(path)
    windows = [mask.get("window") for mask in description["masks"]]
    return [window and (window.get("before"), window.get("after")) for window in windows]


def fused(original, folder, **options):
    report = replace(original, folder / "fused", **options)
    assert [reason for function in report.functions for reason in function.left] == []
    return folder / "fused"


def assert_pools_like_pytorch(name, folder, pooling, route="onnx"):
    original, inputs, hidden = export_family(name, folder, pooling, route)
    result, mask = fused(original, folder), inputs["attention_mask"]
    expected = {
        "mean": (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdims=True),
        "last": hidden[np.arange(len(mask)), (mask * np.arange(mask.shape[1])).argmax(1)],
    }

    rows = "picked" if pooling == "last" else "unmasked"
    assert fused_runs(result) == [4 if name == "modernbert" else 2]
    assert work_outside(result) == set()
    assert [summary.rows_read(description) for description in descriptions(result)] == [rows]
    assert windows_of(result) == WINDOWS[name]
    np.testing.assert_allclose(Loaded(result)(inputs)["sentence_embedding"], expected[pooling], rtol=0, atol=TOLERANCE)
    assert_same_answers(Loaded(original), Loaded(result))


@pytest.mark.parametrize("name", WINDOWS)
def test_an_embedder_fuses_whole_and_matches_pytorch(name, tmp_path):
    assert_pools_like_pytorch(name, tmp_path, "last" if name == "qwen3" else "mean")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["roformer", "t5", "t5_gated"])
def test_so_does_its_keras_class(name, tmp_path):
    assert_pools_like_pytorch(name, tmp_path, "mean", "keras")


@pytest.mark.parametrize("name", ["dinov2", "modernbert", "deberta_v3", "gemma3"])
def test_hidden_states_match_pytorch(name, tmp_path):
    original, inputs, hidden = export_family(name, tmp_path)
    result = fused(original, tmp_path)
    is_token = inputs.get("attention_mask", np.ones(hidden.shape[:2])) == 1

    assert len(fused_runs(result)) == 1
    assert not work_outside(result) & {"Softmax", "BatchMatMulV2", "Rsqrt", "Erf"}
    actual = Loaded(result)(inputs)["last_hidden_state"]
    np.testing.assert_allclose(actual[is_token], hidden[is_token], rtol=0, atol=TOLERANCE)
    if name != "dinov2":
        assert_same_answers(Loaded(original), Loaded(result))


@pytest.mark.parametrize("name", KERAS_HUB_WINDOWS)
def test_keras_hub(name, tmp_path):
    original = unpack(f"keras_hub_{name}", tmp_path)
    result = fused(original, tmp_path)

    assert fused_runs(result) == [2]
    assert windows_of(result) == KERAS_HUB_WINDOWS[name]
    assert rows_read(result) == (set() if name == "roformer_v2" else {"num_row_masks"})
    assert bool(work_outside(result)) == (name == "deberta_v3")  # It projects its relative positions in each call.
    assert_same_answers(Loaded(original), Loaded(result), batches(length=24))


def test_keras_hub_s_dinov2(tmp_path):
    original = Loaded(path := unpack("keras_hub_dinov2", tmp_path))
    result = fused(path, tmp_path)
    inputs = dict.fromkeys(original.specs, np.random.default_rng(0).normal(size=(2, 16, 16, 3)))

    assert fused_runs(result) == [2]
    for name, expected in original(inputs).items():
        np.testing.assert_allclose(Loaded(result)(inputs)[name], expected, rtol=0, atol=TOLERANCE)


def test_an_extracted_pattern_fuses_its_model(tmp_path):
    original, _, _ = export_family("gemma3", tmp_path, "mean")
    recipe = Recipe(format_version=1, pattern=extract_pattern(original), target={"op": "BertOp"})

    assert fused_runs(fused(original, tmp_path, recipe=recipe)) == [2]


@pytest.mark.parametrize("name", ["modernbert", "deberta_v3", "gemma3"])
def test_compact_int8_stays_close(name, tmp_path):
    original, inputs, _ = export_family(name, tmp_path, "mean")
    result = fused(original, tmp_path, quantization=True, compact=True)
    expected, actual = (Loaded(path)(inputs)["sentence_embedding"] for path in (original, result))

    cosines = (expected * actual).sum(1) / np.linalg.norm(expected, axis=1) / np.linalg.norm(actual, axis=1)
    assert cosines.min() > 0.99


@pytest.mark.slow
def test_the_exporter_passes_over_a_keras_graph_that_does_not_fuse(tmp_path, monkeypatch):
    """The committed trace stands in for PyTorch."""
    monkeypatch.setattr(exporter, "has_pytorch", lambda: True)
    monkeypatch.setitem(exporter._ROUTES, "pytorch", exporter.export_from_onnx)

    assert_pools_like_pytorch("deberta_v3", tmp_path, "mean", route=None)
