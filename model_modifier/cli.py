"""What every command shares: exit status 0 when done, 1 when refused, 2 (from argparse) for wrong usage."""

import io
import sys
from collections.abc import Callable
from typing import NoReturn

from model_modifier.errors import RefusalError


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
