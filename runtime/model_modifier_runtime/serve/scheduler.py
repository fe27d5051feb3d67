"""Runs requests on worker threads, and merges those that wait into one batch."""

import asyncio
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue

from model_modifier_runtime.serve import metrics
from model_modifier_runtime.serve.limits import extent
from model_modifier_runtime.signature import Arrays, Signature


@dataclass(frozen=True, eq=False)
class Job:
    """A request, or a part of one that fits the budget."""

    signature: Signature
    batches: Sequence[Arrays]
    tokens: int
    answer: "asyncio.Future[list[Arrays]]"


Outcome = list[Arrays] | Exception


class Scheduler:
    """Requests over the budget have a lane of their own, in which they take turns, so small ones never wait for them.

    A lone batch has all of the encoder's threads, and two divide them. Two at once serve more, because a thread that
    gives way to the event loop then holds up only its own batch. Requests that cannot merge get more workers.
    """

    def __init__(self, budget: int, threads: int) -> None:
        self._budget = budget
        self._small = {True: Lane(budget, workers=min(threads, 2)), False: Lane(budget, workers=max(threads, 2))}
        self._large = Lane(budget, workers=1)

    async def run(self, signature: Signature, batches: Sequence[Arrays], is_part: bool = False) -> list[Arrays]:
        """`is_part` says that these batches are only some of a request's."""
        parts = list(self._within_budget(batches))
        is_small = not is_part and len(parts) == 1 and parts[0][1] <= self._budget
        lane, results = self._small[signature.merges] if is_small else self._large, []
        for part, tokens in parts:
            job = Job(signature, part, tokens, asyncio.get_running_loop().create_future())
            lane.add(job)
            results += await job.answer
        return results

    def close(self) -> None:
        for lane in (*self._small.values(), self._large):
            lane.close()

    def _within_budget(self, batches: Sequence[Arrays]) -> Iterator[tuple[list[Arrays], int]]:
        part: list[Arrays] = []
        tokens = 0
        for batch in batches:
            rows, length = extent(batch)
            if part and tokens + rows * length > self._budget:
                yield part, tokens
                part, tokens = [], 0
            part.append(batch)
            tokens += rows * length
        yield part, tokens


class Lane:
    def __init__(self, budget: int, workers: int) -> None:
        self._budget = budget
        self._lock = threading.Lock()
        self._waiting: deque[Job] = deque()
        self._idle: list[SimpleQueue[None]] = []
        self._is_closed = False
        self._workers = [threading.Thread(target=self._work, daemon=True) for _ in range(workers)]
        for worker in self._workers:
            worker.start()

    def add(self, job: Job) -> None:
        """Wakes the worker that ran last, whose core has the most in cache."""
        with self._lock:
            self._waiting.append(job)
            if self._idle:
                self._idle.pop().put(None)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for alarm in self._idle:
                alarm.put(None)
        for worker in self._workers:
            worker.join()

    def _work(self) -> None:
        alarm: SimpleQueue[None] = SimpleQueue()
        while True:
            with self._lock:
                if self._is_closed:
                    return
                if not (jobs := self._take()):
                    self._idle.append(alarm)
            if jobs:
                jobs[0].answer.get_loop().call_soon_threadsafe(_deliver, jobs, _outcomes(jobs))
            else:
                alarm.get()

    def _take(self) -> list[Job]:
        """Never waits for more jobs. Those that were abandoned are dropped."""
        jobs: list[Job] = []
        tokens = 0
        while self._waiting and (not jobs or self._joins(self._waiting[0], jobs[0], tokens)):
            if not (job := self._waiting.popleft()).answer.cancelled():
                jobs.append(job)
                tokens += job.tokens
        return jobs

    def _joins(self, job: Job, first: Job, tokens: int) -> bool:
        return job.signature is first.signature and job.signature.merges and tokens + job.tokens <= self._budget


def _outcomes(jobs: Sequence[Job]) -> list[Outcome]:
    """If a batch fails, its halves are tried, until the bad request is alone."""
    try:
        results = iter(jobs[0].signature.run([batch for job in jobs for batch in job.batches]))
        return [[next(results) for _ in job.batches] for job in jobs]
    except Exception as error:
        if len(jobs) == 1:
            return [error]
    return _outcomes(jobs[: len(jobs) // 2]) + _outcomes(jobs[len(jobs) // 2 :])


def _deliver(jobs: Sequence[Job], outcomes: Sequence[Outcome]) -> None:
    metrics.batch_requests.observe(len(jobs))
    metrics.batch_tokens.observe(sum(job.tokens for job in jobs))
    for job, outcome in zip(jobs, outcomes, strict=True):
        if job.answer.cancelled():
            continue
        if isinstance(outcome, Exception):
            job.answer.set_exception(outcome)
        else:
            job.answer.set_result(outcome)
