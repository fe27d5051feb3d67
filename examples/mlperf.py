"""Runs a SQuAD model under MLPerf's LoadGen. Its figures are not MLPerf results, which need a reviewed submission."""

import argparse
import contextlib
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path

from model_modifier import cli
from model_modifier.errors import RefusalError
from model_modifier.evaluate import loadgen, options, squad
from model_modifier.evaluate.conversion import Conversion, open_model
from model_modifier.evaluate.spans import find_answers

# isort: split
import tensorflow as tf

MODEL = "google-bert/bert-large-uncased-whole-word-masking-finetuned-squad"
MLPERF_SECONDS = 600
# MLPerf's scripts set the first of each pair, and TensorFlow reads the second when it starts its threads.
THREAD_VARIABLES = {
    "TF_INTRA_OP_PARALLELISM_THREADS": "TF_NUM_INTRAOP_THREADS",
    "TF_INTER_OP_PARALLELISM_THREADS": "TF_NUM_INTEROP_THREADS",
}
# Random arrivals need a server that is idle at times, where the other scenarios need a run that is long enough.
SERVER_UTILISATION = 0.5
OTHER_UTILISATION = 1.25
TRIAL_WINDOWS = 4


def set_threads() -> None:
    for theirs, tensorflows in THREAD_VARIABLES.items():
        if value := os.environ.get(theirs):
            if not value.isdecimal():
                raise RefusalError(f"{theirs} is {value!r}: set it to a number of threads, or to 0 for all")
            os.environ[tensorflows] = value


def estimate_qps(system: loadgen.SystemUnderTest, windows: int, scenario: str) -> float:
    trial = [index * windows // TRIAL_WINDOWS for index in range(TRIAL_WINDOWS)]
    start = time.perf_counter()
    for index in trial:
        system.respond([index])
    utilisation = SERVER_UTILISATION if scenario == "Server" else OTHER_UTILISATION
    return utilisation * len(trial) / (time.perf_counter() - start)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Threads: {', '.join(THREAD_VARIABLES)}.")
    parser.add_argument(
        "-m", "--model", default=MODEL, help="a frozen .pb, a SavedModel or a Hub name (default: %(default)s)"
    )
    parser.add_argument("--data", type=Path, required=True, metavar="FILE", help="SQuAD's dev-v1.1.json")
    parser.add_argument("--scenario", choices=loadgen.SCENARIOS, default="Offline", help="default: Offline")
    parser.add_argument("--accuracy", action="store_true", help="answer each question once, and score LoadGen's log")
    parser.add_argument(
        "--max_examples",
        type=options.non_negative_int,
        default=0,
        help="questions, spread over the file (default: all)",
    )
    parser.add_argument("--batch_size", type=options.positive_int, default=8, help="the largest batch (default: 8)")
    parser.add_argument(
        "--duration",
        type=options.positive_float,
        metavar="SECONDS",
        help=f"the shortest run (default: {MLPERF_SECONDS}; with --max_examples, one query for each window)",
    )
    parser.add_argument(
        "--target_qps", type=options.positive_float, help="windows a second (default: estimated from a trial)"
    )
    parser.add_argument(
        "--latency_ms",
        type=options.positive_float,
        default=loadgen.SERVER_LATENCY_MS,
        help="Server's bound on the 99th percentile (default: %(default)s)",
    )
    parser.add_argument("--original", action="store_true", help="run the Hub model as it is, not fused")
    parser.add_argument(
        "--log_dir", type=Path, default=Path("mlperf_logs"), help="for LoadGen's logs (default: %(default)s)"
    )
    parser.add_argument("--profile", action="store_true", help="write a TensorFlow trace below the log folder")
    options.add_precision_flags(parser, "--quantized")
    options.add_wiring_flags(parser)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    loadgen.require_loadgen()
    set_threads()
    data = squad.read_squad(args.data).sample(args.max_examples)
    conversion = Conversion(args.original, args.quantization, args.bfloat16, skip_padding=True)
    model = open_model(args.model, conversion, options.wiring(args), args.tokenizer)
    windows = model.windows(data.questions)
    system = loadgen.SystemUnderTest(model.predictor, [window.tokens for window in windows], args.batch_size)
    system.respond([0])

    seconds = args.duration or (0 if args.max_examples else MLPERF_SECONDS)
    target_qps = args.target_qps or estimate_qps(system, len(windows), args.scenario)
    queries = 1 if args.duration else len(windows)
    load = loadgen.Load(args.scenario, args.accuracy, seconds, queries, target_qps, args.latency_ms)
    with tf.profiler.experimental.Profile(str(args.log_dir)) if args.profile else contextlib.nullcontext():
        system.run(load, args.log_dir)

    if args.accuracy:
        answers = find_answers(data.questions, windows, loadgen.read_accuracy_log(args.log_dir, len(windows)))
        print(json.dumps(squad.score(data, answers), indent=2))
    else:
        print((args.log_dir / loadgen.SUMMARY_LOG).read_text(encoding="utf-8"))
    kind = "A short run" if args.max_examples or seconds < MLPERF_SECONDS else "An unreviewed run"
    print(f"{kind} ({model.encoder}, {len(data.questions)} questions), not an MLPerf result. Logs: {args.log_dir}")


if __name__ == "__main__":
    cli.run(main)
