"""Writes a tiny stored model of each kind into a new folder: `python -m tests.formats.make tests/formats/version_2`.

Run it when a format's version rises. Older folders are never written again, since they stand for users' files.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from model_modifier.bert.recipe import bert_recipe
from model_modifier.configure_bert_op import Changes, configure
from model_modifier.replace import replace
from model_modifier.settings import Settings
from tests.exporters.judge import InSession, feed, masks
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.saving import save_frozen, save_module, save_session


def make(folder, scratch):
    folder.mkdir()
    encoder = Encoder(Spelling(head="masked mean", projections="split", layers=1))
    original = save_frozen(encoder, scratch).read_bytes()
    (folder / "original.pb").write_bytes(original)
    (folder / "recipe.pb").write_bytes(bert_recipe().SerializeToString())
    runner = InSession(folder / "original.pb")
    inputs = feed(runner.specs, masks(8)["right padding"])
    np.savez(folder / "expected.npz", **inputs, **runner(inputs))

    replace(save_module(encoder, scratch), folder / "fp32_functions")
    replace(save_session(encoder, scratch), folder / "fp32_session")
    replace(folder / "original.pb", folder / "fp32.pb")
    for name, settings in (("bfloat16", Settings(bfloat16=True)), ("int8", Settings(quantization=True))):
        configure(folder / "fp32.pb", Changes(settings), output=folder / f"{name}.pb")
        configure(folder / "fp32_functions", Changes(settings, compact=True), output=folder / f"{name}_compact")
    configure(folder / "fp32.pb", Changes(compact=True), output=folder / "fp32_compact.pb")

    ranges = folder / "calibration.ranges"
    configure(
        folder / "int8.pb", Changes(calibrate=True, quant_factors_path=ranges), output=folder / "int8_calibrated.pb"
    )
    InSession(folder / "int8_calibrated.pb")(inputs)
    configure(folder / "int8_calibrated.pb", Changes(calibrate=False))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(sys.argv[1]), Path(scratch))
