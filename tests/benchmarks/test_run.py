import json

import pytest

from benchmarks import models, run, wide
from model_modifier.errors import RefusalError
from tests.evaluate.tiny import save_pretrained, sentences, write_mrpc


@pytest.fixture(scope="module")
def mrpc(tmp_path_factory):
    pairs = list(zip(sentences(20, seed=1), sentences(20, seed=2), strict=True))
    return write_mrpc(tmp_path_factory.mktemp("mrpc") / "dev.tsv", pairs, [0] * 20)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Puts a tiny classifier in the place of the default model, with a cache of its own."""
    folder = tmp_path_factory.mktemp("benchmark")
    save_pretrained(folder / "tiny", "classification")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODEL_MODIFIER_CACHE", str(folder / "cache"))
        patch.setitem(models.MODELS, "bert-base", models.Model(str(folder / "tiny"), "classifier"))
        yield folder / "cache"


def benchmark(mrpc, tmp_path, options):
    run.main(["--mrpc", str(mrpc), "--json", str(tmp_path / "results.json"), "--threads", "1", *options.split()])
    return json.loads((tmp_path / "results.json").read_text())


def test_a_narrowed_run_times_and_checks_the_fused_model_without_installing_peers(tiny, mrpc, tmp_path, capsys):
    options = "--engine fused --precision fp32 --workload mrpc-8x128 3x5 --repeats 2 --callers 2"
    results = benchmark(mrpc, tmp_path, options)

    assert [(each["batch_size"], each["length"]) for each in results["workloads"]] == [(8, 128), (3, 5)]
    (row,) = results["rows"]
    assert {name: len(seconds) for name, seconds in row["seconds"].items()} == {"mrpc-8x128": 2, "3x5": 2}
    assert row["agreement"]["largest_difference"] < 2e-4
    assert row["agreement"]["answers"] == 11
    assert "share of the multiply-add peak" in capsys.readouterr().out
    assert not (tiny / "benchmark-env").exists()


def test_only_unpadded_workloads_run_without_mrpc(tiny, capsys):
    options = "--engine standalone --precision int8 --threads 1 --repeats 1 --workload 2x9"
    run.main(options.split())
    assert "18 of 18" in capsys.readouterr().out
    with pytest.raises(RefusalError, match="mrpc-1xexact needs --mrpc"):
        run.main([*options.split(), "mrpc-1xexact"])


def test_the_wide_run_compares_each_workload_with_the_fastest_other_engine(tiny, mrpc, capsys, monkeypatch):
    options = "--case one-thread impossible --engine standalone tensorflow --precision fp32 int8 --repeats 1"
    monkeypatch.setitem(wide.CASES, "impossible", "--threads 100000")
    with pytest.raises(RefusalError):  # by when the first case is printed
        wide.main(["--mrpc", str(mrpc), *options.split()])

    lines = [line.replace(" ", "").split("|")[1:-1] for line in capsys.readouterr().out.splitlines()[2:-1]]
    assert [(line[1], line[4], line[7]) for line in lines] == [
        ("mrpc-1xexact", "tensorflow", "none"),
        ("1x128", "tensorflow", "none"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--engine tensorflow --precision int8", "none of tensorflow runs bert-base in int8"),
        ("--model deberta-v3 --engine openvino --precision int8", "none of openvino runs deberta-v3 in int8"),
        ("--engine tensorflow --workload 1x513", "1x513 is too long: the model takes 512 tokens"),
        ("--threads 100000", "too few for 100000 threads"),
        ("--mrpc missing.tsv", "missing.tsv is not a file"),
        ("--model minilm --sst2 dev.tsv", "--sst2 scores a classifier"),
    ],
)
def test_an_impossible_run_is_refused(tiny, mrpc, tmp_path, options, message):
    with pytest.raises(RefusalError, match=message):
        benchmark(mrpc, tmp_path, options)
