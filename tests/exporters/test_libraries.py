"""Encoders from the other libraries that people build theirs with, and from converters."""

import re

import numpy as np
import pytest

from model_modifier.replace import replace
from tests.exporters.judge import InSession, assert_same_answers, fused_runs, masks, nodes_of
from tests.fixtures.archives import unpack

QUICK = [
    *("bert4keras_0_7_unilm", "bert4keras_classifier", "google_dropout_switch", "google_quantised"),
    *("keras_bert_classifier", "onnx2tf_bert", "onnx_tf_bert", "opennmt", "tensor2tensor"),
]
VARIANTS = [
    *("bert4keras_0_7_classifier", "bert4keras_albert", "bert4keras_electra", "bert4keras_lm", "bert4keras_unilm"),
    *("google_albert", "google_keep_probability", "keras_bert_pretraining"),
    *("onnx2tf_distilbert", "onnx_tf_bert_static", "onnx_tf_distilbert"),
]


def padded(specs, mask):
    """Some of these models take no mask, and tell padding by an id of 0."""
    random = np.random.default_rng(0)
    ids, segments = random.integers(4, 50, mask.shape) * mask, (np.arange(mask.shape[1]) > 4) * mask
    return {name: mask if "mask" in name else segments if re.search("segment|type", name) else ids for name in specs}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS)])
def test_a_librarys_encoder_fuses_whole_also_when_compact(name, tmp_path):
    original = unpack(name, tmp_path)
    before = InSession(original)
    for compact in (False, True):
        fused = tmp_path / f"fused_{compact}{original.suffix}"
        report = replace(original, fused, compact=compact, check=not compact)

        assert fused_runs(fused) == [2]
        assert [reason for function in report.functions for reason in function.left] == []
        assert not nodes_of(fused, "RandomUniform")
        assert_same_answers(before, InSession(fused), masks(16), make_feed=padded)
