"""Loads a SavedModel or a frozen graph into a session.

A session runs every kind of model, and starts sooner than `tf.saved_model.load`, which rebuilds each traced function.
"""

import importlib
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.saved_model.loader_impl import SavedModelLoader

from model_modifier.errors import RefusalError
from model_modifier.model import Graph, Model
from model_modifier.model.calls import functions_reached
from model_modifier.model.edges import tensors_of
from model_modifier.model.frozen import loose_ends, set_up_nodes
from model_modifier.model.op_defs import op_def
from model_modifier.model.pruning import drop_uncalled_functions
from model_modifier.model.sessions import unoptimized_config
from model_modifier.op.node import bert_ops
from model_modifier.op.standalone import serving_graph
from model_modifier_runtime.errors import InputError
from model_modifier_runtime.signature import DEFAULT_SIGNATURE, PREDICT_METHOD, Arrays, Signature, Spec


class Session:
    def __init__(self, model: Model, threads: int | None = None) -> None:
        self.path, self.graph = model.path, serving_graph(model)
        _register_text_ops(self.path, self.graph)
        config = _config(model)
        config.intra_op_parallelism_threads = threads or 0
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        try:
            with self._session.graph.as_default():
                _load(model, self.graph, self._session)
        except (tf.errors.OpError, ValueError) as error:
            raise RefusalError(f"{self.path} cannot be loaded: {_cause(error)}") from error

    def signature(self, name: str | None = None, outputs: Sequence[str] = ()) -> Signature:
        """`outputs` keeps only those, in that order. In a frozen graph they may be any tensors."""
        name, input_tensors, output_tensors = _ends(self.path, self.graph, name)
        feeds = {key: self._session.graph.get_tensor_by_name(tensor) for key, tensor in input_tensors.items()}
        fetches = {output: self._output(output, output_tensors) for output in outputs or output_tensors}

        def run(batches: Sequence[Arrays]) -> list[Arrays]:
            return [self._run(fetches, {feeds[key]: value for key, value in batch.items()}) for batch in batches]

        inputs, results = ({key: _spec(tensor) for key, tensor in side.items()} for side in (feeds, fetches))
        method = self.graph.signatures[name].method_name if name else ""
        return Signature(inputs, results, run, merges=False, method=method or PREDICT_METHOD)

    def _output(self, output: str, tensors: Mapping[str, str]) -> tf.Tensor:
        try:
            tensor = tensors[output] if self.graph.signatures else output if ":" in output else f"{output}:0"
            return self._session.graph.get_tensor_by_name(tensor)
        except (KeyError, ValueError) as error:
            raise RefusalError(f"{self.path} has no output {output!r}; it has {', '.join(tensors)}") from error

    def _run(self, fetches: Mapping[str, tf.Tensor], feeds: Mapping[tf.Tensor, np.ndarray]) -> Arrays:
        try:
            results = self._session.run(fetches, feeds)
        except (tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError) as error:
            raise InputError(
                f"{self.path} failed on this input: {_cause(error)}. Check the tokenizer and the length."
            ) from error
        except tf.errors.OpError as error:
            raise RefusalError(f"{self.path} failed: {_cause(error)}") from error
        return {name: np.asarray(value, object if type(value) is bytes else None) for name, value in results.items()}


def _spec(tensor: tf.Tensor) -> Spec:
    return Spec(tensor.dtype.name, None if tensor.shape.rank is None else tuple(tensor.shape), tensor.name)


def _ends(path: Path, graph: Graph, name: str | None) -> tuple[str | None, dict[str, str], dict[str, str]]:
    signatures = graph.signatures
    if not signatures and name is None:
        return None, *loose_ends(graph)
    name = name or (next(iter(signatures)) if len(signatures) == 1 else DEFAULT_SIGNATURE)
    if name not in signatures:
        raise RefusalError(f"{path} has no signature {name!r}: give --signature one of [{', '.join(signatures)}]")
    return name, tensors_of(signatures[name].inputs), tensors_of(signatures[name].outputs)


def _register_text_ops(path: Path, graph: Graph) -> None:
    """A model that tokenises mostly does so with ops of tensorflow-text."""
    functions = graph.functions()
    called = (functions[name].node_def for name in functions_reached(graph, graph.graph_def.node))
    ops = {node.op for nodes in (graph.graph_def.node, *called) for node in nodes} - functions.keys()
    if unknown := sorted(op for op in ops if op_def(op) is None):
        try:
            importlib.import_module("tensorflow_text")
        except ImportError as error:
            version = ".".join(tf.__version__.split(".")[:2])
            raise RefusalError(
                f"{path} cannot be loaded: TensorFlow has no op {unknown[0]}. "
                f"If it belongs to tensorflow-text, run `pip install 'tensorflow-text=={version}.*'`"
            ) from error


def _config(model: Model) -> tf.compat.v1.ConfigProto:
    """TensorFlow's optimisers copy a frozen graph's weights in each pass, and have little to gain once it is fused."""
    if not (model.is_frozen and bert_ops(model)):
        return tf.compat.v1.ConfigProto()
    config = unoptimized_config()
    config.experimental.disable_output_partition_graphs = True
    return config


def _load(model: Model, graph: Graph, session: tf.compat.v1.Session) -> None:
    if graph.meta_graph is None:
        tf.import_graph_def(graph.graph_def, name="")
        session.run(set_up_nodes(graph))
        return
    # Keras saves hundreds of functions that no signature calls, and importing them would take most of the load time.
    drop_uncalled_functions(graph)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "saved_model.pb").write_bytes(SavedModel(meta_graphs=[graph.meta_graph]).SerializeToString())
        for part in ("variables", "assets"):
            Path(folder, part).symlink_to((model.graph_file.parent / part).resolve())
        SavedModelLoader(folder).load(session, graph.tags, clear_devices=True)


def _cause(error: Exception) -> str:
    """The line of TensorFlow's message that states the cause, which stands before the place where it arose."""
    message = error.message if isinstance(error, tf.errors.OpError) else str(error)
    lines = message.partition("\t [[")[0].strip().splitlines()
    return lines[-1].strip() if lines else message
