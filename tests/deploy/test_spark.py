import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from model_modifier.configure_bert_op import Changes, configure
from model_modifier.errors import RefusalError
from model_modifier.evaluate.predictor import Predictor
from model_modifier.evaluate.tokens import Tokenizer
from model_modifier.settings import Settings
from tests.evaluate.tiny import sentences
from tests.runtime.servers import ROOT, VARIABLES

pyspark = pytest.importorskip("pyspark", reason="needs the extra `spark`")

import pyarrow as pa  # noqa: E402
from pyarrow import parquet  # noqa: E402

from examples import spark_score  # noqa: E402
from model_modifier_runtime.spark import Scorer, Scoring, score  # noqa: E402

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java")


def logits_of(model, texts):
    """In one process, with no Spark."""
    results = Predictor(model).predict(Tokenizer.load(model).encode(texts), progress=False)
    return [result["logits"] for result in results]


@pytest.fixture
def loopback(monkeypatch, tmp_path):
    """Spark on 127.0.0.1 alone, with a home of its own, which is where its workers put their logs."""
    home = tmp_path / "spark-home"
    (home / "conf").mkdir(parents=True)
    for part in ("bin", "jars", "python"):
        (home / part).symlink_to(Path(pyspark.__file__).parent / part)
    (home / "conf" / "spark-defaults.conf").write_text("spark.ui.enabled false\n")
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1")  # Short jobs never repay the full compiler.
    monkeypatch.setenv("SPARK_HOME", str(home))
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("SPARK_LOCAL_HOSTNAME", "127.0.0.1")
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    return home


def test_null_texts_keep_their_rows(tiny_classifier):
    records = pa.record_batch({"a": ["the cat", None, "who ran home", ""], "b": ["is cute", "ugly", None, None]})
    scorer = Scorer(Scoring(tiny_classifier.fused, ("a", "b"), batch_size=2))
    first, missing, *others = scorer.add_outputs(records).column("logits").to_pylist()
    assert missing is None
    expected = logits_of(tiny_classifier.stock, [("the cat", "is cute"), "who ran home", ""])
    np.testing.assert_allclose([first, *others], expected, atol=2e-4)
    assert scorer.add_outputs(records.slice(1, 1)).column("logits").to_pylist() == [None]


WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = sys.modules["model_modifier"] = None
from pathlib import Path
import pyarrow
from examples import spark_score
from model_modifier_runtime.spark import Scorer

