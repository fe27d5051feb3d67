"""What the tests of hand-written encoders share."""

import os

import pytest

from model_modifier.errors import RefusalError
from model_modifier.replace import replace
from tests.exporters.judge import InSession, Loaded, assert_same_answers, batches, fused_runs
from tests.spellings.encoder import Encoder
from tests.spellings.saving import save_frozen


def seeds(count):
    """`SEEDS=1000 pytest tests/spellings` draws more."""
    return range(int(os.environ.get("SEEDS", count)))


def fuse(original, **options):
    """Fuses with the numeric check off, so that the matcher alone is judged."""
    out = original.with_stem("fused")
    replace(original, out, check=False, **options)
    return out


def assert_agree(original, fused, shape=(None, None), **options):
    runner = Loaded if original.name == "module" else InSession
    cases = batches(Encoder.MAX_LENGTH, any_batch=shape[0] is None, any_length=shape[1] is None)
    assert_same_answers(runner(original), runner(fused), cases, **options)


def assert_fuses(compute, folder, runs, *, save=save_frozen, shape=(None, None)):
    original = save(compute, folder, shape)
    fused = fuse(original)
    assert fused_runs(fused) == runs
    assert_agree(original, fused, shape)
    return fused


def refusal(original, **options):
    """The reason, after which nothing may be left behind."""
    with pytest.raises(RefusalError) as raised:
        fuse(original, **options)
    assert not original.with_stem("fused").exists()
    return str(raised.value)


def changed(spelling=None, **steps):
    """An encoder with some of its methods replaced."""
    return type("Changed", (Encoder,), steps)(spelling)
