"""The server as a process, through the real clients of TensorFlow Serving and OpenAI."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import openai
import pytest
import tensorflow as tf
from google.protobuf import json_format
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from model_modifier.evaluate.servable import load_servable
from model_modifier_runtime import load
from model_modifier_runtime.folder import WEIGHTS
from tests.evaluate.tiny import sentences
from tests.runtime.servers import HOST, VARIABLES, WITHOUT_TENSORFLOW, head_of, serving, wait_until

PREDICT = "/v1/models/pets:predict"
INPUTS = {
    "input_ids": [[2, 11, 3], [2, 3, 0]],
    "attention_mask": [[1, 1, 1], [1, 1, 0]],
    "token_type_ids": [[0] * 3] * 2,
}
KEY = "sesame"


@pytest.fixture(scope="module")
def server(classifier, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), classifier, "--model_name=pets", "--max_batch_tokens=64") as server:
        yield server


@pytest.fixture(scope="module")
def locked(embedder, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), embedder, f"--api_key={KEY}") as server:
        yield server


def channel_to(server):
    return grpc.insecure_channel(f"{HOST}:{server.grpc_port}", [("grpc.enable_http_proxy", 0)])


def predict(server, inputs, metadata=None, output_filter=(), **spec):
    tensors = {name: tf.make_tensor_proto(value) for name, value in inputs.items()}
    request = predict_pb2.PredictRequest(
        model_spec={"name": "pets"} | spec, inputs=tensors, output_filter=output_filter
    )
    with channel_to(server) as channel:
        return prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, 60, metadata)


def client_of(server, key=KEY):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://{HOST}:{server.port}/v1", api_key=key, max_retries=0, http_client=http)


def test_the_start_up_line_and_the_address(server, classifier):
    (line,) = server.log.read_text().splitlines()
    assert f"pets version 1 from {classifier}, fp32, {load(classifier).kernels}, on http://{HOST}:{server.port}" in line
    assert (server.answer("/health"), server.answer("/ready")) == ({"status": "ok"}, {"status": "ready"})


def test_rest_predicts_by_rows_and_by_columns(server, classifier):
    expected = load(classifier)(**INPUTS)["logits"]
    rows = [{name: values[row] for name, values in INPUTS.items()} for row in range(2)]
    by_rows = server.answer(PREDICT, {"instances": rows * 40})["predictions"]
    by_columns = server.answer(
        "/v1/models/pets/versions/1:predict", {"inputs": INPUTS, "signature_name": "int64_serving"}
    )
    np.testing.assert_array_equal(np.float32(by_rows), np.tile(expected, (40, 1)))
    np.testing.assert_array_equal(np.float32(by_columns["outputs"]), expected)
    assert server.metric('model_modifier_requests_total{api="predict",status="200"}') >= 2


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/models/half:predict", {}, 404, "Servable not found for request: Latest(half)"),
        ("/v1/models/pets/versions/2:predict", {}, 404, "Servable not found for request: Specific(pets, 2)"),
        ("/v1/models/pets/labels/stable:predict", {}, 400, "Unrecognized servable version label: stable"),
        ("/v1/models/pets:guess", {}, 400, "Malformed request: POST /v1/models/pets:guess"),
        ("/v1/models/pets:regress", {}, 501, "not :regress"),
        ("/v1/models/half", None, 404, "Could not find any versions of model half"),
        ("/v1/models/pets/versions/2", None, 404, "Could not find version 2 of model pets"),
        ("/elsewhere", None, 404, "POST /v1/embeddings"),
        (PREDICT, b"", 400, "JSON Parse error: The document is empty"),
        (PREDICT, b"[" * 50_000, 400, "JSON Parse error"),
        (PREDICT, b"\xff{", 400, "JSON Parse error"),
        (PREDICT, {}, 400, "Missing 'inputs' or 'instances' key"),
        (PREDICT, {"inputs": INPUTS, "signature_name": "\ud800"}, 400, "not found in signature def"),
        (PREDICT, {"instances": [[1]]}, 400, "instances is a plain list"),
        (PREDICT, {"inputs": {"input_ids": [[1]]}}, 400, "Missing named input"),
        (PREDICT, {"inputs": INPUTS | {"token_type_ids": [[0, 0, 9]] * 2}}, 400, "indices[0,2] = 9 is not in"),
        (PREDICT, {"inputs": {name: [[1] * 513] for name in INPUTS}}, 400, "512"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_rest_errors_have_servings_form(server, path, body, status, message):
    found, answer = server.ask(path, body)
    assert (found, list(answer)) == (status, ["error"])
    assert message in answer["error"]


def test_grpc_predicts(server, classifier):
    response, expected = predict(server, INPUTS, output_filter=["logits"]), load(classifier)(**INPUTS)["logits"]
    np.testing.assert_array_equal(tf.make_ndarray(response.outputs["logits"]), expected, strict=True)
    assert list(response.outputs["logits"].float_val) == expected.ravel().tolist()
    spec = response.model_spec
    assert (spec.name, spec.version.value, spec.signature_name) == ("pets", 1, "serving_default")


@pytest.mark.parametrize(
    ("inputs", "options", "code"),
    [
        (INPUTS, {"name": "half"}, "NOT_FOUND"),
        (INPUTS, {"version": {"value": 0}}, "NOT_FOUND"),
        (INPUTS, {"signature_name": "other"}, "FAILED_PRECONDITION"),
        (INPUTS, {"output_filter": ["other"]}, "INVALID_ARGUMENT"),
        ({"input_ids": [[1]]}, {}, "INVALID_ARGUMENT"),
        (INPUTS | {"input_ids": [[1.0] * 3] * 2}, {}, "INVALID_ARGUMENT"),
        ({name: [[1]] * 2049 for name in INPUTS}, {}, "RESOURCE_EXHAUSTED"),
    ],
)
def test_grpc_errors_have_servings_codes(server, inputs, options, code):
    with pytest.raises(grpc.RpcError) as raised:
        predict(server, inputs, **options)
    assert raised.value.code().name == code


def test_both_apis_give_the_saved_models_metadata_and_a_status(server, models):
    spec = {"name": "pets"}
    with channel_to(server) as channel:
        asked = get_model_metadata_pb2.GetModelMetadataRequest(model_spec=spec, metadata_field=["signature_def"])
        metadata = prediction_service_pb2_grpc.PredictionServiceStub(channel).GetModelMetadata(asked, 60)
        asked = get_model_status_pb2.GetModelStatusRequest(model_spec=spec)
        status = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(asked, 60)
    served = get_model_metadata_pb2.SignatureDefMap()
    assert metadata.metadata["signature_def"].Unpack(served)
    stored = tf.__internal__.saved_model.parse_saved_model(str(models("classifier"))).meta_graphs[0].signature_def
    assert dict(served.signature_def) == {name: stored[name] for name in ("serving_default", "int64_serving")}

    def as_serving_prints(message):
        return json_format.MessageToDict(message, True, preserving_proto_field_name=True)

    assert server.answer("/v1/models/pets/metadata") == {
        "model_spec": as_serving_prints(metadata.model_spec),
        "metadata": {"signature_def": as_serving_prints(served)},
    }
    assert server.answer("/v1/models/pets") == as_serving_prints(status)
    assert server.states("pets") == {1: "AVAILABLE"}


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 32}])
def test_openais_client_gets_embeddings(locked, embedder, options):
    texts = [*sentences(5), "天气 " * 400]
    answer = client_of(locked).embeddings.create(model="default", input=texts, **options)
    expected = load(embedder).from_text(texts)["sentence_embedding"]
    np.testing.assert_array_equal(np.float32([item.embedding for item in answer.data]), expected)
    assert [item.index for item in answer.data] == list(range(6))
    assert answer.usage.prompt_tokens == 512 + sum(len(text.split()) + 2 for text in texts[:5])


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"input": []}, 400, "one or more strings"),
        ({"input": [[9906, 1917]]}, 400, "Token ids"),
        ({"input": "cat", "dimensions": 8}, 400, "32 dimensions"),
        ({"input": ["cat"] * 2049}, 413, "--max_batch_size"),
        ({"input": "cat " * 20_000}, 413, "Split the text"),
    ],
)
def test_openais_client_reads_the_errors(locked, options, status, message):
    with pytest.raises(openai.APIStatusError) as raised:
        client_of(locked).embeddings.create(model="default", **options)
    assert raised.value.status_code == status
    assert message in raised.value.body["message"]


def test_the_key_guards_all_but_health(locked):
    with pytest.raises(openai.AuthenticationError):
        client_of(locked, "wrong").models.list()
    assert [(model.id, model.precision) for model in client_of(locked).models.list()] == [("default", "int8")]
    statuses = [locked.ask(path)[0] for path in ("/health", "/ready", "/metrics", "/v1/models/default/metadata")]
    assert statuses == [200, 200, 401, 401]
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        predict(locked, INPUTS, name="default")
    assert predict(locked, INPUTS, [("authorization", f"Bearer {KEY}")], name="default").outputs


def test_classifying_and_reranking(server, classifier):
    model, documents = load(classifier), sentences(5)
    scores = tf.nn.softmax(model.from_text([("who ran", text) for text in documents])["logits"]).numpy()
    asked = {"query": "who ran", "documents": documents, "top_n": 3, "return_documents": True}
    assert server.answer("/v1/rerank", asked)["results"] == [
        {"index": index, "relevance_score": pytest.approx(scores[index, 1]), "document": {"text": documents[index]}}
        for index in np.argsort(-scores[:, 1])[:3]
    ]
    (classes,) = server.answer("/v1/classify", {"input": [["who ran", documents[0]]]})["data"]
    assert {item["label"]: item["score"] for item in classes} == pytest.approx(
        dict(zip(["dull", "lovely"], scores[0], strict=True))
    )
    assert classes[0]["score"] > classes[1]["score"]


def test_a_model_of_another_kind_says_so_and_no_text_is_logged(server, locked):
    assert "is an embedding" in server.ask("/v1/embeddings", {"input": "secret"})[1]["error"]["message"]
    error = locked.ask("/v1/classify", {"input": "secret"}, {"Authorization": f"Bearer {KEY}"})[1]["error"]
    assert "is class scores" in error["message"]
    assert len((server.log.read_text() + locked.log.read_text()).splitlines()) == 2


def test_versions_take_over_with_no_failed_request_and_a_broken_one_does_not(models, classifier, tmp_path):
    base, newer = tmp_path / "base", models("classifier", standalone=True, bfloat16=True)
    (base / "not-a-version").mkdir(parents=True)
    old, new = (load(folder)(**INPUTS)["logits"] for folder in (classifier, newer))
    flags = (f"--model_base_path={base}", "--model_name=pets", "--file_system_poll_wait_seconds=0.02")
    with serving(tmp_path, *flags) as server, ThreadPoolExecutor(1) as pool:
        assert (server.ask("/ready")[0], server.ask(PREDICT, {"inputs": INPUTS})[0]) == (503, 404)
        shutil.copytree(classifier, base / "0009")
        wait_until(lambda: server.states("pets").get(9) == "AVAILABLE")

        def logits():
            return np.float32(server.answer(PREDICT, {"inputs": INPUTS})["outputs"])

        changes = pool.submit(wait_until, lambda: not np.array_equal(logits(), old))
        shutil.copytree(newer, base / "10", ignore=lambda *_: [WEIGHTS])
        wait_until(lambda: server.states("pets") == {10: "END", 9: "AVAILABLE"})
        assert (
            WEIGHTS
            in server.answer("/v1/models/pets/versions/10")["model_version_status"][0]["status"]["error_message"]
        )
        assert not changes.done()
        shutil.copy(newer / WEIGHTS, base / "10")
        changes.result()
        np.testing.assert_array_equal(logits(), new)
        wait_until(lambda: server.states("pets") == {10: "AVAILABLE", 9: "END"})
        shutil.rmtree(base / "10")
        wait_until(lambda: np.array_equal(logits(), old))


def test_sigterm_finishes_what_was_accepted(classifier, tmp_path):
    body = json.dumps({"inputs": INPUTS}).encode()
    with (
        serving(tmp_path, classifier, "--model_name=pets") as server,
        socket.create_connection((HOST, server.port), 60) as client,
    ):
        client.sendall(head_of(PREDICT, len(body)) + body[:10])
        server.answer("/health")
        server.process.send_signal(signal.SIGTERM)

        def refuses():
            with socket.socket() as late:
                return late.connect_ex((HOST, server.port)) != 0

        wait_until(refuses)
        client.sendall(body[10:])
        assert client.makefile("rb").read().endswith(b"]]}")
        assert server.process.wait(60) == 0


def test_any_saved_model_is_served_where_tensorflow_is_installed(tmp_path):
    def halve(x):
        return {"y": x * 0.5 + 3}

    def shout(text):
        return {"loud": tf.strings.upper(text), "same_bytes": text}

    specs = {halve: tf.TensorSpec([None], tf.float32), shout: tf.TensorSpec([None], tf.string)}
    traced = [tf.function(function, autograph=False).get_concrete_function(spec) for function, spec in specs.items()]
    tf.saved_model.save(
        tf.Module(), tmp_path / "base/123", dict(zip(["serving_default", "shout"], traced, strict=True))
    )
    with serving(tmp_path, "--model_base_path=base", "--model_name=pets", tensorflow=True) as server:
        assert server.answer(PREDICT, {"instances": [1.0, 2.0, 5.0]}) == {"predictions": [3.5, 4.0, 5.5]}
        assert server.answer(PREDICT, b'{"inputs": [-Infinity]}') == {"outputs": [-np.inf]}
        assert server.answer(PREDICT, {"signature_name": "shout", "instances": ["hi", {"b64": "YmFy"}]}) == {
            "predictions": [
                {"loud": "HI", "same_bytes": {"b64": "aGk="}},
                {"loud": "BAR", "same_bytes": {"b64": "YmFy"}},
            ]
        }
        assert len(server.log.read_text().splitlines()) == 1
        response = predict(server, {"text": [b"a\0"]}, signature_name="shout")
        assert (list(response.outputs["loud"].string_val), response.model_spec.version.value) == ([b"A\0"], 123)


@pytest.mark.parametrize(("options", "merges"), [({}, False), ({"compact": True}, True), ({"force": True}, True)])
def test_a_saved_model_takes_text_and_merges_if_it_is_wholly_fused(models, classifier, options, merges):
    model = load_servable(models("classifier", **options))
    expected = load(classifier).from_text(sentences(5))["logits"]
    np.testing.assert_allclose(model.from_text(sentences(5))["logits"], expected, atol=0 if merges else 2e-4, rtol=0)
    assert model.signature.merges == merges


@pytest.mark.parametrize("case", ["does not exist", "needs TensorFlow", "Cannot listen", "has neither"])
def test_a_server_that_cannot_start_says_why_in_one_line(server, models, classifier, tmp_path, case):
    paths = {"does not exist": tmp_path / "missing", "needs TensorFlow": models("classifier"), "has neither": tmp_path}
    command = [sys.executable, "-c", WITHOUT_TENSORFLOW, paths.get(case, classifier), f"--rest_api_port={server.port}"]
    done = subprocess.run(command, env=VARIABLES, capture_output=True, text=True, timeout=120)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, case in line) == (1, True)
