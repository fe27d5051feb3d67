import numpy as np
import pytest
import tensorflow as tf

from model_modifier.errors import RefusalError
from model_modifier.evaluate.predictor import Predictor, Wiring
from model_modifier.evaluate.tokens import Tokens
from tests.evaluate.tiny import save_function
from tests.fixtures.archives import unpack

ROWS = [Tokens([2, 9, 3], [0, 0, 1]), Tokens([2, 5, 6, 7, 3], [0, 0, 0, 1, 1]), Tokens([2, 3], [0, 0])]
SUMS = [[14, 3, 1], [23, 5, 2], [5, 2, 0]]
DYNAMIC = tf.TensorSpec([None, None], tf.int32)


def sums(*arrays):
    return tf.stack([tf.reduce_sum(tf.cast(array, tf.float32), 1) for array in arrays], 1)


def summing_model(folder, names, spec=DYNAMIC):
    """Its logits are the sums of its inputs, which shows what each was fed."""
    return save_function(folder, lambda **fed: {"logits": sums(*map(fed.get, names))}, **dict.fromkeys(names, spec))


def logits(predictor, batch_size=2):
    return [row["logits"].tolist() for row in predictor.predict(ROWS, batch_size=batch_size, progress=False)]


@pytest.mark.parametrize(
    ("names", "spec"),
    [
        (("input_ids", "attention_mask", "token_type_ids"), DYNAMIC),
        (("token_ids", "padding_mask", "segment_ids"), tf.TensorSpec([None, 8], tf.int64)),
        (("input_word_ids", "input_mask", "input_type_ids"), tf.TensorSpec([2, 8], tf.float32)),
    ],
)
def test_inputs_are_found_by_name_and_rows_come_back_in_order(tmp_path, names, spec):
    assert logits(Predictor(summing_model(tmp_path, names, spec))) == SUMS


def test_unknown_names_are_refused_until_their_roles_are_given(tmp_path):
    model = summing_model(tmp_path, "abc")
    with pytest.raises(RefusalError, match=r"\(a, b, c\).*--input ROLE=NAME"):
        Predictor(model)
    assert logits(Predictor(model, Wiring(roles={"a": "ids", "b": "mask", "c": "segments"}))) == SUMS
    with pytest.raises(RefusalError, match=r"no signature 'other'.*serving_default"):
        Predictor(model, Wiring(signature="other"))
    with pytest.raises(RefusalError, match="no output 'scores'; it has logits"):
        Predictor(model, Wiring(outputs=["scores"]))


def test_a_model_without_a_mask_is_never_padded(tmp_path):
    predictor = Predictor(summing_model(tmp_path, ["x"]), pad_id=100)
    assert logits(predictor, batch_size=3) == [row[:1] for row in SUMS]


def test_examples_are_built_from_the_features_that_the_graph_parses(tmp_path):
    names = ("input_ids", "input_mask", "segment_ids")

    def serve(examples):
        features = dict.fromkeys(names, tf.io.FixedLenFeature([6], tf.int64))
        parsed = tf.io.parse_example(examples, features | {"label_ids": tf.io.FixedLenFeature([], tf.int64)})
        return {"logits": sums(*map(parsed.get, names))}

    predictor = Predictor(save_function(tmp_path, serve, examples=tf.TensorSpec([None], tf.string)))
    assert (predictor.length, logits(predictor)) == (6, SUMS)
    with pytest.raises(RefusalError, match="exactly 6 tokens"):
        predictor.max_length(7, default=128)


def test_googles_estimator_and_its_frozen_graph_give_the_same_scores(tmp_path):
    scores = []
    for path in (unpack("google_estimator", tmp_path), unpack("google_frozen", tmp_path)):
        predictor = Predictor(path)
        scores.append(predictor.run(ROWS)[predictor.class_output()])
    np.testing.assert_allclose(*scores, atol=1e-6)
    assert np.ptp(scores[0][:, 0]) > 1e-3


def test_a_frozen_graphs_tables_are_filled(tmp_path):
    with tf.Graph().as_default() as graph:
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(tf.range(10), 2 * tf.range(10)), 0)
        tf.identity(sums(table.lookup(tf.compat.v1.placeholder(tf.int32, [None, None], "input_ids"))), "logits")
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    assert logits(Predictor(tmp_path / "graph.pb", Wiring(outputs=["logits"]))) == [[2 * row[0]] for row in SUMS]


def test_an_ambiguous_output_is_refused_until_it_is_named(tmp_path):
    model = unpack("garden_bert", tmp_path)
    with pytest.raises(RefusalError, match=r"bert_encoder_1 .* --output NAME"):
        Predictor(model).token_output()
    assert Predictor(model, Wiring(outputs=["bert_encoder_2"])).token_output() == "bert_encoder_2"


def test_an_encoder_has_a_last_layer_but_no_class_scores(tmp_path):
    predictor = Predictor(unpack("keras_hub_backbone", tmp_path))
    assert predictor.run(ROWS)[predictor.token_output()].shape[::2] == (3, 24)
    with pytest.raises(RefusalError, match="cannot find class scores"):
        predictor.class_output()


def test_keras_hubs_classifier_scores_a_row_alike_alone_and_padded(tmp_path):
    predictor = Predictor(unpack("keras_hub_classifier", tmp_path))
    name = predictor.class_output()
    np.testing.assert_allclose(predictor.run(ROWS)[name][2:], predictor.run(ROWS[2:])[name], atol=1e-5)


def test_a_failure_inside_the_model_is_one_line(tmp_path):
    model = save_function(tmp_path, lambda input_ids: {"logits": tf.gather([1.0, 2.0], input_ids)}, input_ids=DYNAMIC)
    with pytest.raises(RefusalError, match=r"^[^\n]*is not in \[0, 2\)[^\n]*$"):
        Predictor(model).run(ROWS)


def test_a_model_that_is_padded_on_the_left_gives_each_rows_tokens_first(tmp_path):
    def positions(input_ids, attention_mask):
        return {"states": tf.cast(tf.stack([input_ids, tf.cumsum(tf.ones_like(input_ids), 1)], -1), tf.float32)}

    spec = tf.TensorSpec([None, None], tf.int32)
    predictor = Predictor(save_function(tmp_path, positions, input_ids=spec, attention_mask=spec), pads_left=True)
    states = predictor.run([Tokens([5, 6, 7], [0] * 3), Tokens([8], [0])])["states"]
    assert (states[0].tolist(), states[1, 0].tolist()) == ([[5, 1], [6, 2], [7, 3]], [8, 3])
