"""Turns a fused model whose signatures are each one BertOp into a folder for the runtime."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo

from model_modifier.errors import RefusalError
from model_modifier.graph.body import ARGUMENT, Body, Node, reachable
from model_modifier.graph.inline import Library, read_function, read_top_level
from model_modifier.model import EntryPoint, Graph, Kind, Model, entry_points
from model_modifier.model.frozen import as_saved_model
from model_modifier.model.paths import check_writable, real_path
from model_modifier.model.staging import staged
from model_modifier.model.text_files import read_json
from model_modifier.model.tokenizer import complete_tokenizer, has_tokenizer
from model_modifier.op.compact import Packer, weight_name
from model_modifier.op.moves import moves_to
from model_modifier.op.node import OP, description_of
from model_modifier.op.probing import observed
from model_modifier.op.weights import weight_tensors
from model_modifier.shapes.rules import infer_shapes
from model_modifier.verify.stored_values import StoredValues
from model_modifier_runtime import folder
from model_modifier_runtime.moves import DTYPES
from model_modifier_runtime.signature import DEFAULT_SIGNATURE, PREDICT_METHOD, Spec
from model_modifier_runtime.standalone import model_of
from model_modifier_runtime.text import TextSettings

_NO_EFFECT = frozenset({ARGUMENT, "NoOp", "ReadVariableOp", "VarHandleOp", "VariableV2", OP})
_NO_WORK = _NO_EFFECT | {"Const", "Identity", "IdentityN", "Placeholder"}
_NODES_NAMED = 6


def check_standalone_destination(out: str | os.PathLike[str], *, force: bool) -> None:
    """A standalone folder holds no other model, so writing over one cannot harm the source."""
    out = Path(out)
    target = real_path(out)
    check_writable(out)
    if not os.path.exists(target):
        return
    if not force:
        raise RefusalError(f"{out} exists. Choose another path, or pass --force to replace it.")
    if not target.is_dir() or (any(target.iterdir()) and not folder.is_standalone(target)):
        raise RefusalError(f"{out} is not a standalone folder, and --force replaces only that. Choose another path.")
    if others := sorted(entry.name for entry in target.iterdir() if entry.name not in folder.FILES or entry.is_dir()):
        raise RefusalError(f"{out} also holds {others[0]}, which would be lost. Move that, or choose another path.")


def write_standalone(model: Model, out: str | os.PathLike[str]) -> list[str]:
    """Returns notes on what the folder lacks."""
    contents, left_out = standalone_contents(model)
    notes = [f"The signature {name} is left out. {reason}" for name, reason in left_out.items()]
    if has_tokenizer(model.path):
        contents = _with_text(contents, model)
    else:
        notes.append(f"There is no tokenizer beside {model.path}, so the folder takes token ids only.")
    with staged(Path(out)) as new:
        folder.write_folder(new, contents)
    return notes


def standalone_contents(model: Model) -> tuple[folder.Contents, dict[str, str]]:
    """Also gives the reason for each signature that is left out. Refuses if the default one would be."""
    graph = serving_graph(model)
    definitions = signature_defs(graph)
    entries = {entry.name: entry for entry in entry_points(graph) if entry.kind == Kind.SIGNATURE}
    if not graph.signatures and model.is_frozen:
        entries = dict(zip(definitions, entries.values(), strict=True))
    if not entries:
        raise RefusalError(f"{model.path} has no signature. Export it with `signatures=`.")
    library = Library(graph)
    bodies = {name: _body(library, graph, entry) for name, entry in entries.items()}
    packer = Packer(graph, [node for body in bodies.values() for node in body.live()])
    signatures: dict[str, Any] = {}
    weights: dict[str, np.ndarray] = {}
    left_out: dict[str, str] = {}
    for name in sorted(entries, key=lambda name: name != DEFAULT_SIGNATURE):
        try:
            op, wiring = _wiring(bodies[name], entries[name], definitions[name])
            description, packed = _packed(op, graph, packer)
        except RefusalError as error:
            if name == DEFAULT_SIGNATURE or len(left_out) + 1 == len(entries):
                raise RefusalError(f"The signature {name} cannot run without TensorFlow. {error}") from error
            left_out[name] = str(error)
            continue
        names = [weight_name(content) for content in packed]
        weights |= zip(names, packed, strict=True)
        signatures[name] = wiring | {"description": description, "weights": names, "merging": None}
    contents = folder.Contents(signatures, weights)
    for name, signature in model_of(model.path, contents).signatures.items():
        signatures[name] |= observed(signatures[name], signature)
    return contents, left_out


def _with_text(contents: folder.Contents, model: Model) -> folder.Contents:
    tokenizer = complete_tokenizer(model.path)
    settings = replace(text_settings(model.graph_file.parent), split_special_tokens=tokenizer.encode_special_tokens)
    return replace(contents, tokenizer=tokenizer.to_str().encode(), text=asdict(settings))


def text_settings(beside: Path) -> TextSettings:
    """From a standalone folder, or from the config.json in another."""
    if folder.is_standalone(beside):
        return TextSettings(**folder.read_folder(beside).text or {})
    config_file = beside / "config.json"
    config = read_json(config_file) if config_file.is_file() else {}
    labels = config.get("id2label") or {}
    return TextSettings([labels[index] for index in sorted(labels, key=int)], config.get("problem_type"))


def serving_graph(model: Model) -> Graph:
    return min(model.graphs, key=lambda graph: (graph.tags != ("serve",), "serve" not in graph.tags))


def signature_defs(graph: Graph) -> Mapping[str, SignatureDef]:
    """A frozen graph gets one, from its placeholders to the nodes that nothing reads."""
    return graph.signatures if graph.meta_graph else dict(as_saved_model(graph).meta_graphs[0].signature_def)


def spec_of(info: TensorInfo) -> Spec:
    shape = tf.TensorShape(info.tensor_shape)
    return Spec(tf.as_dtype(info.dtype).name, None if shape.rank is None else tuple(shape), info.name)


def _body(library: Library, graph: Graph, entry: EntryPoint) -> Body:
    return read_function(library, entry.function, entry) if entry.function else read_top_level(library, graph, [entry])


def _wiring(body: Body, entry: EntryPoint, definition: SignatureDef) -> tuple[Node, dict[str, Any]]:
    """The op, and how its tensors come from the signature's inputs and go to its outputs."""
    live = body.live()
    ops = [node for node in live if node.op == OP]
    if len(ops) != 1:
        raise RefusalError(
            f"It runs {len(ops) or 'no'} {OP} nodes, and a standalone folder runs one. An output between two layers "
            "splits the op: name only the outputs that you need with --outputs."
        )
    (op,) = ops
    by_name = {node.name: node for node in body.nodes}
    fed = {by_name[tensor.removesuffix(":0")]: name for name, tensor in entry.inputs.items()}
    shapes = infer_shapes(live, assumed_rank=2, trusted=None)
    feeds = [moves_to(tensor, shapes, fed) for tensor in op.inputs[: -len(weight_tensors(op))]]
    fetches = {name: moves_to(body.outputs[tensor], shapes, ops) for name, tensor in entry.outputs.items()}
    outside = [tensor.node for tensor, _ in feeds if tensor.node not in fed]
    outside += [tensor.node for tensor, _ in fetches.values() if tensor.node is not op]
    outside += [node for node in live if not (node.is_pure or node.is_fed or node.op in _NO_EFFECT)]
    if outside:
        raise RefusalError(
            f"This work is outside the op: {_named(outside, op)}. If you do not need its result, name the outputs "
            "that you do with --outputs. Otherwise use --compact, which keeps that work in TensorFlow."
        )
    specs = {name: spec_of(definition.inputs[name]) for name in entry.inputs}
    if other := next((name for name, spec in specs.items() if spec.dtype not in DTYPES), None):
        raise RefusalError(f"Its input {other} is of the type {specs[other].dtype}.")
    return op, {
        "method": definition.method_name or PREDICT_METHOD,
        "inputs": {name: asdict(spec) for name, spec in specs.items()},
        "feeds": [{"input": fed[tensor.node], "moves": moves} for tensor, moves in feeds],
        "outputs": {
            name: asdict(spec_of(definition.outputs[name])) | {"output": tensor.port, "moves": moves}
            for name, (tensor, moves) in fetches.items()
        },
    }


def _named(outside: Iterable[Node], op: Node) -> str:
    """One node of each kind, from among these and what they read."""
    behind = reachable(outside, lambda node: () if node is op else node.producers())
    kinds = {node.op: node for node in reversed(behind) if node.op not in _NO_WORK and not node.is_fed}
    nodes = [node for node in behind if node in kinds.values()] or list(outside)
    return ", ".join(map(str, nodes[:_NODES_NAMED])) + (" and more" if len(nodes) > _NODES_NAMED else "")


def _packed(op: Node, graph: Graph, packer: Packer) -> tuple[dict[str, Any], list[np.ndarray]]:
    description = description_of(op.stored)
    if description.get("compact"):
        return description, StoredValues(graph.checkpoint).of(weight_tensors(op))
    return packer.pack(op)
