"""Starts a worker and calls it. Between calls it is stopped, so that threads that spin take no time from others."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

import psutil

from benchmarks.environment import REPOSITORY
from benchmarks.protocol import UnsupportedError
from model_modifier.errors import RefusalError

LOG_LINES_SHOWN = 20


@dataclass(frozen=True)
class Worker:
    name: str
    process: subprocess.Popen[bytes]
    connection: Connection
    log: IO[str]

    def ask(self, method: str, *arguments: object) -> Any:
        """Calls a method of `worker.Service`."""
        self.process.send_signal(signal.SIGCONT)
        try:
            self.connection.send((method, arguments))
            answer = self.connection.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            self.log.seek(0)
            last_words = "".join(self.log.readlines()[-LOG_LINES_SHOWN:])
            raise RefusalError(f"{self.name} ended with status {status}:\n{last_words}") from None
        self.process.send_signal(signal.SIGSTOP)
        if isinstance(answer, UnsupportedError):
            raise answer
        return answer

    def resident_bytes(self) -> int:
        return psutil.Process(self.process.pid).memory_info().rss


@contextmanager
def start_worker(name: str, python: Path, variables: Mapping[str, str], cpus: list[int]) -> Iterator[Worker]:
    ours, theirs = Pipe()
    with ours, tempfile.TemporaryFile("w+", errors="replace") as log:
        with theirs:
            process = subprocess.Popen(
                [python, "-m", "benchmarks.worker", str(theirs.fileno())],
                cwd=REPOSITORY,
                env=variables,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            os.sched_setaffinity(process.pid, cpus)  # The engine's threads start later, and inherit it.
            yield Worker(name, process, ours, log)
        finally:
            process.kill()
            process.wait()
