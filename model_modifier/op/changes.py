"""Changes the settings and the calibration of a fused model, in memory."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from model_modifier.errors import RefusalError
from model_modifier.model import Model
from model_modifier.op import calibration
from model_modifier.op.calibration import Calibrated
from model_modifier.op.node import Description, description_of, precisions, store
from model_modifier.op.precision import PrecisionCheck
from model_modifier.op.settings import DEFAULTS, Settings
from model_modifier.op.weights import stored_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Changes:
    settings: Settings = field(default_factory=Settings)
    reset: bool = False
    """Go back to the defaults first."""
    calibrate: bool | None = None
    quant_factors_path: Path | None = None
    """The file to record into while calibrating, and otherwise the file to build into the model."""
    compact: bool = False


def apply_changes(model: Model, changes: Changes) -> list[Description]:
    """All but `compact`, which makes another model. A new precision is judged as `replace` judges it.

    Returns each op's description as it will run.
    """
    nodes, weights = zip(*stored_weights(model), strict=True)
    before = [description_of(node) for node in nodes]
    settings = changes.settings.over(DEFAULTS) if changes.reset else changes.settings
    ops = [Calibrated(settings.applied_to(old), own) for old, own in zip(before, weights, strict=True)]
    _calibrate(ops, changes)
    check, notes = PrecisionCheck(), []
    for node, old, op in zip(nodes, before, ops, strict=True):
        new = op.description
        is_changed = (precisions(new), new.get("calibration")) != (precisions(old), old.get("calibration"))
        if is_changed and op.read_weights and not new.get("compact"):
            verdict = check.judge(new, op.read_weights())
            if verdict:
                new = verdict.settings.applied_to(new)
                notes.append(verdict.note)
        store(new, node)
        op.description = new
    for note in dict.fromkeys(filter(None, notes)):
        log.warning(note)
    return [calibration.as_it_runs(op) for op in ops]


def _calibrate(ops: Sequence[Calibrated], changes: Changes) -> None:
    if changes.reset:
        calibration.forget(ops)
    recording = calibration.recording_into(ops)
    file = changes.quant_factors_path or recording
    if changes.calibrate or (recording and changes.calibrate is None and changes.quant_factors_path):
        if file is None:
            raise RefusalError("Calibration needs a file to record into. Name one with -p FILE.")
        calibration.start_recording(ops, file)
    elif changes.calibrate is False or changes.quant_factors_path:
        if file and (changes.quant_factors_path or file.exists()):
            calibration.build_in(ops, file)
        calibration.stop_recording(ops)
