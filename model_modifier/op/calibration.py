"""Makes a model record the statistics of its activations, and builds them into it. The file is in docs/op.md."""

import base64
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from model_modifier.errors import RefusalError
from model_modifier.op import format_1
from model_modifier.op.library import native
from model_modifier.op.node import Description, as_text
from model_modifier.op.weights import Weights

FORMAT_VERSION = 2

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Calibrated:
    """One op's description, which the functions here edit."""

    description: Description
    read_weights: Callable[[], Weights] | None
    """None if some of them are not stored."""

    @property
    def state(self) -> dict[str, str]:
        return dict(self.description.get("calibration", {}))

    @state.setter
    def state(self, state: dict[str, str]) -> None:
        rest = {name: part for name, part in self.description.items() if name != "calibration"}
        self.description = rest | ({"calibration": state} if state else {})

    @cached_property
    def fingerprint(self) -> str:
        """The same in every signature, and in no model with other weights."""
        assert self.read_weights
        with native() as module:
            return str(module.fingerprint(as_text(self.description), self.read_weights()))

    def key_among(self, keys: set[str]) -> str | None:
        """Under which of a file's keys this op was recorded."""
        if self.read_weights is None or not keys:
            return None
        if self.fingerprint in keys:
            return self.fingerprint
        key = format_1.calibration_key(self.description, self.read_weights())
        return key if key in keys else None


def recording_into(ops: Sequence[Calibrated]) -> Path | None:
    return next((Path(op.state["record_into"]) for op in ops if "record_into" in op.state), None)


def start_recording(ops: Sequence[Calibrated], file: Path) -> None:
    """A file that already holds statistics of this model is added to."""
    _need_fp32_weights(ops)
    if not file.parent.is_dir():
        raise RefusalError(f"Cannot record into {file}: its folder does not exist. Make it, or choose another path.")
    if file.exists() and file.stat().st_size:
        _read(file, ops)
    for op in ops:
        op.state |= {"record_into": str(file.absolute())}


def stop_recording(ops: Sequence[Calibrated]) -> None:
    for op in ops:
        op.state = {name: value for name, value in op.state.items() if name not in ("record_into", "key")}


def forget(ops: Sequence[Calibrated]) -> None:
    for op in ops:
        op.state = {}


def as_it_runs(op: Calibrated) -> Description:
    """The op ignores statistics that were recorded with other weights than it has."""
    can_tell = op.read_weights and "fingerprint" in op.state and not op.description.get("compact")
    if not can_tell or op.state["fingerprint"] == op.fingerprint:
        return op.description
    log.warning("The weights have changed since the model was calibrated, so it runs uncalibrated.")
    return op.description | {"calibration": {name: value for name, value in op.state.items() if name == "record_into"}}


def build_in(ops: Sequence[Calibrated], file: Path) -> None:
    """Copies the statistics into the model, which then no longer needs the file."""
    _need_fp32_weights(ops)
    if not file.is_file():
        raise RefusalError(f"{file} does not exist. Switch calibration on with -c -p FILE, and run the model on text.")
    features, recorded = _read(file, ops)
    if not any(any(features[f"{key}/count"].int64_list.value) for key in recorded.values()):
        raise RefusalError(f"{file} has recorded nothing yet. Run the model on typical text while it calibrates.")
    for op, key in recorded.items():
        means, deviations = map(_encoded, _statistics(features, key, op.description, file))
        op.state |= {"means": means, "deviations": deviations, "fingerprint": op.fingerprint}
    if missing := len(ops) - len(recorded):
        log.warning("%d of %d ops did not run while %s was recorded, and stay as they were.", missing, len(ops), file)


def _need_fp32_weights(ops: Sequence[Calibrated]) -> None:
    if any(op.description.get("compact") for op in ops):
        raise RefusalError(
            "This model is compact, and no longer holds the fp32 weights that calibration needs. "
            "Calibrate the full model, then make it compact with `configure_bert_op --compact -o OUT`."
        )
    if any(op.read_weights is None for op in ops):
        raise RefusalError("This model cannot be calibrated: some of its weights are not stored, but given as it runs.")


def _read(file: Path, ops: Sequence[Calibrated]) -> tuple[dict[str, tf.train.Feature], dict[Calibrated, str]]:
    """The file's features, and the key of each op that it has recorded."""
    try:
        features = dict(tf.train.Features.FromString(file.read_bytes()).feature)
    except DecodeError:
        features = {}
    version = list(features.pop("format_version", tf.train.Feature()).int64_list.value)
    if len(version) != 1:
        raise RefusalError(f"{file} is not a calibration file, or is cut short. Record a new one with -c -p FILE.")
    if not 1 <= version[0] <= FORMAT_VERSION:
        raise RefusalError(
            f"{file} has format version {version[0]}, and this release reads up to version {FORMAT_VERSION}. "
            "Upgrade model-modifier, or record a new file."
        )
    keys = {name.removesuffix("/count") for name in features if name.endswith("/count")}
    recorded = {op: key for op in ops if (key := op.key_among(keys))}
    if features and not recorded:
        raise RefusalError(f"{file} was recorded with another model, or other weights. Record a file for this one.")
    return features, recorded


def _statistics(features: dict[str, tf.train.Feature], key: str, description: Description, file: Path) -> list:
    """The mean and deviation of each channel of each layer."""
    counts = np.array(features[f"{key}/count"].int64_list.value)
    means, deviations = (
        np.array(features.get(f"{key}/{name}", tf.train.Feature()).float_list.value, np.float32)
        for name in ("mean", "deviation")
    )
    with native() as module:
        sizes = {module.channel_count(as_text(description)), counts.size, means.size, deviations.size}
    if len(sizes) > 1 or not np.isfinite([means, deviations]).all() or (deviations < 0).any():
        raise RefusalError(f"{file} is damaged, or the model gave NaN as it was recorded. Delete it and record again.")
    return [np.where(counts > 0, values, unseen) for values, unseen in ((means, 0), (deviations, 1))]


def _encoded(values: np.ndarray) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()
