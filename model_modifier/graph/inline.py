"""Reads a function or a top-level graph into a `Body`, with the bodies of the functions that it calls.

A call inside one of TensorFlow 1's loops or conditionals stays a call, since its constants would fall outside them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.types_pb2 import DT_INVALID

from model_modifier.errors import RefusalError
from model_modifier.graph.body import ARGUMENT, VARIABLE_READERS, Body, Node, Tensor, in_order
from model_modifier.graph.control_flow import contexts, rename_loop
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.model import EntryPoint, Graph, calls
from model_modifier.model.edges import ancestors, is_control, node_of, port_of, unused_name
from model_modifier.model.op_defs import op_def

MAX_NODES = 2_000_000
"""In a graph with its library, and in one function once its calls are inlined. BERT-large has about 6,000."""
MAX_NESTING = 100


def is_compiled(definition: FunctionDef | NodeDef) -> bool:
    """Whether this is a `jit_compile` function, or a call to one."""
    return "_XlaMustCompile" in definition.attr and definition.attr["_XlaMustCompile"].b


class Library:
    """A graph's functions, and what each would grow to if it were inlined."""

    def __init__(self, graph: Graph) -> None:
        self.functions = graph.functions()
        self._inlined: dict[str, tuple[int, int]] = {}
        _limit_size(len(graph.graph_def.node) + sum(len(function.node_def) for function in self.functions.values()))

    def callee(self, node: NodeDef) -> FunctionDef | None:
        return self.functions.get(calls.callee(node))

    def inlinable_callee(self, node: NodeDef) -> FunctionDef | None:
        function = self.callee(node)
        return None if function is None or function.signature.attr or is_compiled(function) else function

    def measure(self, nodes: Sequence[NodeDef], callers: tuple[str, ...] = ()) -> tuple[int, int]:
        """The count and the nesting of `nodes` once inlined. Refuses recursion, and either past its limit."""
        count, nesting = len(nodes), 0
        for function in filter(None, map(self.inlinable_callee, nodes)):
            name = function.signature.name
            if name in callers:
                raise RefusalError(f"The function {name} calls itself without end. Export the model again.")
            if name not in self._inlined:
                _limit_nesting(len(callers) + 1)
                self._inlined[name] = self.measure(function.node_def, (*callers, name))
            count += self._inlined[name][0]
            nesting = max(nesting, self._inlined[name][1] + 1)
        _limit_nesting(nesting)
        _limit_size(count)
        return count, nesting


def _limit_size(count: int) -> None:
    if count > MAX_NODES:
        raise RefusalError(f"The graph has, or its calls expand to, more than {MAX_NODES:,} nodes. Export less of it.")


def _limit_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise RefusalError(f"The graph's calls nest more than {MAX_NESTING} deep. Export it with fewer `tf.function`s.")


def read_function(library: Library, name: str, entry: EntryPoint | None = None) -> Body:
    """`entry` tells which arguments are captured variables and constants."""
    function = library.functions[name]
    library.measure(function.node_def, (name,))
    arguments = [_argument(function, position, entry) for position in range(len(function.signature.input_arg))]
    reader = _Reader(library, {node.name for node in (*function.node_def, *arguments)})
    frame = reader.function(function, [argument.output for argument in arguments], call=None)
    outputs = dict(zip((result.name for result in function.signature.output_arg), frame.results, strict=True))
    return _checked(Body(in_order([*arguments, *reader.nodes]), outputs, reader.effects))


