"""The command-line options that say what a run times."""

import argparse
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.engines import ENGINES, PRECISIONS, choose_contestants
from benchmarks.environment import ISA_CAPS
from benchmarks.models import MODELS
from benchmarks.plan import Options, Plan
from benchmarks.workloads import DEFAULT_WORKLOADS, MRPC_WORKLOADS, UNPADDED
from model_modifier.errors import RefusalError
from model_modifier.evaluate.options import positive_int

WHERE_MRPC_IS = "the dev.tsv of GLUE's MRPC; docs/tutorial.md says where to get it"


def option_parser(prog: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog, description=description)
    parser.add_argument(
        "--mrpc", type=Path, metavar="FILE", help=f"the text, which only BATCHxLENGTH can do without: {WHERE_MRPC_IS}"
    )

    what = parser.add_argument_group("what is timed")
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    what.add_argument("--model", choices=MODELS, default="bert-base", help="default: %(default)s, as a classifier")
    what.add_argument("--engine", choices=ENGINES, metavar="NAME", help="of %(choices)s; default: all", **several)
    what.add_argument("--precision", choices=PRECISIONS, help="default: those that the CPU runs natively", **several)
    what.add_argument(
        "--workload",
        type=workload,
        metavar="NAME",
        help="any BATCHxLENGTH, which has no padding, or a typical MRPC batch; "
        f"default for BERT: {' '.join(DEFAULT_WORKLOADS)}",
        **several,
    )
    what.add_argument("--sst2", type=Path, metavar="FILE", help="also score every engine on SST-2's dev.tsv")

    how = parser.add_argument_group("how")
    how.add_argument("--threads", type=positive_int, default=2, help="cores for each engine (default: %(default)s)")
    how.add_argument("--callers", type=positive_int, default=1, help="threads that call at once (default: %(default)s)")
    how.add_argument("--repeats", type=positive_int, default=3, help="turns of each engine (default: %(default)s)")
    how.add_argument("--max-isa", choices=ISA_CAPS, help="cap the instruction set of every engine that allows it")
    how.add_argument("--frozen", action="store_true", help="run TensorFlow's models as frozen graphs in a session")
    how.add_argument("--skip-padding", action="store_true", help="fuse with --skip-padding, for token-level heads")
    return parser


def workload(name: str) -> str:
    if name not in MRPC_WORKLOADS and not UNPADDED.fullmatch(name):
        raise argparse.ArgumentTypeError(f"{name!r} is neither BATCHxLENGTH nor one of {', '.join(MRPC_WORKLOADS)}")
    return name


def plan_of(args: argparse.Namespace) -> Plan:
    precisions = args.precision or [name for name in PRECISIONS if name != "bfloat16" or machine.has_bfloat16()]
    model, engines = MODELS[args.model], args.engine or list(ENGINES)
    contestants = [
        contestant
        for contestant in choose_contestants(engines, precisions)
        if {contestant.engine.name, str(contestant)}.isdisjoint(model.unable)
    ]
    if not contestants:
        raise RefusalError(f"none of {', '.join(engines)} runs {args.model} in {' or '.join(precisions)}")
    workloads = args.workload or model.workloads
    if not args.mrpc and (needy := [name for name in workloads if name in MRPC_WORKLOADS]):
        raise RefusalError(f"{needy[0]} needs --mrpc, {WHERE_MRPC_IS}")
    if args.mrpc and not args.mrpc.is_file():
        raise RefusalError(f"{args.mrpc} is not a file: give --mrpc {WHERE_MRPC_IS}")
    machine.choose_cpus(args.threads)
    return Plan(
        Options(
            model,
            contestants,
            args.mrpc,
            workloads,
            args.sst2,
            args.threads,
            args.callers,
            args.repeats,
            args.max_isa,
            args.frozen,
            args.skip_padding,
        )
    )
