"""Adds a model's outputs to a Spark data frame. Every executor needs the model at the same path, and this package or,
for a SavedModel, model-modifier.
"""

import dataclasses
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame
from pyspark.sql.types import ArrayType, FloatType, StringType, StructField, StructType

from model_modifier_runtime.errors import RefusalError
from model_modifier_runtime.loading import load_any
from model_modifier_runtime.tokens import Text


@dataclasses.dataclass(frozen=True)
class Scoring:
    model: Path
    """An absolute path: a standalone folder, or a TensorFlow model with its tokenizer beside it."""
    text_columns: tuple[str, ...] = ("text",)
    """One, or two for pairs."""
    outputs: tuple[str, ...] = ()
    """By default, all that have one vector for each text."""
    batch_size: int = 32
    max_length: int | None = None


class Scorer:
    def __init__(self, scoring: Scoring, threads: int | None = None) -> None:
        self.scoring = scoring
        self.reader = load_any(scoring.model, threads, scoring.outputs).reader
        self.reader.plan(["Checks the length."], scoring.max_length)
        specs = self.reader.signature.outputs
        self.outputs = [name for name, spec in specs.items() if spec.may_have_rank(2) and spec.size(1) is not None]
        if not self.outputs or len(self.outputs) < len(scoring.outputs):
            found = ", ".join(f"{name} {spec.shape}" for name, spec in specs.items())
            raise RefusalError(f"{scoring.model} gives {found}: only outputs of shape [batch, width] can be scored")

    def add_outputs(self, records: pa.RecordBatch) -> pa.RecordBatch:
        """A row whose first text is null gets null outputs; one whose second text is null is no pair."""
        cells = zip(*(records.column(name).to_pylist() for name in self.scoring.text_columns), strict=True)
        texts: dict[int, Text] = {
            index: row[0] if None in row or len(row) == 1 else row
            for index, row in enumerate(cells)
            if row[0] is not None
        }
        results = self._outputs(list(texts.values())) if texts else {name: [] for name in self.outputs}
        for name in self.outputs:
            by_index = dict(zip(texts, results[name], strict=True))
            vectors = [by_index.get(index) for index in range(len(records))]
            records = records.append_column(name, pa.array(vectors, pa.list_(pa.float32())))
        return records

    def _outputs(self, texts: list[Text]) -> dict[str, list[np.ndarray]]:
        """Keeps no per-token output past its batch."""
        plan = self.reader.plan(texts, self.scoring.max_length, self.scoring.batch_size)
        if cut := sum(row.is_cut for row in plan.rows):
            print(f"note: {cut} of {len(texts)} texts were cut to {max(map(len, plan.rows))} tokens", file=sys.stderr)
        runs = (self.reader.signature.run([batch])[0] for batch in plan.batches)
        results = [{name: result[name] for name in self.outputs} for result in runs]
        return {name: list(plan.gathered(results, name)) for name in self.outputs}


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
    os.environ.update(RAYON_NUM_THREADS=str(threads), TF_NUM_INTEROP_THREADS="1")
    print(f"Worker {os.getpid()} loads {scoring.model}; threads: {threads}", file=sys.stderr)
    return Scorer(scoring, threads)
