"""The ASGI application: routes, the reading of bodies within their limits, and the forms of errors."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

import prometheus_client
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router

from model_modifier_runtime.serve import metrics, serving_api, text_api
from model_modifier_runtime.serve.json_tensors import dumps, parse_object
from model_modifier_runtime.serve.service import Call, Service
from model_modifier_runtime.serve.status import RequestError, Status, explain

BODY_SECONDS = 30
_BODIES_HELD = 16
"""All bodies in memory may together be this many times the largest."""
_SECONDS_UNWATCHED = 0.02
_ERROR_HEADERS = {Status.BUSY: {"Retry-After": "1"}, Status.UNAUTHENTICATED: {"WWW-Authenticate": "Bearer"}}

Handler = Callable[[Service, Call], Awaitable[bytes]]


@dataclass(frozen=True)
class Api:
    name: str
    method: str
    paths: tuple[str, ...]
    handler: Handler
    has_openai_errors: bool = False
    needs_key: bool = True
    media_type: str = "application/json"


async def _health(service: Service, call: Call) -> bytes:
    return dumps({"status": "ok"})


async def _ready(service: Service, call: Call) -> bytes:
    if service.versions.current is None:
        raise RequestError(Status.UNAVAILABLE, "No version of the model has been loaded yet.")
    return dumps({"status": "ready"})


async def _metrics(service: Service, call: Call) -> bytes:
    return prometheus_client.generate_latest(metrics.REGISTRY)


async def _unknown(service: Service, call: Call) -> bytes:
    known = ", ".join(f"{api.method} {api.paths[0]}" for api in APIS)
    raise RequestError(Status.NOT_FOUND, f"There is nothing for this method at {call.path:.200}. There is {known}.")


APIS = (
    Api("embeddings", "POST", ("/v1/embeddings", "/embeddings"), text_api.embeddings, has_openai_errors=True),
    Api("predict", "POST", ("/v1/models/{model:path}",), serving_api.predict),
    Api("rerank", "POST", ("/v1/rerank", "/v2/rerank", "/rerank"), text_api.rerank, has_openai_errors=True),
    Api("classify", "POST", ("/v1/classify", "/classify"), text_api.classify, has_openai_errors=True),
    Api("models", "GET", ("/v1/models",), text_api.models, has_openai_errors=True),
    Api("describe", "GET", ("/v1/models/{model:path}",), serving_api.describe),
    Api("health", "GET", ("/health",), _health, needs_key=False),
    Api("ready", "GET", ("/ready",), _ready, needs_key=False),
    Api("metrics", "GET", ("/metrics",), _metrics, media_type="text/plain; version=0.0.4"),
)
_OTHER_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


def application(service: Service) -> Router:
    bodies = Bodies(service)

    def route(path: str, api: Api, methods: list[str]) -> Route:
        async def endpoint(request: Request) -> Response:
            return await _respond(service, bodies, api, request)

        return Route(path, endpoint, methods=methods)

    routes = [route(path, api, [api.method]) for api in APIS for path in api.paths]
    return Router([*routes, route("/{path:path}", Api("unknown", "GET", (), _unknown), _OTHER_METHODS)])


class Bodies:
    """Reads request bodies, and bounds the memory that they take together."""

    def __init__(self, service: Service) -> None:
        self._limits = service.limits
        self._held = 0

    async def read(self, request: Request, body: bytearray) -> None:
        """`release` must follow, whether or not this fails."""
        self._limits.check_body(int(request.headers.get("content-length", 0)))
        async for chunk in request.stream():
            body += chunk
            self._held += len(chunk)
            self._limits.check_body(len(body))
            if self._held > _BODIES_HELD * self._limits.max_body_bytes and len(body) > self._limits.max_body_bytes >> 8:
                raise RequestError(Status.BUSY, "Too many large requests are waiting. Try again.")

    def release(self, body: bytearray) -> None:
        self._held -= len(body)


class Watch:
    """Cancels the task of a request whose body does not arrive, or whose client leaves. Quick ones pay only a timer."""

    def __init__(self, request: Request) -> None:
        self._request, self._task, self._loop = request, asyncio.current_task(), asyncio.get_running_loop()
        self.cause: RequestError | None = None
        late = RequestError(Status.TOO_SLOW, f"The request did not arrive within {BODY_SECONDS} seconds.")
        self._pending: asyncio.Handle | asyncio.Task[None] = self._loop.call_later(BODY_SECONDS, self._cancel, late)

    def body_arrived(self) -> None:
        self._pending.cancel()
        self._pending = self._loop.call_later(_SECONDS_UNWATCHED, self._listen)

    def stop(self) -> None:
        self._pending.cancel()

    def _listen(self) -> None:
        async def until_gone() -> None:
            while (await self._request.receive())["type"] != "http.disconnect":
                pass
            self._cancel(_abandoned())

        self._pending = self._loop.create_task(until_gone())

    def _cancel(self, cause: RequestError) -> None:
        self.cause = cause
        if self._task:
            self._task.cancel()


def _abandoned() -> RequestError:
    return RequestError(Status.ABANDONED, "The client has gone.")


async def _respond(service: Service, bodies: Bodies, api: Api, request: Request) -> Response:
    started, status = time.perf_counter(), Status.OK
    try:
        if api.needs_key:
            service.authorize(request.headers.get("authorization"))
        if api.method == "GET":
            content = await api.handler(service, Call(request.scope["path"], {}, 0))
        else:
            content = await _post(service, bodies, api, request)
        response = Response(content, media_type=api.media_type)
    except Exception as error:
        status, message = explain(error)
        response = Response(_error(api, status, message), status.http, _ERROR_HEADERS.get(status), "application/json")
    metrics.record(api.name, status, started)
    return response


async def _post(service: Service, bodies: Bodies, api: Api, request: Request) -> bytes:
    service.check_room()
    watch, body = Watch(request), bytearray()
    try:
        await bodies.read(request, body)
        watch.body_arrived()
        with service.admitted():
            document = await service.compute(len(body) // 8, lambda: parse_object(body))
            return await api.handler(service, Call(request.scope["path"], document, len(body)))
    except ClientDisconnect:
        raise _abandoned() from None
    except asyncio.CancelledError:
        if watch.cause is None:
            raise
        raise watch.cause from None
    finally:
        watch.stop()
        bodies.release(body)


def _error(api: Api, status: Status, message: str) -> bytes:
    kind = "invalid_request_error" if status.http < 500 else "server_error"
    detailed: Mapping[str, str | None] = {"message": message, "type": kind, "param": None, "code": status.name.lower()}
    return dumps({"error": detailed if api.has_openai_errors else message})
