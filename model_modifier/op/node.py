"""A stored BertOp, of any format, and its description. docs/op.md gives the schema."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.model import Model
from model_modifier.model.op_defs import attribute, input_dtypes
from model_modifier.op.library import native

OP = "BertOp"
FORMAT_VERSION = 2

Description = dict[str, Any]


def bert_ops(model: Model) -> list[NodeDef]:
    return [node for graph in model.graphs for node in graph.nodes() if node.op == OP]


def description_of(node: NodeDef) -> Description:
    """A new copy. Refuses a node that the op would."""
    with native() as module:
        return dict(json.loads(module.description_of(node.SerializeToString())))


def weight_count(node: NodeDef) -> int:
    """The weights are the node's last inputs."""
    return len(attribute(node, "weight_types").list.type)


def new_node(description: Description, input_types: Sequence[int], weight_types: Sequence[int]) -> NodeDef:
    """Without a name or edges. Refuses a description that the op would."""
    text = as_text(description)
    with native() as module:
        module.check(text)
    attributes = {
        "format_version": {"i": FORMAT_VERSION},
        "description": {"s": text.encode()},
        "input_types": {"list": {"type": input_types}},
        "weight_types": {"list": {"type": weight_types}},
        "num_more_outputs": {"i": len(description["outputs"]) - 1},
    }
    return NodeDef(op=OP, attr=attributes)


def store(description: Description, node: NodeDef) -> None:
    """Gives the node this description, in the current format, unless it is the one that it has."""
    if description == description_of(node):
        return
    dtypes, split = input_dtypes(node), -weight_count(node)
    attributes = new_node(description, dtypes[:split], dtypes[split:]).attr
    for name in [name for name in node.attr if not name.startswith("_")]:
        del node.attr[name]
    node.attr.MergeFrom(attributes)


def as_text(description: Description) -> str:
    return json.dumps(description, separators=(",", ":"), sort_keys=True, allow_nan=False)


def precisions(description: Description) -> list[str]:
    """The precision in which each layer runs."""
    with native() as module:
        return list(module.precisions(as_text(description)))


def precisions_in(model: Model) -> list[str]:
    """That of each fused layer of a model."""
    return [precision for node in bert_ops(model) for precision in precisions(description_of(node))]


def objects_in(part: Any) -> Iterator[dict[str, Any]]:
    """Every JSON object in a part of a description, outermost first."""
    if isinstance(part, dict):
        yield part
        part = list(part.values())
    if isinstance(part, list):
        for item in part:
            yield from objects_in(item)
