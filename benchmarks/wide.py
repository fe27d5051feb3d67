"""Times other models, shapes and ways of calling, and prints how each compares with the fastest peer as it ends."""

import itertools
import sys
from collections.abc import Iterator, Sequence

from benchmarks.engines import ENGINES, OURS
from benchmarks.measure import check, measure
from benchmarks.options import option_parser, plan_of
from benchmarks.report import table
from benchmarks.results import Results
from model_modifier import cli

CASES = {
    "batches": "--workload 2x32 32x32 256x8",
    "lengths": "--workload 1x1 1x4 1x8 1x32 1x512",
    "one-thread": "--threads 1 --workload mrpc-1xexact 1x128",
    "four-callers": "--callers 4 --workload mrpc-1xexact 1x16",
    "frozen": "--frozen --workload mrpc-8xlongest 1x16",
    "token-head": "--model bert-ner --workload mrpc-8xlongest 1x128 8x128 1x384",
    "token-head-skip-padding": "--model bert-ner --skip-padding --workload mrpc-8xlongest",
    "distilbert": "--model distilbert --workload mrpc-8xlongest 1x16 1x128",
    "roberta": "--model roberta --workload mrpc-8xlongest 1x16",
    "bert-large": "--model bert-large --workload 1x16 1x384",
    "minilm": "--model minilm --workload mrpc-8xlongest 1x4 1x16 1x128 256x8",
    "minilm-long": "--model minilm-long --workload 1x4096",
}
PEERS = [engine.name for engine in ENGINES.values() if engine.is_peer]


def main(argv: Sequence[str] | None = None) -> None:
    parser = option_parser("python -m benchmarks.wide", __doc__)
    parser.add_argument("--case", choices=CASES, nargs="+", default=CASES, metavar="NAME", help="of %(choices)s")
    given = sys.argv[1:] if argv is None else argv
    args = parser.parse_args(given)
    engines = [] if args.engine else ["--engine", *OURS, *PEERS]
    columns = (", ms", ", fastest peer", " ratio")
    for case in args.case:
        results = measure(plan_of(parser.parse_args([*CASES[case].split(), *engines, *given])))
        check(results)
        header = [f"{precision}{column}" for precision in precisions_of(results) for column in columns]
        print(table(["case", "workload", "engine", *header], summarize(case, results)), end="\n\n", flush=True)


def precisions_of(results: Results) -> list[str]:
    return list(dict.fromkeys(row.precision for row in results.rows if row.engine in OURS))


def summarize(case: str, results: Results) -> Iterator[list[str]]:
    for workload, engine in itertools.product(results.workloads, OURS):
        line = []
        for ours in (row for row in results.rows if row.engine == engine):
            ms = 1000 * ours.median(workload.name)
            rivals = [row for row in results.rows if row.precision == ours.precision and row.engine not in OURS]
            best = min(((1000 * row.median(workload.name), row.engine) for row in rivals), default=None)
            line += [f"{ms:.2f}", *([best[1], f"{best[0] / ms:.2f}"] if best else ["none", ""])]
        if line:
            yield [case, workload.name, engine, *line]


if __name__ == "__main__":
    cli.run(main)
