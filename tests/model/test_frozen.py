"""A frozen graph keeps all that its callers use, though it states none of it."""

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.replace import replace
from tests.exporters.judge import InSession, Loaded, assert_same_answers, batches, feed, fused_runs, masks
from tests.spellings.encoder import Encoder
from tests.spellings.saving import frozen_graph, initial_value

v1 = tf.compat.v1


def save(build, folder):
    """Keeps every node, as `freeze_graph` does for those that it is told of."""
    with tf.Graph().as_default() as graph:
        ids, mask = (v1.placeholder(tf.int32, [None, None], name) for name in ("ids", "mask"))
        ends = build(lambda name, *shape: tf.constant(initial_value(name, *shape)), ids, mask)
    (folder / "frozen.pb").write_bytes(v1.graph_util.extract_sub_graph(graph.as_graph_def(), ends).SerializeToString())
    return folder / "frozen.pb"


def test_each_result_of_the_last_node_is_an_output(tmp_path):
    def first_and_all(weight, ids, mask):
        encoded = Encoder()(weight, ids, mask)["result"]
        tf.identity_n([encoded[:, 0], encoded], "both")
        return ["both"]

    original = save(first_and_all, tmp_path)
    replace(original, tmp_path / "fused")

    for runner in (InSession, Loaded):
        fused = runner(tmp_path / "fused")
        assert fused(feed(fused.specs, masks(8)["holes"])).keys() == {"both", "both:1"}
        assert_same_answers(InSession(original), fused, batches(8))


@pytest.mark.parametrize("options", [{}, {"compact": True}, {"outputs": ["result"]}], ids=str)
def test_lookup_tables_can_still_be_filled(options, tmp_path):
    def with_table(weight, ids, mask):
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(tf.range(50), tf.range(50)[::-1]), 0)
        mapped = tf.reshape(table.lookup(ids), tf.shape(ids))
        tf.identity(Encoder()(weight, mapped, mask)["result"], "result")
        return ["result", v1.tables_initializer().name]

    path = save(with_table, tmp_path)
    for out in ("fused.pb", "folder"):
        replace(path, tmp_path / out, check=False, **options)
    original, as_file = InSession(path), InSession(tmp_path / "fused.pb")
    for runner in (original, as_file):
        runner.session.run("init_all_tables")

    for fused in (as_file, InSession(tmp_path / "folder"), Loaded(tmp_path / "folder")):
        assert_same_answers(original, fused, batches(8))


def test_a_frozen_graph_that_was_wrapped_into_a_module_fuses(tmp_path):
    graph_def = frozen_graph(Encoder())
    module = tf.Module()
    module.run = v1.wrap_function(lambda: tf.import_graph_def(graph_def, name=""), []).prune(
        ["ids:0", "mask:0"], {"result": "result:0"}
    )
    specs = [tf.TensorSpec([None, None], tf.int32, name) for name in ("ids", "mask")]
    serve = tf.function(lambda ids, mask: module.run(ids, mask), input_signature=specs)
    tf.saved_model.save(module, str(tmp_path / "module"), signatures=serve)
    replace(tmp_path / "module", tmp_path / "fused")
    original, fused = Loaded(tmp_path / "module"), Loaded(tmp_path / "fused")
    inputs = feed(fused.specs, masks(8)["holes"])

    assert fused_runs(tmp_path / "fused") == [2]
    assert_same_answers(original, fused, batches(8))
    answer = fused.root.run(*map(tf.constant, inputs.values()))["result"]
    np.testing.assert_allclose(answer, original(inputs)["result"], atol=2e-4)
