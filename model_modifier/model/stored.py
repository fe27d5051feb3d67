"""A model as it is stored: its protos, which are edited in place, and the files that they came from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObjectGraph

from model_modifier.model.checkpoint import Checkpoint

# The names of a SavedModel's graph file, in the order in which TensorFlow tries them.
GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
FINGERPRINT_FILE = "fingerprint.pb"
KERAS_FILE = "keras_metadata.pb"
EXPORT_RECORD = "export.json"
SET_UP_COLLECTION = "saved_model_main_op"
"""Names the one node that a loader runs once it has restored the variables."""


@dataclass(frozen=True, eq=False)
class Graph:
    """One meta graph of a SavedModel, or a frozen graph."""

    graph_def: GraphDef
    meta_graph: MetaGraphDef | None
    checkpoint: Checkpoint
    for_training: bool = False

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(self.meta_graph.meta_info_def.tags) if self.meta_graph else ()

    @property
    def signatures(self) -> dict[str, SignatureDef]:
        """The signatures, without those that only name the loader's set-up ops."""
        stored = self.meta_graph.signature_def if self.meta_graph else {}
        return {name: stored[name] for name in sorted(stored) if not name.startswith("__saved_model_")}

    @property
    def objects(self) -> SavedObjectGraph | None:
        """The tree of Python objects, which only TensorFlow 2 saves."""
        return self.meta_graph.object_graph_def if self.meta_graph and self.meta_graph.object_graph_def.nodes else None

    def functions(self) -> dict[str, FunctionDef]:
        return {function.signature.name: function for function in self.graph_def.library.function}

    def top_level(self) -> dict[str, NodeDef]:
        return {node.name: node for node in self.graph_def.node}

    def nodes(self) -> Iterator[NodeDef]:
        """Every node, at the top level and in the library."""
        yield from self.graph_def.node
        for function in self.graph_def.library.function:
            yield from function.node_def


@dataclass(frozen=True, eq=False)
class Model:
    path: Path
    """The folder of a SavedModel, or the file if one was named."""
    graph_file: Path
    proto: SavedModel | GraphDef
    graphs: tuple[Graph, ...]
    new_checkpoint: Mapping[str, np.ndarray] | None = None
    """What to write in place of the stored variables, by key."""

    @property
    def is_frozen(self) -> bool:
        return isinstance(self.proto, GraphDef)


def graph_file_in(folder: Path) -> Path | None:
    return next((folder / name for name in GRAPH_FILES if (folder / name).is_file()), None)


def is_text(graph_file: Path) -> bool:
    return graph_file.suffix.lower() == ".pbtxt"


def names_a_graph_file(path: Path) -> bool:
    return path.suffix.lower() in (".pb", ".pbtxt")
