import os
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.client import start_worker
from benchmarks.protocol import Setup
from model_modifier.errors import RefusalError

CPU = min(os.sched_getaffinity(0))


def start():
    return start_worker("an engine", Path(sys.executable), os.environ, [CPU])


def test_a_worker_is_pinned_stopped_between_calls_and_gone_afterwards():
    with start() as worker:
        worker.ask("__repr__")
        _, status = os.waitpid(worker.process.pid, os.WUNTRACED)
        assert os.WIFSTOPPED(status)
        assert os.sched_getaffinity(worker.process.pid) == {CPU}
        assert "Service" in worker.ask("__repr__")
    assert not psutil.pid_exists(worker.process.pid)


def test_a_worker_that_fails_is_reported_with_its_last_words():
    setup = Setup("missing", "fp32", Path("model"), "mean", threads=1, callers=1)
    with start() as worker, pytest.raises(RefusalError, match=r"(?s)an engine ended with status 1.*runtimes\.missing"):
        worker.ask("load", setup)
