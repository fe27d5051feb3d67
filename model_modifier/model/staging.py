"""Makes a file or folder appear whole or not at all, whenever the process or the disk gives out."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from model_modifier.errors import RefusalError
from model_modifier.model.destination import real_path


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a path to fill, which then takes the place of `path`. A symbolic link is written through."""
    target = real_path(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
            new = Path(scratch, "new")
            yield new
            for each in (*new.rglob("*"), new):
                _flush(each)
            _swap(new, target, aside=Path(scratch, "old"))
            _flush(target.parent)
    except OSError as error:
        raise RefusalError(f"Cannot write {path}: {error}. Check the free space and the permissions.") from error


def _swap(new: Path, target: Path, aside: Path) -> None:
    if target.exists():
        shutil.copymode(target, new)
    if not (new.is_dir() and target.is_dir()):
        new.replace(target)
        return
    # A folder cannot be renamed over another.
    try:
        target.rename(aside)
        new.rename(target)
    finally:
        if not target.exists():
            aside.rename(target)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network and FUSE file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)
