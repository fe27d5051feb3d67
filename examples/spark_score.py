"""Scores a Parquet or text data set with PySpark, and writes it as Parquet with a column for each output.

Every executor needs MODEL at the same path, and in its Python the runtime or, for a SavedModel, model-modifier.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from model_modifier_runtime import cli
from model_modifier_runtime.cli import positive_int
from model_modifier_runtime.errors import RefusalError

try:
    from py4j.protocol import Py4JJavaError
    from pyspark.errors import PySparkException
    from pyspark.sql import DataFrame, SparkSession, functions

    from model_modifier_runtime.spark import Scoring, score
except ImportError as missing:
    sys.exit(f"error: {missing}: run `pip install '.[spark]'` in model-modifier's folder")

TEXT_COLUMNS = ("text", "second_text")


def read_lines(lines: DataFrame) -> DataFrame:
    """One text or tab-separated pair a line. Blank lines hold no text."""
    cells = functions.split(functions.regexp_replace("value", r"(?U)^\s+|\s+$", ""), r" *\t *")
    faults = {
        "this is not UTF-8 text; save it as UTF-8, or as Parquet files that end in .parquet": (
            ~functions.is_valid_utf8("value") | functions.col("value").contains("\0")
        ),
        "a line holds one text or a tab-separated pair": functions.size(cells) > 2,
    }
    for cause, is_faulty in faults.items():
        if row := lines.where(is_faulty).select(functions.input_file_name(), "value").first():
            raise RefusalError(f"{row[0]}, in the line {row[1][:60]!r}: {cause}")
    texts = [functions.get(cells, index).alias(name) for index, name in enumerate(TEXT_COLUMNS)]
    return lines.select(texts).where("text != ''")


def score_files(spark: SparkSession, args: argparse.Namespace) -> None:
    lines = spark.read.text(args.input)
    if not (files := lines.inputFiles()):
        raise RefusalError(f"{args.input} holds no file that Spark reads: it skips names that start with _ or a dot")
    if any(file.lower().endswith(".parquet") for file in files):
        frame, columns = spark.read.parquet(args.input), tuple(args.column or ["text"])
    elif args.column:
        raise RefusalError(f"{args.input} has no files that end in .parquet, so it has no columns: leave out --column")
    else:
        frame, columns = read_lines(lines), TEXT_COLUMNS
        if frame.isEmpty():
            raise RefusalError(f"{args.input} holds no text")
    scoring = Scoring(args.model.resolve(), columns, tuple(args.outputs), args.batch_size, args.max_length)
    score(frame, scoring, args.rows_per_task).write.parquet(args.output)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL", help="original, fused or standalone, with its tokenizer")
    parser.add_argument("input", metavar="INPUT", help="Parquet, or text with one text or tab-separated pair a line")
    parser.add_argument("output", metavar="OUTPUT", help="a new folder")
    parser.add_argument("--master", metavar="URL", help="default: spark-submit's, or this machine")
    parser.add_argument("--column", action="append", help="Parquet's text column, twice for pairs (default: text)")
    parser.add_argument("--outputs", nargs="+", default=[], metavar="NAME", help="default: all with a vector a text")
    parser.add_argument("--max-length", type=positive_int, help="longer texts are cut (default: the model's limit)")
    parser.add_argument("--batch-size", type=positive_int, default=32, help="texts a call (default: %(default)s)")
    parser.add_argument("--rows-per-task", type=positive_int, default=5000, help="at most (default: %(default)s)")
    parser.add_argument("--task-cores", type=positive_int, help="a task's cores and threads (default: spark.task.cpus)")
    args = parser.parse_args(argv)
    if len(args.column or []) > 2:
        parser.error("--column names one text or a pair")

    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    settings = {"spark.master": args.master, "spark.task.cpus": args.task_cores}
    builder = SparkSession.builder.appName("model-modifier")
    try:
        with builder.config(map={key: value for key, value in settings.items() if value}).getOrCreate() as spark:
            score_files(spark, args)
    except PySparkException as error:
        raise RefusalError(error.getMessage() or str(error)) from error
    except Py4JJavaError as error:
        raise RefusalError(f"Spark: {error.java_exception.getMessage()}") from error


if __name__ == "__main__":
    cli.run(main)
