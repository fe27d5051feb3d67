"""The results of a run as Markdown."""

from collections.abc import Iterable, Sequence

from benchmarks.engines import ENGINES, OURS, STOCK
from benchmarks.results import Agreement, Results, Row


def markdown(results: Results) -> str:
    sections = [
        f"{results.model} on {results.cpu}; {results.conditions}.",
        "Milliseconds a batch: the median of the repeats, ± half their range.",
        times(results),
    ]
    for ours in (row for row in results.rows if row.engine in OURS):
        sections += [f"How many times as fast {ours.name} is:", ratios(results, ours)]
    sections += ["Errors are against the stock model in fp32, over the timed batches.", details(results.rows)]
    if any(row.sst2_agreement for row in results.rows):
        sections += ["On SST-2:", sst2(results.rows)]
    return "\n\n".join(sections + results.notes)


def times(results: Results) -> str:
    names = [workload.name for workload in results.workloads]
    tokens = ["tokens", *(f"{load.tokens} of {load.batch_size * load.length}" for load in results.workloads)]
    lines = [
        [row.name, *(f"{1000 * row.median(name):.1f} ±{row.spread(name):.0%}" for name in names)]
        for row in results.rows
    ]
    return table(["", *names], [tokens, *lines])


def ratios(results: Results, ours: Row) -> str:
    names = [workload.name for workload in results.workloads]
    rivals = [
        row for row in results.rows if row is not ours and (row.precision == ours.precision or row.engine == STOCK.name)
    ]
    lines = [[row.name, *(f"{row.median(name) / ours.median(name):.2f}" for name in names)] for row in rivals]
    if peers := [row for row in rivals if ENGINES[row.engine].is_peer]:
        best = (min(row.median(name) for row in peers) / ours.median(name) for name in names)
        lines.append(["the fastest peer", *(f"{ratio:.2f}" for ratio in best)])
    if ours.peak:
        shares = (f"{load.operations / ours.median(load.name) / ours.peak:.0%}" for load in results.workloads)
        lines.append([f"share of the multiply-add peak ({ours.peak / 1e9:.0f} Gop/s)", *shares])
    return table(["against", *names], lines)


def details(rows: Sequence[Row]) -> str:
    header = ["", "version", "first answer, s", "resident, MiB", *AGREEMENT_COLUMNS]
    lines = [
        [row.name, row.version, f"{row.start_seconds:.1f}", f"{row.resident_bytes >> 20}", *agreement(row.agreement)]
        for row in rows
        if row.agreement
    ]
    return table(header, lines)


def sst2(rows: Sequence[Row]) -> str:
    lines = [
        [row.name, f"{row.sst2_accuracy:.2%}", *agreement(row.sst2_agreement)] for row in rows if row.sst2_agreement
    ]
    return table(["", "accuracy", *AGREEMENT_COLUMNS], lines)


AGREEMENT_COLUMNS = ("largest error", "rms error", "changed answers")


def agreement(found: Agreement) -> list[str]:
    changed = f"{found.changed_answers} of {found.answers}" if found.answers else ""
    return [f"{found.largest_difference:.2g}", f"{found.rms_error:.2g}", changed]


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """The first column to the left and the others to the right, padded so that it also reads in a terminal."""
    cells = [header, *lines]
    first, *others = (max(3, *map(len, column)) for column in zip(*cells, strict=True))
    cells.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in others)])
    padded = ([line[0].ljust(first), *map(str.rjust, line[1:], others)] for line in cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)
