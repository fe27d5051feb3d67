"""Where a pretrained model comes from."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from model_modifier.errors import RefusalError, first_line
from model_modifier.model.text_files import read_json

# Settings, tokenizers, and the weights of sentence-transformers' own modules.
_SMALL_FILES = ["*.json", "vocab.*", "merges.txt", "bpe.codes", "*.model", "[0-9]*_*/model.safetensors"]
_HUB_ERRORS = (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError)


@dataclass(frozen=True)
class Source:
    """One state of a pretrained model: a Hub name with its commit, or a path with a digest of its files' dates."""

    name: str
    revision: str

    @classmethod
    def find(cls, name: str | Path) -> "Source":
        path = Path(name)
        if not path.exists():
            return cls(str(name), _hub_revision(str(name)))
        if not (path / "config.json").is_file() and not (path.is_file() and path.suffix == ".onnx"):
            raise RefusalError(
                f"{path} has no config.json: give a Hub name, a folder written by save_pretrained or an .onnx file"
            )
        name = str(path.parent.resolve() / path.name if path.is_file() else path.resolve())
        folder = cls(name, "").folder
        files = (file for pattern in ("*.*", "[0-9]*_*/*.*", "onnx/*.*") for file in folder.glob(pattern))
        states = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file())
        return cls(name, hashlib.sha1(repr((name, states)).encode()).hexdigest())

    @property
    def is_onnx_file(self) -> bool:
        return Path(self.name).is_file()

    @property
    def where(self) -> dict[str, Any]:
        """The arguments of `from_pretrained`. By these, a repository's own code is not run."""
        return {"pretrained_model_name_or_path": self.name, "revision": self.revision, "trust_remote_code": False}

    @cached_property
    def folder(self) -> Path:
        """Holds the model's settings and tokenizer, but from the Hub not yet its weights."""
        path = Path(self.name)
        if self.is_onnx_file:
            is_in_repository = path.parent.name == "onnx" and (path.parent.parent / "config.json").is_file()
            return path.parent.parent if is_in_repository else path.parent
        if path.is_dir():
            return path
        was_quiet = are_progress_bars_disabled()
        disable_progress_bars()
        try:
            return self.download(_SMALL_FILES)
        finally:
            if not was_quiet:
                enable_progress_bars()

    def download(self, patterns: list[str], folder: Path | None = None) -> Path:
        try:
            options = {"revision": self.revision, "allow_patterns": patterns, "local_dir": folder}
            return Path(huggingface_hub.snapshot_download(self.name, **options))
        except _HUB_ERRORS as error:
            raise RefusalError(f"cannot download {self.name}: {first_line(error)}") from error

    def has_on_hub(self, name: str) -> bool:
        try:
            return name in huggingface_hub.list_repo_files(self.name, revision=self.revision)
        except _HUB_ERRORS as error:
            raise RefusalError(f"cannot list the files of {self.name}: {first_line(error)}") from error

    def settings(self, name: str) -> dict[str, Any]:
        """One of its JSON files; empty if it has none of that name."""
        settings = read_json(self.folder / name) if (self.folder / name).is_file() else {}
        if not isinstance(settings, dict):
            raise RefusalError(f"{self.folder / name} is not a JSON object: restore that file")
        return settings


def _hub_revision(name: str) -> str:
    """The newest commit or, when the Hub is out of reach, the one downloaded last."""
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name
    except _HUB_ERRORS as error:
        raise RefusalError(f"{name} is neither a path nor a model on the Hub: {first_line(error)}") from error
