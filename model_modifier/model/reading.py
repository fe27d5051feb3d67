"""Reads a SavedModel or a frozen graph, and says what to do with anything else."""

import os
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from model_modifier.errors import RefusalError
from model_modifier.model.checkpoint import Checkpoint
from model_modifier.model.paths import dangling_link
from model_modifier.model.stored import GRAPH_FILES, Graph, Model, graph_file_in, is_text

MAX_GRAPH_BYTES = 2**31 - 1  # Protobuf's own limit.

_HUB_ADVICE = "holds Hugging Face weights. Export a SavedModel with `model-modifier export FOLDER -o DIR`"
_KERAS_ADVICE = "holds a Keras model. Export a SavedModel with `keras.models.load_model(FILE).export(DIR)`"
_CHECKPOINT_ADVICE = (
    "holds a checkpoint, which has weights but no signatures. "
    "Build the model, restore the checkpoint, and export it with `tf.saved_model.save`"
)
_OTHER_FORMATS = {
    "standalone.json": "is a standalone folder, whose settings are fixed. Name the model that it was made from",
    "*.safetensors": _HUB_ADVICE,
    "pytorch_model*.bin": _HUB_ADVICE,
    "tf_model.h5": _HUB_ADVICE,
    "*.keras": _KERAS_ADVICE,
    "*.h5": _KERAS_ADVICE,
    "*.hdf5": _KERAS_ADVICE,
    "*.index": _CHECKPOINT_ADVICE,
    "*.meta": _CHECKPOINT_ADVICE,
    "*.data-*-of-*": _CHECKPOINT_ADVICE,
    "checkpoint": _CHECKPOINT_ADVICE,
    "*.onnx": "holds an ONNX model. Export a SavedModel with `model-modifier export FILE -o DIR`",
    "*.tflite": "holds a TensorFlow Lite model. Use the SavedModel that it was converted from",
}


def read_model(path: str | os.PathLike[str]) -> Model:
    """Reads a SavedModel folder, a frozen graph, or a SavedModel's graph file. Variables are not read yet."""
    path = Path(path)
    graph_file = _find_graph_file(path)
    if graph_file.name in GRAPH_FILES:
        path = graph_file.parent
    proto = _parse(graph_file)
    checkpoint = Checkpoint(graph_file)
    if isinstance(proto, GraphDef):
        return Model(graph_file, graph_file, proto, (Graph(proto, None, checkpoint),))
    tag_sets = [meta_graph.meta_info_def.tags for meta_graph in proto.meta_graphs]
    trains = ["train" in tags and "serve" not in tags for tags in tag_sets]
    # Some exporters tag their only meta graph `train`, and serve from it.
    graphs = tuple(
        Graph(meta_graph.graph_def, meta_graph, checkpoint, for_training=tagged and not all(trains))
        for meta_graph, tagged in zip(proto.meta_graphs, trains, strict=True)
    )
    return Model(path, graph_file, proto, graphs)


def _find_graph_file(path: Path) -> Path:
    if path.is_dir():
        if graph_file := graph_file_in(path):
            return graph_file
        raise RefusalError(f"{path} is not a SavedModel: it {_describe_folder(path)}.")
    if path.is_file():
        if advice := _other_format([path]):
            raise RefusalError(f"{path} is not a SavedModel or a frozen graph: it {advice}.")
        return path
    if Path(f"{path}.index").is_file():
        raise RefusalError(f"{path} is not a SavedModel: it {_CHECKPOINT_ADVICE}.")
    if path.is_symlink():
        raise dangling_link(path)
    raise RefusalError(f"{path}: no such file or folder. Name a SavedModel folder or a frozen .pb file.")


def _describe_folder(folder: Path) -> str:
    entries = sorted(folder.iterdir())
    if link := next((entry for entry in entries if entry.name in GRAPH_FILES and entry.is_symlink()), None):
        return f"has a link {link.name} to {link.readlink()}, which does not exist. Make the link again"
    if versions := [str(entry) for entry in entries if entry.is_dir() and graph_file_in(entry)]:
        return f"is the parent of one. Name one of these: {', '.join(versions)}"
    if graphs := [str(entry) for entry in entries if entry.suffix == ".pb" and not (folder / "variables").exists()]:
        return f"has no {GRAPH_FILES[0]}. For a frozen graph, name the file: {', '.join(graphs)}"
    return _other_format(entries) or f"has no {GRAPH_FILES[0]}. Name the folder that `tf.saved_model.save` wrote"


def _other_format(files: list[Path]) -> str | None:
    found = (advice for pattern, advice in _OTHER_FORMATS.items() if any(file.match(pattern) for file in files))
    return next(found, None)


def _parse(graph_file: Path) -> SavedModel | GraphDef:
    if graph_file.stat().st_size > MAX_GRAPH_BYTES:
        raise RefusalError(f"{graph_file} is larger than the 2 GB that a graph can be. Export a SavedModel instead.")
    content = graph_file.read_bytes()
    cause = "it holds no graph" if content else "it is empty"
    for proto in (GraphDef(), SavedModel()):
        try:
            if is_text(graph_file):
                text_format.Parse(content.decode("utf-8-sig"), proto)
            else:
                proto.ParseFromString(content)
        except (DecodeError, text_format.ParseError, UnicodeDecodeError, RecursionError):
            cause = "it is cut short, damaged or another kind of file"
        else:
            if _has_nodes(proto):
                return proto
    raise RefusalError(f"{graph_file} is not a SavedModel or a frozen graph: {cause}. Copy or export the model again.")


def _has_nodes(proto: SavedModel | GraphDef) -> bool:
    graph_defs = [proto] if isinstance(proto, GraphDef) else [meta_graph.graph_def for meta_graph in proto.meta_graphs]
    return any(node.op for graph_def in graph_defs for node in graph_def.node)
