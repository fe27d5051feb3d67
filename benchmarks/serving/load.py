"""Clients that each send one sentence at a time. They share the cores with the server, so they do little else."""

import asyncio
import itertools
import json
import re
import time
from collections.abc import Iterator, Sequence

import numpy as np
import uvloop

from benchmarks.serving.servers import HOST, MODEL_NAME
from model_modifier.errors import RefusalError

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_CLOSES = re.compile(rb"connection: *close", re.IGNORECASE)
_GRACE_SECONDS = 120


class Client:
    def __init__(self, port: int) -> None:
        self._port = port
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def send(self, request: bytes) -> bytes:
        reader, writer = self._streams = self._streams or await asyncio.open_connection(HOST, self._port)
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        length = _LENGTH.search(head)
        body = await reader.readexactly(int(length[1])) if length else b""
        if not head.startswith(b"HTTP/1.1 200") or not body:
            raise RefusalError(f"the server answered {(head + body)[:500]!r}")
        if _CLOSES.search(head):
            self.close()
        return body

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
            self._streams = None


def request_for(text: str) -> bytes:
    body = json.dumps({"model": MODEL_NAME, "input": text}).encode()
    head = f"POST /v1/embeddings HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def embeddings(port: int, texts: Sequence[str]) -> np.ndarray:
    async def ask() -> list[list[float]]:
        client = Client(port)
        answers = [json.loads(await client.send(request_for(text))) for text in texts]
        client.close()
        return [answer["data"][0]["embedding"] for answer in answers]

    return np.array(uvloop.run(asyncio.wait_for(ask(), _GRACE_SECONDS)))


def latencies(port: int, texts: Sequence[str], clients: int, seconds: float) -> tuple[list[float], float]:
    """The seconds that each request took, and that all took together. The texts are sent in order, round and round."""

    async def keep_sending(requests: Iterator[bytes], deadline: float) -> list[float]:
        client, taken = Client(port), list[float]()
        while (start := time.perf_counter()) < deadline or not taken:
            await client.send(next(requests))
            taken.append(time.perf_counter() - start)
        client.close()
        return taken

    async def run() -> tuple[list[float], float]:
        requests, start = itertools.cycle([request_for(text) for text in texts]), time.perf_counter()
        by_client = await asyncio.gather(*(keep_sending(requests, start + seconds) for _ in range(clients)))
        return list(itertools.chain(*by_client)), time.perf_counter() - start

    return uvloop.run(asyncio.wait_for(run(), seconds + _GRACE_SECONDS))
