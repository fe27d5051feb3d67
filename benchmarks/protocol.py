"""What the benchmark tells the processes that convert and run models, and what they answer."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

Batch = dict[str, np.ndarray]
"""`input_ids`, `attention_mask` and, where the model takes them, `token_type_ids`: int32 [batch, length]."""

Head = Literal["classifier", "tokens", "answers", "mean"]
OUTPUTS = {"classifier": "logits", "tokens": "logits", "answers": "start_logits", "mean": "sentence_embedding"}
"""For each head, the output that is compared."""
Precision = Literal["fp32", "bfloat16", "int8"]


class UnsupportedError(Exception):
    """The engine does not run this model at this precision on this CPU."""


@dataclass(frozen=True)
class Conversion:
    """How to write a model for a peer."""

    runtime: str
    precision: Precision
    source: str
    """A Hub name or a checkpoint folder."""
    head: Head
    head_weights: dict[str, np.ndarray]
    """The head of the TensorFlow export, by variable name: a checkpoint that has none gets a random one."""
    samples: list[Batch]
    """Input to trace and to calibrate with."""
    destination: Path


@dataclass(frozen=True)
class Setup:
    """How a worker is to load its model."""

    runtime: str
    precision: Precision
    path: Path
    head: Head
    threads: int
    callers: int

    @property
    def streams(self) -> int:
        """How many calls run side by side, in engines that divide their threads between callers."""
        return min(self.callers, self.threads)

    @property
    def threads_per_stream(self) -> int:
        return self.threads // self.streams


@dataclass(frozen=True)
class Runtime:
    """A loaded model."""

    call: Callable[[Batch], np.ndarray]
    version: str
    peak: Callable[[], float] | None = None
    """Measures the multiply-add peak of one thread, in operations a second."""
