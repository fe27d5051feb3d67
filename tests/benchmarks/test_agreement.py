import numpy as np
import pytest

from benchmarks.agreement import compare
from benchmarks.results import Agreement

BATCH = {"attention_mask": np.array([[1, 1], [1, 0]])}


def test_a_classifier_is_judged_by_its_logits_and_labels():
    reference = np.array([[1.0, 0.0], [1.0, 0.0]])
    output = np.array([[1.0, 0.0], [1.0, 2.0]])
    assert compare("classifier", [BATCH], [output], [reference]) == Agreement(2.0, 1.0, answers=2, changed_answers=1)


@pytest.mark.parametrize(("head", "shape", "answers"), [("tokens", (2, 2, 3), 3), ("answers", (2, 2), 2)])
def test_padded_positions_do_not_count(head, shape, answers):
    reference = np.zeros(shape)
    output = reference.copy()
    output[1, 1] = 9
    assert compare(head, [BATCH], [output], [reference]) == Agreement(0.0, 0.0, answers, changed_answers=0)


def test_embeddings_have_an_error_but_no_answers():
    assert compare("mean", [BATCH], [np.ones((2, 4))], [np.zeros((2, 4))]) == Agreement(1.0, 1.0, 0, 0)
