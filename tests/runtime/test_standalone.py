"""`replace --standalone`, and the runtime against TensorFlow."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import model_modifier
from model_modifier.compare import compare
from model_modifier.errors import RefusalError
from model_modifier.evaluate.conversion import Conversion, open_model
from model_modifier.evaluate.session import Session
from model_modifier.model import read_model
from model_modifier.replace import replace
from model_modifier_runtime import InputError, _encoder, load
from model_modifier_runtime.folder import MANIFEST, WEIGHTS
from model_modifier_runtime.roles import role_of
from tests.evaluate.tiny import VOCABULARY, sentences
from tests.fixtures.archives import unpack
from tests.runtime.servers import VARIABLES


def batch_for(signature, rows, length, seed=0):
    random, batch = np.random.default_rng(seed), {}
    for name, spec in signature.inputs.items():
        shape = (spec.size(0) or rows, spec.size(1) or length)
        lengths = random.integers(1, shape[1] + 1, (shape[0], 1))
        is_ids = role_of(name) == "ids"
        values = (
            np.arange(shape[1]) < lengths if role_of(name) == "mask" else random.integers(0, 30 if is_ids else 2, shape)
        )
        batch[name] = values.astype(spec.dtype)
    return batch


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], strict=True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("classifier", {}),
        ("classifier", {"bfloat16": True, "static_shape": (2, 9)}),
        ("embedder", {"quantization": True}),
        ("answerer", {"skip_padding": True}),
    ],
)
def test_every_signature_gives_the_bits_of_the_compact_model(models, kind, options):
    model = load(models(kind, standalone=True, **options))
    session = Session(read_model(models(kind, compact=True, **options)))
    assert model.signatures.keys() == session.graph.signatures.keys()
    for name, signature in model.signatures.items():
        batch = batch_for(signature, 3, 11)
        assert_same_bits(signature(**batch), session.signature(name)(**batch))


@pytest.mark.parametrize(
    ("archive", "outputs"),
    [
        ("garden_bert", ["bert_encoder_3", "bert_encoder_4"]),
        ("keras_hub_classifier", None),
        ("keras_hub_roberta", None),
        ("google_frozen", ["bert/pooler/dense/Tanh"]),
    ],
)
def test_other_exporters_models_run_as_in_tensorflow(archive, outputs, tmp_path):
    stock = unpack(archive, tmp_path)
    replace(stock, tmp_path / "standalone", standalone=True, outputs=outputs, check=False)
    replace(stock, tmp_path / "compact", compact=True, outputs=outputs, check=False)
    model = load(tmp_path / "standalone")
    batch = batch_for(model.signature, 3, 11)
    assert_same_bits(model(**batch), Session(read_model(tmp_path / "compact")).signature()(**batch))


def test_work_outside_the_op_is_named_and_can_be_dropped(models, tmp_path):
    module = tf.Module()
    module.inner = tf.saved_model.load(models("classifier"))
    inner = module.inner.signatures["serving_default"]

    @tf.function
    def serve(**inputs):
        logits = inner(**inputs)["logits"]
        return {"logits": logits, "label": tf.argmax(logits, 1, name="best")}

    wrapped = serve.get_concrete_function(**inner.structured_input_signature[1])
    tf.saved_model.save(module, tmp_path / "stock", {"serving_default": wrapped})
    with pytest.raises(RefusalError, match=r"outside the op: \S*best \(ArgMax\)\. .*--outputs"):
        replace(tmp_path / "stock", tmp_path / "out", standalone=True, check=False)
    assert not (tmp_path / "out").exists()
    report = replace(tmp_path / "stock", tmp_path / "out", standalone=True, outputs=["logits"], check=False)
    assert list(load(tmp_path / "out").signature.outputs) == ["logits"]
    assert "token ids only" in str(report)
    with pytest.raises(InputError, match="has no tokenizer"):
        load(tmp_path / "out").from_text(["the cat"])


def test_force_replaces_only_a_standalone_folder(models, classifier, tmp_path):
    stock, out = models("classifier"), shutil.copytree(classifier, tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    for target, force, message in (
        (out, False, "--force"),
        (out, True, "notes.txt"),
        (stock, True, "not a standalone"),
    ):
        with pytest.raises(RefusalError, match=message):
            replace(stock, target, standalone=True, force=force)
    (out / "notes.txt").unlink()
    replace(stock, out, standalone=True, force=True, quantization=True, check=False)
    model = load(out)
    assert (model.precision, model.precisions, model.kernels) == ("int8", ["int8"], model_modifier.kernel_path("int8"))


def test_the_safetensors_library_reads_the_weights(classifier):
    names = json.loads((classifier / MANIFEST).read_text())["weights"]
    assert safetensors.numpy.load_file(classifier / WEIGHTS).keys() >= names.keys()


@pytest.mark.parametrize("kind", ["classifier", "answerer"])
def test_text_gives_what_transformers_and_the_original_give(models, kind):
    texts = [*sentences(5), "天气 " * 400, "", ("who ran", "anna ran home")]
    found = load(models(kind, standalone=True)).from_text(texts)
    tokenizer, original = transformers.AutoTokenizer.from_pretrained(models(kind)), Session(read_model(models(kind)))
    for index, text in enumerate(texts):
        tokens = tokenizer([text], truncation=True, return_tensors="np")
        for name, (expected,) in original.signature()(**tokens).items():
            np.testing.assert_allclose(found[name][index, : len(expected)], expected, atol=2e-4)
            assert not found[name][index, len(expected) :].any()


def test_a_static_shape_takes_any_number_of_texts(models):
    options = {"standalone": True, "bfloat16": True}
    pinned = load(models("classifier", **options, static_shape=(2, 9)))
    expected = load(models("classifier", **options)).from_text(sentences(5), max_length=9)
    assert_same_bits(pinned.from_text(sentences(5)), expected)


@pytest.mark.parametrize(
    ("kind", "options"), [("embedder", {"quantization": True}), ("answerer", {"skip_padding": True}), ("answerer", {})]
)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 40), st.sampled_from([None, 0, 1, 2])), min_size=2, max_size=6)
)
def test_merged_batches_get_the_bits_that_they_get_alone(models, kind, options, shapes):
    signature = load(models(kind, standalone=True, **options)).signature
    batches = [batch_for(signature, rows, length, seed) for seed, (rows, length, _) in enumerate(shapes)]
    for batch, (_, _, odd_mask) in zip(batches, shapes, strict=True):
        if odd_mask is not None:
            batch["attention_mask"][:1] = odd_mask
    for batch, merged in zip(batches, signature.run(batches), strict=True):
        assert_same_bits(merged, signature(**batch))


@pytest.mark.parametrize(("kind", "options", "calls"), [("embedder", {"quantization": True}, 1), ("answerer", {}, 2)])
def test_merging_computes_no_padding(models, kind, options, calls, monkeypatch):
    model, made = load(models(kind, standalone=True, **options)), []
    run = _encoder.Model.run
    monkeypatch.setattr(_encoder.Model, "run", lambda self, inputs: made.append(1) or run(self, inputs))
    batches = [dict.fromkeys(model.signature.inputs, np.ones((1, length), np.int32)) for length in (3, 20, 3)]
    before = _encoder.rows_computed()
    model.signature.run(batches)
    assert (len(made), _encoder.rows_computed() - before) == (calls, 26)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": [[1, len(VOCABULARY)]]}, "maximum value of input_ids"),
        ({"token_type_ids": [[1, 2]]}, r"indices\[0,1\] = 2 is not in"),
        ({"input_ids": [[1, 1 << 32]]}, "not int32"),
        ({"input_ids": [[1, 1.5]]}, "not int32"),
        ({"input_ids": [["a", "b"]]}, "not int32"),
        ({"input_ids": [[1, 2], [3]]}, "different lengths"),
        ({"input_ids": [1, 2]}, r"has the shape \[2\]"),
        ({"attention_mask": [[1, 1, 1]]}, "shape"),
        ({"mask": [[1, 1]]}, "takes the inputs attention_mask, input_ids, token_type_ids"),
    ],
)
def test_bad_input_is_refused(classifier, change, message):
    model = load(classifier)
    with pytest.raises(InputError, match=message):
        model(**{name: [[1, 1]] for name in model.signature.inputs} | change)


@pytest.mark.parametrize("texts", ["one string", [], [3], [("a", "b", "c")], ["\ud800"]])
def test_bad_text_is_refused(classifier, texts):
    with pytest.raises(InputError):
        load(classifier).from_text(texts)


@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": 1.5}, {"device": "tpu"}])
def test_bad_options_are_refused(classifier, options):
    with pytest.raises(InputError):
        load(classifier, **options)


def test_many_threads_call_one_model(embedder):
    model = load(embedder, threads=2)
    batches = [batch_for(model.signature, 1 + seed % 5, 3 + seed, seed) for seed in range(60)]
    with ThreadPoolExecutor(6) as pool:
        for batch, found in zip(batches, list(pool.map(lambda batch: model(**batch), batches)), strict=True):
            assert_same_bits(found, model(**batch))


FORKS = """
import os, sys
sys.modules["tensorflow"] = sys.modules["model_modifier"] = None
import model_modifier_runtime

