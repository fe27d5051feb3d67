"""Starts the server as users do, on loopback."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import model_modifier_runtime

HOST = "127.0.0.1"
ROOT = Path(__file__).resolve().parents[2]
VARIABLES = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"} | {
    "PYTHONPATH": f"{ROOT}{os.pathsep}{Path(model_modifier_runtime.__file__).parents[1]}"
}
WITHOUT_TENSORFLOW = """
import runpy, sys
sys.modules["tensorflow"] = sys.modules["model_modifier"] = None
runpy.run_module("model_modifier_runtime.serve", run_name="__main__")
"""


def free_ports(count):
    sockets = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def ask(connection, path, body=None, headers=None):
    """The status, and the parsed answer. A body of bytes is sent as it is."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("GET" if body is None else "POST", path, data, headers or {})
    response = connection.getresponse()
    content = response.read()
    return response.status, json.loads(content) if "json" in response.headers["content-type"] else content.decode()


def head_of(path, size):
    return f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {size}\r\n\r\n".encode()


@dataclass(frozen=True)
class Server:
    port: int
    grpc_port: int = 0
    process: subprocess.Popen | None = None
    log: Path | None = None

    def connect(self):
        return http.client.HTTPConnection(HOST, self.port, timeout=60)

    def ask(self, path, body=None, headers=None):
        with closing(self.connect()) as connection:
            return ask(connection, path, body, headers)

    def answer(self, path, body=None):
        status, answer = self.ask(path, body)
        assert status == 200, answer
        return answer

    def states(self, name="default"):
        listed = self.ask(f"/v1/models/{name}")[1].get("model_version_status", ())
        return {int(entry["version"]): entry["state"] for entry in listed}

    def metric(self, name):
        lines = self.answer("/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


@contextmanager
def serving(scratch, *arguments, tensorflow=False, python=sys.executable, variables=VARIABLES):
    port, grpc_port = free_ports(2)
    program = ["-m", "model_modifier_runtime.serve"] if tensorflow else ["-c", WITHOUT_TENSORFLOW]
    command = [python, *program, *arguments, f"--rest_api_port={port}", f"--port={grpc_port}"]
    log = scratch / f"server-{port}.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, env=variables, cwd=scratch, stdout=output, stderr=output)
    try:
        wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None, seconds=180)
        assert process.poll() is None, log.read_text()
        yield Server(port, grpc_port, process, log)
    finally:
        process.kill()
        process.wait()
