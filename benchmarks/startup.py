"""Times the runtime and ONNX Runtime from the start of a process to its first answer, and reads their memory then.

Each program is the shortest that a user would write. Their files are in the page cache.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import environment, machine
from benchmarks.engines import ENGINES, STANDALONE, Contestant
from benchmarks.models import MODELS
from benchmarks.options import WHERE_MRPC_IS
from benchmarks.plan import Options, Plan
from benchmarks.report import table
from model_modifier import cli
from model_modifier.errors import RefusalError
from model_modifier_runtime.cli import positive_int

_PEER = ENGINES["onnxruntime"]
_PROGRAMS = {
    STANDALONE: """
import model_modifier_runtime
model = model_modifier_runtime.load(path, threads)
model(**inputs)
""",
    _PEER: """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
session = onnxruntime.InferenceSession(path + "/model.onnx", options, providers=["CPUExecutionProvider"])
session.run(None, inputs)
""",
}
_REPORT = """
memory = dict(line.split()[:2] for line in open("/proc/self/status") if line.startswith("Vm"))
print(memory["VmRSS:"], memory["VmHWM:"], flush=True)
"""


def first_answer(python: Path, program: str) -> tuple[float, int, int]:
    """Seconds, then the resident KiB at that moment and at their peak."""
    start = time.perf_counter()
    with subprocess.Popen([python, "-c", program], stdout=subprocess.PIPE, env=environment.variables()) as process:
        assert process.stdout
        line, seconds = process.stdout.readline(), time.perf_counter() - start
    if process.returncode:
        raise RefusalError(f"{python} ended with status {process.returncode}")
    resident, peak = map(int, line.split())
    return seconds, resident, peak


def installed(wheel: Path, folder: Path) -> Path:
    environment.run_step("Making a new environment", [sys.executable, "-m", "venv", folder])
    environment.run_step(f"Installing {wheel.name}", [folder / "bin/python", "-m", "pip", "install", wheel.resolve()])
    return folder / "bin/python"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__)
    add = parser.add_argument
    add("--mrpc", type=Path, required=True, metavar="FILE", help=f"the text: {WHERE_MRPC_IS}")
    add("--model", choices=MODELS, default="bert-base", help="default: %(default)s")
    add("--precision", choices=("fp32", "int8"), default="int8", help="default: %(default)s")
    add("--wheel", type=Path, metavar="FILE", help="run the runtime from this wheel, in a new environment")
    add("--threads", type=positive_int, default=2, help="default: %(default)s")
    add("--repeats", type=positive_int, default=9, help="default: %(default)s")
    args = parser.parse_args(argv)
    plan = Plan(Options(MODELS[args.model], [Contestant(engine, args.precision) for engine in _PROGRAMS], args.mrpc))
    ids = {name: array.tolist() for name, array in plan.first_request.items()}
    inputs = f"import numpy\ninputs = {{name: numpy.array(rows, 'int32') for name, rows in {ids}.items()}}\n"
    os.sched_setaffinity(0, machine.choose_cpus(args.threads))
    runs: dict[Contestant, list[tuple[float, int, int]]] = {contestant: [] for contestant in plan.paths}
    with tempfile.TemporaryDirectory() as scratch:
        if args.wheel:
            os.environ.pop("PYTHONPATH", None)
        ours = installed(args.wheel, Path(scratch)) if args.wheel else Path(sys.executable)
        for _ in range(1 + args.repeats):
            for contestant, path in plan.paths.items():
                python = environment.peers_python() if contestant.engine.is_peer else ours
                setup = f"path, threads = {str(path)!r}, {args.threads}"
                runs[contestant].append(first_answer(python, inputs + setup + _PROGRAMS[contestant.engine] + _REPORT))
    lines = []
    for contestant, (_, *timed) in runs.items():
        seconds, resident, peak = map(statistics.median, zip(*timed, strict=True))
        lines.append([str(contestant), f"{seconds:.3f}", f"{resident / 1024:.0f}", f"{peak / 1024:.0f}"])
    print(f"{plan.options.model.source} on {machine.describe_cpu()}; the median of {args.repeats} starts.\n")
    print(table(["", "first answer, s", "resident, MiB", "peak, MiB"], lines))


if __name__ == "__main__":
    cli.run(main)
