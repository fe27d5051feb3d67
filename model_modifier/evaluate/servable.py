"""A SavedModel or a frozen graph as one of the runtime's models, for its server and for Spark."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from model_modifier.errors import RefusalError
from model_modifier.evaluate.inputs import TextInputs, find_inputs
from model_modifier.evaluate.session import Session
from model_modifier.model import Model, read_model
from model_modifier.model.tokenizer import complete_tokenizer, has_tokenizer
from model_modifier.op.library import kernel_path
from model_modifier.op.node import bert_ops, precisions_in
from model_modifier.op.standalone import signature_defs, standalone_contents, text_settings
from model_modifier_runtime import Model as Servable
from model_modifier_runtime.errors import InputError
from model_modifier_runtime.signature import DEFAULT_SIGNATURE, Signature
from model_modifier_runtime.standalone import model_of
from model_modifier_runtime.text import Reader
from model_modifier_runtime.tokens import Tokenizer


def load_servable(path: Path, threads: int | None = None, outputs: Sequence[str] = ()) -> Servable:
    model = read_model(path)
    servable = (None if outputs else _without_tensorflow(model, threads)) or _in_session(model, threads, outputs)
    try:
        parts = (
            (Tokenizer(complete_tokenizer(path)), text_settings(model.graph_file.parent))
            if has_tokenizer(path)
            else None
        )
    except RefusalError as error:  # Clients that send token ids lose nothing.
        parts, cause = None, str(error)
    else:
        cause = f"{path} has no tokenizer beside it, so it takes token ids only."

    def make_reader(signature: Signature) -> Reader:
        if parts is None:
            raise InputError(cause)
        if isinstance(inputs := find_inputs(model, signature, {}), TextInputs):
            raise InputError(f"{path} has its tokenizer inside: send its text to :predict.")
        return Reader(signature, inputs, *parts)

    return replace(servable, make_reader=make_reader)


def _without_tensorflow(model: Model, threads: int | None) -> Servable | None:
    """The runtime gives the same bits, and can merge requests."""
    with suppress(RefusalError):
        if bert_ops(model):
            contents, left_out = standalone_contents(model)
            return None if left_out else model_of(model.path, contents, threads)
    return None


def _in_session(model: Model, threads: int | None, outputs: Sequence[str]) -> Servable:
    precisions, session = precisions_in(model), Session(model, threads)
    if outputs or model.is_frozen:
        signatures = {DEFAULT_SIGNATURE: session.signature(None, outputs)}
    else:
        signatures = {name: session.signature(name) for name in signature_defs(session.graph)}
    if not signatures:
        raise RefusalError(f"{model.path} has no signature. Export it with `signatures=`.")
    servable = Servable(model.path, signatures, precisions, "TensorFlow's kernels")
    return replace(servable, kernels=kernel_path(servable.precision)) if precisions else servable
