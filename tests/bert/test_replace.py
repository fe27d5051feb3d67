"""The command, its report and its numeric check."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.bert.pooling import Pooling
from model_modifier.bert.recipe import bert_recipe
from model_modifier.bert.rows import RowProof, Rows
from model_modifier.errors import RefusalError
from model_modifier.extract_pattern import extract_pattern
from model_modifier.make_recipe import make_recipe
from model_modifier.model import Kind, entry_points, read_model
from model_modifier.replace import main, replace
from tests.exporters.judge import InSession, Loaded, assert_same_answers, batches, feed, fused_runs
from tests.fixtures.archives import unpack
from tests.spellings.checks import changed
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.parts import centred, std
from tests.spellings.saving import module_of, save_frozen, save_module

SCRIPT = Path(__file__).parents[2] / "util" / "replace_full_bert.sh"


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    return save_frozen(Encoder(), tmp_path_factory.mktemp("frozen"))


def test_the_json_report_says_what_was_fused(frozen, tmp_path, capsys):
    main([str(frozen), "-o", str(tmp_path / "fused.pb"), "--json"])
    (function,) = json.loads(capsys.readouterr().out)["functions"]
    (encoder,) = function["encoders"]

    assert 0 < encoder.pop("error") < 1e-4
    assert encoder == {
        "layers": 2,
        "hidden_size": 12,
        "num_heads": 3,
        "head_size": 4,
        "intermediate_size": 20,
        "activation": "gelu",
        "norm_first": False,
        "masks": ["add"],
        "precision": "fp32",
        "rows": "all",
        "inside": ["embeddings (1 lookup)", "masks"],
        "precision_error": None,
        "graph_precision": "float32",
    }


def test_skipping_padding_is_suggested_until_it_is_asked_for(frozen, tmp_path):
    assert "--skip-padding saves" in str(replace(frozen, tmp_path / "all.pb"))
    report = replace(frozen, tmp_path / "skipped.pb", skip_padding=True)
    assert "--skip-padding saves" not in str(report)
    assert report.functions[0].encoders[0].rows == "attended"


def test_the_numeric_check_tests_the_proof_of_which_rows_are_read(tmp_path, monkeypatch):
    encoder = changed(outputs=lambda self, x: {"result": tf.reduce_mean(x, 1)})
    monkeypatch.setattr(RowProof, "_rows_read", lambda self: Rows(first=True))
    monkeypatch.setattr(RowProof, "is_changed", lambda self, tensor: tensor.node.op != "Mean")
    with pytest.raises(RefusalError, match="differs from the original"):
        replace(save_frozen(encoder, tmp_path), tmp_path / "fused.pb")


def test_a_head_that_fails_the_check_stays_in_tensorflow(tmp_path, monkeypatch):
    original = save_frozen(Encoder(Spelling(head="masked mean")), tmp_path)
    read = Pooling.of
    monkeypatch.setattr(Pooling, "of", lambda *ref: read(*ref) and ({"op": "pool", "kind": "first"}, read(*ref)[1]))
    (function,) = replace(original, tmp_path / "fused.pb").functions

    assert function.encoders[0].inside == ()
    assert "the head stay in TensorFlow" in function.left[0]
    assert_same_answers(InSession(original), InSession(tmp_path / "fused.pb"), batches(8))


def test_a_bad_cap_on_the_instruction_set_is_refused(frozen, tmp_path):
    command = [sys.executable, "-m", "model_modifier.replace", frozen, "-o", tmp_path / "fused.pb"]
    done = subprocess.run(command, env=os.environ | {"MODEL_MODIFIER_MAX_ISA": "avx3"}, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: MODEL_MODIFIER_MAX_ISA is 'avx3'")


def test_a_gpu_is_mentioned(frozen, tmp_path, monkeypatch):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [kind])
    assert "runs only on the CPU" in str(replace(frozen, tmp_path / "fused.pb", check=False))


def test_the_numeric_check_refuses_a_wrong_replacement(frozen, tmp_path):
    recipe = bert_recipe()
    recipe.target.attr["activation"].s = b"relu"
    with pytest.raises(RefusalError, match="differs from the original"):
        replace(frozen, tmp_path / "fused.pb", recipe=recipe)
    assert not list(tmp_path.iterdir())


REFUSALS = {
    "activation": (
        {"activate": lambda self, x: tf.nn.elu(x, "odd")},
        r"an activation that BertOp lacks, Elu\. .* is odd \(Elu\)",
    ),
    "constant": (
        {"activate": lambda self, x: x * (1 + tf.math.erf(tf.divide(x, 2, "odd"))) / 2},
        r"an activation that BertOp lacks\. .* is odd .*sqrt\(2\)` and not 0.707107 times that",
    ),
    "epsilon outside the root": (
        {"norm": lambda self, name, x: centred(x) / tf.add(std(x), 1e-6, "odd") * self.parameter(name, 12)},
        r"a step that an encoder layer does not have, AddV2\. .* is odd \(AddV2\)",
    ),
    "a bias that is computed from the queries": (
        {"scores": lambda self, q, k: Encoder.scores(self, q, k) + tf.cumsum(Encoder.scores(self, q, q), 3)},
        "a bias that depends on the queries or keys",
    ),
    "softmax axis": (
        {"softmax": lambda self, s: tf.nn.softmax(s, 2)},
        r"a softmax over the keys.* is Softmax .*`max\(scores",
    ),
    "residual": ({"add": lambda self, x, change: 2 * x + change}, "a factor of 2 "),
    "dropout": (
        {"softmax": lambda self, s: tf.nn.dropout(tf.nn.softmax(s), 0.1)},
        "dropout that is on.*training=False.* is dropout/",
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_the_node_and_what_was_expected(name, tmp_path):
    steps, message = REFUSALS[name]
    with pytest.raises(RefusalError, match=message):
        replace(save_frozen(changed(**steps), tmp_path), tmp_path / "fused.pb")


def test_another_dtype_is_named_as_the_cause(tmp_path):
    def compute(weight, ids, mask):
        return Encoder(Spelling(masking="none"))(lambda *each: tf.cast(weight(*each), tf.float64), ids, mask)

    with pytest.raises(RefusalError, match="computes in float64"):
        replace(save_frozen(compute, tmp_path), tmp_path / "fused.pb")


def test_a_layer_that_does_not_match_is_reported_beside_those_that_do(tmp_path):
    encoder = changed(activate=lambda self, x: tf.nn.elu(x, "odd") if self.index else tf.nn.relu(x))
    (function,) = replace(save_frozen(encoder, tmp_path), tmp_path / "fused.pb").functions
    assert [each.layers for each in function.encoders] == [1]
    assert "odd (Elu)" in function.left[0]


def test_a_write_between_two_layers_is_seen_by_the_second_only(tmp_path):
    def layer(self, x):
        x = Encoder.layer(self, x)
        self.parameter("output/kernel", 20, 12).assign_add(tf.fill([20, 12], 0.05) * tf.range(12.0))
        return x

    original = save_module(changed(Spelling(shared=True), layer=layer), tmp_path)
    replace(original, tmp_path / "fused")

    assert fused_runs(tmp_path / "fused") == [2]
    assert_same_answers(Loaded(original), Loaded(tmp_path / "fused"), batches(8, any_batch=False))


def test_a_callers_write_does_not_reach_the_call_before_it(tmp_path):
    replace(save_module(Encoder(), tmp_path), tmp_path / "fused")
    fused = Loaded(tmp_path / "fused")
    inputs, shift = feed(fused.specs, np.ones((500, 8))), fused.root.weights["encoder/1/output/beta"]

    @tf.function(autograph=False)
    def answer_then_update():
        result = fused.root.serve(**inputs)["result"]
        shift.assign_add(tf.ones_like(shift))
        return result

    for _ in range(10):
        expected = fused(inputs)["result"]
        np.testing.assert_array_equal(answer_then_update(), expected)


def test_training_functions_keep_their_arithmetic(tmp_path):
    original = unpack("garden_bert", tmp_path)
    replace(original, tmp_path / "fused", check=False)
    before, after = (read_model(path).graphs[0] for path in (original, tmp_path / "fused"))
    names = [entry.function for entry in entry_points(before) if entry.kind == Kind.TRAINING]

    def arithmetic(graph):
        return [
            [(each.name, each.op) for each in graph.functions()[name].node_def if each.op != "Const"] for name in names
        ]

    assert names
    assert arithmetic(after) == arithmetic(before)


def test_a_compiled_caller_of_a_fused_function_still_compiles(tmp_path):
    module = module_of(Encoder(Spelling(layers=1)))
    specs = module.serve.input_signature
    compiled = tf.function(lambda ids, mask: module.inner(ids, mask), input_signature=specs, jit_compile=True)
    tf.saved_model.save(module, tmp_path / "module", signatures={"serving_default": module.serve, "xla": compiled})

    assert "jit_compile" in str(replace(tmp_path / "module", tmp_path / "fused", check=False))

    assert (fused_runs(tmp_path / "fused"), fused_runs(tmp_path / "fused", signature="xla")) == ([1], [])


def test_the_pattern_of_one_encoder_fuses_another_of_its_kind(frozen, tmp_path):
    recipe = make_recipe(extract_pattern(frozen), bert_recipe().target)
    alike, unlike = Spelling(sizes=(8, 2, 4, 8), product="einsum", layers=3), Spelling(activation="relu")

    replace(save_frozen(Encoder(alike), tmp_path), tmp_path / "fused.pb", recipe=recipe)

    assert fused_runs(tmp_path / "fused.pb") == [3]
    with pytest.raises(RefusalError, match="activate"):
        replace(save_frozen(Encoder(unlike), tmp_path), tmp_path / "other.pb", recipe=recipe)


def test_the_script_writes_a_graph_that_loads_through_a_link(tmp_path):
    original = unpack("google_estimator", tmp_path / "original")
    model, scratch = unpack("google_estimator", tmp_path / "with space"), tmp_path / "scratch"
    scratch.mkdir()
    environment = os.environ | {"PYTHON": sys.executable, "TMPDIR": str(scratch)}

    subprocess.run([SCRIPT, model, model, model / "fused.pb"], check=True, env=environment, cwd=SCRIPT.parents[1])
    (model / "saved_model.pb").rename(model / "original_saved_model.pb")
    (model / "saved_model.pb").symlink_to("fused.pb")

    assert not list(scratch.iterdir())
    assert fused_runs(model) == [2]
    assert_same_answers(InSession(original), InSession(model), batches(any_length=False))
