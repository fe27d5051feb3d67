"""Draws the JSON file of `benchmarks.run` as an SVG chart: every engine's speed on each workload, by precision."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.engines import OURS
from benchmarks.results import Row
from model_modifier import cli
from model_modifier.errors import RefusalError

COLOURS = {
    "tensorflow": "#c9c9c9",
    "tensorflow-onednn": "#9e9e9e",
    "tensorflow-xla": "#6b6b6b",
    "onnxruntime": "#56b4e9",
    "openvino": "#0072b2",
    "ctranslate2": "#009e73",
    "fused": "#e69f00",
    "compact": "#882255",
    "standalone": "#d55e00",
}


def draw(title: str, rows: Sequence[Row]) -> Figure:
    """Speeds are relative to the first row, which in a full run is the stock model."""
    baseline = rows[0]
    workloads = list(baseline.seconds)
    precisions = list(dict.fromkeys(row.precision for row in rows))
    figure = Figure(figsize=(9, 0.9 + 2.5 * len(precisions)), layout="constrained")
    bars = {}
    for precision, (axes,) in zip(precisions, figure.subplots(len(precisions), squeeze=False), strict=True):
        shown = [row for row in rows if row.precision == precision]
        width = 0.84 / len(shown)
        for index, row in enumerate(shown):
            positions = np.arange(len(workloads)) + (index - (len(shown) - 1) / 2) * width
            speeds = [baseline.median(name) / row.median(name) for name in workloads]
            bars[row.engine] = axes.bar(positions, speeds, width, color=COLOURS[row.engine])
            if row.engine in OURS:
                axes.bar_label(bars[row.engine], fmt="%.1f", fontsize="small")
        axes.set_title(precision, loc="left", fontweight="bold")
        axes.set_xticks(range(len(workloads)), workloads)
        axes.set_ylabel(f"speed, {baseline.name} = 1")
        axes.margins(x=0.01, y=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize="medium", parse_math=False)
    figure.legend(bars.values(), bars, loc="outside lower center", ncols=len(bars), frameon=False, fontsize="small")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="the file that `benchmarks.run --json` wrote")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the SVG file")
    args = parser.parse_args(argv)
    try:
        results = json.loads(args.results.read_bytes())
        figure = draw(f"{results['model']} on {results['cpu']}", [Row(**row) for row in results["rows"]])
    except (ValueError, LookupError, TypeError) as error:
        raise RefusalError(f"{args.results} is not what `benchmarks.run --json` writes: {error!r}") from error
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):  # The same results, the same file.
        figure.savefig(args.output, metadata={"Date": None})


if __name__ == "__main__":
    cli.run(main)
