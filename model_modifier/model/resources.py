"""Turns TensorFlow 1's reference variables into resource variables.

A reference variable is overwritten in place, so an op that keeps a packed copy of it cannot tell that it changed.
"""

from collections.abc import Iterable

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.variable_pb2 import SaveSliceInfoDef, VariableDef

from model_modifier.errors import RefusalError
from model_modifier.model.edges import is_control, node_of, unused_name
from model_modifier.model.op_defs import op_def
from model_modifier.model.saver import HANDLE_SUFFIX, REFERENCE_OPS
from model_modifier.model.stored import Graph

_WRITERS = {"Assign": "AssignVariableOp", "AssignAdd": "AssignAddVariableOp", "AssignSub": "AssignSubVariableOp"}
_VARIABLE_COLLECTIONS = (
    "variables",
    "local_variables",
    "model_variables",
    "trainable_variables",
    "moving_average_variables",
    "metric_variables",
    "global_step",
)


def make_resources(graph: Graph, node_names: Iterable[str]) -> dict[str, str]:
    """Makes each named `VariableV2` a read of a new handle, so that every node keeps its name and its result.

    Returns the name of each one's handle.
    """
    nodes = graph.top_level()
    chosen = {name for name in node_names if nodes[name].op in REFERENCE_OPS}
    return _Conversion(graph, _updated_together(chosen, nodes)).run() if chosen else {}


def _reference_inputs(node: NodeDef) -> list[str]:
    op = op_def(node.op)
    arguments = op.input_arg if op else ()
    return [node_of(tensor) for tensor, argument in zip(node.input, arguments, strict=False) if argument.is_ref]


def _updated_together(chosen: set[str], nodes: dict[str, NodeDef]) -> set[str]:
    """Adds the optimiser's slots: an update op takes only handles or only references."""
    groups = [set(_reference_inputs(node)) for node in nodes.values()]
    names = chosen.union(*(group for group in groups if group & chosen))
    if stranger := next((name for name in sorted(names) if nodes[name].op not in REFERENCE_OPS), None):
        raise _unsupported(nodes[stranger])
    return names


def _unsupported(node: NodeDef) -> RefusalError:
    return RefusalError(
        f"The node {node.name} ({node.op}) passes on a reference to a weight of the encoder. "
        "Export the model for serving, or with `tf.compat.v1.enable_resource_variables()`."
    )


class _Conversion:
    def __init__(self, graph: Graph, names: set[str]) -> None:
        self._graph = graph
        self._nodes = graph.top_level()
        self._dtypes = {name: self._nodes[name].attr["dtype"].type for name in names}
        self._former_references = set(names)
        self._handles: dict[str, str] = {}

    def run(self) -> dict[str, str]:
        original = list(self._nodes.values())
        for name in sorted(self._dtypes):
            self._declare(self._nodes[name])
        for node in original:
            if node.name not in self._dtypes and any(node_of(tensor) in self._dtypes for tensor in node.input):
                self._adapt(node)
        for node in original:
            if self._former_references.intersection(_reference_inputs(node)):
                raise _unsupported(node)
        self._mark_collections()
        return self._handles

    def _variable_of(self, tensor: str) -> str | None:
        return node_of(tensor) if not is_control(tensor) and node_of(tensor) in self._dtypes else None

    def _declare(self, node: NodeDef) -> None:
        handle = NodeDef(name=node.name + HANDLE_SUFFIX, op="VarHandleOp", device=node.device, attr=node.attr)
        # A reference variable goes by its node's name; a handle with no shared name is a new variable in each call.
        handle.attr["shared_name"].s = node.attr["shared_name"].s or node.name.encode()
        handle.attr["_output_shapes"].CopyFrom(AttrValue(list={"shape": [{}]}))
        name = self._handles[node.name] = self._add(handle).name
        node.input[:] = [name]
        self._become_read(node, node.name)
        # Freezing looks for a read of this name.
        self._become_read(self._add(NodeDef(name=f"{name}/Read/ReadVariableOp", input=[name])), node.name)

    def _adapt(self, node: NodeDef) -> None:
        """Makes a node that took a reference do the same with a handle."""
        variable = self._variable_of(node.input[0])
        references = len(_reference_inputs(node))
        waits = [f"^{self._handles.get(node_of(edge), node_of(edge))}" for edge in node.input if is_control(edge)]
        inputs = [tensor for tensor in node.input if not is_control(tensor)]
        for position, tensor in enumerate(inputs):
            if (read := self._variable_of(tensor)) and position < references:
                inputs[position] = self._handles[read]
            elif read and waits:
                # A reference is read as its reader runs, and so after all that the reader waits for.
                reader = NodeDef(name=f"{read}/value", input=[self._handles[read], *waits], device=node.device)
                self._become_read(reader, read)
                inputs[position] = self._add(reader).name
        node.input[:] = [*inputs, *waits]
        if variable and node.op == "IsVariableInitialized":
            self._change_op(node, "VarIsInitializedOp")
        elif variable and references:
            self._split_update(node, variable)

    def _split_update(self, node: NodeDef, variable: str) -> None:
        """An update of a resource returns nothing, so the old node becomes a read that waits for it."""
        op = _WRITERS.get(node.op, f"Resource{node.op}")
        if op_def(op) is None:
            raise _unsupported(node)
        update = NodeDef()
        update.CopyFrom(node)
        update.name = f"{node.name}/{op}"
        update.attr["dtype"].type = self._dtypes[variable]
        self._change_op(update, op)
        node.input[:] = [self._handles[variable], f"^{self._add(update).name}"]
        self._become_read(node, variable)
        self._former_references.add(node.name)

    def _become_read(self, node: NodeDef, variable: str) -> None:
        node.attr["dtype"].type = self._dtypes[variable]
        self._change_op(node, "ReadVariableOp")

    @staticmethod
    def _change_op(node: NodeDef, op: str) -> None:
        definition = op_def(op)
        assert definition is not None
        kept = {attr.name for attr in definition.attr} | ({"_output_shapes"} if definition.output_arg else set())
        for name in set(node.attr) - kept:
            del node.attr[name]
        node.op = op

    def _add(self, node: NodeDef) -> NodeDef:
        node.name = unused_name(node.name, self._nodes)
        self._graph.graph_def.node.append(node)
        self._nodes[node.name] = self._graph.graph_def.node[-1]
        return self._nodes[node.name]

    def _mark_collections(self) -> None:
        collections = self._graph.meta_graph.collection_def if self._graph.meta_graph else {}
        for stored in (collections[key].bytes_list.value for key in _VARIABLE_COLLECTIONS if key in collections):
            for position, serialised in enumerate(stored):
                variable = VariableDef.FromString(serialised)
                if (name := node_of(variable.variable_name)) in self._handles:
                    stored[position] = self._as_resource(variable, name).SerializeToString()

    def _as_resource(self, variable: VariableDef, name: str) -> VariableDef:
        variable.is_resource, variable.variable_name = True, f"{self._handles[name]}:0"
        if not variable.HasField("save_slice_info_def"):
            # A new saver goes by the handle's name, unless the variable is a part of a tensor that has another.
            shape = [dim.size for dim in self._nodes[self._handles[name]].attr["shape"].shape.dim]
            whole = SaveSliceInfoDef(full_name=name, full_shape=shape, var_offset=[0] * len(shape), var_shape=shape)
            variable.save_slice_info_def.CopyFrom(whole)
        return variable
