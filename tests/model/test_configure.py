import shutil

import numpy as np
import pytest
import tensorflow as tf

from model_modifier import op_library_path
from model_modifier.configure_bert_op import configure, main
from model_modifier.errors import RefusalError
from model_modifier.model import read_model, write_in_place
from model_modifier.op.node import bert_ops, description_of
from model_modifier.op.settings import DEFAULTS, Settings
from model_modifier.replace import replace
from tests.exporters.judge import InSession, feed, masks
from tests.fixtures.archives import unpack
from tests.model.files import contents
from tests.spellings.checks import changed
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.saving import save_module

MASK = masks(8)["right padding"]


def run(*arguments):
    main([str(each) for each in arguments])


def answer(path):
    runner = InSession(path)
    return runner(feed(runner.specs, MASK))["result"]


def stored(path):
    (settings,) = {Settings.of(description_of(node)) for node in bert_ops(read_model(path))}
    return settings


def test_without_flags_it_prints_and_writes_nothing(fused, capsys):
    before = (fused / "saved_model.pb").stat()
    run(fused)

    printed = " ".join(capsys.readouterr().out.split())
    assert "2 layers, hidden size 12, 3 heads, intermediate size 20, gelu quantization: off bfloat16: off" in printed
    assert (fused / "saved_model.pb").stat().st_ino == before.st_ino


def test_settings_that_are_not_named_stay_until_a_reset(fused):
    before = contents(fused)
    for flags, expected in (
        (["-q", "-s", 64], Settings(True, False, False, 64, ())),
        (["--bfloat16", "--skip-padding", "--float-layers", "1,0"], Settings(True, True, True, 64, (0, 1))),
        (["-Q"], Settings(False, True, True, 64, (0, 1))),
        (["-r", "-q"], Settings(True, False, False, 0, ())),
        (["--reset"], DEFAULTS),
    ):
        run(fused, *flags)
        assert stored(fused) == expected
    assert contents(fused).keys() == before.keys()


@pytest.mark.parametrize(("on", "off"), [("-q", "-Q"), ("-b", "-B")])
def test_a_precision_takes_effect_and_can_be_undone(on, off, fused):
    exact = answer(fused)
    run(fused, on)
    assert 0 < np.abs(answer(fused) - exact).max() < 0.2
    run(fused, off)
    np.testing.assert_array_equal(answer(fused), exact)


@pytest.mark.parametrize(("flag", "floating"), [("-B", "fp32"), ("-b", "bfloat16")])
def test_float_layers_run_in_the_precision_that_is_reported(flag, floating, fused):
    run(fused, flag)
    in_float, found = answer(fused), {}
    for layers in ("0,1", "1", "none"):
        run(fused, "-q", "--float-layers", layers)
        found[configure(fused)[0].precisions] = answer(fused).tobytes()

    assert list(found) == [(floating, floating), ("int8", floating), ("int8", "int8")]
    assert found[floating, floating] == in_float.tobytes()
    assert len(set(found.values())) == 3


@pytest.mark.parametrize(("layers", "message"), [("2", "is 2, which is not there"), ("0,-1", "from 0")])
def test_a_float_layer_that_is_not_there_is_refused(layers, message, fused):
    with pytest.raises(RefusalError, match=message):
        run(fused, "-q", "--float-layers", layers)
    assert stored(fused) == DEFAULTS


def test_skip_padding_gives_zeros_at_padded_positions(fused):
    exact = answer(fused)
    run(fused, "--skip-padding")
    np.testing.assert_allclose(answer(fused), exact * MASK[..., None], atol=1e-5)


def test_longer_input_than_the_limit_is_refused(fused):
    run(fused, "-s", 7)
    with pytest.raises(tf.errors.InvalidArgumentError, match="max_seq_len is 7"):
        answer(fused)
    with pytest.raises(RefusalError, match="cannot be -1"):
        run(fused, "-s", -1)


