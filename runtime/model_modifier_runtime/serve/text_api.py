"""From text: OpenAI's embeddings, reranking as in Cohere's and Jina's APIs, and classification."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from model_modifier_runtime.errors import InputError, ModelError
from model_modifier_runtime.serve.json_tensors import dumps
from model_modifier_runtime.serve.service import Call, Service
from model_modifier_runtime.serve.status import RequestError, Status
from model_modifier_runtime.text import Reader
from model_modifier_runtime.tokens import Text


async def models(service: Service, call: Call) -> bytes:
    versions = service.versions
    listed: dict[str, Any] = {"id": versions.name, "object": "model", "created": 0, "owned_by": "model-modifier"}
    if current := versions.current:
        listed |= {"version": current.number, "precision": current.model.precision, "kernels": current.model.kernels}
    return dumps({"object": "list", "data": [listed] if current else []})


async def embeddings(service: Service, call: Call) -> bytes:
    reader = _reader(service)
    output, texts = reader.embedding_output, _texts(call.body, "input", allow_pairs=False)
    encoding, dimensions = _option(call.body, "encoding_format", str) or "float", _option(call.body, "dimensions", int)
    if encoding not in ("float", "base64"):
        raise InputError('`encoding_format` must be "float" or "base64".')
    vectors, tokens = await _read(service, reader, texts, output)
    if dimensions not in (None, vectors.shape[1]):
        raise InputError(f"This model's embeddings have {vectors.shape[1]} dimensions. Leave `dimensions` out.")

    def write() -> bytes:
        rows = (row if encoding == "float" else base64.b64encode(row.data).decode() for row in vectors)
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        return _answer(service, tokens, object="list", data=data)

    return await service.compute(vectors.size // 4, write)


async def rerank(service: Service, call: Call) -> bytes:
    reader = _reader(service)
    query, documents = _option(call.body, "query", str), _option(call.body, "documents", list)
    top, with_documents = _option(call.body, "top_n", int), _option(call.body, "return_documents", bool)
    texts = [document.get("text") if isinstance(document, dict) else document for document in documents or ()]
    if query is None or not texts or not all(isinstance(text, str) for text in texts):
        raise InputError("Give a `query`, and `documents` as a list of one or more strings.")
    if top is not None and top < 1:
        raise InputError("`top_n` must be at least 1.")
    pairs: list[Any] = [(query, text) for text in texts]
    scores, tokens = await _scores(service, reader, pairs, call)
    if scores.shape[1] > 2:
        raise InputError(f"This model has {scores.shape[1]} classes, so it is no reranker. Use /v1/classify.")
    results = [
        {"index": index, "relevance_score": scores[index, -1]}
        | ({"document": {"text": texts[index]}} if with_documents else {})
        for index in _best_first(scores[:, -1])[:top]
    ]
    return _answer(service, tokens, object="rerank", results=results)


async def classify(service: Service, call: Call) -> bytes:
    reader = _reader(service)
    scores, tokens = await _scores(service, reader, _texts(call.body, "input", allow_pairs=True), call)
    labels = reader.labels(scores.shape[1])

    def write() -> bytes:
        data = [[{"label": labels[index], "score": row[index]} for index in _best_first(row)] for row in scores]
        return _answer(service, tokens, object="classify", data=data)

    return await service.compute(scores.size, write)


def _reader(service: Service) -> Reader:
    """The server has one model, so the request's `model` is not looked at."""
    if service.versions.current is None:
        raise RequestError(Status.UNAVAILABLE, "No version of the model has been loaded yet.")
    return service.versions.current.model.reader


def _option(body: Mapping[str, Any], key: str, kind: type) -> Any:
    value = body.get(key)
    if value is not None and type(value) is not kind:
        raise InputError(f"`{key}` must be of the type {kind.__name__}, not {type(value).__name__}.")
    return value


def _texts(body: Mapping[str, Any], key: str, allow_pairs: bool) -> list[Text]:
    """OpenAI also takes token ids, but its clients send those of OpenAI's own tokenizer."""

    def is_pair(item: Any) -> bool:
        return allow_pairs and isinstance(item, list) and [type(part) for part in item] == [str, str]

    items = [body[key]] if isinstance(body.get(key), str) else body.get(key)
    if not items or not isinstance(items, list) or not all(isinstance(item, str) or is_pair(item) for item in items):
        raise InputError(
            f"`{key}` must be a string, or a list of one or more strings{' or pairs of strings' * allow_pairs}. "
            "Token ids go to :predict."
        )
    return [item if isinstance(item, str) else (item[0], item[1]) for item in items]


async def _read(service: Service, reader: Reader, texts: Sequence[Text], output: str) -> tuple[np.ndarray, int]:
    rows, tokens = await service.read(reader, texts, output)
    if not np.isfinite(rows).all():
        raise ModelError(f"The model's {output} is not finite. Check its weights.")
    return rows.astype("<f4", copy=False), tokens


async def _scores(service: Service, reader: Reader, texts: Sequence[Text], call: Call) -> tuple[np.ndarray, int]:
    is_raw = _option(call.body, "raw_scores", bool)
    scores, tokens = await _read(service, reader, texts, reader.class_output)
    return scores if is_raw else reader.probabilities(scores), tokens


def _best_first(scores: np.ndarray) -> list[int]:
    return list(np.argsort(-scores, kind="stable").tolist())


def _answer(service: Service, tokens: int, **fields: Any) -> bytes:
    return dumps(fields | {"model": service.versions.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}})
