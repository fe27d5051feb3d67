"""Starts the APIs, and on SIGTERM or SIGINT stops them once they have answered what they accepted."""

import asyncio
import importlib
import logging
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import uvicorn
import uvloop

from model_modifier_runtime.errors import ModelError, RefusalError
from model_modifier_runtime.loading import is_model
from model_modifier_runtime.serve.options import Options, parse_options
from model_modifier_runtime.serve.rest import application
from model_modifier_runtime.serve.service import Service
from model_modifier_runtime.serve.status import log
from model_modifier_runtime.serve.versions import Versions, version_folders
from model_modifier_runtime.serve.warm_up import load_warm
from model_modifier_runtime.standalone import default_threads

_GRACE_SECONDS = 600
_KEEP_ALIVE_SECONDS = 620
"""Longer than load balancers keep an idle connection, so that the server never closes one as a request is sent."""


class RestServer(uvicorn.Server):
    def __init__(self, service: Service, host: str, port: int) -> None:
        config = uvicorn.Config(
            application(service),
            http="httptools",
            ws="none",
            lifespan="off",
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)
        try:
            self.socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise RefusalError(f"Cannot listen on {_address(host, port)}: {error.strerror}.") from error

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handlers would end the process before gRPC has finished."""
        yield


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    versions = Versions(options.model_name, partial(load_warm, threads=options.threads))
    with _newest_in_service(versions, options):
        uvloop.run(_serve(versions, options))


@contextmanager
def _newest_in_service(versions: Versions, options: Options) -> Iterator[None]:
    path, stopped = options.path, threading.Event()
    if not path.exists():
        raise ModelError(f"{path} does not exist.")
    if is_model(path) or not (options.is_base_path or version_folders(path)):
        versions.serve(1, path)
        yield
        return
    versions.start(path)
    watcher = threading.Thread(target=versions.watch, args=(path, options.poll_seconds or None, stopped))
    watcher.start()
    try:
        yield
    finally:
        stopped.set()
        watcher.join()


async def _serve(versions: Versions, options: Options) -> None:
    service = Service(versions, options.limits, options.threads or default_threads(), options.api_key)
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    rest = RestServer(service, options.host, options.rest_api_port) if options.rest_api_port else None
    places = [f"http://{_address(options.host, options.rest_api_port)}"] if rest else []
    grpc = None
    if options.port:
        grpc_api = importlib.import_module("model_modifier_runtime.serve.grpc_api")  # It takes 20 MiB.
        grpc = grpc_api.grpc_server(service, _address(options.host, options.port))
        await grpc.start()
        places.append(f"gRPC at {_address(options.host, options.port)}")
    endings = [asyncio.create_task(rest.serve([rest.socket]))] if rest else []
    log.info("Serving %s, on %s", versions.describe(), " and ".join(places))

    await stopping.wait()
    if rest:
        rest.should_exit = True
    await asyncio.gather(*endings, *([grpc.stop(_GRACE_SECONDS)] if grpc else []))
    service.close()


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
