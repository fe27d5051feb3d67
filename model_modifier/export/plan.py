"""What an export of one source in one variant consists of, whichever route its encoder takes."""

import json
import re
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tensorflow as tf

from model_modifier.errors import RefusalError
from model_modifier.export.embedding import Embedding
from model_modifier.export.sentence_transformers_modules import MODEL_FILE, MODULES_FILE, read_embedding
from model_modifier.export.source import Source
from model_modifier.export.text_input import TextInput
from model_modifier.export.variant import Variant, task_head

HIDDEN_NAMES = ("last_hidden_state", "token_embeddings")
_ALWAYS_RECORDED = ("head", "pooling", "frozen")


@dataclass(frozen=True)
class Plan:
    source: Source
    variant: Variant

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.source.settings("config.json")

    @property
    def is_sentence_model(self) -> bool:
        """A reranker, or a classifier that was fine-tuned from such a model, may have the modules' file too."""
        has_head = task_head(self.config.get("architectures") or []) != "none"
        kind = self.source.settings(MODEL_FILE).get("model_type") or ("CrossEncoder" if has_head else None)
        return (self.source.folder / MODULES_FILE).is_file() and kind != "CrossEncoder"

    @property
    def keeps_modules(self) -> bool:
        return self.is_sentence_model and not (self.variant.pooling or self.variant.head)

    @property
    def head(self) -> str:
        is_pooled = self.variant.pooling not in (None, "none") or self.is_sentence_model
        return self.variant.head or ("none" if is_pooled else task_head(self.config.get("architectures") or []))

    @property
    def prompt(self) -> str:
        """What the tokenizer puts before each text."""
        settings = self.source.settings(MODEL_FILE)
        prompts = settings.get("prompts") or {}
        name = self.variant.prompt or (self.keeps_modules and settings.get("default_prompt_name"))
        if name and name not in prompts:
            raise RefusalError(
                f"{self.source.name} has no prompt named {name!r}; it has {', '.join(prompts) or 'none'}"
            )
        if not name and (listed := ", ".join(f"{key} = {text!r}" for key, text in prompts.items() if text)):
            print(
                f"note: put one of these prompts before each text, or export with --prompt: {listed}", file=sys.stderr
            )
        return prompts[name] if name else ""

    @cached_property
    def embedding(self) -> Embedding | None:
        pooling = self.variant.pooling
        if pooling not in (None, "none"):
            return Embedding(["lasttoken" if pooling == "last" else pooling])
        return read_embedding(self.source) if self.keeps_modules else None

    @property
    def suffix(self) -> str:
        """Tells this export from the source's others in the cache."""
        variant = self.variant
        parts = ["sentence" if self.is_sentence_model else None, "encoder" if variant.head == "none" else variant.head]
        parts += [variant.pooling, variant.prompt, variant.route, "frozen" if variant.frozen else None]
        return "".join("-" + re.sub(r"[^\w-]", "_", part) for part in parts if part)

    @property
    def name(self) -> str:
        path = Path(self.source.name)
        return f"{self.source.folder.name}-{path.stem}" if self.source.is_onnx_file else path.name

    @property
    def record(self) -> str:
        options = {name: value for name, value in asdict(self.variant).items() if value or name in _ALWAYS_RECORDED}
        return json.dumps(asdict(self.source) | options | ({"sentence": True} if self.is_sentence_model else {}))

    def outputs(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any], text: TextInput) -> dict[str, tf.Tensor]:
        """The export's outputs, given the encoder's."""
        if self.embedding is None:
            return dict(outputs)
        hidden = next((tf.convert_to_tensor(outputs[name]) for name in HIDDEN_NAMES if name in outputs), None)
        if hidden is None or hidden.shape.rank != 3:
            raise RefusalError(
                f"it has no last_hidden_state of [batch, length, width] to pool, only {', '.join(outputs)}"
            )
        mask = inputs.get("attention_mask") if "input_ids" in inputs else None
        return {"sentence_embedding": self.embedding(hidden, mask, text.pads_left, text.prompt_tokens)}