@pytest.mark.parametrize("name", ["out", "out.pb"])
def test_an_output_leaves_the_model_alone(name, fused, tmp_path):
    run(fused, "-b", "-o", tmp_path / name)
    assert (stored(fused).bfloat16, stored(tmp_path / name).bfloat16) == (False, True)


def test_a_frozen_graph_is_changed_through_its_link(tmp_path):
    replace(unpack("google_frozen", tmp_path), tmp_path / "fused.pb")
    (tmp_path / "current.pb").symlink_to("fused.pb")
    run(tmp_path / "current.pb", "-q", "-m", "int32", "-l", 2)

    assert (tmp_path / "current.pb").is_symlink()
    assert stored(tmp_path / "fused.pb").quantization


def test_statements_that_hold_are_accepted(fused):
    run(fused, "-l", 2, "-h", 12, "-a", 3, "-i", 20, "-A", "GELU_ERF", "-m", "int32", "--log", "info", "-q")
    assert stored(fused).quantization


@pytest.mark.parametrize(
    ("flag", "value", "actual"),
    [
        ("-l", 12, 2),
        ("-h", 768, 12),
        ("-a", 4, 3),
        ("-i", 8, 20),
        ("-A", "gelu_tanh", "gelu"),
        ("-m", "int64", "int32"),
    ],
)
def test_a_statement_that_does_not_hold_is_refused(flag, value, actual, fused):
    with pytest.raises(RefusalError, match=rf"is {value}, but .* has {actual}\."):
        run(fused, "-q", flag, value)
    assert stored(fused) == DEFAULTS


def test_layers_count_across_the_ops_of_a_cut_encoder(tmp_path):
    replace(unpack("garden_bert", tmp_path), tmp_path / "fused")
    run(tmp_path / "fused", "--layers", 2, "-q")
    assert stored(tmp_path / "fused").quantization


def test_a_model_that_is_not_fused_is_refused(lookup):
    with pytest.raises(RefusalError, match="Fuse it first"):
        configure(lookup)


@pytest.mark.parametrize(("name", "message"), [("format_version", "format version 3"), ("novel", "no attribute novel")])
def test_a_model_from_a_newer_release_is_refused(name, message, fused):
    model = read_model(fused)
    bert_ops(model)[0].attr[name].i = 3
    write_in_place(model)
    with pytest.raises(RefusalError, match=message):
        run(fused, "-q")


def test_another_build_of_the_op_is_asked(fused, tmp_path):
    run(fused, "-q", "--bert-op-lib", shutil.copy(op_library_path(), tmp_path / "copy.so"))
    (tmp_path / "junk.so").write_text("not a library")
    with pytest.raises(RefusalError, match=r"junk\.so is not a build of BertOp"):
        run(fused, "-Q", "--bert-op-lib", tmp_path / "junk.so")
    assert stored(fused).quantization


@pytest.fixture
def recorded(fused, tmp_path):
    run(fused, "-q", "-c", "-p", tmp_path / "ranges")
    answer(fused)
    return tmp_path / "ranges"


def test_calibration_runs_in_fp32_and_is_then_built_in(fused, encoder_exports, recorded, tmp_path):
    exact = answer(encoder_exports[1])
    np.testing.assert_allclose(answer(fused), exact, atol=1e-5)
    run(encoder_exports[1], "-q", "-o", tmp_path / "plain")

    run(fused, "-C", "-q", "-p", recorded)
    recorded.unlink()

    assert all(each.calibrated and not each.calibrating_into for each in configure(fused))
    assert 0 < np.abs(answer(fused) - exact).max() < 0.2
    assert np.any(answer(fused) != answer(tmp_path / "plain"))
    assert not recorded.exists()
    run(fused, "-r")
    assert not any(each.calibrated for each in configure(fused))


@pytest.mark.parametrize("flag", ["-c", "-C"])
def test_a_file_from_a_model_with_other_weights_is_refused(flag, fused, recorded):
    retrain(fused)
    with pytest.raises(RefusalError, match="another model"):
        run(fused, flag, "-p", recorded)


