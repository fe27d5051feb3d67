"""Makes a file or folder appear whole or not at all, whenever the process or the disk gives out."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from model_modifier.errors import RefusalError
from model_modifier.model.paths import real_path

_ADVICE: dict[int | None, str] = {
    errno.ENOENT: "Check that this path exists, and the links on the way to it",
    errno.ELOOP: "Check the links on the way to this path",
    errno.ENAMETOOLONG: "Choose a shorter name",
    errno.EBUSY: "A mount point cannot be replaced: choose a folder inside it",
}


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a path to fill, which then takes the place of `path`. A symbolic link is written through."""
    target = real_path(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
            new = Path(scratch, "new")
            yield new
            for entry in (*new.rglob("*"), new):
                _flush(entry)
            _swap(new, target, aside=Path(scratch, "old"))
            _flush(target.parent)
    except OSError as error:
        advice = _ADVICE.get(error.errno, "Check the free space and the permissions")
        raise RefusalError(f"Cannot write {path}: {error}. {advice}.") from error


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
