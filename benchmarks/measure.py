"""Runs a plan: one worker an engine, which take turns on each workload, so that all meet the same noise."""

import hashlib
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from tqdm import tqdm

from benchmarks import environment, machine
from benchmarks.agreement import compare
from benchmarks.client import Worker, start_worker
from benchmarks.engines import STOCK, Contestant
from benchmarks.plan import Options, Plan
from benchmarks.protocol import Batch, Setup, UnsupportedError
from benchmarks.results import Results, Row
from model_modifier.errors import RefusalError

FP32_TOLERANCE = 1e-3
TURN_SECONDS = 0.2
"""An engine repeats a batch for at least this long in each of its turns."""
UNTRAINED_HEAD = "This head is untrained, so its answers flip easily. `--model distilbert --sst2 FILE` judges accuracy."


def measure(plan: Plan) -> Results:
    options = plan.options
    references = reference_outputs(plan)
    running: list[tuple[Worker, Row]] = []
    notes = [UNTRAINED_HEAD] if options.model.exported_head else []
    with ExitStack() as workers:
        for contestant in tqdm(options.contestants, "starting", disable=None):
            try:
                worker, row = start(workers, plan, contestant, plan.paths[contestant])
            except UnsupportedError as reason:
                notes.append(f"{contestant} is left out: {reason}.")
                continue
            if options.max_isa and not contestant.engine.obeys_isa_cap:
                notes.append(f"{contestant} has no setting that caps its instruction set, and uses all of the CPU's.")
            check_outputs(plan, worker, row, references)  # This also warms up each shape.
            running.append((worker, row))
        take_turns(plan, running)
        for worker, row in running:
            row.resident_bytes = worker.resident_bytes()
            score_sst2(plan, worker, row, references)
    model = f"{options.model.source} ({options.model.head})"
    rows = [row for _, row in running]
    return Results(model, machine.describe_cpu(), conditions(options), plan.workloads, rows, notes)


def check(results: Results) -> None:
    """A time means nothing if the engine computed something else."""
    for row in results.rows:
        tolerance = FP32_TOLERANCE if row.precision == "fp32" else float("inf")
        if row.agreement and not row.agreement.largest_difference < tolerance:
            raise RefusalError(f"{row.name} differs from the stock model by {row.agreement.largest_difference:.2g}")


def start(workers: ExitStack, plan: Plan, contestant: Contestant, path: Path) -> tuple[Worker, Row]:
    options, engine = plan.options, contestant.engine
    python = environment.peers_python() if engine.is_peer else Path(sys.executable)
    variables = environment.variables(options.max_isa) | engine.variables
    setup = Setup(engine.runtime, contestant.precision, path, options.model.head, options.threads, options.callers)
    cpus = machine.choose_cpus(options.threads)

    started = time.perf_counter()
    worker = workers.enter_context(start_worker(str(contestant), python, variables, cpus))
    version = worker.ask("load", setup)
    worker.ask("answer", plan.first_request)
    return worker, Row(engine.name, contestant.precision, version, time.perf_counter() - started)


def take_turns(plan: Plan, running: list[tuple[Worker, Row]]) -> None:
    for repeat in tqdm(range(plan.options.repeats), "timing", disable=None):
        order = running[::-1] if repeat % 2 else running
        for name, batch in plan.batches.items():
            for worker, row in order:
                row.seconds.setdefault(name, []).append(worker.ask("seconds_per_batch", batch, TURN_SECONDS))
        for worker, row in order:
            if peak := worker.ask("peak"):
                row.peak = max(row.peak or 0, peak * plan.options.threads)


def check_outputs(plan: Plan, worker: Worker, row: Row, references: dict[str, np.ndarray]) -> None:
    batches = list(plan.batches.values())
    outputs = [worker.ask("answer", batch) for batch in batches]
    row.agreement = compare(plan.options.model.head, batches, outputs, look_up(references, batches))


def score_sst2(plan: Plan, worker: Worker, row: Row, references: dict[str, np.ndarray]) -> None:
    if plan.sst2:
        batches = plan.sst2.batches
        outputs = [worker.ask("answer", batch) for batch in tqdm(batches, f"SST-2, {row.name}", disable=None)]
        row.sst2_agreement = compare("classifier", batches, outputs, look_up(references, batches))
        row.sst2_accuracy = float(np.mean(np.concatenate(outputs).argmax(axis=1) == plan.sst2.labels))


def reference_outputs(plan: Plan) -> dict[str, np.ndarray]:
    """The stock model's output for each batch, by its digest. They are kept, so that a narrowed run stays short."""
    folder = plan.files.cached("reference", [], lambda _: None)
    batches = {digest(batch): batch for batch in [*plan.batches.values(), *(plan.sst2.batches if plan.sst2 else [])]}
    files = {key: folder / f"{key}.npy" for key in batches}
    if missing := [key for key, file in files.items() if not file.exists()]:
        with ExitStack() as workers:
            worker, _ = start(workers, plan, Contestant(STOCK, "fp32"), plan.files.export)
            for key in tqdm(missing, "reference outputs", disable=None):
                np.save(folder / "partial.npy", worker.ask("answer", batches[key]))
                (folder / "partial.npy").rename(files[key])
    return {key: np.load(file) for key, file in files.items()}


def look_up(references: dict[str, np.ndarray], batches: Sequence[Batch]) -> list[np.ndarray]:
    return [references[digest(batch)] for batch in batches]


def digest(batch: Batch) -> str:
    return hashlib.sha256(repr({name: ids.tolist() for name, ids in batch.items()}).encode()).hexdigest()[:16]


def conditions(options: Options) -> str:
    parts = [f"threads: {options.threads}", f"callers: {options.callers}", f"repeats: {options.repeats}"]
    parts += [f"capped at {options.max_isa}"] * bool(options.max_isa)
    parts += ["frozen graphs"] * options.frozen + ["padding skipped"] * options.skip_padding
    return ", ".join(parts)
