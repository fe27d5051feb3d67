"""The edges of a top-level graph, whose inputs are spelled `node`, `node:1` or `^node`."""

from collections.abc import Container, Iterable, Mapping

from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.meta_graph_pb2 import TensorInfo


def node_of(tensor: str) -> str:
    return tensor.removeprefix("^").partition(":")[0]


def port_of(tensor: str) -> int:
    port = tensor.partition(":")[2]
    return int(port) if port.isdecimal() else 0


def is_control(tensor: str) -> bool:
    return tensor.startswith("^")


def colocated_with(node: NodeDef) -> list[str]:
    """The nodes that this one asks to be placed beside. A graph that lacks one of them does not load."""
    groups = node.attr["_class"].list.s if "_class" in node.attr else ()
    return [group.decode(errors="replace").removeprefix("loc:@") for group in groups]


def ancestors(nodes: Mapping[str, NodeDef], tensors: Iterable[str]) -> set[str]:
    """The names of the nodes that run when `tensors` are fetched."""
    found: set[str] = set()
    pending = [node_of(tensor) for tensor in tensors]
    while pending:
        name = pending.pop()
        if name in nodes and name not in found:
            found.add(name)
            pending.extend(node_of(tensor) for tensor in nodes[name].input)
    return found


def unused_name(wanted: str, taken: Container[str]) -> str:
    name, attempt = wanted, 0
    while name in taken:
        attempt += 1
        name = f"{wanted}_{attempt}"
    return name


def tensors_of(infos: Mapping[str, TensorInfo]) -> dict[str, str]:
    """The tensors of a signature's inputs or outputs, with one entry for each part of a sparse or ragged one."""
    tensors: dict[str, str] = {}
    for name, info in sorted(infos.items()):
        if info.HasField("coo_sparse"):
            tensors |= {f"{name}.{field.name}": tensor for field, tensor in info.coo_sparse.ListFields()}
        elif info.HasField("composite_tensor"):
            tensors |= tensors_of({f"{name}.{i}": part for i, part in enumerate(info.composite_tensor.components)})
        else:
            tensors[name] = info.name
    return tensors