model = model_modifier_runtime.load(sys.argv[1], threads=2)
assert "tokenizers" not in sys.modules
texts = ["the cat sat on the mat " * 9] * 40
before = model.from_text(texts)["sentence_embedding"]
if os.fork() == 0:
    same = (model.from_text(texts)["sentence_embedding"] == before).all()
    os._exit(0 if same and len(os.listdir("/proc/self/task")) > 1 else 1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_process_with_no_tensorflow_may_fork_after_calls(embedder):
    with subprocess.Popen([sys.executable, "-c", FORKS, embedder], env=VARIABLES, start_new_session=True) as parent:
        try:
            assert parent.wait(120) == 0
        except subprocess.TimeoutExpired:
            os.killpg(parent.pid, signal.SIGKILL)
            raise


def test_compare_and_the_evaluations_take_a_standalone_folder(models, classifier):
    comparison = compare(models("classifier"), classifier, sentences(6), batch_size=4)
    assert 0 <= comparison.outputs[0].largest_difference < 2e-4
    opened = open_model(classifier)
    logits = opened.class_logits(opened.encode(sentences(6)), batch_size=4, progress=False).rows
    np.testing.assert_array_equal(logits, load(classifier).from_text(sentences(6))["logits"])
    assert (opened.class_names(), opened.encoder) == (["dull", "lovely"], "standalone fp32")
    with pytest.raises(RefusalError, match="settings are fixed"):
        open_model(classifier, Conversion(quantization=True))
