"""How a model is exported."""

from dataclasses import dataclass

from model_modifier.errors import RefusalError

# For each head, how the names of `transformers`' classes end.
HEADS = {
    "classification": "ForSequenceClassification",
    "question-answering": "ForQuestionAnswering",
    "token-classification": "ForTokenClassification",
    "image-classification": "ForImageClassification",
    "masked-lm": "ForMaskedLM",
    "none": "",
}
POOLINGS = ("mean", "cls", "last", "none")
ROUTES = ("keras", "pytorch", "onnx")
_TASK_HEADS = ("classification", "question-answering", "token-classification", "image-classification")


@dataclass(frozen=True)
class Variant:
    """With no `head` or `pooling`, a model keeps its task head or its sentence-transformers modules, if it has any."""

    head: str | None = None
    pooling: str | None = None
    frozen: bool = False
    prompt: str | None = None
    """The name of the sentence-transformers prompt that the tokenizer puts before each text."""
    route: str | None = None
    """By default, the first of `ROUTES` that works."""
    trust_remote_code: bool = False
    """Traces the PyTorch class that the repository itself holds, which runs its code."""

    def __post_init__(self) -> None:
        for value, choices in ((self.head, HEADS), (self.pooling, POOLINGS), (self.route, ROUTES)):
            if value is not None and value not in choices:
                raise RefusalError(f"{value!r} is not one of {', '.join(choices)}")
        if self.trust_remote_code and self.route not in (None, "pytorch"):
            raise RefusalError(f"a repository's own code is for PyTorch: leave out the route {self.route!r}")
        if self.pooling not in (None, "none") and self.head not in (None, "none"):
            raise RefusalError(f"pooling takes the place of a task head: leave out the head {self.head!r}")


def task_head(architectures: list[str]) -> str:
    return next((head for head in _TASK_HEADS for name in architectures if name.endswith(HEADS[head])), "none")
