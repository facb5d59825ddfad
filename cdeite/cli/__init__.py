"""The command line. Nothing here imports torch until a command needs a model."""

import os
import sys
import warnings
from collections.abc import Sequence
from io import TextIOWrapper

from cdeite.cli.commands import app
from irregular_data.errors import DataError

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit: 0 if it worked, 1 after an error, 2 if it was mistyped."""
    if isinstance(sys.stdout, TextIOWrapper):  # A name that the console cannot show must not stop a fit.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
        try:
            app(arguments, prog_name="cdeite")
        except Exception as error:
            if os.environ.get("CDEITE_DEBUG"):
                raise
            print(f"Error: {_explain(error)}", file=sys.stderr)
            sys.exit(1)


def _explain(error: Exception) -> str:
    if isinstance(error, DataError | OSError | ArithmeticError):
        return str(error)
    return f"{type(error).__name__}: {error}. Set CDEITE_DEBUG=1 to see where it arose."
