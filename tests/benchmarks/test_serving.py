import pytest

from benchmarks import models
from benchmarks.serving import __main__ as serving
from tests.evaluate.tiny import save_pretrained, sentences, write_mrpc


@pytest.mark.slow
def test_a_narrowed_run_times_the_server_without_installing_peers(tmp_path, monkeypatch, capsys):
    save_pretrained(tmp_path / "tiny", "none")
    monkeypatch.setenv("MODEL_MODIFIER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(models.MODELS, "minilm", models.Model(str(tmp_path / "tiny"), "mean"))
    mrpc = write_mrpc(tmp_path / "dev.tsv", list(zip(sentences(20, 1), sentences(20, 2), strict=True)), [0] * 20)
    options = "--server model-modifier --precision fp32 --threads 1 --seconds 0.2"
    serving.main(["--mrpc", str(mrpc), *options.split()])

    (line,) = (line for line in capsys.readouterr().out.splitlines() if "model-modifier fp32" in line)
    per_second, median, slowest, *_, cosine = map(float, line.split("|")[2:-1])
    assert (per_second > 0, median <= slowest, cosine) == (True, True, 1)
    assert not (tmp_path / "cache/serving-env").exists()
