"""What a run found. `dataclasses.asdict` of `Results` is the JSON file."""

import statistics
from dataclasses import dataclass, field

from benchmarks.protocol import Precision


@dataclass(frozen=True)
class Workload:
    name: str
    batch_size: int
    length: int
    tokens: int
    """Without padding."""
    operations: float
    """The multiplications and additions that the outputs need."""


@dataclass(frozen=True)
class Agreement:
    """How far outputs are from those of the stock model in fp32."""

    largest_difference: float
    rms_error: float
    answers: int
    """How many predictions were compared; none for embeddings."""
    changed_answers: int


@dataclass
class Row:
    engine: str
    precision: Precision
    version: str
    start_seconds: float
    """From starting the process to the answer to one short request."""
    seconds: dict[str, list[float]] = field(default_factory=dict)
    """For each workload, the time of a batch in each repeat."""
    resident_bytes: int = 0
    peak: float | None = None
    """The multiply-add peak of all threads, in operations a second."""
    agreement: Agreement | None = None
    sst2_agreement: Agreement | None = None
    sst2_accuracy: float | None = None

    @property
    def name(self) -> str:
        return f"{self.engine} {self.precision}"

    def median(self, workload: str) -> float:
        return statistics.median(self.seconds[workload])

    def spread(self, workload: str) -> float:
        """Half the range of the repeats, as a share of their median."""
        return (max(self.seconds[workload]) - min(self.seconds[workload])) / 2 / self.median(workload)


@dataclass(frozen=True)
class Results:
    model: str
    cpu: str
    conditions: str
    workloads: list[Workload]
    rows: list[Row]
    notes: list[str]
