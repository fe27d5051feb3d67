"""Replaces the BERT encoder of a SavedModel or a frozen graph by one fast op, or applies a recipe of your own."""

import argparse
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import tensorflow as tf

from model_modifier import cli
from model_modifier.bert.layers import check_target
from model_modifier.bert.recipe import bert_recipe
from model_modifier.errors import RefusalError
from model_modifier.graph.body import Node
from model_modifier.match.files import read_proto
from model_modifier.match.recipe_pb2 import Recipe
from model_modifier.match.recipes import CheckedRecipe, check_recipe
from model_modifier.model import Model, check_destination, keep_outputs, pin_shape, read_model, write_model
from model_modifier.model.op_defs import op_def
from model_modifier.op.compact import compact as compacted
from model_modifier.report import FunctionReport, Report
from model_modifier.rewrite.bodies import BodyRewriter, Ledger
from model_modifier.rewrite.graphs import GraphRewriter
from model_modifier.settings import OP, Settings, bert_ops
from model_modifier.verify.check import NumericCheck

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
    outputs: Collection[str] | None = None,
    static_shape: Sequence[int] | None = None,
    check: bool = True,
) -> Report:
    """Writes `model` to `output` with its encoders fused. The arguments are those of the command.

    Raises `RefusalError`, with nothing written, if no part of the model matches or the numeric check fails.
    """
    checked = _load_recipe(recipe)
    settings = Settings(quantization or None, bfloat16 or None, skip_padding or None)
    if checked.target.op != OP and (settings != Settings() or compact):
        raise checked.refusal(f"precision, padding and compact weights are settings of {OP}, which is not its target")
    stored = read_model(model)
    check_destination(stored.path, output, force=force)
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
    functions = tuple(
        FunctionReport(name, tuple(each.encoders), tuple(each.replacements), tuple(dict.fromkeys(each.left)))
        for name, each in ledgers
        if each.changes or each.left
    )
    write_model(compacted(stored) if compact else stored, output, force=force)
    notes = [*(note for _, ledger in ledgers for note in ledger.notes), *_notes(stored, functions)]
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
        bodies = BodyRewriter(recipe, settings, NumericCheck(graph.checkpoint) if check else None)
        tags = f" [{', '.join(graph.tags)}]" if len(model.graphs) > 1 else ""
        try:
            yield from ((name + tags, ledger) for name, ledger in GraphRewriter(graph, bodies).run())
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
    if runs_in_session and any(encoder.rows not in ("all", "attended") for encoder in encoders):
        yield (
            "Tensors that lack the unread rows were renamed, so that a session cannot fetch them by mistake. "
            "To keep one whole, make it an output: in a frozen graph, name it with --outputs."
        )
    if encoders and tf.config.list_physical_devices("GPU"):
        yield (
            "This machine has a GPU, but BertOp runs only on the CPU, so the original model may be faster here. "
            "To keep all of the fused model on the CPU, set CUDA_VISIBLE_DEVICES=-1."
        )


def _shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(size) for size in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of sizes, such as 1,64") from None


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m model_modifier.replace", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a SavedModel folder or a frozen .pb file; it is never changed")
    add(
        *("-o", "--output"),
        metavar="OUT",
        type=Path,
        required=True,
        help="the SavedModel to write or, if it ends in .pb, the graph file alone, which uses the original variables",
    )
    add("--force", action="store_true", help="replace OUT if it is a model")
    add("-q", "--quantization", action="store_true", help="compute the encoder's products in int8")
    add("-b", "--bfloat16", action="store_true", help="compute them in bfloat16; with -q, those that are not int8")
    add("--compact", action="store_true", help="for serving only: store the encoder's weights in that precision")
    add("--skip-padding", action="store_true", help="give zeros at padded positions, for callers that ignore them")
    add("--outputs", metavar="NAME", nargs="+", help="keep only these outputs, which often lets padding be dropped")
    add("--static-shape", metavar="BATCH,LENGTH", type=_shape, help="pin the shape of the inputs, such as 1,64")
    add("-r", "--recipe", type=Path, help="apply this recipe, from make_recipe, instead of the built-in one for BERT")
    add("--op-library", metavar="PATH", type=Path, help="load the library that holds the recipe's target op")
    add("--no-check", dest="check", action="store_false", help="do not run the replacement against the original")
    add("--json", action="store_true", help="print the report as JSON")
    options = vars(parser.parse_args(argv))
    as_json, library = options.pop("json"), options.pop("op_library")
    if library:
        try:
            tf.load_op_library(str(library.absolute()))
        except tf.errors.OpError as error:
            raise RefusalError(f"Cannot load {library}: {error.message}. Build it for this TensorFlow.") from error
    report = replace(**options)
    print(report.to_json() if as_json else report)


if __name__ == "__main__":
    cli.run(main)