def retrain(folder):
    model = tf.saved_model.load(folder)
    model.weights["encoder/1/output/bias"].assign_add(tf.ones(12))
    tf.train.Checkpoint(model).write(str(folder / "variables" / "variables"))


def test_calibration_is_not_used_with_new_weights(fused, recorded, tmp_path, caplog):
    run(fused, "-C", "-q", "-p", recorded)
    retrain(fused)
    run(fused, "-r", "-q", "-o", tmp_path / "uncalibrated")

    np.testing.assert_array_equal(answer(fused), answer(tmp_path / "uncalibrated"))
    before = contents(fused)
    assert not configure(fused)[0].calibrated
    assert contents(fused) == before
    assert "weights have changed" in caplog.text


def test_a_model_that_is_left_recording_says_fp32_and_answers_once_moved(fused, encoder_exports, tmp_path):
    (tmp_path / "here").mkdir()
    run(fused, "-q", "-c", "-p", tmp_path / "here" / "ranges")
    (tmp_path / "here").rmdir()

    assert configure(fused)[0].precisions == ("fp32", "fp32")
    np.testing.assert_array_equal(answer(fused), answer(encoder_exports[1]))


WRAPPERS = {
    "cond": lambda layer, x: tf.cond(tf.size(x) > 5, lambda: layer(x), lambda: x),
    "while": lambda layer, x: tf.while_loop(lambda turn, _: turn < 2, lambda turn, x: (turn + 1, layer(x)), (0, x))[1],
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_calibration_inside_control_flow_fits_only_its_own_model(name, tmp_path):
    def layer(self, x):
        def measured(x):
            self.batch, self.length = tf.shape(x)[0], tf.shape(x)[1]
            return Encoder.layer(self, x)

        return WRAPPERS[name](measured, x)

    fused = tmp_path / "fused"
    replace(save_module(changed(Spelling(layers=2, masking="none"), layer=layer), tmp_path), fused)
    run(fused, "-c", "-p", tmp_path / "ranges")
    answer(fused)
    run(fused, "-C", "-q", "-o", tmp_path / "calibrated")
    assert all(summary.calibrated for summary in configure(tmp_path / "calibrated"))

    model = tf.saved_model.load(fused)
    for variable in model.weights.values():
        variable.assign(variable * 1.5)
    tf.train.Checkpoint(model).write(str(fused / "variables" / "variables"))
    with pytest.raises(RefusalError, match="another model"):
        run(fused, "-C", "-q")


def newer_version(features):
    features["format_version"].int64_list.value[0] = 3


def not_a_number(features):
    next(each for name, each in features.items() if name.endswith("mean")).float_list.value[0] = np.nan


def too_few(features):
    del next(each for name, each in features.items() if name.endswith("deviation")).float_list.value[0]


@pytest.mark.parametrize(
    ("damage", "message"), [(newer_version, "format version 3"), (not_a_number, "damaged"), (too_few, "damaged")]
)
def test_a_malformed_calibration_file_is_refused(damage, message, fused, recorded):
    file = tf.train.Features.FromString(recorded.read_bytes())
    damage(file.feature)
    recorded.write_bytes(file.SerializeToString())
    with pytest.raises(RefusalError, match=message):
        run(fused, "-C", "-p", recorded)


def test_calibration_needs_a_file_of_its_own(fused, tmp_path):
    (tmp_path / "notes.txt").write_text("0.5 1.5\n")
    for flags, message in (
        (["-c"], "-p FILE"),
        (["-c", "-p", tmp_path / "notes.txt"], "not a calibration file"),
        (["-c", "-p", tmp_path / "no" / "folder"], "folder does not exist"),
        (["-C", "-p", tmp_path / "missing"], "does not exist"),
    ):
        with pytest.raises(RefusalError, match=message):
            run(fused, *flags)
