import json
from dataclasses import asdict
from xml.etree import ElementTree

import pytest

from benchmarks import chart
from benchmarks.report import markdown
from benchmarks.results import Agreement, Results, Row, Workload
from benchmarks.run import check
from model_modifier.errors import RefusalError


def row(engine, precision, seconds, error=0.0, peak=None):
    return Row(engine, precision, "1.0", 2.0, {"1x16": seconds}, 1 << 20, peak, Agreement(error, error, 1, 0))


def results(*rows):
    return Results("a model", "a CPU", "threads: 2", [Workload("1x16", 1, 16, 16, 1e9)], list(rows), [])


RESULTS = results(
    row("tensorflow", "fp32", [0.09, 0.1, 0.13]),
    row("onnxruntime", "fp32", [0.06]),
    row("fused", "fp32", [0.04], peak=50e9),
    row("onnxruntime", "int8", [0.03]),
    row("fused", "int8", [0.01], peak=400e9),
)


def tables(text):
    blocks = [block.splitlines() for block in text.split("\n\n") if block.startswith("|")]
    return [[[cell.strip() for cell in line.split("|")[1:-1]] for line in block[2:]] for block in blocks]


def test_times_are_medians_with_their_spread():
    assert tables(markdown(RESULTS))[0][1] == ["tensorflow fp32", "100.0 ±20%"]


def test_ratios_are_against_the_same_precision_and_the_stock_model():
    _, fp32, int8, _ = tables(markdown(RESULTS))
    assert [line[1] for line in fp32] == ["2.50", "1.50", "1.50", "50%"]
    assert int8 == [
        ["tensorflow fp32", "10.00"],
        ["onnxruntime int8", "3.00"],
        ["the fastest peer", "3.00"],
        ["share of the multiply-add peak (400 Gop/s)", "25%"],
    ]


def test_the_fastest_peer_is_none_of_our_own_engines():
    rows = [row(engine, "int8", [time]) for engine, time in {"openvino": 4, "ctranslate2": 3, "standalone": 1}.items()]
    assert ["the fastest peer", "1.50"] in tables(markdown(results(*rows, row("fused", "int8", [2]))))[2]


@pytest.mark.parametrize(("precision", "error"), [("fp32", 0.01), ("fp32", float("nan")), ("int8", float("nan"))])
def test_a_wrong_output_fails_the_run(precision, error):
    with pytest.raises(RefusalError, match=f"openvino {precision} differs"):
        check(results(row("fused", "int8", [1], error=0.05), row("openvino", precision, [1], error)))


def test_the_chart_shows_the_engines_and_the_speed_ups(tmp_path):
    (tmp_path / "results.json").write_text(json.dumps(asdict(RESULTS)))
    chart.main([str(tmp_path / "results.json"), "-o", str(tmp_path / "chart.svg")])
    texts = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"tensorflow", "onnxruntime", "fused", "fp32", "int8", "1x16", "2.5", "10.0"} <= texts


@pytest.mark.parametrize("text", ["", "[]", '{"model": "m", "cpu": "c", "rows": []}'])
def test_the_chart_refuses_another_file(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(RefusalError, match=r"other\.json is not what"):
        chart.main([str(tmp_path / "other.json"), "-o", str(tmp_path / "chart.svg")])
    assert not (tmp_path / "chart.svg").exists()
