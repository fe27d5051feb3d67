"""The values of tensors that depend on nothing but a model's variables and constants."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph.body import Node, Tensor, reachable
from model_modifier.model import Checkpoint, Variable

# These only hand a value on: a read of a variable, and the way into TensorFlow 1's conditionals and loops.
_PASSING = frozenset({"Identity", "ReadVariableOp", "Switch", "RefSwitch", "Enter", "RefEnter"})


def is_stored(tensor: Tensor) -> bool:
    return all(_is_leaf(node) or node.is_pure for node in _behind([tensor]))


def variables_behind(tensors: Iterable[Tensor]) -> set[Variable]:
    return {node.variable for node in _behind(tensors) if node.variable}


def origin(tensor: Tensor) -> Tensor:
    """Looks through the nodes that only hand a value on."""
    while (node := tensor.node).op in _PASSING and node.inputs and not node.is_fed and node.constant is None:
        if node.op.endswith("Enter") and not node.attr("is_constant").b:
            break
        tensor = node.inputs[0]
    return tensor


class StoredValues:
    """Gives the same array each time, to every function that reads the same variable."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._arrays: dict[Hashable, np.ndarray] = {}

    def of(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        """Each tensor must pass `is_stored`. A variable's handle stands for its value."""
        origins = [origin(tensor) for tensor in tensors]
        computed = [tensor for tensor in origins if not _is_leaf(tensor.node) and tensor not in self._arrays]
        if computed:
            feeds = {node.output: self._leaf(node) for node in _behind(computed) if _is_leaf(node)}
            self._arrays.update(zip(computed, evaluate(computed, feeds), strict=True))
        return [self._leaf(tensor.node) if _is_leaf(tensor.node) else self._arrays[tensor] for tensor in origins]

    def _leaf(self, node: Node) -> np.ndarray:
        key = node.variable or node
        if key not in self._arrays:
            variable = node.variable
            self._arrays[key] = self._checkpoint.value(variable) if variable else tf.make_ndarray(node.constant)
        return self._arrays[key]


def evaluate(tensors: Sequence[Tensor], feeds: Mapping[Tensor, np.ndarray]) -> list[np.ndarray]:
    """Runs the pure nodes between `feeds` and `tensors`. The feeds may have any shape.

    The graph optimiser is on, as it is for the model's users: it may round otherwise, as when it turns a division into
    a product.
    """
    graph = GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
    names: dict[Node, str] = {}
    fed = {tensor.node: array for tensor, array in feeds.items()}

    def name(tensor: Tensor) -> str:
        while tensor.node not in fed and tensor.node.op in _PASSING:
            tensor = tensor.node.inputs[0]
        return f"{names.setdefault(tensor.node, f'node_{len(names)}')}:{tensor.port}"

    fetches = [name(tensor) for tensor in tensors]
    for node in reachable((tensor.node for tensor in tensors), lambda node: () if node in fed else _inputs(node)):
        if node in fed:
            stored = NodeDef(op="Placeholder", attr={"dtype": {"type": tf.as_dtype(fed[node].dtype).as_datatype_enum}})
        elif node.op in _PASSING:
            continue
        else:
            stored = NodeDef(op=node.op, attr=node.attributes(), input=map(name, node.inputs))
        stored.name = name(node.output).removesuffix(":0")
        graph.node.append(stored)
    with cpu_session(graph, tf.compat.v1.ConfigProto()) as session:
        return list(session.run(fetches, {f"{names[node]}:0": fed[node] for node in fed if node in names}))


def cpu_session(graph_def: GraphDef, config: tf.compat.v1.ConfigProto) -> tf.compat.v1.Session:
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(graph_def, name="")
    config.device_count["GPU"] = 0
    return tf.compat.v1.Session(graph=graph, config=config)


def _is_leaf(node: Node) -> bool:
    return not node.is_fed and (node.constant is not None or bool(node.variable and node.variable.key))


def _inputs(node: Node) -> Iterator[Node]:
    return (tensor.node for tensor in node.inputs[: 1 if node.op in _PASSING else None])


def _behind(tensors: Iterable[Tensor]) -> dict[Node, None]:
    def producers(node: Node) -> Iterable[Node]:
        return (origin(tensor).node for tensor in node.inputs) if node.is_pure and not _is_leaf(node) else ()

    return reachable((origin(tensor).node for tensor in tensors), producers)
