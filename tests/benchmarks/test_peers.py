import json

import pytest

from benchmarks import run
from tests.evaluate.tiny import shared_data

ENGINES = ["onnxruntime", "openvino", "ctranslate2", "fused"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["bert-base", "distilbert", "minilm", "roberta", "bert-ner"])
def test_every_peer_computes_the_same_model_as_tensorflow(model, tmp_path):
    options = f"--model {model} --engine {' '.join(ENGINES)} --precision fp32 --workload mrpc-8xlongest --repeats 1"
    run.main(["--mrpc", str(shared_data("mrpc/dev.tsv")), "--json", str(tmp_path / "results.json"), *options.split()])
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [row["engine"] for row in rows if row["agreement"]["largest_difference"] < 2e-4] == ENGINES
