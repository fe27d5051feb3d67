"""How a graph uses its variables."""

from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from model_modifier.graph.body import VARIABLE_READERS, Node, Tensor
from model_modifier.graph.ops import IDENTITIES
from model_modifier.model.op_defs import op_def
from model_modifier.model.saver import REFERENCE_OPS

_HARMLESS = VARIABLE_READERS | {"Identity", "IdentityN", "VarIsInitializedOp"}
_OPEN_ENDED = frozenset({"PyFunc", "EagerPyFunc"})


def may_write_variables(node: Node) -> bool:
    """Any handle may be any variable's, so one writer is enough to doubt them all."""
    definition = op_def(node.op)
    if node.op in _HARMLESS or node.op.startswith("LookupTable") or node.is_pure:
        return False
    if node.op in _OPEN_ENDED or (definition and any(argument.is_ref for argument in definition.input_arg)):
        return True
    return any(tensor.dtype == DT_RESOURCE for tensor in node.inputs)


def variable_behind(tensor: Tensor) -> Node | None:
    """The handle or reference variable of which `tensor` is the value."""
    node = tensor.node
    if node.is_fed:
        return None
    if node.op in REFERENCE_OPS:
        return node
    if node.op != "ReadVariableOp" or not node.inputs:
        return None
    handle = node.inputs[0].node
    while handle.op in IDENTITIES and handle.inputs and not handle.is_fed:
        handle = handle.inputs[0].node
    return handle
