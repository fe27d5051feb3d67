"""Which paths can be written, and then read by TensorFlow."""

import os
import re
from pathlib import Path

from model_modifier.errors import RefusalError

# What is left of `gs://bucket/model` once it is a Path.
_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*:/")
_SURROGATE = re.compile("[\ud800-\udfff]")


def real_path(path: Path) -> Path:
    """Like `Path.resolve`, but a loop of links is left for the file system to report."""
    return Path(os.path.realpath(path))


def check_writable(out: Path) -> None:
    if _SCHEME.match(str(out)):
        raise RefusalError(f"Cannot write {out}: it is a URL. Write to a local path, and copy the result from there.")
    target = real_path(out)
    if link := next((path for path in (target, *target.parents) if os.path.islink(path)), None):
        raise dangling_link(link)
    folder = next(parent for parent in target.parents if os.path.exists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise RefusalError(f"Cannot write {out}: {folder} is not a writable folder. Choose another path.")


def check_loadable(folder: Path) -> None:
    """TensorFlow finds a checkpoint by a glob, in which `*` and `?` still match themselves, and only by UTF-8."""
    if {"[", "\\"} & set(str(folder)):
        raise RefusalError(
            f"TensorFlow takes the brackets or backslashes in {folder} for a pattern, and cannot load a model there. "
            "Use a path without them."
        )
    if _SURROGATE.search(str(folder)):
        raise RefusalError(
            f"TensorFlow cannot load a model from {str(folder)!a}, which is not UTF-8. Use another path."
        )


def dangling_link(link: Path) -> RefusalError:
    return RefusalError(f"{link} is a link to {link.readlink()}, which does not exist. Mend or remove the link.")
