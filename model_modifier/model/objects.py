"""TensorFlow 2's object graph: the functions that a loaded model offers, and the variables that they capture."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObject, SavedObjectGraph
from tensorflow.core.protobuf.struct_pb2 import StructuredValue

from model_modifier.model.checkpoint import Checkpoint, Variable


@dataclass(frozen=True)
class Place:
    """An object and the shortest chain of attributes that leads to it."""

    node_id: int
    path: tuple[str, ...]
    keras_depth: int
    """How many Keras layers or models lie on that chain."""


def walk(objects: SavedObjectGraph) -> Iterator[Place]:
    """Every object once, nearest to the root first."""
    pending = deque([Place(0, (), int(is_keras(objects.nodes[0])))])
    seen = {0}
    while pending:
        place = pending.popleft()
        yield place
        for child in objects.nodes[place.node_id].children:
            if child.node_id not in seen:
                seen.add(child.node_id)
                depth = place.keras_depth + is_keras(objects.nodes[child.node_id])
                pending.append(Place(child.node_id, (*place.path, child.local_name), depth))


def is_keras(saved: SavedObject) -> bool:
    return saved.user_object.identifier.startswith("_tf_keras")


def children(saved: SavedObject) -> dict[str, int]:
    return {child.local_name: child.node_id for child in saved.children}


def signature_objects(objects: SavedObjectGraph) -> dict[str, SavedObject]:
    """What `loaded.signatures` holds."""
    holder = children(objects.nodes[0]).get("signatures")
    found = children(objects.nodes[holder]) if holder else {}
    return {name: objects.nodes[node_id] for name, node_id in sorted(found.items())}


def traces(saved: SavedObject) -> list[str]:
    """The library functions behind an object, if it is a function."""
    if saved.HasField("bare_concrete_function"):
        return [saved.bare_concrete_function.concrete_function_name]
    return list(saved.function.concrete_functions)


def traced_for_training(saved: SavedObject, arguments: StructuredValue) -> bool:
    """Whether `arguments`, the (args, kwargs) of one of the function's traces, say `training=True`."""
    if not arguments.HasField("tuple_value"):
        return False  # A function that was cut out of a TensorFlow 1 graph states no arguments.
    spec = (saved.function if saved.HasField("function") else saved.bare_concrete_function).function_spec
    fields = {field.key: field.value for field in spec.fullargspec.named_tuple_value.values}
    names = [name.string_value for name in fields["args"].list_value.values] if "args" in fields else []
    args, kwargs = arguments.tuple_value.values
    given = dict(zip(names[spec.is_method :], args.tuple_value.values or args.list_value.values, strict=False))
    given |= kwargs.dict_value.fields
    return "training" in given and given["training"].bool_value


def object_variables(objects: SavedObjectGraph, checkpoint: Checkpoint) -> dict[int, Variable]:
    """The variables by object number. As in `tf.saved_model.load`, attribute names lead to their checkpoint keys."""
    found = {node_id: saved.variable for node_id, saved in enumerate(objects.nodes) if saved.HasField("variable")}
    counterparts = _counterparts(objects, checkpoint) if found else {}
    for place in walk(objects):
        if place.node_id in found and place.node_id not in counterparts:
            raise checkpoint.mismatch(f"it has no value for {'.'.join(place.path)}")

    def key(node_id: int) -> str | None:
        attributes = checkpoint.objects.nodes[counterparts[node_id]].attributes if node_id in counterparts else ()
        return next((stored.checkpoint_key for stored in attributes if stored.name == "VARIABLE_VALUE"), None)

    return {
        node_id: Variable(saved.name, saved.dtype, tuple(dim.size for dim in saved.shape.dim), key=key(node_id))
        for node_id, saved in found.items()
    }


def _counterparts(objects: SavedObjectGraph, checkpoint: Checkpoint) -> dict[int, int]:
    """For each object of the model, the checkpoint's object that the same attribute names lead to."""
    counterparts = {0: 0}
    pending = deque([0])
    while pending:
        node_id = pending.popleft()
        stored = children(checkpoint.objects.nodes[counterparts[node_id]])
        for name, child_id in children(objects.nodes[node_id]).items():
            if name in stored and child_id not in counterparts:
                counterparts[child_id] = stored[name]
                pending.append(child_id)
    return counterparts
