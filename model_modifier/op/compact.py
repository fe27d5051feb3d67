"""Makes a fused model small: its op's weights are stored once, in the precision in which they run."""

import hashlib
import json
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.types_pb2 import DT_RESOURCE, DT_UINT8

from model_modifier.errors import RefusalError
from model_modifier.graph.body import ARGUMENT, Body, Node, Tensor
from model_modifier.graph.edit import substitute
from model_modifier.graph.inline import Library, read_function, read_top_level
from model_modifier.graph.store import as_function, update_top_level
from model_modifier.graph.variables import may_write_variables
from model_modifier.model import EntryPoint, Graph, Kind, Model, Variable, entry_points
from model_modifier.model.edges import ancestors
from model_modifier.model.entry_points import session_ends
from model_modifier.model.frozen import loose_ends, set_up_nodes
from model_modifier.model.pruning import drop_uncalled_functions, keep_nodes
from model_modifier.model.serving import ServingGraph, serving_model
from model_modifier.op.library import native
from model_modifier.op.node import OP, Description, as_text, bert_ops, description_of, new_node
from model_modifier.op.weights import weight_tensors, with_branches
from model_modifier.verify.stored_values import StoredValues, is_stored, origin, variables_behind

_REMEDY = "Leave --compact and --standalone out."


def compact(model: Model) -> Model:
    """A model for serving only, to be given to `write_model`. It takes over the protos of `model`."""
    descriptions = [description_of(node) for node in bert_ops(model)]
    if any(description.get("compact") for description in descriptions):
        raise RefusalError(f"{model.path} is compact already.")
    if any("record_into" in description.get("calibration", {}) for description in descriptions):
        raise RefusalError(f"{model.path} is still calibrating. Finish that with `configure_bert_op -C` first.")
    if model.is_frozen:
        _compact_frozen(model.graphs[0])
    else:
        graphs = [ServingGraph(graph) for graph in model.graphs if graph.signatures and not graph.for_training]
        for graph in graphs:
            _compact_signatures(graph)
        model = serving_model(model, graphs)
        for served in model.graphs:
            _inline_signatures(served)
    if not bert_ops(model) or not all(description_of(node).get("compact") for node in bert_ops(model)):
        raise RefusalError(f"{model.path} has no {OP} that a signature runs directly. Leave --compact out.")
    return model


class Packer:
    """Remembers what it has packed, as a model's signatures mostly run the same op."""

    def __init__(self, graph: Graph, running: Sequence[Node]) -> None:
        """`running` are all of the nodes that the compact model will run."""
        self._values = StoredValues(graph.checkpoint)
        self._writers = dict(_writers(with_branches(Library(graph), list(running))))
        self._packed: dict[Hashable, tuple[Description, list[np.ndarray]]] = {}

    def pack(self, op: Node) -> tuple[Description, list[np.ndarray]]:
        """The compact description and its weights. Refuses weights that may differ from the stored ones."""
        tensors = weight_tensors(op)
        if given := next((tensor for tensor in tensors if not is_stored(tensor)), None):
            raise RefusalError(f"The weight {given.node} is computed or given as the model runs. {_REMEDY}")
        for variable in sorted(variables_behind(tensors), key=lambda variable: variable.name):
            if writer := self._writers.get(variable) or self._writers.get(None):
                raise RefusalError(
                    f"The model assigns its weight {variable.name} as it runs, in {writer}, and packed weights would "
                    f"keep the stored value. {_REMEDY}"
                )
        text, weights = as_text(description_of(op.stored)), self._values.of(tensors)
        job = (text, *map(id, weights))
        if job not in self._packed:
            with native() as module:
                compact_text, packed = module.compact(text, weights)
            self._packed[job] = (json.loads(compact_text), packed)
        return self._packed[job]


def weight_name(content: np.ndarray) -> str:
    return f"bert_weights_{hashlib.sha256(content.data).hexdigest()[:16]}"


def _writers(nodes: Iterator[Node]) -> Iterator[tuple[Variable | None, Node]]:
    """Each variable that a node may write. None stands for a handle that may be any variable's."""
    for node in (node for node in nodes if node.op != OP and may_write_variables(node)):
        for tensor in (tensor for tensor in node.inputs if origin(tensor).node.variable or tensor.dtype == DT_RESOURCE):
            source = origin(tensor).node
            is_read_first = tensor.dtype != DT_RESOURCE and tensor.node is not source
            if not is_read_first and (source.variable or source.inputs) and node.op not in ("Switch", "Enter"):
                yield source.variable, node


def _compact_frozen(graph: Graph) -> None:
    inputs, outputs = loose_ends(graph)
    ends = [*inputs, *outputs, *set_up_nodes(graph)]

    def constant(name: str, content: np.ndarray) -> Tensor:
        attributes = {"dtype": {"type": DT_UINT8}, "value": {"tensor": tf.make_tensor_proto(content)}}
        return Node(name, "Const", NodeDef(op="Const", attr=attributes)).output

    body = read_top_level(Library(graph), graph, entry_points(graph))
    _read_packed(body, Packer(graph, body.live()), constant)
    update_top_level(body, graph.graph_def)
    keep_nodes(graph, ancestors(graph.top_level(), ends))


def _compact_signatures(serving: ServingGraph) -> None:
    graph, library = serving.graph, Library(serving.graph)
    entries = {entry.function: entry for entry in serving.signatures}
    bodies = {
        name: read_function(library, name, entry) if name else read_top_level(library, graph, serving.signatures)
        for name, entry in entries.items()
    }
    set_up = serving.set_up_nodes()
    running = [
        node
        for body in bodies.values()
        for node in body.behind([*body.ends(), *(node for node in body.nodes if node.name in set_up)])
    ]
    packer = Packer(graph, running)
    for name, body in bodies.items():
        function = library.functions[name] if name else None
        _read_packed(body, packer, _variable_reader(serving, function))
        if function:
            function.CopyFrom(as_function(body, function))
        else:
            update_top_level(body, graph.graph_def)


def _inline_signatures(graph: Graph) -> None:
    """Each call saves a level of calls, and TensorFlow's graph tools need not look into a function of this form."""
    entries = [EntryPoint(name, Kind.SIGNATURE, None, *ends, {}) for name, ends in session_ends(graph).items()]
    update_top_level(read_top_level(Library(graph), graph, entries), graph.graph_def)
    drop_uncalled_functions(graph)


def _variable_reader(serving: ServingGraph, function: FunctionDef | None) -> Callable[[str, np.ndarray], Tensor]:
    def read(name: str, content: np.ndarray) -> Tensor:
        serving.add_weight(name, content, function)
        op = ARGUMENT if function else "VarHandleOp"
        stored = NodeDef(op="ReadVariableOp", attr={"dtype": {"type": DT_UINT8}})
        return Node(f"{name}_read", stored.op, stored, [Node(name, op, NodeDef(op=op)).output]).output

    return read


def _read_packed(body: Body, packer: Packer, new_weight: Callable[[str, np.ndarray], Tensor]) -> None:
    """Makes each BertOp read compact weights. Each gets a name that holds its hash, so what was shared stays so."""
    tensors: dict[str, Tensor] = {}
    for op in [node for node in body.live() if node.op == OP]:
        description, packed = packer.pack(op)
        inputs = op.inputs[: -len(weight_tensors(op))]
        op.stored = new_node(description, [tensor.dtype for tensor in inputs], [DT_UINT8] * len(packed))
        for content in packed:
            name = weight_name(content)
            if name not in tensors:
                tensors[name] = new_weight(name, content)
            inputs.append(tensors[name])
        op.inputs = inputs
    substitute(body, {})
