"""The peers' Python environment, and the variables that every engine runs under."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from model_modifier.errors import RefusalError
from model_modifier.export.cache import cache_folder

REPOSITORY = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Peers:
    """A Python environment in the cache."""

    name: str
    requirements: Path


ENGINE_PEERS = Peers("benchmark-env", REPOSITORY / "benchmarks" / "requirements.txt")
TRACING = Peers("tracing-env", REPOSITORY / "benchmarks" / "tracing-requirements.txt")
SERVER_PEERS = Peers("serving-env", REPOSITORY / "benchmarks" / "serving" / "requirements.txt")

NO_TELEMETRY = {
    "OPENVINO_TELEMETRY_OPTOUT": "1",  # OpenVINO and NNCF
    "ORT_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",  # Infinity
    "INFINITY_ANONYMOUS_USAGE_STATS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

ISA_CAPS = {
    "avx2": {
        "MODEL_MODIFIER_MAX_ISA": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",  # inside TensorFlow, OpenVINO and CTranslate2
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "CT2_FORCE_CPU_ISA": "AVX2",
        "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    },
    "avx512": {
        "MODEL_MODIFIER_MAX_ISA": "avx512",
        "ONEDNN_MAX_CPU_ISA": "AVX512_CORE",
        "MKL_ENABLE_INSTRUCTIONS": "AVX512",
        "XLA_FLAGS": "--xla_cpu_max_isa=AVX512",
    },
}


def variables(max_isa: str | None = None) -> dict[str, str]:
    # NumPy only ever sees a model's head, and its pool would spin beside the engine's.
    return {**os.environ, **NO_TELEMETRY, "OPENBLAS_NUM_THREADS": "1", **(ISA_CAPS[max_isa] if max_isa else {})}


def peers_python(peers: Peers = ENGINE_PEERS) -> Path:
    """The interpreter of the peers' environment, which is set up first unless it matches their requirements."""
    folder, requirements = cache_folder().resolve() / peers.name, peers.requirements
    python = folder / "bin" / "python"
    installed = folder / requirements.name
    if not installed.exists() or installed.read_bytes() != requirements.read_bytes():
        run_step(f"Installing the peers in {folder}", [sys.executable, "-m", "venv", folder])
        run_step("Downloading packages", [python, "-m", "pip", "install", "--requirement", requirements])
        installed.write_bytes(requirements.read_bytes())
    return python


def run_step(title: str, command: list[str | Path], standard_input: bytes = b"") -> None:
    """Runs a command, and shows its output only if it fails."""
    print(title, file=sys.stderr)
    done = subprocess.run(
        command, input=standard_input, cwd=REPOSITORY, env=variables(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if done.returncode:
        raise RefusalError(f"{title} failed:\n{done.stdout.decode(errors='replace')}")
