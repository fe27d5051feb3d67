"""Mixed, malformed and abandoned requests while versions change. `SOAK_SECONDS` sets the length of the slow run."""

import json
import os
import random
import shutil
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import numpy as np
import psutil
import pytest
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from model_modifier_runtime import load
from model_modifier_runtime.folder import WEIGHTS
from tests.evaluate.tiny import sentences
from tests.runtime.servers import HOST, ask, head_of, serving, wait_until

PREDICT, CLASSIFY = "/v1/models/default:predict", "/v1/classify"
CLIENTS, PAUSE_SECONDS, MOST_REQUESTS = 6, 0.05, 1_000_000
TEXTS = sentences(200, longest=60)
MALFORMED = [b"", b"{", b"[]", b'{"inputs": {"input_ids": [[1], [2, 3]]}}', b'{"input": [1]}', b'{"input": "\\ud800"}']


class Client:
    """`expected` has the logits of every text in each of the models, whose versions alternate."""

    def __init__(self, seed, connection, channel, rows, expected):
        self.random, self.connection, self.rows, self.expected = random.Random(seed), connection, rows, expected
        self.stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)

    def run(self, deadline):
        kinds, done = (
            [self.text, self.text, self.rest, self.grpc, self.malformed, self.bad_id, self.abandoned],
            Counter(),
        )
        for _ in range(MOST_REQUESTS):
            if time.monotonic() > deadline:
                break
            kind = self.random.choice(kinds)
            kind()
            done[kind.__name__] += 1
            time.sleep(self.random.choice([0, 0, 0, PAUSE_SECONDS]))
        return done

    def some(self):
        return self.random.choices(range(len(TEXTS)), k=self.random.choice([1, 1, 1, 3, 40]))

    def padded(self, chosen):
        length = max(len(self.rows[index]) for index in chosen) + self.random.randrange(3)
        ids = np.array([np.pad(self.rows[index], (0, length - len(self.rows[index]))) for index in chosen], np.int32)
        return {"input_ids": ids, "attention_mask": np.int32(ids > 0), "token_type_ids": 0 * ids}

    def check(self, chosen, logits):
        assert any(np.array_equal(np.float32(logits), known[chosen]) for known in self.expected)

    def text(self):
        chosen = self.some()
        status, answer = ask(
            self.connection, CLASSIFY, {"input": [TEXTS[index] for index in chosen], "raw_scores": True}
        )
        assert status == 200, answer
        self.check(
            chosen, [[item["score"] for item in sorted(row, key=lambda item: item["label"])] for row in answer["data"]]
        )

    def rest(self):
        chosen = self.some()
        inputs = {name: array.tolist() for name, array in self.padded(chosen).items()}
        status, answer = ask(self.connection, PREDICT, {"inputs": inputs})
        assert status == 200, answer
        self.check(chosen, answer["outputs"])

    def request(self, chosen):
        inputs = {name: tf.make_tensor_proto(array) for name, array in self.padded(chosen).items()}
        return predict_pb2.PredictRequest(model_spec={"name": "default"}, inputs=inputs)

    def grpc(self):
        chosen = self.some()
        response = self.stub.Predict(self.request(chosen), 60)
        known = self.expected[response.model_spec.version.value % 2]
        np.testing.assert_array_equal(tf.make_ndarray(response.outputs["logits"]), known[chosen])

    def malformed(self):
        assert ask(self.connection, self.random.choice([PREDICT, CLASSIFY]), self.random.choice(MALFORMED))[0] == 400

    def bad_id(self):
        inputs = {"input_ids": [[2, 9999]], "attention_mask": [[1, 1]], "token_type_ids": [[0, 0]]}
        assert ask(self.connection, PREDICT, {"inputs": inputs})[0] == 400

    def abandoned(self):
        body = json.dumps({"input": [TEXTS[index] for index in self.some()]}).encode()
        whole = head_of(CLASSIFY, len(body)) + body
        with socket.create_connection((HOST, self.connection.port), 60) as leaving:
            leaving.sendall(whole[: self.random.choice([len(whole), self.random.randrange(len(whole))])])
        self.stub.Predict.future(self.request(self.some()), 60).cancel()


def soak(folders, scratch, seconds, swaps):
    """Returns the server's resident bytes after each swap. Every third version is broken at first."""
    base, models = scratch / "base", [load(folder) for folder in folders]
    expected = [model.from_text(TEXTS)["logits"] for model in models]
    assert not np.array_equal(*expected)
    rows = [row.ids for row in models[0].reader.tokenizer.encode(TEXTS)]
    shutil.copytree(folders[0], base / "0")
    flags = (base, "--file_system_poll_wait_seconds=0.1", "--max_batch_tokens=256")
    with serving(scratch, *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        start, resident = time.monotonic(), []

        def run_client(seed):
            channel = grpc.insecure_channel(f"{HOST}:{server.grpc_port}", [("grpc.enable_http_proxy", 0)])
            with closing(server.connect()) as connection, channel:
                return Client(seed, connection, channel, rows, expected).run(start + seconds)

        clients = [pool.submit(run_client, seed) for seed in range(CLIENTS)]
        for version in range(1, swaps + 1):
            time.sleep(max(start + seconds * version / (swaps + 1) - time.monotonic(), 0))
            folder = shutil.copytree(folders[version % 2], base / str(version), ignore=lambda *_: [WEIGHTS])
            if version % 3 == 0:
                wait_until(lambda version=version: server.states().get(version) == "END")
            shutil.copy(folders[version % 2] / WEIGHTS, folder)
            wait_until(lambda version=version: server.states().get(version) == "AVAILABLE")
            shutil.rmtree(base / str(version - 1))
            resident.append(psutil.Process(server.process.pid).memory_info().rss)
        done = sum((client.result() for client in clients), Counter())
        wait_until(lambda: server.metric("model_modifier_queued_requests") == 0)
        merged = server.metric("model_modifier_batch_requests_sum") - server.metric(
            "model_modifier_batch_requests_count"
        )
        print(f"{dict(done)}; {merged:.0f} merged; MiB: {[size >> 20 for size in resident]}")
        assert len(done) == 6
        assert all(
            line.startswith(("Serving", "Now serving", "Version")) for line in server.log.read_text().splitlines()
        )
        server.process.terminate()
        assert server.process.wait(60) == 0
    return resident


@pytest.fixture
def folders(models, classifier):
    return classifier, models("classifier", standalone=True, bfloat16=True)


def test_a_short_soak_gives_no_wrong_answer_and_loses_no_request(folders, tmp_path):
    assert len(soak(folders, tmp_path, seconds=3, swaps=3)) == 3


@pytest.mark.slow
def test_a_long_soak_keeps_memory_flat(folders, tmp_path):
    resident = soak(folders, tmp_path, float(os.environ.get("SOAK_SECONDS", 600)), swaps=60)
    assert np.median(resident[45:]) < 1.05 * np.median(resident[15:30])
