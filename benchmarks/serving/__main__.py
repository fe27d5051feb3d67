"""Times the server against Infinity (on ONNX Runtime) and llama.cpp's, through OpenAI's embeddings API.

Every server gets the same model, sentences and cores, and runs alone. The peers are installed in the cache folder.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import model_modifier_runtime
from benchmarks import machine
from benchmarks.models import MODELS, ModelFiles
from benchmarks.options import WHERE_MRPC_IS
from benchmarks.report import table
from benchmarks.serving import load
from benchmarks.serving.servers import COMMANDS, OURS, Command, Launch, running
from model_modifier import cli
from model_modifier.errors import RefusalError
from model_modifier.evaluate.glue import read_mrpc
from model_modifier.evaluate.options import positive_float
from model_modifier_runtime.cli import positive_int

_CHECKED_TEXTS = 16
_LEAST_COSINE = {"fp32": 0.999, "int8": 0.9}


@dataclass(frozen=True)
class Row:
    per_second: float
    busy: Sequence[float]
    lone: float
    resident_bytes: int
    cosine: float

    def cells(self) -> list[str]:
        milliseconds = (f"{1000 * seconds:.2f}" for seconds in (*np.percentile(self.busy, [50, 99]), self.lone))
        return [f"{self.per_second:.0f}", *milliseconds, str(self.resident_bytes >> 20), f"{self.cosine:.4f}"]


def measure(name: str, command: Command, launch: Launch, texts: Sequence[str], seconds: float) -> Row:
    reference = model_modifier_runtime.load(launch.files.standalone("fp32"))
    expected = reference.from_text(texts[:_CHECKED_TEXTS])["sentence_embedding"]
    with running(name, command, machine.choose_cpus(launch.threads)) as (port, process):
        found = load.embeddings(port, texts[:_CHECKED_TEXTS])
        cosine = float(((found * expected).sum(1) / np.sqrt((found**2).sum(1) * (expected**2).sum(1))).min())
        if not cosine > _LEAST_COSINE[launch.precision]:
            raise RefusalError(f"{name} computes something else: a cosine to the fp32 embedding is {cosine:.3f}")
        load.latencies(port, texts, launch.clients, seconds / 10)
        busy, elapsed = load.latencies(port, texts, launch.clients, seconds)
        lone, _ = load.latencies(port, [typical(texts)], 1, seconds / 5)
        return Row(len(busy) / elapsed, busy, statistics.median(lone), process.memory_info().rss, cosine)


def typical(texts: Sequence[str]) -> str:
    return sorted(texts, key=len)[len(texts) // 2]


def call_itself(launch: Launch, text: str, seconds: float) -> float:
    """From token ids, in this process."""
    model = model_modifier_runtime.load(launch.files.standalone(launch.precision), launch.threads)
    (inputs,), taken = model.reader.plan([text]).batches, list[float]()
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not taken:
        model(**inputs)
        taken.append(time.perf_counter() - start)
    return statistics.median(taken)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    add = parser.add_argument
    add("--mrpc", type=Path, required=True, metavar="FILE", help=f"the sentences: {WHERE_MRPC_IS}")
    add("--server", choices=COMMANDS, nargs="+", default=list(COMMANDS), help="default: all")
    add("--precision", choices=_LEAST_COSINE, nargs="+", default=list(_LEAST_COSINE), help="default: both")
    add("--clients", type=positive_int, default=16, help="default: %(default)s")
    add("--threads", type=positive_int, default=2, help="cores for each server (default: %(default)s)")
    add("--seconds", type=positive_float, default=10, help="of load on each server (default: %(default)s)")
    add("--prepare", action="store_true", help="install, export and convert, but time nothing")
    args = parser.parse_args(argv)
    texts = [sentence for pair in read_mrpc(args.mrpc).texts for sentence in pair]
    files = ModelFiles(MODELS["minilm"])
    launches = [Launch(files, precision, args.threads, args.clients) for precision in args.precision]
    commands = [(launch, name, COMMANDS[name](launch)) for launch in launches for name in args.server]
    if args.prepare:
        return
    lines, notes = [], []
    for launch, name, command in commands:
        row = measure(name, command, launch, texts, args.seconds)
        lines.append([f"{name} {launch.precision}", *row.cells()])
        if name == OURS:
            call = call_itself(launch, typical(texts), args.seconds / 5)
            added = f"the server adds {1000 * (row.lone - call):.2f} ms to a lone request"
            notes.append(f"In {launch.precision}, the call itself takes {1000 * call:.2f} ms, so {added}.")
    print(f"{files.model.source} on {machine.describe_cpu()}; threads: {args.threads}, clients: {args.clients}.\n")
    print(table(["", "requests/s", "p50, ms", "p99, ms", "lone, ms", "resident, MiB", "least cosine"], lines))
    print("", *notes, sep="\n")


if __name__ == "__main__":
    cli.run(main)
