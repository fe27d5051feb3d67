"""Reads a model, applies a recipe to it, checks the result and writes it."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import tensorflow as tf

from model_modifier.bert.fusion import BertTarget
from model_modifier.bert.layers import check_target
from model_modifier.bert.recipe import bert_recipe
from model_modifier.bert.report import FunctionReport, Report
from model_modifier.errors import RefusalError
from model_modifier.graph.body import Node
from model_modifier.match.files import read_proto
from model_modifier.match.recipe_pb2 import Recipe
from model_modifier.match.recipes import CheckedRecipe, check_recipe
from model_modifier.model import Model, check_destination, keep_outputs, pin_shape, read_model, write_model
from model_modifier.model.op_defs import op_def
from model_modifier.op.compact import compact as compacted
from model_modifier.op.library import kernel_path
from model_modifier.op.node import OP, bert_ops
from model_modifier.op.precision import PrecisionCheck
from model_modifier.op.settings import Settings
from model_modifier.op.standalone import check_standalone_destination, write_standalone
from model_modifier.rewrite.graphs import GraphRewriter
from model_modifier.rewrite.replacement import NodeTarget
from model_modifier.rewrite.target import Ledger, Target
from model_modifier.verify.check import NumericCheck
from model_modifier.verify.stored_values import StoredValues

PathLike = str | os.PathLike[str]


def replace(
    model: PathLike,
    output: PathLike,
    *,
    force: bool = False,
    recipe: PathLike | Recipe | None = None,
    quantization: bool = False,
    bfloat16: bool = False,
    skip_padding: bool = False,
    compact: bool = False,
    standalone: bool = False,
    outputs: Collection[str] | None = None,
    static_shape: Sequence[int] | None = None,
    check: bool = True,
) -> Report:
    """Writes `model` to `output` with its encoders fused. The arguments are those of the command.

    Raises `RefusalError`, with nothing written, if no part of the model matches or the numeric check fails.
    """
    checked = _load_recipe(recipe)
    settings = Settings(quantization or None, bfloat16 or None, skip_padding or None)
    if checked.target.op != OP and (settings != Settings() or compact or standalone):
        raise checked.refusal(f"precision, padding and compact weights are settings of {OP}, which is not its target")
    kernel_path()  # Refuses a bad MODEL_MODIFIER_MAX_ISA before any work.
    stored = read_model(model)
    if standalone:
        check_standalone_destination(output, force=force)
    else:
        check_destination(stored.path, output, force=force)
    if standalone and bert_ops(stored) and settings == Settings() and not outputs and static_shape is None:
        return Report(str(model), str(output), (), tuple(write_standalone(stored, output)))
    if checked.target.op == OP and bert_ops(stored):
        raise RefusalError(
            f"{stored.path} is already fused. Change its settings with `python -m model_modifier.configure_bert_op`, "
            "or run `replace` on the original model."
        )
    if outputs:
        keep_outputs(stored, outputs)
    if static_shape is not None:
        pin_shape(stored, static_shape)
    ledgers = list(_rewrite(stored, checked, settings, check))
    if not any(ledger.changes for _, ledger in ledgers):
        raise _nothing_matched(stored, checked, [ledger for _, ledger in ledgers])
    functions = tuple(FunctionReport.of(name, ledger) for name, ledger in ledgers if ledger.changes or ledger.left)
    notes = [*(note for _, ledger in ledgers for note in ledger.notes), *_notes(stored, functions)]
    if standalone:
        notes += write_standalone(stored, output)
        signatures = {name for graph in stored.graphs for name in graph.signatures}
        functions = tuple(function for function in functions if function.name in signatures) or functions
    else:
        write_model(compacted(stored) if compact else stored, output, force=force)
    return Report(str(model), str(output), functions, tuple(dict.fromkeys(notes)))


def _load_recipe(recipe: PathLike | Recipe | None) -> CheckedRecipe:
    if recipe is None or isinstance(recipe, Recipe):
        checked = check_recipe(recipe or bert_recipe(), "The recipe")
    else:
        checked = check_recipe(read_proto(Path(recipe), Recipe), str(recipe))
    if op_def(checked.target.op) is None:
        raise checked.refusal(f"TensorFlow has no op named {checked.target.op}; if it is your own, pass --op-library")
    if not Node("", checked.target.op, checked.target).is_pure:
        raise checked.refusal(
            f"its target must only compute a result, but {checked.target.op} has a state or an effect"
        )
    check_target(checked)
    return checked


def _rewrite(model: Model, recipe: CheckedRecipe, settings: Settings, check: bool) -> Iterator[tuple[str, Ledger]]:
    for graph in model.graphs:
        numeric_check = NumericCheck(StoredValues(graph.checkpoint)) if check else None
        target: Target = NodeTarget(recipe, numeric_check)
        if recipe.target.op == OP:
            target = BertTarget(recipe, settings, numeric_check, PrecisionCheck())
        tags = f" [{', '.join(graph.tags)}]" if len(model.graphs) > 1 else ""
        try:
            yield from ((name + tags, ledger) for name, ledger in GraphRewriter(graph, target).run())
        except RefusalError as error:
            if str(model.path) in str(error):
                raise
            raise RefusalError(f"{model.path}: {error}") from error


def _nothing_matched(model: Model, recipe: CheckedRecipe, ledgers: Sequence[Ledger]) -> RefusalError:
    start = f"Nothing in {model.path} " + ("could be fused" if recipe.target.op == OP else "matches the recipe")
    if reasons := [reason for ledger in ledgers for reason in ledger.left]:
        return RefusalError(f"{start}. {reasons[0]}")
    if not ledgers:
        return RefusalError(f"{start}: it has no signature and no traced function. Export it with `signatures=`.")
    if recipe.target.op == OP:
        return RefusalError(f"{start}: it has no self-attention, and so no encoder. Name a model that holds one.")
    if misses := [miss for ledger in ledgers for miss in ledger.misses]:
        start += f". The best match stopped {max(misses, key=lambda miss: miss.progress)}"
    else:
        start += ": it has no arithmetic on tensors of a known rank"
    return RefusalError(f"{start}. docs/recipes.md tells how to read this, and what to do.")


def _notes(model: Model, functions: Sequence[FunctionReport]) -> Iterator[str]:
    encoders = [encoder for function in functions for encoder in function.encoders]
    if any(encoder.rows == "all" and encoder.masks for encoder in functions[0].encoders):
        yield (
            "Padded positions are computed, because they may be read. If you ignore them, as in question answering "
            "and tagging, --skip-padding saves that work. So may --outputs, if you need only a pooled output."
        )
    runs_in_session = any(graph.objects is None for graph in model.graphs)
    if runs_in_session and any(encoder.inside or encoder.rows not in ("all", "attended") for encoder in encoders):
        yield (
            "Tensors that are now inside the op, or that lack the unread rows, are gone or renamed, so that a session "
            "cannot use them by mistake. To keep one, make it an output: in a frozen graph, name it with --outputs."
        )
    if encoders and tf.config.list_physical_devices("GPU"):
        yield (
            "This machine has a GPU, but BertOp runs only on the CPU, so the original model may be faster here. "
            "To keep all of the fused model on the CPU, set CUDA_VISIBLE_DEVICES=-1."
        )
