"""The server's flags. Those that TensorFlow Serving has too are spelled as it spells them."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from model_modifier_runtime.cli import non_negative_int, positive_int
from model_modifier_runtime.serve.limits import Limits

API_KEY_VARIABLE = "MODEL_MODIFIER_API_KEY"
_GRPC_PORT, _REST_PORT = 8500, 8501


@dataclass(frozen=True)
class Options:
    path: Path
    is_base_path: bool
    model_name: str
    host: str
    port: int
    rest_api_port: int
    poll_seconds: float
    threads: int | None
    api_key: str | None
    limits: Limits


def _port(text: str) -> int:
    if non_negative_int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text} is not a port")
    return int(text)


def _seconds(text: str) -> float:
    if not 0 <= float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"{text} is not a number of seconds from 0 to 86400")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m model_modifier_runtime.serve",
        description="Serves a standalone folder or a SavedModel, with TensorFlow Serving's and OpenAI's APIs.",
        allow_abbrev=False,
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", metavar="MODEL", nargs="?", type=Path, help="a model, or a folder of versions")
    source.add_argument("--model_base_path", type=Path, metavar="DIR", help="a folder of numbered versions")
    add = parser.add_argument
    add("--model_name", default="default", metavar="NAME", help="the name in requests (default: %(default)s)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--rest_api_port", type=_port, default=_REST_PORT, metavar="N", help="0 for no REST (default: %(default)s)")
    add("--port", type=_port, metavar="N", help=f"for gRPC (default: {_GRPC_PORT} with --model_base_path, else none)")
    add(
        "--file_system_poll_wait_seconds",
        type=_seconds,
        default=1.0,
        metavar="S",
        help="between searches for a new version; 0 for none (default: 1)",
    )
    add(
        *("--threads", "--tensorflow_intra_op_parallelism"),
        type=non_negative_int,
        metavar="N",
        help="default: the cores that the process may use",
    )
    add("--api_key", metavar="KEY", help=f"require `Authorization: Bearer KEY` (default: ${API_KEY_VARIABLE})")
    limits = parser.add_argument_group("limits")
    for limit in fields(Limits):
        meaning = f"{limit.metadata['help']} (default: %(default)s)"
        limits.add_argument(f"--{limit.name}", type=positive_int, default=limit.default, metavar="N", help=meaning)
    return parser


def parse_options(argv: Sequence[str] | None) -> Options:
    parser = _parser()
    args = parser.parse_args(argv)
    port = (_GRPC_PORT if args.model_base_path else 0) if args.port is None else args.port
    api_key = os.environ.get(API_KEY_VARIABLE) if args.api_key is None else args.api_key
    if port == args.rest_api_port:
        parser.error("--port and --rest_api_port must differ, and cannot both be 0")
    if api_key is not None and not (api_key.strip() and api_key.isascii()):
        parser.error("the API key must be ASCII and not empty")
    if not args.model_name or {"/", ":"} & set(args.model_name):
        parser.error("--model_name cannot be empty, or hold / or :")
    return Options(
        args.model or args.model_base_path,
        args.model is None,
        args.model_name,
        args.host,
        port,
        args.rest_api_port,
        args.file_system_poll_wait_seconds,
        args.threads or None,
        api_key and api_key.strip(),
        Limits(**{limit.name: getattr(args, limit.name) for limit in fields(Limits)}),
    )
