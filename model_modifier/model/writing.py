"""Writes an edited model: as a whole folder, as its graph file alone, or over the file that it was read from."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from google.protobuf import text_format
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from model_modifier.errors import RefusalError
from model_modifier.model.checkpoint import write_checkpoint
from model_modifier.model.destination import check_destination, real_path
from model_modifier.model.frozen import as_saved_model
from model_modifier.model.keras import forget_config_in_graph, metadata_without_config, prevent_rebuilding
from model_modifier.model.staging import staged
from model_modifier.model.stored import FINGERPRINT_FILE, GRAPH_FILES, KERAS_FILE, Model, is_text, names_a_graph_file


def write_model(model: Model, out: str | os.PathLike[str], *, force: bool = False) -> None:
    """Writes a SavedModel folder or, if `out` ends in .pb or .pbtxt, the graph file alone."""
    out = Path(out)
    check_destination(model.path, out, force=force)
    if model.new_checkpoint is not None and names_a_graph_file(out):
        raise RefusalError(f"{out} would be the graph alone, but this model has variables of its own. Name a folder.")
    forget_config_in_graph(model.graphs[0])
    with staged(out) as new:
        if names_a_graph_file(out):
            prevent_rebuilding(model.graphs[0])
            _write_proto(model.proto, new, as_text=is_text(out))
        else:
            _write_folder(model, new)


def write_in_place(model: Model) -> None:
    """Replaces the model's graph file, or the file that it links to."""
    with staged(model.graph_file) as new:
        _write_proto(model.proto, new, as_text=is_text(model.graph_file))
    if model.graph_file.name in GRAPH_FILES:
        model.graph_file.with_name(FINGERPRINT_FILE).unlink(missing_ok=True)


def _write_proto(proto: SavedModel | GraphDef, file: Path, *, as_text: bool = False) -> None:
    file.write_bytes(text_format.MessageToBytes(proto) if as_text else proto.SerializeToString(deterministic=True))


def _write_folder(model: Model, folder: Path) -> None:
    folder.mkdir()
    if model.is_frozen:
        _write_proto(as_saved_model(model.graphs[0]), folder / GRAPH_FILES[0])
        return
    _write_proto(model.proto, folder / GRAPH_FILES[0])
    source = model.graph_file.parent
    if model.path.is_dir():
        # The fingerprint is a hash of the old graph, and TensorFlow loads a model without one.
        left_out = {*GRAPH_FILES, FINGERPRINT_FILE, KERAS_FILE}
        entries = [entry for entry in source.iterdir() if entry.name not in left_out]
    else:
        entries = [*source.glob("variables"), *source.glob("assets*")]
    if model.new_checkpoint is not None:
        write_checkpoint(folder, model.new_checkpoint)
        entries = [entry for entry in entries if entry.name != "variables"]
    for entry in entries:
        _copy(entry, folder / entry.name, above={real_path(source)})
    if metadata := metadata_without_config(source / KERAS_FILE, model.graphs[0]):
        (folder / KERAS_FILE).write_bytes(metadata)


def _copy(source: Path, target: Path, above: Collection[Path]) -> None:
    """Copies what links point to, so that the new model stands alone. Folders come out writable."""
    if not source.is_dir():
        shutil.copy(source, target)
        return
    if any(folder.is_relative_to(real_path(source)) for folder in (*above, target)):
        raise RefusalError(f"{source} links to a folder that holds it, so it cannot be copied. Remove the link.")
    target.mkdir()
    for entry in source.iterdir():
        _copy(entry, target / entry.name, {*above, real_path(source)})
