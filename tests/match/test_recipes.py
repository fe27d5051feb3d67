"""Recipes of one's own: extracted or written by hand, well formed or not."""

import os
import random
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier import extract_pattern as extract_command
from model_modifier import make_recipe as make_command
from model_modifier.bert.recipe import bert_recipe
from model_modifier.errors import RefusalError
from model_modifier.extract_pattern import extract_pattern
from model_modifier.make_recipe import make_recipe
from model_modifier.match.pattern_pb2 import Pattern
from model_modifier.match.recipe_pb2 import Recipe
from model_modifier.replace import replace
from tests.exporters.judge import InSession, fused_runs, nodes_of
from tests.fixtures.archives import unpack
from tests.spellings.checks import assert_agree
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.saving import save_frozen, save_module


def save(compute, folder, shape=(None, 4)):
    """A frozen graph from `x`, through a sum named `inner`, to `out`."""
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, shape, "x")
        tf.identity(tf.sin(compute(tf.add(x * weights(4), weights(4), "inner"))), "out")
    (folder / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return folder / "model.pb"


def weights(*shape, name=None):
    return tf.constant(np.random.default_rng(0).normal(size=shape), tf.float32, name=name)


def assert_replaced(model, recipe, count=1, shape=(3, 4)):
    report = replace(model, model.with_stem("new"), recipe=recipe)
    assert [replacement.count for replacement in report.functions[0].replacements] == [count]
    assert nodes_of(model.with_stem("new"), recipe.target.op)
    inputs = {"x": np.random.default_rng(1).normal(size=shape)}
    before, after = (InSession(path)(inputs) for path in (model, model.with_stem("new")))
    for name in before:
        np.testing.assert_allclose(after[name], before[name], atol=1e-5)


def space_to_depth(x):
    blocks = tf.transpose(tf.reshape(x, [-1, 2, 2, 3, 2, 4]), [0, 1, 3, 2, 4, 5])
    return tf.reshape(blocks, [-1, 2, 3, 16], "seed")


def dynamic_product(x):
    flat = tf.reshape(x, [-1, 4]) @ weights(4, 5, name="kernel")
    return tf.reshape(flat, [tf.shape(x)[0], tf.shape(x)[1], 5], "seed")


EXTRACTED = {
    "elementwise": (lambda x: tf.divide(x, 1 + tf.abs(x), "seed"), 'op: "Softsign"', (3, 4)),
    "reduction": (
        lambda x: tf.divide(tf.exp(x), tf.reduce_sum(tf.exp(x), 1)[:, None], "seed"),
        'op: "Softmax"',
        (3, 4),
    ),
    "function with an attribute": (
        lambda x: tf.nn.leaky_relu(tf.nn.leaky_relu(x, 0.5), 0.5, "seed"),
        'op: "LeakyRelu" attr { key: "alpha" value { f: 0.25 } }',
        (3, 4),
    ),
    "op that is taken as given": (
        lambda x: tf.negative(tf.reverse(tf.reverse(tf.pad(x, [[0, 0], [0, 0]]), [1]), [1]), "seed"),
        'op: "Neg"',
        (3, 4),
    ),
    "weights": (
        lambda x: tf.transpose(tf.matmul(weights(5, 4, name="the/kernel"), x, transpose_b=True), name="seed"),
        'op: "MatMul" input: ["inner", "the/kernel"] attr { key: "transpose_b" value { b: true } }',
        (3, 4),
    ),
    "merged and split again": (dynamic_product, 'op: "BatchMatMulV2" input: ["inner", "kernel"]', (2, 3, 4)),
    "moves alone": (space_to_depth, 'op: "SpaceToDepth" attr { key: "block_size" value { i: 2 } }', (3, 4, 6, 4)),
}


@pytest.mark.parametrize("name", EXTRACTED)
def test_an_extracted_subgraph_is_replaced_by_a_stock_op(name, tmp_path):
    compute, target, shape = EXTRACTED[name]
    model = save(compute, tmp_path, (None, *shape[1:]))
    pattern = extract_pattern(model, seed_nodes=["seed"], barrier_nodes=["inner"])
    assert_replaced(model, make_recipe(pattern, text_format.Parse(target, NodeDef())), shape=shape)


def test_an_extracted_constant_is_compared(tmp_path):
    def compute(x):
        return tf.maximum(x := tf.maximum(x, 0.3 * x, "seed"), 0.4 * x)

    model = save(compute, tmp_path)
    pattern = extract_pattern(model, seed_nodes=["seed"], barrier_ops=["Add", "AddV2"])
    assert_replaced(model, make_recipe(pattern, NodeDef(op="LeakyRelu", attr={"alpha": {"f": 0.3}})))


LEAKY = """
    format_version: 1
    pattern {
      format_version: 1
      root: "y"
      capture { name: "x" size: ["rows", "columns"] }
      capture { name: "slope" kind: NUMBER }
      definition { formula: "y[r, c] = maximum(x[r, c], slope * x[r, c])" }
    }
    target { op: "LeakyRelu" input: "x" attr { key: "alpha" value { placeholder: "slope" } } }
"""


def test_a_captured_number_is_bound_to_an_attribute_at_each_match(tmp_path):
    model = save(lambda x: tf.maximum((x := tf.maximum(x, 0.3 * x)) / 4, x), tmp_path)
    assert_replaced(model, text_format.Parse(LEAKY, Recipe()), count=2)


def test_a_tensor_is_never_replaced_by_a_node_that_reads_it(tmp_path):
    recipe = text_format.Parse(LEAKY.replace("maximum(x[r, c], slope * x[r, c])", "slope * x[r, c]"), Recipe())
    with pytest.raises(RefusalError, match="Nothing in"):
        replace(save(tf.tanh, tmp_path), tmp_path / "new.pb", recipe=recipe)


@pytest.mark.parametrize("suffix", [".pb", ".pbtxt"])
def test_the_commands_chain_through_text_or_binary_files(suffix, tmp_path):
    model = save(EXTRACTED["elementwise"][0], tmp_path)
    pattern, node, recipe = (tmp_path / f"{name}{suffix}" for name in ("pattern", "node", "recipe"))
    node.write_bytes(
        NodeDef(op="Softsign").SerializeToString() if suffix == ".pb" else b'\xef\xbb\xbfop: "Softsign"\r\n'
    )

    extract_command.main([str(model), "-o", str(pattern), "-s", "seed", "-b", "inner"])
    make_command.main([str(pattern), str(node), str(recipe)])
    replace(model, tmp_path / "new.pb", recipe=recipe)

    assert nodes_of(tmp_path / "new.pb", "Softsign")


def test_a_pattern_never_overwrites_a_model(tmp_path):
    model = save(EXTRACTED["elementwise"][0], tmp_path)
    content = model.read_bytes()
    with pytest.raises(RefusalError, match="is not a Pattern"):
        extract_command.main([str(model), "-o", str(model), "-s", "seed", "--force"])
    assert model.read_bytes() == content


def test_a_subgraph_is_found_in_a_function(tmp_path):
    encoder = Encoder(Spelling(layers=2, activation="maximum"))
    model = save_module(encoder, tmp_path)
    pattern = extract_pattern(model, seed_nodes=["Maximum"], barrier_ops=["AddV2"], function="inner")
    report = replace(model, tmp_path / "new", recipe=make_recipe(pattern, NodeDef(op="Relu")))
    assert {function.replacements[0].count for function in report.functions} == {2}
    assert_agree(model, tmp_path / "new")


def test_seeds_and_barriers_around_whole_layers_give_the_encoders_pattern(tmp_path):
    model = unpack("google_meta_graphs", tmp_path)
    last = "LayerNorm/batchnorm/add_1"
    seeds, barriers = [f"bert/encoder/layer_1/output/{last}"], [f"bert/embeddings/{last}"]
    pattern = extract_pattern(model, seed_nodes=seeds, barrier_nodes=barriers, meta_graph="serve,tokens")
    replace(model, tmp_path / "fused", recipe=make_recipe(pattern, bert_recipe().target))
    assert fused_runs(tmp_path / "fused") == [2]


def test_a_whole_model_can_be_written_down(tmp_path):
    model = save_frozen(Encoder(Spelling(layers=6)), tmp_path)
    pattern = extract_pattern(model, seed_nodes=["result"])
    assert len(pattern.capture) == 6 * 16 + 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed_nodes": ["sead"]}, "no node named sead"),
        ({"seed_nodes": ["inner"], "barrier_nodes": ["inner"]}, "nothing is computed"),
        ({"barrier_ops": ["Add"]}, "--seed-nodes"),
        ({"function": "serve"}, "no function named serve"),
        ({"meta_graph": 1}, "no meta graph 1"),
        ({}, "no encoder"),
    ],
)
def test_an_extraction_that_cannot_be_made_says_why(options, message, tmp_path):
    with pytest.raises(RefusalError, match=message):
        extract_pattern(save(EXTRACTED["elementwise"][0], tmp_path), **options)


