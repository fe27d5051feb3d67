"""What earlier releases wrote must go on working. Never change these files to make a test pass: see make.py."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from model_modifier.configure_bert_op import Changes, configure
from model_modifier.model import read_model
from model_modifier.op.node import bert_ops, description_of
from model_modifier.replace import replace
from model_modifier.settings import Settings
from tests.exporters.judge import TOLERANCE, InSession, Loaded, fused_runs

VERSIONS = sorted(Path(__file__).parent.glob("version_*"))
MODELS = [
    path for version in VERSIONS for path in sorted(version.iterdir()) if path.name.startswith(("fp", "bf", "int"))
]
# Against the original's fp32 answer, since each CPU rounds a reduced precision in its own way.
TOLERANCES = {"fp32": TOLERANCE, "bfloat16": 0.02, "int8": 0.03}


def assert_expected_answer(path, version, precision):
    expected = np.load(version / "expected.npz")
    runner = Loaded(path) if path.is_dir() else InSession(path)
    answer = runner({name: expected[name] for name in runner.specs})["result"]
    np.testing.assert_allclose(answer, expected["result"], rtol=0, atol=TOLERANCES[precision])


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_model_keeps_its_settings_and_its_answer(path):
    precision = path.stem.partition("_")[0]
    (description,) = configure(path)

    assert description.precisions == (precision,)
    assert (description.compact, description.calibrated) == ("compact" in path.name, "calibrated" in path.name)
    assert_expected_answer(path, path.parent, precision)


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_model_can_be_configured(path, tmp_path):
    out, precision = tmp_path / path.name, path.stem.partition("_")[0]
    (summary,) = configure(path, Changes(Settings(max_seq_len=8)), output=out)

    assert summary == dataclasses.replace(configure(path)[0], settings=summary.settings)
    assert summary.settings.max_seq_len == 8
    assert_expected_answer(out, path.parent, precision)


@pytest.mark.parametrize("name", ["fp32.pb", "fp32_functions", "fp32_session"])
@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_a_stored_model_can_be_made_int8_and_compact(name, version, tmp_path):
    configure(version / name, Changes(Settings(quantization=True), compact=True), output=tmp_path / name)
    assert_expected_answer(tmp_path / name, version, "int8")


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_a_calibration_file_of_any_version_fits_the_model_fused_anew(version, tmp_path):
    replace(version / "original.pb", tmp_path / "fused.pb")
    changes = Changes(Settings(quantization=True), quant_factors_path=version / "calibration.ranges")

    assert configure(tmp_path / "fused.pb", changes)[0].calibrated
    assert_expected_answer(tmp_path / "fused.pb", version, "int8")


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_a_stored_recipe_still_applies(version, tmp_path):
    replace(version / "original.pb", tmp_path / "fused.pb", recipe=version / "recipe.pb")

    assert fused_runs(tmp_path / "fused.pb") == [1]
    assert_expected_answer(tmp_path / "fused.pb", version, "fp32")


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_a_stored_calibration_file_still_builds_in(version, tmp_path):
    changes = Changes(Settings(quantization=True), quant_factors_path=version / "calibration.ranges")
    configure(version / "fp32.pb", changes, output=tmp_path / "calibrated.pb")
    (built,), (stored,) = (
        bert_ops(read_model(path)) for path in (tmp_path / "calibrated.pb", version / "int8_calibrated.pb")
    )

    assert description_of(built)["calibration"]["deviations"] == description_of(stored)["calibration"]["deviations"]
    assert_expected_answer(tmp_path / "calibrated.pb", version, "int8")
