"""The files of a standalone folder. docs/serving.md gives the format."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from model_modifier_runtime.errors import ModelError
from model_modifier_runtime.weights import MappedWeights, checksum, write_weights

FORMAT = "model-modifier"
FORMAT_VERSION = 1
MANIFEST = "standalone.json"
WEIGHTS = "weights.safetensors"
TOKENIZER = "tokenizer.json"
FILES = (MANIFEST, WEIGHTS, TOKENIZER)
_LARGEST_TEXT_FILE = 1 << 28


@dataclass(frozen=True)
class Contents:
    signatures: Mapping[str, Any]
    """By name: its inputs and outputs, the description of its op, and the names of that op's weights."""
    weights: Mapping[str, np.ndarray]
    text: Mapping[str, Any] | None = None
    """The fields of `TextSettings`."""
    tokenizer: bytes | None = None
    mapped: MappedWeights | None = None
    """The file in which `weights` lie."""


def is_standalone(path: Path) -> bool:
    return (path / MANIFEST).exists() or (path / WEIGHTS).exists()


def write_folder(folder: Path, contents: Contents) -> None:
    folder.mkdir()
    write_weights(folder / WEIGHTS, contents.weights)
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "signatures": contents.signatures,
        "weights": {name: checksum(content) for name, content in contents.weights.items()},
    }
    if contents.tokenizer is not None:
        (folder / TOKENIZER).write_bytes(contents.tokenizer)
        manifest |= {"text": contents.text, "tokenizer": zlib.crc32(contents.tokenizer)}
    (folder / MANIFEST).write_text(json.dumps(manifest | {"checksum": _checksum_of(manifest)}, indent=1) + "\n")


def read_folder(folder: Path) -> Contents:
    """Checks every file against its checksum."""
    if not is_standalone(folder):
        cause = f"has no {MANIFEST}" if folder.exists() else "does not exist"
        raise ModelError(f"{folder} {cause}. Write the folder with `model-modifier replace MODEL -o OUT --standalone`.")
    try:
        manifest = _read_manifest(folder / MANIFEST)
        tokenizer = _read_file(folder / TOKENIZER) if "tokenizer" in manifest else None
        if tokenizer is not None and zlib.crc32(tokenizer) != manifest["tokenizer"]:
            raise ModelError(f"{folder / TOKENIZER} is damaged: it does not have its checksum. Copy the folder again.")
        mapped = MappedWeights(folder / WEIGHTS, manifest["weights"])
    except OSError as error:
        raise ModelError(f"{folder} cannot be read: {error}. Copy the folder again.") from error
    return Contents(manifest["signatures"], mapped.arrays, manifest.get("text"), tokenizer, mapped)


def _read_manifest(path: Path) -> dict[str, Any]:
    text = _read_file(path)
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is damaged: {error}. Copy the folder again.") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ModelError(f"{path} does not describe a standalone model.")
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise ModelError(
            f"{path} has format version {version!r:.20}, but this release reads version {FORMAT_VERSION}. "
            "Upgrade model-modifier-runtime."
        )
    is_whole = all(isinstance(manifest.get(key), dict) for key in ("signatures", "weights"))
    if manifest.pop("checksum", None) != _checksum_of(manifest) or not is_whole:
        raise ModelError(f"{path} is damaged or was edited: it does not have its checksum. Copy the folder again.")
    return manifest


def _read_file(path: Path) -> bytes:
    if path.stat().st_size > _LARGEST_TEXT_FILE:
        raise ModelError(f"{path} is damaged: it is larger than {_LARGEST_TEXT_FILE >> 20} MiB. Copy the folder again.")
    return path.read_bytes()


def _checksum_of(manifest: Mapping[str, Any]) -> int:
    """Of the values, so that other line ends or indentation do no harm."""
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