scorer = Scorer(spark_score.Scoring(Path(sys.argv[1])))
print(scorer.add_outputs(pyarrow.record_batch({"text": sys.argv[2:]})).column("logits").to_pylist())
"""


def test_a_standalone_folder_is_scored_with_no_tensorflow():
    stored = ROOT / "tests/formats/standalone_1"
    command = [sys.executable, "-c", WITHOUT_TENSORFLOW, stored / "model", "the cat sat on the mat", "who ran home ?"]
    found = json.loads(subprocess.check_output(command, env=VARIABLES))
    np.testing.assert_allclose(found, json.loads((stored / "logits.json").read_text())[:2], atol=2e-4)


@needs_java
@pytest.mark.usefixtures("loopback")
def test_a_text_file_as_windows_saves_it_is_scored(tiny_classifier, tmp_path):
    (tmp_path / "in.txt").write_bytes("\ufeffthe cat \r\n\r\n天气\tis ugly\r\n".encode())
    spark_score.main(
        ["--master", "local[1]", *map(str, [tiny_classifier.fused, tmp_path / "in.txt", tmp_path / "out"])]
    )
    table = parquet.read_table(tmp_path / "out").sort_by("text").to_pydict()
    assert (table["text"], table["second_text"]) == (["the cat", "天气"], [None, "is ugly"])
    expected = logits_of(tiny_classifier.stock, ["the cat", ("天气", "is ugly")])
    np.testing.assert_allclose(table["logits"], expected, atol=2e-4)


@needs_java
@pytest.mark.usefixtures("loopback")
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.txt", "café".encode("latin-1"), "in.txt, in the line 'caf.': this is not UTF-8"),
        ("in.txt", b"a\tb\tc", "a line holds one text or a tab-separated pair"),
        ("in.parquet", {"sentence": ["a"]}, "no column of strings named 'text'; it has sentence"),
        ("in.parquet", {"text": ["a"], "Logits": [1]}, "'logits' has the name of a column"),
        ("in.txt", b" \n", "in.txt holds no text"),
        ("missing.txt", None, "Path does not exist"),
        ("_in.txt", b"the cat", "no file that Spark reads"),
    ],
)
def test_bad_input_is_refused_with_nothing_written(tiny_classifier, tmp_path, name, content, message):
    if isinstance(content, dict):
        parquet.write_table(pa.table(content), tmp_path / name)
    elif content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(RefusalError, match=message):
        spark_score.main(
            ["--master", "local[1]", *map(str, [tiny_classifier.fused, tmp_path / name, tmp_path / "out"])]
        )
    assert not (tmp_path / "out").exists()


@needs_java
@pytest.mark.usefixtures("loopback")
def test_a_setting_that_spark_rejects_is_one_message(tiny_classifier, tmp_path):
    with pytest.raises(RefusalError, match=r"^[^\n]*0 threads[^\n]*$"):
        spark_score.main(["--master=local[0]", str(tiny_classifier.fused), "in.txt", "out"])


@needs_java
@pytest.mark.usefixtures("loopback")
def test_any_column_name_is_kept_and_a_changed_model_is_loaded_again(tiny_classifier, tmp_path):
    model = shutil.copytree(tiny_classifier.fused, tmp_path / "model")
    parquet.write_table(pa.table({"user.id": [7], "review `text`": ["the cat sat"]}), tmp_path / "in.parquet")
    with pyspark.sql.SparkSession.builder.master("local[1]").getOrCreate() as spark:
        frame, found = spark.read.parquet(str(tmp_path / "in.parquet")), []
        for settings in (Settings(), Settings(quantization=True)):
            configure(model, Changes(settings))
            (row,) = score(frame, Scoring(model, ("review `text`",))).collect()
            assert row.asDict() == {"user.id": 7, "review `text`": "the cat sat", "logits": row.logits}
            np.testing.assert_allclose([row.logits], logits_of(model, ["the cat sat"]), atol=1e-6)
            found.append(row.logits)
    assert np.abs(np.subtract(*found)).max() > 1e-5


@needs_java
@pytest.mark.slow
def test_every_row_comes_out_once_when_an_executor_is_killed(tiny_classifier, tmp_path, loopback):
    texts = sentences(6000, longest=60)
    parquet.write_table(pa.table({"id": range(len(texts)), "text": texts}), tmp_path / "in.parquet")
    output, log = tmp_path / "out", tmp_path / "log"
    options = ["--master", "local-cluster[2,1,1024]", "--rows-per-task", "250"]
    command = [sys.executable, spark_score.__file__, *options, tiny_classifier.fused, tmp_path / "in.parquet", output]

    with log.open("w") as stream:
        driver = psutil.Popen(command, stderr=stream, env=os.environ | {"SPARK_SCALA_VERSION": "2.13"})
    try:
        while len(list(output.glob("_temporary/0/task_*"))) < 6:
            assert driver.poll() is None, log.read_text()
            time.sleep(0.02)
        processes = [each for each in driver.children(recursive=True) if each.name() == "java"]
        executors = [each for each in processes if "CoarseGrainedExecutorBackend" in " ".join(each.cmdline())]
        listening = [each.laddr.ip for java in processes for each in java.net_connections() if each.status == "LISTEN"]
        assert len(executors) == 2
        executors[0].kill()
        assert driver.wait() == 0, log.read_text()
    finally:
        if driver.poll() is None:
            for process in [*driver.children(recursive=True), driver]:
                process.kill()

    assert listening
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in listening)
    assert "ExecutorLostFailure" in log.read_text(), "the executor had no task when it was killed"
    table = parquet.read_table(output).sort_by("id").to_pydict()
    assert table["id"] == list(range(len(texts)))
    np.testing.assert_allclose(table["logits"], logits_of(tiny_classifier.fused, texts), atol=1e-6)
    logs = "".join(file.read_text() for file in loopback.glob("work/*/*/stderr"))
    workers = re.findall(r"Worker (\d+) loads .*; threads: 1\n", logs)
    # Spark replaces a worker only when its task fails, as a few do after the kill.
    assert 2 <= len(workers) == len(set(workers)) < logs.count("Finished task") / 2