def read_top_level(library: Library, graph: Graph, entries: Sequence[EntryPoint]) -> Body:
    """One body serves all the signatures of a graph that runs in a session."""
    stored = graph.top_level()
    fetched = {tensor for entry in entries for tensor in entry.outputs.values()}
    needed = ancestors(stored, fetched)
    library.measure([stored[name] for name in needed])
    reader = _Reader(library, set(stored))
    nodes = {name: _node(name, proto) for name, proto in stored.items()}
    if len(nodes) != len(graph.graph_def.node):
        raise RefusalError("The graph is damaged: two of its nodes have the same name. Export it again.")

    def tensor(name: str) -> Tensor:
        return Tensor(_named(nodes, node_of(name)), port_of(name))

    for entry in entries:
        for name, variable in entry.variables.items():
            nodes[name].variable = variable
        for fed in (tensor(name).node for name in entry.inputs.values()):
            fed.is_fed, fed.constant = True, None
    for node in nodes.values():
        node.inputs = [tensor(reference) for reference in node.stored.input if not is_control(reference)]
        node.controls = [tensor(reference).node for reference in node.stored.input if is_control(reference)]
    conditional = contexts(in_order(nodes.values()))
    for node in nodes.values():
        callee = library.inlinable_callee(node.stored)
        is_plain = node.name in needed and not node.is_fed and node not in conditional
        # Only an op's definition tells which numbered output a function's reference to it means.
        if callee and is_plain and callee.signature.output_arg and reader.knows(callee):
            reader.inline_by_name(node, callee)
    collections = graph.meta_graph.collection_def.values() if graph.meta_graph else ()
    listed = (node_of(name) for collection in collections for name in collection.node_list.value)
    body = Body(
        in_order([*nodes.values(), *reader.nodes]),
        {name: tensor(name) for name in sorted(fetched)},
        effects=[],
        is_session=True,
        pinned=[nodes[name] for name in listed if name in nodes],
    )
    return _checked(body)


def inline_branch(library: Library, body: Body, conditional: Node, name: str) -> None:
    """The conditional's name goes on giving its results. Its first input picks the branch, which takes the others."""
    function = library.functions.get(name)
    reader = _Reader(library, {node.name for node in body.nodes})
    if function is None or function.signature.attr or not function.signature.output_arg:
        raise UnsupportedError("its branch cannot be inlined")
    _limit_size(len(body.nodes) + library.measure(function.node_def, (name,))[0])
    if not reader.knows(function):
        raise UnsupportedError("its branch has ops of another library")
    del conditional.inputs[0]
    reader.inline_by_name(conditional, function)
    body.nodes += reader.nodes


def _checked(body: Body) -> Body:
    for tensor in {*body.outputs.values(), *(tensor for node in body.nodes for tensor in node.inputs)}:
        if tensor.dtype == DT_INVALID and op_def(tensor.node.op):
            raise RefusalError(f"The graph is damaged: {tensor.node} has no output {tensor.port}. Export it again.")
    return body


def _node(name: str, stored: NodeDef) -> Node:
    constant = stored.attr["value"].tensor if stored.op == "Const" and "value" in stored.attr else None
    return Node(name, stored.op, stored, device=stored.device, constant=constant)


def _argument(function: FunctionDef, position: int, entry: EntryPoint | None) -> Node:
    declared = function.signature.input_arg[position]
    stored = NodeDef(op=ARGUMENT, attr={"T": {"type": declared.type}})
    if position in function.arg_attr and "_output_shapes" in function.arg_attr[position].attr:
        stored.attr["_output_shapes"].CopyFrom(function.arg_attr[position].attr["_output_shapes"])
    elif "_input_shapes" in function.attr:
        stored.attr["_output_shapes"].list.shape.extend(function.attr["_input_shapes"].list.shape[position:][:1])
    node = Node(declared.name, ARGUMENT, stored)
    if entry:
        node.constant, node.variable = entry.constants.get(node.name), entry.variables.get(node.name)
    return node


def _named(nodes: Mapping[str, Node], name: str) -> Node:
    if name not in nodes:
        raise RefusalError(f"The graph is damaged: it refers to {name}, which it does not hold. Export it again.")
    return nodes[name]


@dataclass(frozen=True)
class _Frame:
    """One inlined call."""

    results: list[Tensor]
    effects: list[Node]


