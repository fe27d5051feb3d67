"""The process that holds one engine. It reads `(method, arguments)` from a socket, and answers with the result."""

import importlib
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import numpy as np

from benchmarks.protocol import Batch, Runtime, Setup, UnsupportedError


class Service:
    runtime: Runtime

    def load(self, setup: Setup) -> str:
        self.runtime = importlib.import_module(f"benchmarks.runtimes.{setup.runtime}").load(setup)
        self.callers = setup.callers
        self.pool = ThreadPoolExecutor(setup.callers)
        return self.runtime.version

    def answer(self, batch: Batch) -> np.ndarray:
        return self.runtime.call(batch)

    def peak(self) -> float | None:
        return self.runtime.peak() if self.runtime.peak else None

    def seconds_per_batch(self, batch: Batch, duration: float) -> float:
        """The median call of a lone caller; with several, the time that they take together over their calls."""
        start = time.perf_counter()
        if self.callers == 1:
            return statistics.median(self._call_until(start + duration, batch))
        callers = [self.pool.submit(self._call_until, start + duration, batch) for _ in range(self.callers)]
        calls = sum(len(caller.result()) for caller in callers)
        return (time.perf_counter() - start) / calls

    def _call_until(self, deadline: float, batch: Batch) -> list[float]:
        seconds: list[float] = []
        while not seconds or time.perf_counter() < deadline:
            start = time.perf_counter()
            self.runtime.call(batch)
            seconds.append(time.perf_counter() - start)
        return seconds


def serve(connection: Connection) -> None:
    service = Service()
    while True:
        method, arguments = connection.recv()
        try:
            connection.send(getattr(service, method)(*arguments))
        except UnsupportedError as error:
            connection.send(error)


if __name__ == "__main__":
    # A stopped process in a group of its own is sent SIGHUP when its parent dies, so none is left behind.
    os.setpgrp()
    serve(Connection(int(sys.argv[1])))
