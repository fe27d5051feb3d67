"""The nodes of a function or a top-level graph, linked to each other so that they can be analysed and edited."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.tensor_pb2 import TensorProto

from model_modifier.errors import RefusalError
from model_modifier.model import Variable
from model_modifier.model.op_defs import attribute, defaults, input_dtypes, op_def, output_dtypes, output_names

ARGUMENT = "_Arg"
SHAPE_READERS = frozenset({"Shape", "Size", "Rank", "OnesLike", "ZerosLike"})
VARIABLE_READERS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"})
_FED = frozenset({"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"})
_CONTROL_FLOW = frozenset({"Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond"})


@dataclass(eq=False, slots=True)
class Node:
    name: str
    op: str
    stored: NodeDef
    """Holds the attributes. Its name and inputs may be those of another scope."""
    inputs: list["Tensor"] = field(default_factory=list)
    controls: list["Node"] = field(default_factory=list)
    device: str = ""
    constant: TensorProto | None = None
    variable: Variable | None = None
    is_fed: bool = False
    """Whether callers supply its value, whatever it would compute."""
    foreign_ports: list[str] | None = None
    """For an op of another library, the names by which a function refers to its outputs."""
    foreign_types: dict[int, int] = field(default_factory=dict)
    """And the types of those outputs, as their readers declare them."""

    def __repr__(self) -> str:
        return f"{self.name} ({self.op})"

    @property
    def output(self) -> "Tensor":
        return Tensor(self, 0)

    @property
    def outputs(self) -> list["Tensor"]:
        return [Tensor(self, port) for port in range(len(self.port_names()))]

    def attr(self, name: str) -> AttrValue:
        return attribute(self.stored, name)

    def attributes(self) -> dict[str, AttrValue]:
        """All that affect what it computes."""
        stated = {name: value for name, value in self.stored.attr.items() if not name.startswith("_")}
        return {**defaults(self.op), **stated}

    @property
    def is_pure(self) -> bool:
        """Whether it only gives results, which depend on its inputs alone."""
        return not self.is_fed and _is_pure(self.op)

    def predecessors(self) -> Iterator["Node"]:
        yield from (tensor.node for tensor in self.inputs)
        yield from self.controls

    def producers(self) -> Iterator["Node"]:
        return (tensor.node for tensor in self.inputs)

    def port_names(self) -> list[str]:
        """How a function refers to each output."""
        return self.foreign_ports or output_names(self.stored)

    def type_foreign_inputs(self) -> None:
        if any(op_def(producer.op) is None for producer in self.producers()):
            for (producer, port), dtype in zip(self.inputs, input_dtypes(self.stored), strict=False):
                if op_def(producer.op) is None:
                    producer.foreign_types[port] = dtype


class Tensor(NamedTuple):
    node: Node
    port: int

    @property
    def dtype(self) -> int:
        if self.port in self.node.foreign_types:
            return self.node.foreign_types[self.port]
        dtypes = output_dtypes(self.node.stored)
        return dtypes[self.port] if self.port < len(dtypes) else types_pb2.DT_INVALID


@dataclass(eq=False)
class Body:
    nodes: list[Node]
    """Each comes after those that it waits for."""
    outputs: dict[str, Tensor]
    effects: list[Node]
    """The nodes that run in each call though no output needs them."""
    is_session: bool = False
    """Whether this is a top-level graph, in which callers can also run and fetch any node by its name."""
    pinned: list[Node] = field(default_factory=list)
    """The top-level nodes that the model's collections name."""

    def __post_init__(self) -> None:
        for node in self.nodes:
            node.type_foreign_inputs()

    def copy(self) -> "Body":
        """With nodes of its own, which can be edited apart from these."""
        copies = {node: replace(node) for node in self.nodes}

        def copied(tensor: Tensor) -> Tensor:
            return Tensor(copies[tensor.node], tensor.port)

        for node in copies.values():
            node.inputs, node.controls = [*map(copied, node.inputs)], [copies[other] for other in node.controls]
        outputs = {name: copied(tensor) for name, tensor in self.outputs.items()}
        effects, pinned = ([copies[node] for node in nodes if node in copies] for nodes in (self.effects, self.pinned))
        return Body([*copies.values()], outputs, effects, self.is_session, pinned)

    def ends(self) -> list[Node]:
        return [tensor.node for tensor in self.outputs.values()] + self.effects

    def live(self) -> list[Node]:
        """The nodes that a call runs."""
        return self.behind(self.ends())

    def behind(self, ends: Iterable[Node]) -> list[Node]:
        needed = reachable(ends, Node.predecessors)
        return [node for node in self.nodes if node in needed]

    def after(self, starts: Iterable[Node]) -> set[Node]:
        """`starts`, and all that wait for them."""
        waiting: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for predecessor in node.predecessors():
                waiting[predecessor].append(node)
        return set(reachable(starts, waiting.__getitem__))


@cache
def _is_pure(op: str) -> bool:
    definition = op_def(op)
    if definition is None or definition.is_stateful or op in _FED or op in _CONTROL_FLOW:
        return False
    arguments = [*definition.input_arg, *definition.output_arg]
    return bool(definition.output_arg) and not any(argument.is_ref for argument in arguments)


def reachable(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> dict[Node, None]:
    """An ordered set of `starts` and all that they lead to, nearest first."""
    queue = list(dict.fromkeys(starts))
    found = dict.fromkeys(queue)
    for node in queue:
        for neighbour in neighbours(node):
            if neighbour not in found:
                found[neighbour] = None
                queue.append(neighbour)
    return found


def in_order(nodes: Iterable[Node]) -> list[Node]:
    """`nodes` and their ancestors, each after its predecessors. The only cycles allowed are TensorFlow 1's loops."""
    ordered: list[Node] = []
    is_placed: dict[Node, bool] = {}
    for start in nodes:
        if start in is_placed:
            continue
        is_placed[start] = False
        path = [(start, start.predecessors())]
        while path:
            node, predecessors = path[-1]
            for predecessor in predecessors:
                if predecessor.op in ("NextIteration", "RefNextIteration") and node.op in ("Merge", "RefMerge"):
                    continue
                if predecessor not in is_placed:
                    is_placed[predecessor] = False
                    path.append((predecessor, predecessor.predecessors()))
                    break
                if not is_placed[predecessor]:
                    raise RefusalError(f"The graph is damaged: the node {node} depends on itself. Export it again.")
            else:
                path.pop()
                is_placed[node] = True
                ordered.append(node)
    return ordered
