"""Keeps tf-keras's `load_model` from rebuilding an edited model out of its original layers.

Keras runs a model's traced call only if it has no config to rebuild the model from. The config is in a metadata
file or, before TensorFlow 2.5, in the object graph.
"""

import json
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedUserObject
from tensorflow.python.keras.protobuf.saved_metadata_pb2 import SavedMetadata, SavedObject

from model_modifier.errors import RefusalError
from model_modifier.model import objects
from model_modifier.model.stored import KERAS_FILE, Graph, Model

_TRACED_CALL = "call_and_return_all_conditional_losses"


def metadata_without_config(metadata_file: Path, graph: Graph) -> bytes | None:
    """None for a model without traces: with no metadata, Keras refuses it and names `tf.saved_model.load`."""
    if not metadata_file.is_file() or not _has_traced_call(graph):
        return None
    try:
        metadata = SavedMetadata.FromString(metadata_file.read_bytes())
        for node in metadata.nodes:
            if node.node_id == 0:
                _forget_config(node)
    except (DecodeError, ValueError, TypeError) as error:
        raise RefusalError(f"{metadata_file} is damaged. Delete it, or export the model again.") from error
    return metadata.SerializeToString()


def forget_config_in_graph(graph: Graph) -> None:
    if graph.objects is None or not objects.is_keras(graph.objects.nodes[0]):
        return
    root = graph.objects.nodes[0].user_object
    if root.metadata and _has_traced_call(graph):
        try:
            _forget_config(root)
        except (ValueError, TypeError) as error:
            raise RefusalError("The model's Keras metadata is damaged. Export it again.") from error
    else:
        root.ClearField("metadata")


def prevent_rebuilding(graph: Graph) -> None:
    """For a graph file that will lie beside the original's metadata, and so beside its config.

    A functional model gains a last layer that is no layer. Keras then says that the model "could not be initialized",
    and other loaders ignore it.
    """
    if graph.objects is None:
        return
    nodes = graph.objects.nodes
    layers = [nodes[node_id] for name, node_id in objects.children(nodes[0]).items() if name.startswith("layer-")]
    if layers and all(map(objects.is_keras, layers)):
        nodes[0].children.add(local_name=f"layer-{len(layers)}", node_id=len(nodes))
        nodes.add(user_object={"identifier": "_generic_user_object", "version": {"producer": 1, "min_consumer": 1}})


def has_config_beside(model: Model) -> bool:
    """Keras rebuilds a model of a class that it knows from this file alone, whatever the graph file says."""
    return (model.graph_file.parent / KERAS_FILE).is_file()


def _has_traced_call(graph: Graph) -> bool:
    return graph.objects is not None and _TRACED_CALL in objects.children(graph.objects.nodes[0])


def _forget_config(model: SavedObject | SavedUserObject) -> None:
    model.metadata = json.dumps(json.loads(model.metadata) | {"config": None, "must_restore_from_config": False})
    model.identifier = "_tf_keras_model"  # A functional model cannot be made without its config.
