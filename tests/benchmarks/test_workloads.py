import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.workloads import running_text, typical_batch
from model_modifier.evaluate.tokens import Tokens


def rows_of(lengths):
    return [Tokens([2, *range(5, 4 + length)], [0] * length) for length in lengths]


def test_the_typical_batch_is_neither_the_shortest_nor_the_longest():
    rows = rows_of([3, 3, 10, 12, 20, 20])
    assert [len(row) for row in typical_batch(rows, 2)] == [10, 12]


def test_a_data_set_smaller_than_a_batch_is_used_whole():
    rows = rows_of([3, 7])
    assert typical_batch(rows, 8) == rows


@settings(derandomize=True, max_examples=30)
@given(st.lists(st.integers(2, 9), min_size=1, max_size=5), st.integers(1, 6), st.integers(1, 40))
def test_running_text_fills_any_shape_and_starts_each_sequence_alike(lengths, batch_size, length):
    ids = np.array([row.ids for row in running_text(rows_of(lengths), batch_size, length)])
    assert ids.shape == (batch_size, length)
    assert (ids[:, 0] == 2).all()
    assert (ids[:, 1:] >= 5).all()
