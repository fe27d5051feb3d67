"""How a model is exported."""

from dataclasses import dataclass

from model_modifier.errors import RefusalError

# For each head, how the names of `transformers`' classes end.
HEADS = {
    "classification": "ForSequenceClassification",
    "question-answering": "ForQuestionAnswering",
    "token-classification": "ForTokenClassification",
    "masked-lm": "ForMaskedLM",
    "none": "",
}
_TASK_HEADS = ("classification", "question-answering", "token-classification")


@dataclass(frozen=True)
class Variant:
    """How a model is exported. With no `head`, it gets the task head that it was fine-tuned with, if any."""

    head: str | None = None
    pooling: str | None = None
    frozen: bool = False

    def __post_init__(self) -> None:
        if self.pooling and self.head not in (None, "none"):
            raise RefusalError(f"pooling takes the place of a task head: leave out the head {self.head!r}")

    @property
    def suffix(self) -> str:
        parts = ["encoder" if self.head == "none" else self.head, self.pooling, "frozen" if self.frozen else None]
        return "".join(f"-{part}" for part in parts if part)


def task_head(architectures: list[str]) -> str:
    return next((head for head in _TASK_HEADS for name in architectures if name.endswith(HEADS[head])), "none")
