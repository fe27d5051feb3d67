"""Folders that are cut short, damaged or newer. `make test-sanitizers` runs these too."""

import json
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model_modifier_runtime import InputError, ModelError, load
from model_modifier_runtime.folder import FILES, MANIFEST, WEIGHTS, Contents, read_folder, write_folder

STORED = Path(__file__).resolve().parents[1] / "formats" / "standalone_1"
TEXTS = ["the cat sat on the mat", "who ran home ?", "天气"]
QUICK = settings(max_examples=200, derandomize=True, deadline=None)
VALUES = st.sampled_from([None, True, -1, 0, 1, 2, 7, 1 << 31, 1 << 70, 0.5, "inf", "", [], {}, [0], [None, 3]])


@pytest.fixture(scope="module")
def expected():
    return load(STORED / "model").from_text(TEXTS)["logits"]


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """Gives a path at which there is nothing."""
    path = tmp_path_factory.mktemp("damaged") / "model"
    return lambda: shutil.rmtree(path, ignore_errors=True) or path


def test_a_stored_folder_of_version_1_gives_the_original_models_answers(expected):
    np.testing.assert_allclose(expected, json.loads((STORED / "logits.json").read_text()), atol=2e-4)


def assert_refused_or_unchanged(folder, expected):
    try:
        model = load(folder)
    except ModelError as error:
        assert str(folder) in str(error)
    else:
        np.testing.assert_array_equal(model.from_text(TEXTS)["logits"], expected)


@QUICK
@given(
    st.sampled_from(FILES), st.integers(0, 1 << 20), st.sampled_from(["cut", "flip", "zero", "swap"]), st.integers(0, 7)
)
def test_damage_to_any_file_is_noticed(fresh, expected, name, position, kind, bit):
    folder = shutil.copytree(STORED / "model", fresh())
    content = bytearray((folder / name).read_bytes())
    at = position % len(content)
    if kind == "cut":
        del content[at:]
    elif kind == "flip":
        content[at] ^= 1 << bit
    elif kind == "zero":
        content[at : at + 512] = bytes(len(content[at : at + 512]))
    else:
        content[at : at + 8192] = content[at + 4096 : at + 8192] + content[at : at + 4096]
    (folder / name).write_bytes(content)
    assert_refused_or_unchanged(folder, expected)


def places_in(part):
    keys = part if isinstance(part, dict) else range(len(part)) if isinstance(part, list) else ()
    for key in keys:
        yield part, key
        yield from places_in(part[key])


def assert_runs_or_is_refused(folder):
    try:
        model = load(folder)
        outputs = model(**{name: [[2, 1, 1], [1, 1, 0]] for name in model.signature.inputs})
    except (ModelError, InputError) as error:
        assert str(error)
    else:
        assert outputs.keys() == model.signature.outputs.keys()


@QUICK
@given(st.integers(0, 1 << 20), VALUES | st.just(...))
def test_a_manifest_with_any_value_and_a_right_checksum_cannot_crash(fresh, position, value):
    folder = shutil.copytree(STORED / "model", fresh())
    manifest = json.loads((folder / MANIFEST).read_text())
    del manifest["checksum"]
    places = list(places_in(manifest))
    part, key = places[position % len(places)]
    if value is ...:
        del part[key]
    else:
        part[key] = value
    manifest["checksum"] = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    (folder / MANIFEST).write_text(json.dumps(manifest))
    assert_runs_or_is_refused(folder)


@QUICK
@given(st.integers(0, 99), st.integers(0, 80) | st.integers(0, 1 << 20), st.integers(0, 255) | st.none())
def test_weights_with_any_byte_and_right_checksums_cannot_crash(fresh, number, position, byte):
    contents, folder = read_folder(STORED / "model"), fresh()
    name = sorted(contents.weights)[number % len(contents.weights)]
    changed = contents.weights[name].copy()
    if byte is None:
        changed = changed[: 1 + position % len(changed)]
    else:
        changed[position % len(changed)] = byte
    write_folder(folder, Contents(contents.signatures, {**contents.weights, name: changed}))
    assert_runs_or_is_refused(folder)


@pytest.mark.parametrize("name", FILES)
def test_a_missing_file_is_named(fresh, name):
    folder = shutil.copytree(STORED / "model", fresh())
    (folder / name).unlink()
    with pytest.raises(ModelError, match=name):
        load(folder)


def test_a_newer_format_asks_for_an_upgrade(fresh):
    folder = shutil.copytree(STORED / "model", fresh())
    (folder / MANIFEST).write_text(json.dumps({"format": "model-modifier", "format_version": 2}))
    with pytest.raises(ModelError, match=r"format version 2.*Upgrade model-modifier-runtime"):
        load(folder)


def test_a_folder_in_use_may_be_touched_or_deleted(fresh, expected):
    folder = shutil.copytree(STORED / "model", fresh())
    model = load(folder)
    os.utime(folder / WEIGHTS)
    shutil.rmtree(folder)
    np.testing.assert_array_equal(model.from_text(TEXTS)["logits"], expected)


@pytest.mark.parametrize("kept", [0, 1])
def test_weights_that_are_overwritten_in_use_give_an_error(fresh, kept):
    weights = shutil.copytree(STORED / "model", fresh()) / WEIGHTS
    model, status = load(weights.parent), weights.stat()
    while weights.stat().st_ctime_ns == status.st_ctime_ns:  # The clock of a file system ticks slowly.
        weights.write_bytes(bytes(kept * status.st_size))
    with pytest.raises(ModelError, match="overwritten while in use"):
        model.from_text(TEXTS)
