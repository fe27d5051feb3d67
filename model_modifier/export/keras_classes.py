"""Exports a model through the TensorFlow classes of `transformers`."""

import logging
import os
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from model_modifier.errors import RefusalError, first_line
from model_modifier.export.folder import FROZEN_GRAPH, new_export
from model_modifier.export.source import Source
from model_modifier.export.variant import HEADS, Variant, task_head


def load_pretrained(source: Source, head: str | None, seed: int = 0, **config_changes: Any) -> tuple[Any, Any]:
    """The Keras model and its tokenizer. Weights that the source lacks, such as a new head's, are drawn from `seed`."""
    transformers, keras = import_transformers()
    keras.utils.set_random_seed(seed)
    where = {"pretrained_model_name_or_path": source.name, "revision": source.revision}
    try:
        config = transformers.AutoConfig.from_pretrained(**where, **config_changes)
        model_class = getattr(transformers, "TFAutoModel" + HEADS[head or task_head(config.architectures or [])])
        model, loaded = model_class.from_pretrained(**where, config=config, output_loading_info=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(**where)
    except (OSError, TypeError, ValueError, ImportError) as error:
        raise RefusalError(f"cannot load {source.name} and its tokenizer: {first_line(error)}") from error
    if loaded["missing_keys"]:
        print(f"warning: random values stand in for {', '.join(loaded['missing_keys'])}", file=sys.stderr)
    return model, tokenizer


def save(model: Any, tokenizer: Any, folder: Path, variant: Variant, record: str) -> None:
    """Writes the export, which appears whole or not at all, in place of an older one."""
    signature = _mean_pooled(model) if variant.pooling else None
    with new_export(folder, record) as new:
        if variant.frozen:
            new.mkdir()
            graph = _freeze(signature or model.serving.get_concrete_function(model.input_signature))
            (new / FROZEN_GRAPH).write_bytes(graph.SerializeToString())
        else:
            with tempfile.TemporaryDirectory(dir=new.parent) as scratch:
                model.save_pretrained(scratch, saved_model=True, signatures=signature)
                Path(scratch, "saved_model", "1").rename(new)
        model.config.save_pretrained(new)
        tokenizer.save_pretrained(new)


def import_transformers() -> tuple[ModuleType, ModuleType]:
    """`transformers` and `tf_keras`, which are optional and take seconds to import."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Keras warns about each dropout layer and each function that it saves.
    for logger in ("tensorflow", "absl"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    try:
        import tf_keras
        import transformers
    except ImportError as error:
        raise RefusalError(f"{error}: run `pip install '.[hub]'` in model-modifier's folder") from error
    return transformers, tf_keras


def _mean_pooled(model: Any) -> Any:
    @tf.function
    def embed(inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        hidden = model(inputs).last_hidden_state
        mask = tf.cast(inputs["attention_mask"], hidden.dtype)[:, :, None]
        total, count = tf.reduce_sum(hidden * mask, axis=1), tf.reduce_sum(mask, axis=1)
        return {"sentence_embedding": total / tf.maximum(count, 1e-9)}

    return embed.get_concrete_function(model.input_signature)


def _freeze(function: Any) -> tf.compat.v1.GraphDef:
    """The function as a graph of constants, whose last nodes have the names of its outputs."""
    frozen = convert_variables_to_constants_v2(function)
    graph = frozen.graph.as_graph_def()
    outputs = tf.nest.pack_sequence_as(function.structured_outputs, frozen.outputs)
    names = {tensor.op.name: name for name, tensor in outputs.items()}
    for node in graph.node:
        node.name = names.get(node.name, node.name)
    return graph
