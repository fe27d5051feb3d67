"""A loaded model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from model_modifier_runtime.errors import InputError
from model_modifier_runtime.signature import DEFAULT_SIGNATURE, Arrays, Signature

if TYPE_CHECKING:
    from model_modifier_runtime.text import Reader
    from model_modifier_runtime.tokens import Text


@dataclass(frozen=True, eq=False)
class Model:
    """Any number of threads may call it at once."""

    path: Path
    signatures: Mapping[str, Signature]
    precisions: Sequence[str]
    """Of each layer: "fp32", "bfloat16" or "int8"."""
    kernels: str
    """As in "avx2 (multiply-add)"."""
    make_reader: Callable[[Signature], "Reader"] | None = None
    """Called at the first text, since callers with token ids need not wait for a tokenizer."""

    @property
    def signature(self) -> Signature:
        """`serving_default`, or else the first."""
        return self.signatures.get(DEFAULT_SIGNATURE) or next(iter(self.signatures.values()))

    @property
    def precision(self) -> str:
        """That of most layers."""
        return max(self.precisions, key=self.precisions.count, default="fp32")

    @cached_property
    def reader(self) -> "Reader":
        if self.make_reader is None:
            raise InputError(
                f"{self.path} has no tokenizer, so it takes token ids only. For text, put the tokenizer beside the "
                "original model and run `replace` again."
            )
        return self.make_reader(self.signature)

    def narrowed(self, signature: str | None = None, outputs: Sequence[str] = ()) -> "Model":
        """With one signature, which has only these outputs if any are named."""
        if signature is not None and signature not in self.signatures:
            raise InputError(f"{self.path} has no signature {signature!r}; it has {', '.join(self.signatures)}")
        whole = self.signature if signature is None else self.signatures[signature]
        if unknown := [name for name in outputs if name not in whole.outputs]:
            raise InputError(f"{self.path} has no output {unknown[0]!r}; it has {', '.join(whole.outputs)}")
        kept = {name: whole.outputs[name] for name in outputs or whole.outputs}

        def run(batches: Sequence[Arrays]) -> list[Arrays]:
            return [{name: result[name] for name in kept} for result in whole.run(batches)]

        return replace(self, signatures={signature or DEFAULT_SIGNATURE: replace(whole, outputs=kept, run=run)})

    def __call__(self, **inputs: Any) -> Arrays:
        return self.signature(**inputs)

    def from_text(self, texts: Sequence["Text"], max_length: int | None = None) -> Arrays:
        """The outputs for texts or pairs of texts, cut to `max_length` tokens. Per-token ones are padded with zeros."""
        return self.reader.outputs(texts, max_length)
