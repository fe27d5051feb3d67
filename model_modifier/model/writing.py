"""Writes an edited model: as a whole folder, as its graph file alone, or over the file that it was read from."""

import os
import shutil
from pathlib import Path

from google.protobuf import text_format
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from model_modifier.errors import RefusalError
from model_modifier.model.checkpoint import write_checkpoint
from model_modifier.model.contents import CHECKPOINT_FILE, carried_files
from model_modifier.model.destination import check_destination
from model_modifier.model.frozen import as_saved_model
from model_modifier.model.keras import add_loading_hook
from model_modifier.model.objects import is_keras
from model_modifier.model.staging import staged
from model_modifier.model.stored import FINGERPRINT_FILE, GRAPH_FILES, KERAS_FILE, Model, is_text, names_a_graph_file
from model_modifier.model.warm_up import WARM_UP_FILE, fitted_requests, write_records


def write_model(model: Model, out: str | os.PathLike[str], *, force: bool = False) -> None:
    """Writes a SavedModel folder or, if `out` ends in .pb or .pbtxt, the graph file alone."""
    out = Path(out)
    check_destination(model.path, out, force=force)
    if model.new_checkpoint is not None and names_a_graph_file(out):
        raise RefusalError(f"{out} would be the graph alone, but this model has variables of its own. Name a folder.")
    add_loading_hook(model.graphs[0])
    files = {} if names_a_graph_file(out) or model.is_frozen else _files_to_copy(model)
    with staged(out) as new:
        if names_a_graph_file(out):
            _write_proto(model.proto, new, as_text=is_text(out))
        else:
            _write_folder(model, files, new)


def write_in_place(model: Model) -> None:
    """Replaces the model's graph file, or the file that it links to."""
    with staged(model.graph_file) as new:
        _write_proto(model.proto, new, as_text=is_text(model.graph_file))
    if model.graph_file.name in GRAPH_FILES:
        model.graph_file.with_name(FINGERPRINT_FILE).unlink(missing_ok=True)


def _write_proto(proto: SavedModel | GraphDef, file: Path, *, as_text: bool = False) -> None:
    file.write_bytes(text_format.MessageToBytes(proto) if as_text else proto.SerializeToString(deterministic=True))


def _files_to_copy(model: Model) -> dict[str, Path]:
    files = carried_files(model.path)
    tree = model.graphs[0].objects
    if tree is None or not is_keras(tree.nodes[0]):
        files.pop(KERAS_FILE, None)  # It would describe layers that a compact model no longer has.
    if model.new_checkpoint is None:
        return files
    return {name: file for name, file in files.items() if not CHECKPOINT_FILE.fullmatch(name)}


def _write_folder(model: Model, files: dict[str, Path], folder: Path) -> None:
    folder.mkdir()
    _write_proto(as_saved_model(model.graphs[0]) if model.is_frozen else model.proto, folder / GRAPH_FILES[0])
    if model.new_checkpoint is not None:
        write_checkpoint(folder, model.new_checkpoint)
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name == WARM_UP_FILE and (requests := fitted_requests(file, model)):
            write_records(folder / name, requests)
        else:
            shutil.copy(file, folder / name)
