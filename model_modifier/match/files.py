"""Reads and writes patterns, node definitions and recipes, in protobuf's text or binary format."""

from pathlib import Path
from typing import TypeVar

from google.protobuf import text_format, unknown_fields
from google.protobuf.message import DecodeError, Message

from model_modifier.errors import RefusalError
from model_modifier.model.staging import staged

FORMAT_VERSION = 1
MAX_BYTES = 16 << 20
_BINARY_SUFFIXES = (".pb", ".binpb")

M = TypeVar("M", bound=Message)


def read_proto(path: Path, kind: type[M]) -> M:
    """The contents tell the format, whatever the file's name."""
    name = kind.DESCRIPTOR.name
    if not path.is_file():
        raise RefusalError(f"{path}: no such file. Name a file that holds a {name}.")
    if not 0 < path.stat().st_size <= MAX_BYTES:
        raise RefusalError(f"{path} is empty or larger than {MAX_BYTES >> 20} MB. Name a file that holds a {name}.")
    content = path.read_bytes()
    try:
        return text_format.Parse(content.decode("utf-8-sig"), kind())
    except (text_format.ParseError, ValueError, RecursionError) as error:
        cause = str(error)[:300]
    try:
        message = kind.FromString(content)
    except DecodeError:
        pass
    else:
        if not len(unknown_fields.UnknownFieldSet(message)) or getattr(message, "format_version", 0) > FORMAT_VERSION:
            return message
    raise RefusalError(f"{path} is not a {name}, in text or binary ({cause}). See docs/recipes.md for the format.")


def write_proto(message: Message, path: Path, *, force: bool = False) -> None:
    """Binary if the name ends in .pb, and text otherwise. `force` replaces only a file of the same kind."""
    if path.exists() and path.stat().st_size:
        if not force:
            raise RefusalError(f"{path} exists. Choose another path, or pass --force to replace it.")
        read_proto(path, type(message))
    with staged(path) as new:
        if path.suffix.lower() in _BINARY_SUFFIXES:
            new.write_bytes(message.SerializeToString(deterministic=True))
        else:
            new.write_text(text_format.MessageToString(message, as_utf8=True), encoding="utf-8")