MALFORMED = {
    "newer version": ("format_version: 1\n    pattern", "format_version: 2\n    pattern", "Upgrade"),
    "no version": ("format_version: 1\n      root", "root", "needs `format_version: 1`"),
    "not a proto": ("pattern {", "patern {", "is not a Recipe"),
    "no such root": ('root: "y"', 'root: "z"', "`z` is not defined"),
    "syntax": ("maximum(", "maximum((", "is not a formula"),
    "code": ("maximum(x[r, c],", "maximum(__import__('os').getpid(),", "is not understood"),
    "unknown function": ("maximum", "largest", "neither a known function"),
    "unknown axis": ("* x[r, c]", "* x[r, k]", "the axis `k`"),
    "wrong rank": ("* x[r, c]", "* x[r]", "wrong number of axes"),
    "division by zero": ("slope *", "slope / 0 *", "numbers are invalid"),
    "endless expansion": (
        'slope * x[r, c])" }',
        'f(x)[r, c])" } definition { formula: "f(a)[r, c] = f(f(a))[r, c]" }',
        "more than 20,000 steps",
    ),
    "unknown input": ('input: "x"', 'input: "w"', "reads `w`, but its pattern captures slope, x"),
    "unknown placeholder": ('placeholder: "slope"', 'placeholder: "tilt"', "needs `tilt`"),
    "unknown op": ("LeakyRelu", "LeekyRelu", "no op named LeekyRelu"),
    "wrong inputs": ('input: "x"', 'input: ["x", "x"]', "does not accept its target"),
    "wrong attribute": ('placeholder: "slope"', 's: "steep"', "does not accept its target"),
    "wrong arithmetic": ('placeholder: "slope"', "f: 0.9", "differs from the original"),
    "not a layer": ("LeakyRelu", "BertOp", "a layer's input and its parameters"),
    "an op with effects": ('"LeakyRelu"', '"WriteFile"', "only compute"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_recipe_is_refused_with_the_cause(name, tmp_path):
    old, new, message = MALFORMED[name]
    (tmp_path / "recipe.pbtxt").write_text(LEAKY.replace(old, new))
    with pytest.raises(RefusalError, match=message):
        replace(save(lambda x: tf.maximum(x, 0.3 * x), tmp_path), tmp_path / "new.pb", recipe=tmp_path / "recipe.pbtxt")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_frozen(Encoder(Spelling(layers=1, masking="where and gate")), tmp_path_factory.mktemp("encoder"))


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 60))))
def test_a_mutated_recipe_is_refused_or_right(seed, encoder, tmp_path):
    chance = random.Random(seed)
    tokens = re.findall(r"\w+|\s+|.", text_format.MessageToString(bert_recipe()))
    words = [at for at, token in enumerate(tokens) if token.isidentifier() and tokens[at + 1] not in (":", " ")]
    signs = [at for at, token in enumerate(tokens) if token in ("+", "-", "*", "/") or token.isdigit()]
    places = chance.choice([words, words, signs, range(len(tokens))])
    tokens[chance.choice(places)] = tokens[chance.choice(places)]
    (tmp_path / "recipe.pbtxt").write_text("".join(tokens))

    try:
        replace(encoder, tmp_path / "new.pb", recipe=tmp_path / "recipe.pbtxt")
    except RefusalError:
        assert not (tmp_path / "new.pb").exists()
    else:
        assert_agree(encoder, tmp_path / "new.pb")


def test_a_pattern_too_deep_to_match_is_refused(tmp_path):
    def chain(x):
        for _ in range(2000):
            x = tf.raw_ops.Tanh(x=x)
        return x

    with pytest.raises(RefusalError, match="nested too deeply"):
        extract_pattern(save(chain, tmp_path), seed_nodes=["out"])


def test_a_binary_file_of_another_kind_is_refused(tmp_path):
    (tmp_path / "pattern.pb").write_bytes(Pattern(format_version=1, root="y").SerializeToString())
    with pytest.raises(RefusalError, match="is not a NodeDef"):
        make_command.main([str(tmp_path / "pattern.pb")] * 2 + [str(tmp_path / "recipe.pb")])


def test_the_example_replaces_both_spellings(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_recipe.py"))["main"]([])
    printed = capsys.readouterr().out
    assert "2 subgraphs replaced by LeakyRelu" in printed
    assert float(printed.split()[-1]) < 1e-5
