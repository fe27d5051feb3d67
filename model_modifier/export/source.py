"""Where a pretrained model comes from."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from model_modifier.errors import RefusalError, first_line


@dataclass(frozen=True)
class Source:
    """One state of a pretrained model: a Hub name with its commit, or a folder with a digest of its files' dates."""

    name: str
    revision: str

    @classmethod
    def find(cls, name: str | Path) -> "Source":
        folder = Path(name)
        if not folder.exists():
            return cls(str(name), _hub_revision(str(name)))
        if not (folder / "config.json").is_file():
            raise RefusalError(f"{folder} has no config.json: give a Hub name or a folder written by save_pretrained")
        files = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in folder.glob("*.*"))
        return cls(str(folder.resolve()), hashlib.sha1(repr((str(folder.resolve()), files)).encode()).hexdigest())


def _hub_revision(name: str) -> str:
    """The newest commit or, when the Hub is out of reach, the one downloaded last."""
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
        raise RefusalError(f"{name} is neither a path nor a model on the Hub: {first_line(error)}") from error
