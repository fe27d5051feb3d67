"""Keeps tf-keras's `load_model` from rebuilding an edited model out of its original layers."""

import json
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorflow.python.keras.protobuf.saved_metadata_pb2 import SavedMetadata

from model_modifier.errors import RefusalError
from model_modifier.model import objects
from model_modifier.model.stored import Graph

_TRACED_CALL = "call_and_return_all_conditional_losses"


def metadata_without_config(metadata_file: Path, graph: Graph) -> bytes | None:
    """Keras runs a model's traced call only if it has no config to rebuild it from, so the config is taken out.

    None if the model was saved without traces: with no metadata file, Keras refuses it and names `tf.saved_model.load`.
    """
    if graph.objects is None or _TRACED_CALL not in objects.children(graph.objects.nodes[0]):
        return None
    try:
        metadata = SavedMetadata.FromString(metadata_file.read_bytes())
        for node in metadata.nodes:
            if node.node_id == 0:
                described = json.loads(node.metadata) | {"config": None, "must_restore_from_config": False}
                node.metadata = json.dumps(described)
                node.identifier = "_tf_keras_model"  # A functional model cannot be made without its config.
    except (DecodeError, ValueError, TypeError) as error:
        raise RefusalError(f"{metadata_file} is damaged. Delete it, or export the model again.") from error
    return metadata.SerializeToString()


def prevent_rebuilding(graph: Graph) -> None:
    """For a graph file that will lie beside the original's metadata, and so beside its config.

    A functional model gains a last layer that is no layer. Keras then says that the model "could not be initialized",
    and other loaders ignore it.
    """
    if graph.objects is None:
        return
    root = graph.objects.nodes[0]
    attributes = objects.children(root)
    layers = [node_id for name, node_id in attributes.items() if name.startswith("layer-")]
    if layers and "keras_api" in attributes and attributes["keras_api"] not in layers:
        root.children.add(local_name=f"layer-{len(layers)}", node_id=attributes["keras_api"])
