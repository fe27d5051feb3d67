"""Merging, fairness and limits, on a model whose calls the test holds and releases."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import uvloop

from model_modifier_runtime import InputError, Model
from model_modifier_runtime.serve import rest
from model_modifier_runtime.serve.limits import Limits
from model_modifier_runtime.serve.server import RestServer
from model_modifier_runtime.serve.service import Service
from model_modifier_runtime.serve.versions import Versions
from model_modifier_runtime.signature import Signature, Spec
from tests.runtime.servers import HOST, Server, free_ports, head_of, wait_until

PREDICT = "/v1/models/default:predict"
HELD, BAD, FAULTY = 1000, -1, -2


class Summer:
    """Sums each row. A call with HELD waits for `release`."""

    def __init__(self):
        self.calls, self.release = [], threading.Event()

    def __call__(self, batches):
        self.calls.append([batch["x"].tolist() for batch in batches])
        values = np.concatenate([batch["x"].ravel() for batch in batches])
        if HELD in values:
            assert self.release.wait(60)
        if BAD in values:
            raise InputError("a bad number")
        if FAULTY in values:
            raise KeyError("the request's own words".upper())
        return [{"sum": batch["x"].sum(axis=1, keepdims=True)} for batch in batches]


@contextmanager
def summing(merges=True, **limits):
    summer, (port,) = Summer(), free_ports(1)
    signature = Signature({"x": Spec("int32", (None, None))}, {"sum": Spec("int64", (None, 1))}, summer, merges)
    versions = Versions("default", lambda path: Model(path, {"serving_default": signature}, [], ""))
    versions.serve(1, Path("summer"))
    service = Service(versions, Limits(**limits), threads=1)
    listener = RestServer(service, HOST, port)

    async def serve():
        await listener.serve([listener.socket])
        await asyncio.to_thread(service.close)

    with ThreadPoolExecutor(16) as pool:
        running, server = pool.submit(uvloop.run, serve()), Server(port)

        def send(rows):
            """Returns once the server has the request."""
            before = server.metric("model_modifier_queued_requests")
            answer = pool.submit(server.ask, PREDICT, {"instances": rows})
            wait_until(lambda: answer.done() or server.metric("model_modifier_queued_requests") > before)
            wait_until(lambda: summer.calls or answer.done())
            return answer

        try:
            yield server, summer, send
        finally:
            summer.release.set()
            listener.should_exit = True
            running.result()


def test_requests_that_wait_are_merged_unpadded_up_to_the_budget():
    with summing(max_batch_tokens=6) as (_, summer, send):
        answers = [send(rows) for rows in ([[HELD]], [[1, 2, 3]], [[4], [5]], [[6, 7]], [[8]])]
        summer.release.set()
        assert [answer.result()[1]["predictions"] for answer in answers] == [[[HELD]], [[6]], [[4], [5]], [[13]], [[8]]]
    assert summer.calls == [[[[HELD]]], [[[1, 2, 3]], [[4], [5]]], [[[6, 7]], [[8]]]]


def test_a_bad_request_fails_alone_and_its_words_are_not_logged(caplog):
    with summing() as (_, summer, send):
        answers = [send([[value]]) for value in (HELD, 1, BAD, 2, FAULTY, 3)]
        summer.release.set()
        assert [answer.result() for answer in answers[1:]] == [
            (200, {"predictions": [[1]]}),
            (400, {"error": "a bad number"}),
            (200, {"predictions": [[2]]}),
            (500, {"error": "The server failed: KeyError"}),
            (200, {"predictions": [[3]]}),
        ]
    assert "KeyError" in caplog.text
    assert "OWN WORDS" not in caplog.text


@pytest.mark.parametrize("rows", [[[HELD] * 9], [[HELD, 0]] * 9], ids=["one long row", "many rows"])
def test_a_huge_request_does_not_hold_up_a_small_one(rows):
    with summing(max_batch_tokens=4) as (server, summer, send):
        huge = send(rows)
        assert server.answer(PREDICT, {"instances": [[1, 2]]}) == {"predictions": [[3]]}
        assert not huge.done()
        summer.release.set()
        assert huge.result()[1]["predictions"] == [[sum(row)] for row in rows]


def test_huge_requests_take_turns():
    with summing(max_batch_tokens=1) as (_, summer, send):
        answers = [send([[HELD], [2], [3]]), send([[10], [20]])]
        summer.release.set()
        assert [answer.result()[0] for answer in answers] == [200, 200]
    order = np.ravel(summer.calls).tolist()
    assert order[:2] == [HELD, 10]


def test_a_model_whose_rows_may_interact_is_neither_merged_nor_split():
    with summing(merges=False, max_batch_tokens=4) as (_, summer, send):
        answers = [send(rows) for rows in ([[HELD]], [[HELD]], [[1]], [[2]], [[3]] * 9)]
        summer.release.set()
        assert {answer.result()[0] for answer in answers} == {200}
    assert sorted(len(batch) for (batch,) in summer.calls) == [1, 1, 1, 1, 9]


def test_a_full_queue_gives_429_at_once_and_recovers():
    with summing(max_queue=2) as (server, summer, send):
        answers = [send([[HELD]]), send([[1]])]
        status, error = server.ask(PREDICT, {"instances": [[2]]})
        assert (status, "--max_queue" in error["error"]) == (429, True)
        assert server.ask("/health")[0] == 200
        summer.release.set()
        assert [answer.result()[0] for answer in answers] == [200, 200]
        assert server.answer(PREDICT, {"instances": [[2]]}) == {"predictions": [[2]]}


def test_an_abandoned_request_frees_its_place_and_is_not_computed():
    with summing() as (server, summer, send):
        held, body = send([[HELD]]), json.dumps({"instances": [[7]]}).encode()
        with socket.create_connection((HOST, server.port)) as client:
            client.sendall(head_of(PREDICT, len(body)) + body)
            wait_until(lambda: server.metric("model_modifier_queued_requests") == 2)
        wait_until(lambda: server.metric("model_modifier_queued_requests") == 1)
        summer.release.set()
        assert held.result()[0] == server.ask(PREDICT, {"instances": [[8]]})[0] == 200
    assert summer.calls == [[[[HELD]]], [[[8]]]]


@pytest.mark.parametrize(
    ("limits", "flag"),
    [
        ({"max_body_bytes": 20}, "max_body_bytes"),
        ({"max_batch_size": 2}, "max_batch_size"),
        ({"max_answer_values": 2}, "max_answer_values"),
    ],
)
def test_a_request_past_a_limit_gets_413_and_is_not_computed(limits, flag):
    with summing(**limits) as (server, summer, _):
        status, error = server.ask(PREDICT, {"instances": [[1], [2], [3]]})
    assert (status, f"--{flag}" in error["error"], summer.calls) == (413, True, [])


@pytest.mark.parametrize(
    ("start", "status"),
    [
        (head_of(PREDICT, 1 << 40), 413),
        (f"POST {PREDICT} HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nfff\r\n".encode() + b" " * 200, 413),
        (head_of(PREDICT, 50) + b"{", 408),
    ],
)
def test_a_body_that_is_too_long_or_too_slow_is_refused_before_it_ends(start, status, monkeypatch):
    monkeypatch.setattr(rest, "BODY_SECONDS", 0.1 if status == 408 else 60)
    with summing(max_body_bytes=100) as (server, _, _), socket.create_connection((HOST, server.port), 30) as client:
        client.sendall(start)
        assert client.recv(12) == f"HTTP/1.1 {status}".encode()
