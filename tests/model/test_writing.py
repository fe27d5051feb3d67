import errno
import os
import shutil
import signal
import stat
import sys
import warnings
from pathlib import Path

import pytest
import tensorflow as tf

from model_modifier.errors import RefusalError
from model_modifier.model import keep_outputs, pin_shape, read_model, write_in_place, write_model
from model_modifier.model.warm_up import WARM_UP_FILE, read_records, write_records
from tests.exporters.judge import InSession, Loaded, assert_same_answers, batches
from tests.fixtures.archives import unpack
from tests.model.files import contents


@pytest.fixture
def edited(lookup):
    model = read_model(lookup)
    keep_outputs(model, ["biased"])
    return model


def outputs_of(path):
    return {name: value.tolist() for name, value in Loaded(path)({"words": [["c"]]}).items()}


def test_a_folder_has_everything_but_the_stale_fingerprint(edited, lookup, tmp_path):
    before = contents(lookup)
    write_model(edited, tmp_path / "new folder" / "1")
    written = contents(tmp_path / "new folder" / "1")

    assert contents(lookup) == before
    assert {name for name in before if written.get(name) != before[name]} == {"saved_model.pb", "fingerprint.pb"}
    assert "fingerprint.pb" not in written
    shutil.rmtree(lookup)
    assert outputs_of(tmp_path / "new folder" / "1") == {"biased": [[[5.5, 5.5]]]}


def test_a_graph_file_can_be_linked_in_place_of_the_original(edited, lookup):
    write_model(edited, lookup / "edited.pb")
    (lookup / "saved_model.pb").rename(lookup / "original_saved_model.pb")
    (lookup / "saved_model.pb").symlink_to("edited.pb")

    assert outputs_of(lookup) == {"biased": [[[5.5, 5.5]]]}


def test_writing_in_place_goes_through_a_link_and_keeps_the_mode(edited, lookup, tmp_path):
    (lookup / "saved_model.pb").rename(tmp_path / "real.pb").chmod(0o640)
    (lookup / "saved_model.pb").symlink_to(tmp_path / "real.pb")
    write_in_place(edited)

    assert (lookup / "saved_model.pb").is_symlink()
    assert (tmp_path / "real.pb").stat().st_mode & 0o777 == 0o640
    assert not (lookup / "fingerprint.pb").exists()
    assert list(outputs_of(lookup)) == ["biased"]


def test_a_text_graph_stays_text(edited, tmp_path):
    write_model(edited, tmp_path / "graph.pbtxt")
    write_in_place(read_model(tmp_path / "graph.pbtxt"))

    assert (tmp_path / "graph.pbtxt").read_text().startswith("saved_model_schema_version")
    assert read_model(tmp_path / "graph.pbtxt").proto == edited.proto


def test_a_frozen_graph_becomes_a_saved_model_in_a_folder(tmp_path):
    frozen = unpack("google_frozen", tmp_path)
    write_model(read_model(frozen), tmp_path / "out")
    assert_same_answers(InSession(frozen), Loaded(tmp_path / "out"), batches(any_length=False))


@pytest.mark.parametrize("out", [".", "..", "inner", "variables", "variables/x.pb", "saved_model.pb", "../link"])
def test_the_original_is_never_a_destination(out, edited, lookup, tmp_path):
    (tmp_path / "link").symlink_to(lookup)
    before = contents(tmp_path)
    with pytest.raises(RefusalError, match="never changed"):
        write_model(edited, lookup / out, force=True)
    assert contents(tmp_path) == before


def test_what_the_original_links_to_is_never_a_destination(edited, lookup, tmp_path):
    write_model(edited, tmp_path / "out")
    shutil.rmtree(lookup / "variables")
    (lookup / "variables").symlink_to(tmp_path / "out" / "variables")
    with pytest.raises(RefusalError, match="never changed"):
        write_model(edited, tmp_path / "out", force=True)


@pytest.mark.parametrize("name", ["out", "out.pb"])
def test_an_older_model_is_replaced_only_by_force(name, edited, lookup, tmp_path):
    write_model(read_model(lookup), tmp_path / name)
    with pytest.raises(RefusalError, match="--force"):
        write_model(edited, tmp_path / name)
    write_model(edited, tmp_path / name, force=True)

    assert read_model(tmp_path / name).proto == edited.proto
    assert {path.name for path in tmp_path.iterdir()} == {lookup.name, name}


@pytest.mark.parametrize(
    ("out", "precious"),
    [("docs", "docs/thesis.txt"), ("thesis", "thesis"), ("data.pb", "data.pb"), ("older", "older/results/notes.txt")],
)
def test_force_deletes_nothing_but_a_model(out, precious, edited, tmp_path):
    write_model(edited, tmp_path / "older")
    (tmp_path / precious).parent.mkdir(exist_ok=True)
    (tmp_path / precious).write_text("years of work")
    with pytest.raises(RefusalError, match="replaces only a model"):
        write_model(edited, tmp_path / out, force=True)
    assert (tmp_path / precious).read_text() == "years of work"


