"""Adds a model's outputs to a Spark data frame. Every executor needs this package, and the model at the same path."""

import dataclasses
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame
from pyspark.sql.types import ArrayType, FloatType, StringType, StructField, StructType

from model_modifier.errors import RefusalError
from model_modifier.evaluate.predictor import Predictor, Wiring
from model_modifier.evaluate.tables import Text
from model_modifier.evaluate.tokens import Tokenizer


@dataclasses.dataclass(frozen=True)
class Scoring:
    model: Path
    """An absolute path. The tokenizer lies beside the model."""
    text_columns: tuple[str, ...] = ("text",)
    """One, or two for pairs."""
    outputs: tuple[str, ...] = ()
    """By default, all that have one vector for each text."""
    batch_size: int = 32
    max_length: int | None = None


class Scorer:
    def __init__(self, scoring: Scoring) -> None:
        self.scoring = scoring
        self.tokenizer = Tokenizer.load(scoring.model)
        wiring = Wiring(outputs=scoring.outputs)
        self.predictor = Predictor(scoring.model, wiring, self.tokenizer.pad_id, self.tokenizer.pads_left)
        self.max_length = self.predictor.max_length(scoring.max_length, self.tokenizer.max_length)
        shapes = self.predictor.outputs
        self.outputs = [name for name, shape in shapes.items() if shape.rank == 2 and shape[1] is not None]
        if not self.outputs or len(self.outputs) < len(scoring.outputs):
            found = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
            raise RefusalError(f"{scoring.model} gives {found}: only outputs of shape [batch, width] can be scored")

    def add_outputs(self, records: pa.RecordBatch) -> pa.RecordBatch:
        """A row whose first text is null gets null outputs; one whose second text is null is no pair."""
        cells = zip(*(records.column(name).to_pylist() for name in self.scoring.text_columns), strict=True)
        texts: dict[int, Text] = {
            index: row[0] if None in row or len(row) == 1 else row
            for index, row in enumerate(cells)
            if row[0] is not None
        }
        rows = self.tokenizer.encode(list(texts.values()), self.max_length)
        found = self.predictor.predict(rows, self.outputs, self.scoring.batch_size, progress=False)
        results = dict(zip(texts, found, strict=True))
        for name in self.outputs:
            vectors = [results[index][name] if index in results else None for index in range(len(records))]
            records = records.append_column(name, pa.array(vectors, pa.list_(pa.float32())))
        return records


def score(frame: DataFrame, scoring: Scoring, rows_per_task: int = 5000) -> DataFrame:
    """`frame` with a column of floats for each output, in no particular order. Each task batches its rows by length."""
    for name in scoring.text_columns:
        if name not in frame.columns or not isinstance(frame.schema[name].dataType, StringType):
            raise RefusalError(f"the data has no column of strings named {name!r}; it has {', '.join(frame.columns)}")
    outputs = Scorer(scoring).outputs  # A model that cannot be scored is refused here, not in every task.
    for name in outputs:
        if name.casefold() in map(str.casefold, frame.columns):
            raise RefusalError(f"the model's output {name!r} has the name of a column: rename that column")
    # Spark splits a file by its size, which says little about the work here.
    tasks = max(frame.sparkSession.sparkContext.defaultParallelism, math.ceil(frame.count() / rows_per_task))
    # mapInArrow takes a dot in a column's name for a step into a struct, so the columns pass through it by number.
    numbered = frame.toDF(*(f"_{index}" for index in range(len(frame.columns))))
    text_columns = tuple(numbered.columns[frame.columns.index(name)] for name in scoring.text_columns)
    task = functools.partial(_score_partition, dataclasses.replace(scoring, text_columns=text_columns))
    schema = StructType([*numbered.schema, *(StructField(name, ArrayType(FloatType())) for name in outputs)])
    return numbered.repartition(tasks).mapInArrow(task, schema).toDF(*frame.columns, *outputs)


def _score_partition(scoring: Scoring, partition: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    files = [scoring.model, *scoring.model.rglob("*")]
    changed = max(file.stat().st_ctime_ns for file in files if file.is_file())
    return map(_workers_scorer(scoring, changed).add_outputs, partition)


@functools.lru_cache(maxsize=1)
def _workers_scorer(scoring: Scoring, _changed: int) -> Scorer:
    """Spark keeps a Python worker between tasks and jobs, and with it this cache, until the model's files change."""
    threads = TaskContext.get().cpus()
    os.environ.update(dict.fromkeys(["TF_NUM_INTRAOP_THREADS", "RAYON_NUM_THREADS"], str(threads)))
    os.environ["TF_NUM_INTEROP_THREADS"] = "1"
    print(f"Worker {os.getpid()} loads {scoring.model}; threads: {threads}", file=sys.stderr)
    return Scorer(scoring)
