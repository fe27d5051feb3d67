"""What the REST and gRPC APIs share: admission, and running a request within the limits."""

import asyncio
import hmac
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from model_modifier_runtime.errors import InputError
from model_modifier_runtime.model import Model
from model_modifier_runtime.serve import metrics
from model_modifier_runtime.serve.limits import Limits, extent
from model_modifier_runtime.serve.scheduler import Scheduler
from model_modifier_runtime.serve.status import RequestError, Status
from model_modifier_runtime.serve.versions import Versions
from model_modifier_runtime.signature import DEFAULT_SIGNATURE, Arrays, Signature
from model_modifier_runtime.text import Reader
from model_modifier_runtime.tokens import Text, joined

_QUICK_SIZE = 4096
"""This many bytes, characters or numbers are handled at once, as passing them to a thread would take longer."""

Result = TypeVar("Result")


@dataclass(frozen=True)
class Call:
    """A REST request."""

    path: str
    body: Mapping[str, Any]
    size: int
    """Of the body, in bytes."""


class Service:
    def __init__(self, versions: Versions, limits: Limits, threads: int, api_key: str | None = None) -> None:
        self.versions, self.limits = versions, limits
        self._api_key = api_key
        self._scheduler = Scheduler(limits.max_batch_tokens, threads)
        self._helpers = ThreadPoolExecutor(2)
        self._queued = 0
        metrics.queued.set_function(lambda: self._queued)

    def close(self) -> None:
        """Waits for work on abandoned requests, which must not be running when Python shuts down."""
        self._helpers.shutdown(cancel_futures=True)
        self._scheduler.close()

    def authorize(self, authorization: str | None) -> None:
        if self._api_key is None:
            return
        scheme, _, key = (authorization or "").partition(" ")
        if not (hmac.compare_digest(key.strip().encode(), self._api_key.encode()) and scheme.lower() == "bearer"):
            raise RequestError(Status.UNAUTHENTICATED, "Send the server's API key as `Authorization: Bearer KEY`.")

    def check_room(self) -> None:
        if self._queued >= self.limits.max_queue:
            raise RequestError(Status.BUSY, f"{self._queued} requests are waiting, which is --max_queue. Try again.")

    @contextmanager
    def admitted(self) -> Iterator[None]:
        self.check_room()
        self._queued += 1
        try:
            yield
        finally:
            self._queued -= 1

    async def compute(self, size: int, work: Callable[[], Result]) -> Result:
        """Keeps parsing, tokenising and encoding, where they are long, from holding up other requests."""
        if size <= _QUICK_SIZE:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._helpers, work)

    async def predict(self, signature: Signature, inputs: Mapping[str, Any]) -> Arrays:
        batch = signature.checked(inputs)
        rows, length = extent(batch)
        self.limits.check_rows(rows)
        self.limits.check_answer(signature, [batch])
        step = max(self.limits.max_batch_tokens // max(length, 1), 1)
        if rows <= step or not signature.merges or any(len(array) != rows for array in batch.values()):
            return (await self._scheduler.run(signature, [batch]))[0]
        results = []
        for start in range(0, rows, step):
            piece = {name: array[start : start + step] for name, array in batch.items()}
            try:
                results += await self._scheduler.run(signature, [piece], is_part=True)
            except InputError as error:
                raise InputError(f"{error} (counting rows from row {start})" if start else str(error)) from error
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    async def read(self, reader: Reader, texts: Sequence[Text], output: str) -> tuple[np.ndarray, int]:
        """One output's row for each text, and the number of tokens that were read."""
        self.limits.check_texts(texts, reader.max_length)
        size = sum(len(joined(text)) + 16 for text in texts)
        plan = await self.compute(size, lambda: reader.plan(texts, tokens_at_once=self.limits.max_batch_tokens))
        self.limits.check_answer(reader.signature, plan.batches)
        results = await self._scheduler.run(reader.signature, plan.batches)
        return plan.gathered(results, output), plan.tokens


def signature_of(model: Model, name: str, status: Status, message: str) -> Signature:
    """TensorFlow Serving's two APIs word a missing signature differently."""
    if signature := model.signatures.get(name or DEFAULT_SIGNATURE):
        return signature
    raise RequestError(status, message.format(name or DEFAULT_SIGNATURE))
