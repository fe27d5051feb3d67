"""Makes a model record the statistics of its activations, and builds them into it. The file is in docs/op.md."""

import hashlib
import logging
import os
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.errors import RefusalError
from model_modifier.model import Checkpoint, Model, Variable
from model_modifier.model.op_defs import attribute
from model_modifier.model.sources import input_sources
from model_modifier.settings import OP, bert_ops, is_compact

FORMAT_VERSION = 1
_RECORDING = ("calibrate", "quant_factors_path", "calibration_key")
_BUILT_IN = ("channel_means", "channel_deviations")
_SIZES = ("num_layers", "hidden_size", "num_heads", "head_size", "intermediate_size")

log = logging.getLogger(__name__)


def recording_into(node: NodeDef) -> Path | None:
    return Path(os.fsdecode(attribute(node, "quant_factors_path").s)) if attribute(node, "calibrate").b else None


def is_built_in(node: NodeDef) -> bool:
    return bool(attribute(node, "channel_means").list.f)


def start_recording(model: Model, file: Path) -> None:
    """A file that already holds statistics of this model is added to."""
    keyed = _keyed_nodes(model)
    if not file.parent.is_dir():
        raise RefusalError(f"Cannot record into {file}: its folder does not exist. Make it, or choose another path.")
    if file.exists() and file.stat().st_size:
        _read(file, model, {key for key, _ in keyed})
    for key, node in keyed:
        node.attr["calibrate"].b = True
        node.attr["quant_factors_path"].s = os.fsencode(file.absolute())
        node.attr["calibration_key"].s = key.encode()


def stop_recording(model: Model) -> None:
    _remove(model, _RECORDING)


def forget(model: Model) -> None:
    _remove(model, (*_RECORDING, *_BUILT_IN))


def build_in(model: Model, file: Path) -> None:
    """Copies the statistics into the model, which then no longer needs the file."""
    keyed = _keyed_nodes(model)
    if not file.is_file():
        raise RefusalError(f"{file} does not exist. Switch calibration on with -c -p FILE, and run the model on text.")
    features = _read(file, model, {key for key, _ in keyed})
    recorded = [(key, node) for key, node in keyed if f"{key}/count" in features]
    if not any(any(features[f"{key}/count"].int64_list.value) for key, _ in recorded):
        raise RefusalError(f"{file} has recorded nothing yet. Run the model on typical text while it calibrates.")
    for key, node in recorded:
        means, deviations = _statistics(features, key, node, file)
        node.attr["channel_means"].list.f[:] = means.tolist()
        node.attr["channel_deviations"].list.f[:] = deviations.tolist()
    if missing := len(keyed) - len(recorded):
        log.warning("%d of %d ops did not run while %s was recorded, and stay as they were.", missing, len(keyed), file)


def _remove(model: Model, names: tuple[str, ...]) -> None:
    for node in bert_ops(model):
        for name in set(names) & set(node.attr):
            del node.attr[name]


def _read(file: Path, model: Model, keys: set[str]) -> dict[str, tf.train.Feature]:
    try:
        features = dict(tf.train.Features.FromString(file.read_bytes()).feature)
    except DecodeError:
        features = {}
    version = list(features.pop("format_version", tf.train.Feature()).int64_list.value)
    if len(version) != 1:
        raise RefusalError(f"{file} is not a calibration file, or is cut short. Record a new one with -c -p FILE.")
    if version != [FORMAT_VERSION]:
        raise RefusalError(
            f"{file} has format version {version[0]}, and this release reads version {FORMAT_VERSION}. "
            "Upgrade model-modifier, or record a new file."
        )
    if {name.rpartition("/")[0] for name in features} - keys:
        raise RefusalError(f"{file} was recorded with another model than {model.path}. Record a file for this one.")
    return features


def _statistics(features: dict[str, tf.train.Feature], key: str, node: NodeDef, file: Path) -> list[np.ndarray]:
    """The mean and deviation of each channel of each layer."""
    layers, hidden, heads, head_size, intermediate = (attribute(node, name).i for name in _SIZES)
    counts = np.array(features[f"{key}/count"].int64_list.value)
    means, deviations = (
        np.array(features.get(f"{key}/{name}", tf.train.Feature()).float_list.value, np.float32)
        for name in ("mean", "deviation")
    )
    sizes = {layers * (2 * hidden + heads * head_size + intermediate), counts.size, means.size, deviations.size}
    if len(sizes) > 1 or not np.isfinite([means, deviations]).all() or (deviations < 0).any():
        raise RefusalError(f"{file} is damaged, or the model gave NaN as it was recorded. Delete it and record again.")
    return [np.where(counts > 0, values, unseen) for values, unseen in ((means, 0), (deviations, 1))]


def _keyed_nodes(model: Model) -> list[tuple[str, NodeDef]]:
    """Each BertOp with a hash of its weights, which is the same in every signature and in no other model."""
    nodes = bert_ops(model)
    if any(is_compact(node) for node in nodes):
        raise RefusalError(
            f"{model.path} is compact, and no longer holds the fp32 weights that calibration needs. "
            "Calibrate the full model, then make it compact with `configure_bert_op --compact -o OUT`."
        )

    @cache
    def stored_hash(checkpoint: Checkpoint, variable: Variable) -> bytes:
        return _hash(checkpoint.value(variable))

    hashes: dict[int, set[bytes]] = defaultdict(set)
    for graph in model.graphs:
        for node, sources in input_sources(graph, OP):
            for source in sources[-len(attribute(node, "weight_types").list.type) :]:
                if isinstance(source, Variable):
                    hashes[id(node)].add(stored_hash(graph.checkpoint, source))
                elif source is not None:
                    hashes[id(node)].add(_hash(tf.make_ndarray(source)))

    def key(node: NodeDef) -> str:
        sizes = np.array([attribute(node, name).i for name in _SIZES], "<i8")
        return hashlib.sha256(b"".join([_hash(sizes), *sorted(hashes[id(node)])])).hexdigest()[:16]

    return [(key(node), node) for node in nodes]


def _hash(values: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(values).data).digest()