class _Reader:
    def __init__(self, library: Library, taken: set[str]) -> None:
        self._library = library
        self._taken = taken
        self.nodes: list[Node] = []
        self.effects: list[Node] = []

    def knows(self, function: FunctionDef) -> bool:
        callees = filter(None, map(self._library.inlinable_callee, function.node_def))
        known = (op_def(node.op) or self._library.inlinable_callee(node) for node in function.node_def)
        return all(known) and all(map(self.knows, callees))

    def inline_by_name(self, call: Node, function: FunctionDef) -> None:
        """The call's name goes on giving its results."""
        frame = self.function(function, call.inputs, call)
        call.op, call.inputs, call.controls = "IdentityN", frame.results, call.controls + frame.effects
        dtypes = [result.type for result in function.signature.output_arg]
        call.stored = NodeDef(op=call.op, attr={"T": {"list": {"type": dtypes}}})

    def function(self, function: FunctionDef, arguments: Sequence[Tensor], call: Node | None) -> _Frame:
        if len(arguments) != len(function.signature.input_arg):
            raise RefusalError(f"The graph is damaged: {call} has the wrong number of inputs. Export it again.")
        given = dict(zip((argument.name for argument in function.signature.input_arg), arguments, strict=True))
        nodes = {name: tensor.node for name, tensor in given.items()}
        nodes |= {proto.name: _node(proto.name, proto) for proto in function.node_def}
        results: dict[Node, list[Tensor]] = {}

        def tensor(reference: str) -> Tensor:
            name, _, port = reference.partition(":")
            if name in given:
                return given[name]
            node = _named(nodes, name)
            if node not in results:
                return Tensor(node, _port_number(node, port))
            return results[node][_position(self._result_names(node), port, node)]

        effects = [_named(nodes, name) for _, name in sorted(function.control_ret.items())]
        ordered = self._sorted(nodes, function)
        conditional = contexts(ordered)
        waiting: set[Node] = set()
        for node in ordered:
            references = node.stored.input
            node.inputs = [tensor(reference) for reference in references if not is_control(reference)]
            node.controls = [nodes[node_of(reference)] for reference in references if is_control(reference)]
            callee = None if node in conditional else self._library.inlinable_callee(node.stored)
            if call:
                self._adopt(node, call, waiting, is_inlined=callee is not None)
            if callee:
                inner = self.function(callee, node.inputs, node)
                results[node] = inner.results
                node.op, node.inputs, node.controls = "NoOp", [], node.controls + inner.effects
                effects += [node] if inner.effects else []
            elif _has_effect(node) and node not in conditional:
                effects.append(node)
            self.nodes.append(node)
        returned = [tensor(function.ret.get(result.name, result.name)) for result in function.signature.output_arg]
        for node in results:
            node.stored = NodeDef(op=node.op)
        if call is None:
            self.effects = list(dict.fromkeys(effects))
        return _Frame(returned, list(dict.fromkeys(effects)))

    @staticmethod
    def _sorted(nodes: Mapping[str, Node], function: FunctionDef) -> list[Node]:
        own = {proto.name: nodes[proto.name] for proto in function.node_def}
        if len(own) != len(function.node_def):
            raise RefusalError(f"The function {function.signature.name} has two nodes of one name. Export it again.")
        for node in own.values():
            names = (node_of(reference) for reference in node.stored.input)
            node.controls = [own[name] for name in names if _named(nodes, name) is own.get(name)]
        return in_order(own.values())

    def _adopt(self, node: Node, call: Node, waiting: set[Node], *, is_inlined: bool) -> None:
        """`waiting` collects the nodes that wait for what the call waits for.

        Only the first of them are told to, since no edge may enter a loop but through its `Enter` nodes.
        """
        node.name = self._claim(f"{call.name}/{node.name}")
        node.device = node.device or call.device
        rename_loop(node, call.name)
        if not is_inlined and not waiting.isdisjoint(node.predecessors()):
            waiting.add(node)
        elif node.constant is None:
            node.controls += call.controls
            waiting.add(node)

    def _result_names(self, call: Node) -> list[str]:
        callee = self._library.callee(call.stored)
        assert callee is not None
        if call.stored.op == callee.signature.name:
            return [f"{result.name}:0" for result in callee.signature.output_arg]
        return [f"output:{index}" for index in range(len(callee.signature.output_arg))]

    def _claim(self, name: str) -> str:
        name = unused_name(name, self._taken)
        self._taken.add(name)
        return name


def _has_effect(node: Node) -> bool:
    definition = op_def(node.op)
    return definition is None or (definition.is_stateful and node.op not in VARIABLE_READERS)


def _port_number(node: Node, port: str) -> int:
    definition = op_def(node.op)
    if definition is None:
        node.foreign_ports = list(dict.fromkeys([*(node.foreign_ports or ()), port]))
    elif len(definition.output_arg) == 1 and port.endswith(":0"):
        return 0
    return _position(node.port_names(), port, node)


def _position(ports: list[str], port: str, node: Node) -> int:
    if port not in ports:
        raise RefusalError(f"The graph is damaged: the node {node} has no output {port}. Export it again.")
    return ports.index(port)
