"""Asks a build of the op whether it accepts a model's BertOp nodes."""

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

import model_modifier
from model_modifier.errors import RefusalError
from model_modifier.model.destination import real_path
from model_modifier.model.op_defs import input_dtypes, op_def
from model_modifier.op.library import op_library_path
from model_modifier.op.node import OP

_ASK = "import sys, model_modifier.op.validation as v; print(v.objection(sys.stdin.buffer.read()), end='')"


def validate(nodes: Iterable[NodeDef], library: Path | None = None) -> None:
    """Builds each node's kernel, without running it. `library` is another build than the package's own."""
    probe = _probe(nodes).SerializeToString()
    if library is None or real_path(library) == real_path(Path(op_library_path())):
        cause = objection(probe)
    else:
        cause = _objection_of(library, probe)
    if cause:
        raise RefusalError(f"{library or 'The op'} does not accept the model: {cause}")


def _probe(nodes: Iterable[NodeDef]) -> GraphDef:
    """A graph with the nodes on a branch that is not taken."""
    with tf.Graph().as_default() as graph:
        value = tf.compat.v1.placeholder(tf.float32, name="value")
        tf.raw_ops.Switch(data=value, pred=tf.compat.v1.placeholder(tf.bool, [], "taken"), name="branch")
    probe = graph.as_graph_def()
    for index, node in enumerate(nodes):
        count = min(len(input_dtypes(node)), len(node.input))
        copy = probe.node.add(name=f"node_{index}", op=OP, input=["branch:1"] * count)
        for name in (name for name in node.attr if not name.startswith("_")):
            copy.attr[name].CopyFrom(node.attr[name])
        for name in ("input_types", "weight_types"):
            if name in node.attr:
                copy.attr[name].list.type[:] = [tf.float32.as_datatype_enum] * len(node.attr[name].list.type)
    return probe


def objection(serialised_probe: bytes) -> str:
    """Why the op in this process rejects the probe, or nothing."""
    probe = GraphDef.FromString(serialised_probe)
    nodes = [node for node in probe.node if node.op == OP]
    definition = op_def(OP)
    assert definition is not None
    # TensorFlow only logs an attribute that it does not know, and runs without it.
    if unknown := {name for node in nodes for name in node.attr} - {attr.name for attr in definition.attr}:
        return f"it has no attribute {', '.join(sorted(unknown))}. Use a newer build of model-modifier."
    try:
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            tf.import_graph_def(probe, name="")
            session.run([node.name for node in nodes], {"value:0": 0, "taken:0": False})
    except tf.errors.OpError as error:
        return next((line for line in error.message.splitlines() if f"{OP}: " in line), error.message).strip()
    except ValueError as error:
        return str(error).partition(" for '{{")[0]
    return ""


def _objection_of(library: Path, probe: bytes) -> str:
    """A process can register an op only once, so another build is asked in a process of its own."""
    search_path = [str(Path(model_modifier.__file__).parents[1]), *sys.path]
    variables = {"MODEL_MODIFIER_OP_LIBRARY": str(library.absolute()), "PYTHONPATH": os.pathsep.join(search_path)}
    asked = subprocess.run([sys.executable, "-c", _ASK], input=probe, capture_output=True, env=os.environ | variables)
    if asked.returncode:
        last_line = asked.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RefusalError(f"{library} is not a build of {OP} for this TensorFlow: {last_line}")
    return asked.stdout.decode()
