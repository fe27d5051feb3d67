"""What TensorFlow's registry of ops says about a node: its default attributes, and its inputs and outputs."""

from collections.abc import Iterable, Mapping
from functools import cache

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.python.framework import op_def_registry

_LONGEST_LIST = 100_000
"""A damaged node may claim any number of tensors."""


def op_def(op: str) -> OpDef | None:
    """None for a function, and for an op of a library that is not loaded."""
    return op_def_registry.get(op)


@cache
def defaults(op: str) -> Mapping[str, AttrValue]:
    definition = op_def(op)
    attrs = definition.attr if definition else ()
    return {attr.name: attr.default_value for attr in attrs if attr.HasField("default_value")}


def attribute(node: NodeDef, name: str) -> AttrValue:
    """Exporters may strip an attribute that has its default. Indexing would add an empty one, which no longer loads."""
    return node.attr[name] if name in node.attr else defaults(node.op).get(name, AttrValue())


def input_dtypes(node: NodeDef) -> list[int]:
    """Empty if the op is unknown."""
    definition = op_def(node.op)
    return _dtypes(node, definition.input_arg) if definition else []


def output_dtypes(node: NodeDef) -> list[int]:
    """Empty if the op is unknown."""
    definition = op_def(node.op)
    return _dtypes(node, definition.output_arg) if definition else []


def output_names(node: NodeDef) -> list[str]:
    """As a function's body spells them after the node's name: `output:0`, `output:1`."""
    definition = op_def(node.op)
    arguments = definition.output_arg if definition else ()
    return [f"{argument.name}:{index}" for argument in arguments for index in range(len(_dtypes(node, [argument])))]


def _dtypes(node: NodeDef, arguments: Iterable[OpDef.ArgDef]) -> list[int]:
    dtypes: list[int] = []
    for argument in arguments:
        if argument.type_list_attr:
            dtypes += attribute(node, argument.type_list_attr).list.type
        else:
            count = attribute(node, argument.number_attr).i if argument.number_attr else 1
            dtypes += [argument.type or attribute(node, argument.type_attr).type] * min(count, _LONGEST_LIST)
    return dtypes
