"""Keeps the newest version that works in service, as folders come and go under a base path."""

import gc
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from model_modifier_runtime.errors import ModelError, RefusalError
from model_modifier_runtime.model import Model
from model_modifier_runtime.serve import metrics
from model_modifier_runtime.serve.status import RequestError, Status, log

_STATES_KEPT = 16
_LARGEST_VERSION = (1 << 63) - 1

Stamp = list[tuple[Path, int, int, int]]


@dataclass(frozen=True)
class Version:
    number: int
    model: Model


@dataclass(frozen=True)
class State:
    name: str
    """As in TensorFlow Serving's `ModelVersionStatus`."""
    error: str = ""


class Versions:
    """A request keeps the version that it started with, which is freed once the last such request ends."""

    def __init__(self, name: str, load: Callable[[Path], Model]) -> None:
        self.name = name
        self.current: Version | None = None
        self.states: dict[int, State] = {}
        self._load = load
        self._seen: dict[int, Stamp] = {}
        self._failed: dict[int, Stamp] = {}

    def find(self, name: str, number: int | None = None, label: str | None = None) -> Version:
        """The errors are TensorFlow Serving's."""
        if not name:
            raise RequestError(Status.INVALID, "ModelSpec has no name specified.")
        if label is not None:
            raise RequestError(Status.INVALID, f"Unrecognized servable version label: {label}")
        current = self.current
        if name != self.name or current is None or number not in (None, current.number):
            wanted = f"Latest({name})" if number is None else f"Specific({name}, {number})"
            raise RequestError(Status.NOT_FOUND, f"Servable not found for request: {wanted}")
        return current

    def states_of(self, name: str, number: int | None) -> dict[int, State]:
        states = self.states if name == self.name else {}
        if number is not None and number not in states:
            raise RequestError(Status.NOT_FOUND, f"Could not find version {number} of model {name}")
        if not states:
            raise RequestError(Status.NOT_FOUND, f"Could not find any versions of model {name}")
        return states if number is None else {number: states[number]}

    def serve(self, number: int, folder: Path) -> None:
        """Loads and warms the version, and only then lets it take over."""
        self._set_states({number: State("LOADING")})
        try:
            model = self._load(folder)
        except Exception as error:
            cause = str(error) if isinstance(error, RefusalError) else f"{folder} cannot be loaded: {error!r}"
            self._set_states({number: State("END", cause)})
            metrics.loads.labels("failed").inc()
            raise ModelError(cause) from error
        replaced = {self.current.number: State("END")} if self.current else {}
        self.current = Version(number, model)
        self._set_states({**replaced, number: State("AVAILABLE")})
        metrics.loads.labels("loaded").inc()
        metrics.version.clear()
        metrics.version.labels(self.name, model.precision, model.kernels).set(number)

    def describe(self) -> str:
        if self.current is None:
            return f"no version of {self.name} yet"
        model = self.current.model
        return f"{self.name} version {self.current.number} from {model.path}, {model.precision}, {model.kernels}"

    def start(self, base: Path) -> None:
        """An empty base path may be filled later, but one with only broken versions is refused."""
        if not base.is_dir():
            raise ModelError(f"{base} is not a folder.")
        self._update(base, must_settle=False)
        if self.states and self.current is None:
            raise ModelError(f"No version in {base} can be loaded.")

    def watch(self, base: Path, seconds: float | None, stopped: threading.Event) -> None:
        while not stopped.wait(seconds):
            with suppress(OSError):  # The folder may be changing under the search.
                if self._update(base, must_settle=True):
                    log.info("Now serving %s", self.describe())
                    gc.collect()  # A TensorFlow graph is full of cycles.

    def _update(self, base: Path, must_settle: bool) -> bool:
        """A folder is tried once it has stopped changing, and after a failure only when it has changed again."""
        seen, self._seen = self._seen, {}
        folders = version_folders(base)
        self._failed = {number: stamp for number, stamp in self._failed.items() if number in folders}
        for number, folder in sorted(folders.items(), reverse=True):
            if self.current and number == self.current.number:
                break
            stamp = self._seen[number] = _stamp(folder)
            if stamp == self._failed.get(number) or (must_settle and stamp != seen.get(number)):
                continue
            try:
                self.serve(number, folder)
                return True
            except ModelError as error:
                self._failed[number] = stamp
                log.warning("Version %d is not served: %s", number, error)
        return False

    def _set_states(self, changes: dict[int, State]) -> None:
        """Makes a new dictionary, since requests read the old one from another thread."""
        states = {number: state for number, state in self.states.items() if number not in changes} | changes
        forgotten = [number for number, state in states.items() if state.name == "END"][:-_STATES_KEPT]
        self.states = {number: state for number, state in states.items() if number not in forgotten}


def version_folders(base: Path) -> dict[int, Path]:
    numbered = (path for path in sorted(base.iterdir()) if path.name.isascii() and path.name.isdecimal())
    return {int(path.name): path for path in numbered if path.is_dir() and int(path.name) <= _LARGEST_VERSION}


def _stamp(folder: Path) -> Stamp:
    statuses = ((path, path.lstat()) for path in sorted(folder.rglob("*")))
    return [(path, status.st_ino, status.st_size, status.st_ctime_ns) for path, status in statuses]
