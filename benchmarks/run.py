"""Times a fused model against stock TensorFlow, ONNX Runtime, OpenVINO and CTranslate2, and checks their outputs.

Every engine gets the same weights, batches and cores. The peers are installed in an environment of their own in the
cache folder, where the converted models are kept too.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.measure import check, measure, reference_outputs
from benchmarks.options import option_parser, plan_of
from benchmarks.report import markdown
from model_modifier import cli


def main(argv: Sequence[str] | None = None) -> None:
    parser = option_parser("python -m benchmarks.run", __doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, for benchmarks.chart")
    parser.add_argument("--prepare", action="store_true", help="install, export, fuse and convert, but time nothing")
    args = parser.parse_args(argv)
    plan = plan_of(args)
    if args.prepare:
        reference_outputs(plan)
        return
    results = measure(plan)
    print(markdown(results))
    if args.json:
        args.json.write_text(json.dumps(asdict(results), indent=2) + "\n")
    check(results)


if __name__ == "__main__":
    cli.run(main)
