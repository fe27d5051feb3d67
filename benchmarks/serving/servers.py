"""The servers that are compared, and how each is installed and started. All listen on loopback alone."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import environment
from benchmarks.models import ModelFiles
from benchmarks.protocol import Precision
from model_modifier.errors import RefusalError
from model_modifier.export.cache import cache_folder

HOST = "127.0.0.1"
MODEL_NAME = "model"
LLAMA_CPP = "9222"
_START_SECONDS = 300


@dataclass(frozen=True)
class Launch:
    files: ModelFiles
    precision: Precision
    threads: int
    clients: int


Command = list[str | Path]


def _ours(launch: Launch) -> Command:
    folder = launch.files.standalone(launch.precision)
    flags = f"--model_name {MODEL_NAME} --threads {launch.threads} --rest_api_port"
    return [sys.executable, "-m", "model_modifier_runtime.serve", folder, *flags.split()]


def _infinity(launch: Launch) -> Command:
    """Its folder has been optimised already, and Infinity would keep its own copy by the name of the model alone."""
    folder = launch.files.converted("infinity", launch.precision, [], environment.SERVER_PEERS)
    program = environment.peers_python(environment.SERVER_PEERS).with_name("infinity_emb")
    flags = (
        f"--served-model-name {MODEL_NAME} --engine optimum --device cpu --pooling-method mean --url-prefix /v1 "
        f"--onnx-disable-optimize --no-trust-remote-code --no-model-warmup --log-level warning --host {HOST} --port"
    )
    # It gives Optimum the ONNX file's path where that wants a name, which works only in the current folder.
    return ["env", "--chdir", folder, program, "v2", "--model-id", ".", *flags.split()]


def _llama_cpp(launch: Launch) -> Command:
    folder = launch.files.converted("llama", launch.precision, [], environment.SERVER_PEERS)
    flags = (
        f"--embeddings --threads {launch.threads} --parallel {launch.clients} --ctx-size {512 * launch.clients} "
        f"--batch-size 2048 --ubatch-size 2048 --cache-ram 0 --offline --no-ui --log-disable --host {HOST} --port"
    )
    return [_llama_server(), "--model", folder / "model.gguf", *flags.split()]


def _llama_server() -> Path:
    """The one on the PATH, or else conda-forge's."""
    if found := shutil.which("llama-server"):
        return Path(found)
    folder = cache_folder().resolve() / f"llama.cpp-{LLAMA_CPP}"
    if not (folder / "bin/llama-server").exists():
        if not (installer := shutil.which("micromamba") or shutil.which("conda")):
            raise RefusalError("put llama-server or micromamba on the PATH, or leave llama.cpp out with --server")
        command: Command = [installer, "create", "-y", "-p", folder, "-c", "conda-forge", f"llama.cpp={LLAMA_CPP}=cpu*"]
        environment.run_step(f"Installing llama.cpp in {folder}", command)
    return folder / "bin/llama-server"


OURS = "model-modifier"
# Each command lacks only its port.
COMMANDS: dict[str, Callable[[Launch], Command]] = {"infinity": _infinity, "llama.cpp": _llama_cpp, OURS: _ours}


@contextmanager
def running(name: str, command: Command, cpus: list[int]) -> Iterator[tuple[int, psutil.Process]]:
    """Yields the port and the process, once the server is healthy."""
    with socket.create_server((HOST, 0)) as unused:
        port = unused.getsockname()[1]
    variables = environment.variables() | {"HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+", errors="replace") as log:
        process = subprocess.Popen([*command, str(port)], cwd=scratch, env=variables, stdout=log, stderr=log)
        try:
            os.sched_setaffinity(process.pid, cpus)
            deadline = time.monotonic() + _START_SECONDS
            while not _is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RefusalError(f"{name} did not start:\n{Path(log.name).read_text(errors='replace')[-3000:]}")
                time.sleep(0.1)
            yield port, psutil.Process(process.pid)
        finally:
            process.kill()
            process.wait()


def _is_healthy(port: int) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"http://{HOST}:{port}/health", timeout=5):
        return True
    return False
