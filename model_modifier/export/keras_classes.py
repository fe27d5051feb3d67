"""Exports a model through the TensorFlow classes of `transformers`."""

import logging
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import tensorflow as tf

from model_modifier.errors import RefusalError, first_line
from model_modifier.export.check import Arrays, check, samples
from model_modifier.export.folder import new_export
from model_modifier.export.plan import Plan
from model_modifier.export.signature import checked_signature, write_signature
from model_modifier.export.source import Source
from model_modifier.export.text_input import TextInput
from model_modifier.export.variant import HEADS, Variant, task_head
from model_modifier.model.tokenizer import PIPELINE_FILE, from_transformers


def export_through_keras(plan: Plan, text: TextInput, folder: Path) -> None:
    model = _load_model(plan.source, plan.head)
    try:
        _write(model, plan, text, folder)
    except (tf.errors.OpError, AttributeError, ImportError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise RefusalError(f"{type(model).__name__} cannot be traced: {first_line(error)}") from error


def load_pretrained(source: Source, head: str | None, seed: int = 0, **config_changes: Any) -> tuple[Any, Any]:
    """The Keras model and its tokenizer. Weights that the source lacks, such as a new head's, are drawn from `seed`."""
    try:
        model = _load_model(source, head, seed, **config_changes)
        return model, import_transformers()[0].AutoTokenizer.from_pretrained(**source.where)
    except (RefusalError, OSError, TypeError, ValueError, ImportError) as error:
        raise RefusalError(f"cannot load {source.name} and its tokenizer: {first_line(error)}") from error


def save(model: Any, tokenizer: Any, folder: Path, variant: Variant, record: str) -> None:
    """Exports a model that is in memory. It appears whole or not at all, in place of an older export."""
    with new_export(folder, record) as new:
        model.config.save_pretrained(new)
        tokenizer.save_pretrained(new)
        if tokenizer.is_fast:
            from_transformers(tokenizer).save(str(new / PIPELINE_FILE))
        _write(model, Plan(Source(str(new), ""), variant), TextInput(tokenizer.padding_side == "left"), new)


def import_transformers() -> tuple[ModuleType, ModuleType]:
    """`transformers` and `tf_keras`, which are optional and take seconds to import."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Keras warns about each dropout layer and each function that it saves.
    for logger in ("tensorflow", "absl"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"The initializer \w+ is unseeded")  # Loaded weights replace what it draws.
    try:
        import tf_keras
        import transformers
    except ImportError as error:
        raise RefusalError(f"{error}: run `pip install '.[hub]'` in model-modifier's folder") from error
    return transformers, tf_keras


def report_missing(names: Sequence[str]) -> None:
    """A new head may start from random weights. A numbered layer that would has been stored under other names."""
    if layer := next((name for name in names if re.search(r"[._/]\d+[./]", name)), None):
        raise RefusalError(f"the checkpoint has no weight for {layer}")
    if names:
        print(f"warning: random values stand in for {', '.join(names)}", file=sys.stderr)


def _load_model(source: Source, head: str | None, seed: int = 0, **config_changes: Any) -> Any:
    transformers, keras = import_transformers()
    keras.utils.set_random_seed(seed)
    try:
        config = transformers.AutoConfig.from_pretrained(**source.where, **config_changes)
        head = head or task_head(config.architectures or [])
        model_class = getattr(transformers, "TFAutoModel" + HEADS[head])
        model, loaded = model_class.from_pretrained(**source.where, config=config, output_loading_info=True)
    except Exception as error:  # A missing class, file or library, or weights that do not fit.
        has_no_class = re.match("Unrecognized configuration|The checkpoint you are trying", first_line(error))
        cause = f"transformers {transformers.__version__} has no TensorFlow class for it"
        raise RefusalError(cause if has_no_class else first_line(error)) from error
    report_missing([name for name in loaded["missing_keys"] if head != "none" or "decoder" not in name])
    return model


def _write(model: Any, plan: Plan, text: TextInput, folder: Path) -> None:
    specs = dict(model.input_signature)
    is_encoder_alone = plan.head == "none" and "decoder_input_ids" in specs
    encoder = model.get_encoder() if is_encoder_alone else model
    if is_encoder_alone:
        specs = {name: spec for name, spec in specs.items() if not name.startswith("decoder_")}
    if plan.embedding and plan.config.get("type_vocab_size") == 0:
        specs.pop("token_type_ids", None)
    cases = _cases(encoder, samples(specs, plan.config))
    if plan.embedding or is_encoder_alone:
        signature = checked_signature(
            lambda inputs: encoder(inputs, return_dict=True), specs, cases, plan, text, autograph=True
        )
    else:
        signature = model.serving.get_concrete_function(specs)
        check(signature, cases)
    if plan.variant.frozen or is_encoder_alone or (plan.embedding and plan.embedding.variables):
        write_signature(signature, folder, plan.variant.frozen)
        return
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        model.save_pretrained(scratch, saved_model=True, signatures=signature if plan.embedding else None)
        for part in Path(scratch, "saved_model", "1").iterdir():
            part.rename(folder / part.name)


def _cases(encoder: Any, batches: Sequence[Arrays]) -> list[tuple[Arrays, Arrays]]:
    """Some classes, such as those that need an end token or a large image, reject made-up inputs."""
    cases: list[tuple[Arrays, Arrays]] = []
    cause = ""
    for inputs in batches:
        try:
            outputs = encoder(dict(inputs), return_dict=True)
        except Exception as error:  # Each class has errors of its own.
            cause = first_line(error)
        else:
            cases.append((inputs, dict(outputs)))
    if not cases:
        print(f"note: the export is not checked, since the model rejects made-up inputs: {cause}", file=sys.stderr)
    return cases
