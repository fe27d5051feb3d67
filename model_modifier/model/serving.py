"""Cuts a SavedModel down to its signatures, and gives it a checkpoint of only the variables that those read.

The result has the form that TensorFlow 1 saves: a top-level graph and a saver, which every loader reads.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef, MetaGraphDef

from model_modifier.errors import RefusalError
from model_modifier.model.arguments import add_handle_argument, drop_unused_arguments
from model_modifier.model.calls import top_level_calls
from model_modifier.model.checkpoint import Variable
from model_modifier.model.edges import ancestors, node_of, tensors_of, unused_name
from model_modifier.model.entry_points import EntryPoint, Kind, entry_points
from model_modifier.model.pruning import drop_uncalled_functions, keep_nodes
from model_modifier.model.resources import make_resources
from model_modifier.model.stored import SET_UP_COLLECTION, Graph, Model

_SET_UP_COLLECTIONS = (SET_UP_COLLECTION, "legacy_init_op", "table_initializer", "asset_filepaths")
_SET_UP_SIGNATURE = "__saved_model_init_op"
_ASSETS_COLLECTION = "saved_model_assets"


class ServingGraph:
    """A meta graph on its way to being served alone. New weights can be added until `finish`."""

    def __init__(self, graph: Graph) -> None:
        assert graph.meta_graph is not None
        self.graph, self._meta_graph = graph, graph.meta_graph
        self.signatures = [entry for entry in entry_points(graph) if entry.kind == Kind.SIGNATURE]
        self._added: dict[str, np.ndarray] = {}

    def add_weight(self, key: str, value: np.ndarray, function: FunctionDef | None) -> None:
        """Makes `key` the name of a variable's handle, at the top level and in `function`, if that is given."""
        if key not in self._added:
            self._added[key] = value
            self.graph.graph_def.node.add(name=key, op="VarHandleOp")
        if function is not None and all(argument.name != key for argument in function.signature.input_arg):
            add_handle_argument(self.graph, function, key, tf.TensorSpec(value.shape, value.dtype))

    def set_up_nodes(self) -> set[str]:
        """What a loader runs once it has restored the variables."""
        collections, signatures = self._meta_graph.collection_def, self._meta_graph.signature_def
        stored = (collections[key] for key in _SET_UP_COLLECTIONS if key in collections)
        listed = [name for collection in stored for name in collection.node_list.value]
        if _SET_UP_SIGNATURE in signatures:
            listed += tensors_of(signatures[_SET_UP_SIGNATURE].outputs).values()
        return set(map(node_of, listed))

    def finish(self) -> dict[str, np.ndarray]:
        """Drops all that the signatures do not need. Returns what the checkpoint must hold, by key."""
        saved = self._saved_variables()
        functions = self.graph.functions()
        for name in {entry.function for entry in self.signatures if entry.function}:
            drop_unused_arguments(self.graph, functions[name])
        self._prune()
        needed = {name: variable for name, variable in saved.items() if name in self.graph.top_level()}
        handles = make_resources(self.graph, needed)
        needed = {handles.get(name, name): variable for name, variable in needed.items()}
        keep_nodes(self.graph, ancestors(self.graph.top_level(), _named_tensors(self._meta_graph)))
        # The parts of a partitioned variable share a key, and are saved apart.
        keys = {name: f"{variable.key}{variable.origin or ''}" for name, variable in needed.items()}
        values = {keys[name]: self.graph.checkpoint.value(variable) for name, variable in needed.items()} | self._added
        self._declare(keys | {key: key for key in self._added}, values)
        return values

    def _saved_variables(self) -> dict[str, Variable]:
        """By top-level node."""
        saved: dict[str, Variable] = {}
        for entry in self.signatures:
            if entry.function is None:
                saved |= {name: variable for name, variable in entry.variables.items() if variable.key}
            else:
                saved |= self._passed_to(entry)
        return saved

    def _passed_to(self, entry: EntryPoint) -> dict[str, Variable]:
        arguments = self.graph.functions()[str(entry.function)].signature.input_arg
        return {
            node_of(tensor): entry.variables[argument.name]
            for call in top_level_calls(self.graph, str(entry.function))
            for tensor, argument in zip(call.input, arguments, strict=False)
            if argument.name in entry.variables
        }

    def _prune(self) -> None:
        meta_graph, library = self._meta_graph, self.graph.graph_def.library
        for key in set(meta_graph.collection_def) - {*_SET_UP_COLLECTIONS, _ASSETS_COLLECTION}:
            del meta_graph.collection_def[key]
        # Without an object graph, `tf.saved_model.load` takes every signature for one that callers use.
        if _SET_UP_SIGNATURE in meta_graph.signature_def:
            set_up = tensors_of(meta_graph.signature_def[_SET_UP_SIGNATURE].outputs).values()
            meta_graph.collection_def[SET_UP_COLLECTION].node_list.value[:] = set_up
        for name in set(meta_graph.signature_def) - set(self.graph.signatures):
            del meta_graph.signature_def[name]
        for part in ("object_graph_def", "saver_def"):
            meta_graph.ClearField(part)
        meta_graph.meta_info_def.ClearField("function_aliases")
        keep_nodes(self.graph, ancestors(self.graph.top_level(), _named_tensors(meta_graph)))
        drop_uncalled_functions(self.graph)
        library.ClearField("registered_gradients")
        if table := next((node for node in self.graph.nodes() if "Mutable" in node.op), None):
            raise RefusalError(f"The table {table.name} keeps its contents in the checkpoint. Leave --compact out.")

    def _declare(self, keys: Mapping[str, str], values: Mapping[str, np.ndarray]) -> None:
        """Puts variables and a saver of TensorFlow's own making in place of the nodes that `keys` names."""
        nodes = self.graph.top_level()
        scope = unused_name("weights", {name.partition("/")[0] for name in nodes})
        with tf.Graph().as_default(), tf.name_scope(scope):
            variables = {key: _variable_like(values[key]) for key in dict.fromkeys(keys.values())}
            made = tf.compat.v1.train.Saver(variables).export_meta_graph()
        handles = {name: variables[key].op.name for name, key in keys.items()}
        for node in nodes.values():
            node.input[:] = [handles.get(tensor.removesuffix(":0"), tensor) for tensor in node.input]
        keep_nodes(self.graph, set(nodes) - set(keys))
        self.graph.graph_def.node.extend(made.graph_def.node)
        self._meta_graph.saver_def.CopyFrom(made.saver_def)
        self._meta_graph.collection_def["variables"].CopyFrom(made.collection_def["variables"])


