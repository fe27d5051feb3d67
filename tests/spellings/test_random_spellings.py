import pytest

from tests.exporters.judge import nodes_of, rows_read
from tests.spellings.checks import assert_fuses, seeds
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.saving import save_frozen, save_module, save_session

ROWS = {"every row": set(), "first row": {"first_row_only"}, "masked mean": {"num_row_masks"}}


@pytest.mark.parametrize("seed", seeds(36))
def test_any_spelling_fuses_into_one_op(seed, tmp_path):
    spelling = Spelling.draw(seed)
    print(spelling)
    save = save_module if seed % 6 == 0 else save_session if seed % 6 == 1 else save_frozen
    shape = (3 if spelling.static_batch else None, Encoder.MAX_LENGTH if spelling.static_length else None)

    fused = assert_fuses(Encoder(spelling), tmp_path, [spelling.layers], save=save, shape=shape)

    assert not nodes_of(fused, "Softmax")
    assert rows_read(fused) == ROWS[spelling.head]
