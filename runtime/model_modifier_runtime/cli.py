"""What every command shares: exit status 0 when done, 1 when refused, 2 (from argparse) for wrong usage."""

import argparse
import io
import sys
from collections.abc import Callable
from typing import NoReturn

from model_modifier_runtime.errors import RefusalError


def run(main: Callable[[], int | None]) -> NoReturn:
    """Runs a command, and turns a refusal or a file error into one line without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may not cover a user's text or path
    try:
        sys.exit(main())
    except (RefusalError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def non_negative_int(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)