def _variable_like(value: np.ndarray) -> tf.Variable:
    dtype = tf.string if value.dtype.kind in "OS" else value.dtype
    return tf.compat.v1.Variable(tf.zeros(value.shape, dtype), trainable=False, use_resource=True)


def _named_tensors(meta_graph: MetaGraphDef) -> list[str]:
    """All that a loader or a caller looks up by name."""
    collections = meta_graph.collection_def.values()
    listed_assets = [AssetFileDef.FromString(asset.value) for stored in collections for asset in stored.any_list.value]
    ends = (end for signature in meta_graph.signature_def.values() for end in (signature.inputs, signature.outputs))
    return [
        *(tensor for end in ends for tensor in tensors_of(end).values()),
        *(name for collection in collections for name in collection.node_list.value),
        *(asset.tensor_info.name for asset in (*meta_graph.asset_file_def, *listed_assets)),
    ]


def serving_model(model: Model, graphs: list[ServingGraph]) -> Model:
    """Finishes `graphs`, and drops the model's other meta graphs."""
    values = {key: value for graph in graphs for key, value in graph.finish().items()}
    kept = tuple(served.graph for served in graphs)
    for position in reversed(range(len(model.graphs))):
        if model.graphs[position] not in kept:
            del model.proto.meta_graphs[position]
    return replace(model, graphs=kept, new_checkpoint=values)