@pytest.mark.parametrize(
    "precious",
    [
        "assets/labels.txt",
        "assets.extra/tf_serving_warmup_requests",
        "variables/notes/run.log",
        "variables/best.index",
        "debug/trace.json",
        "saved_model.pbtxt",
        "tokenizer.json",
        "assets/words.txt",
    ],
)
def test_force_keeps_a_file_that_was_added_or_edited_at_any_depth(precious, edited, tmp_path):
    write_model(edited, tmp_path / "out")
    (tmp_path / "out" / precious).parent.mkdir(exist_ok=True)
    (tmp_path / "out" / precious).write_text("[]")
    before = contents(tmp_path)
    with pytest.raises(RefusalError, match=precious):
        write_model(edited, tmp_path / "out", force=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("target", ["nowhere", "."])
def test_force_keeps_a_link_that_was_added(target, edited, tmp_path):
    write_model(edited, tmp_path / "out")
    (tmp_path / "out" / "assets" / "link").symlink_to(target)
    with pytest.raises(RefusalError, match="also holds assets/link"):
        write_model(edited, tmp_path / "out", force=True)


def test_force_keeps_what_a_graph_file_would_not_take_along(edited, lookup, tmp_path):
    write_model(edited, tmp_path / "out")
    write_model(edited, lookup / "edited.pb")
    with pytest.raises(RefusalError, match=r"also holds tokenizer\.json"):
        write_model(read_model(lookup / "edited.pb"), tmp_path / "out", force=True)


@pytest.mark.parametrize("name", ["a*b", "a?b", "a]b", "a{1,2}", "a%sb", "a@2", "a:b", "~a", "a#b"])
def test_a_folder_with_an_odd_name_loads(name, edited, tmp_path):
    write_model(edited, tmp_path / name)
    assert outputs_of(tmp_path / name) == {"biased": [[[5.5, 5.5]]]}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fused[v2]", "pattern"),
        ("runs[1]/fused", "pattern"),
        ("a\\b", "pattern"),
        ("caf\udce9", "not UTF-8"),
        ("gs://bucket/fused", "URL"),
        ("s3://bucket/fused.pb", "URL"),
        pytest.param("x" * 300, "shorter name", id="long"),
    ],
)
def test_a_path_that_tensorflow_could_not_load_is_refused(name, message, edited, lookup, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RefusalError, match=message):
        write_model(edited, name)
    assert list(tmp_path.iterdir()) == [lookup]


@pytest.mark.parametrize("link", ["vocab.txt", "assets/deep.txt"])
def test_a_dangling_link_is_named(link, edited, lookup, tmp_path):
    (lookup / link).symlink_to("gone")
    with pytest.raises(RefusalError, match=f"{link} is a link to gone, which does not exist"):
        write_model(edited, tmp_path / "out")
    with pytest.raises(RefusalError, match="is a link to gone"):
        read_model(lookup / link)


def field(number, content):
    """One length-delimited field of a protobuf message."""
    return bytes([number << 3 | 2, len(content)]) + content


def warm_up_request(words, *outputs):
    inputs = field(2, field(1, b"words") + field(2, tf.make_tensor_proto(words).SerializeToString()))
    request = field(1, field(1, b"name")) + inputs + b"".join(field(3, output) for output in outputs)
    return field(6, field(1, request))


def test_warm_up_requests_follow_the_signature(edited, lookup, tmp_path):
    write_records(lookup / WARM_UP_FILE, [warm_up_request([["a", "b"], ["c", "c"]], b"plain", b"biased")])
    pin_shape(edited, (1, 3))
    for _ in range(2):
        write_model(edited, tmp_path / "out", force=True)
    assert read_records(tmp_path / "out" / WARM_UP_FILE) == [warm_up_request([["a", "b", "a"]], b"biased")]


def test_warm_up_requests_that_fit_are_copied(edited, lookup, tmp_path):
    write_records(lookup / WARM_UP_FILE, [warm_up_request([["a"]], b"biased")])
    write_model(edited, tmp_path / "out")
    assert (tmp_path / "out" / WARM_UP_FILE).read_bytes() == (lookup / WARM_UP_FILE).read_bytes()


def test_a_link_that_leads_back_up_is_refused(edited, lookup, tmp_path):
    (lookup / "assets" / "loop").symlink_to("../..")
    with pytest.raises(RefusalError, match="loop links to a folder that holds it"):
        write_model(edited, tmp_path / "out")


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to any folder")
def test_a_read_only_folder_is_refused(edited, tmp_path):
    (tmp_path / "locked").mkdir(0o555)
    with pytest.raises(RefusalError, match="not a writable folder"):
        write_model(edited, tmp_path / "locked" / "out")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failing_disk_leaves_everything_as_it_was(code, edited, lookup, tmp_path, monkeypatch):
    write_model(read_model(lookup), tmp_path / "out")
    before = contents(tmp_path)

    def fail(descriptor):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)
    for write in (lambda: write_model(edited, tmp_path / "out", force=True), lambda: write_in_place(edited)):
        with pytest.raises(RefusalError, match=os.strerror(code)):
            write()
        assert contents(tmp_path) == before


def test_a_file_system_that_cannot_flush_folders_is_written_to(edited, tmp_path, monkeypatch):
    def flush_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "fsync", flush_files_only)
    write_model(edited, tmp_path / "out")
    assert read_model(tmp_path / "out").proto == edited.proto


def killed_at(step, write):
    """Runs `write` in a child that is killed at its `step`th file operation. False if it got to the end."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # The child uses none of TensorFlow's threads.
        child = os.fork()
    if child == 0:
        steps = iter(range(step))

        def count(event, arguments):
            if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir") and next(steps, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(count)
            write()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


def test_a_kill_at_any_moment_leaves_a_whole_model_or_none(edited, lookup, tmp_path):
    out, original = tmp_path / "out", read_model(lookup)
    write_model(edited, tmp_path / "new")
    write_model(original, tmp_path / "old")
    states = [contents(tmp_path / "old"), {}, contents(tmp_path / "new")]
    before, seen, step, killed = contents(lookup), set(), 0, True
    while killed:
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "old", out)
        killed = killed_at(step, lambda: write_model(edited, out, force=True))
        seen.add(states.index(contents(Path(out))))
        step += 1

    assert seen >= {0, 2}
    assert contents(lookup) == before
