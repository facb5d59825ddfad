"""The error for bad input, and the check behind every "unknown name" message."""

import inspect
from collections.abc import Callable, Collection, Hashable
from difflib import get_close_matches
from functools import wraps
from typing import ParamSpec, TypeVar

Options = ParamSpec("Options")
Result = TypeVar("Result")
MOST_LISTED = 40  # Enough for all of a reader's options.


class DataError(ValueError):
    """Input that cannot be used as it is. The message names the place, the value and the way out.

    Example:
        >>> try:
        ...     cohort.split(2)
        ... except cdeite.DataError as error:
        ...     print(error)
        fraction=2 must be between 0 and 1.
    """


def require_known(what: str, name: object, valid: Collection[object]) -> None:
    if isinstance(name, Hashable) and name in valid:
        return
    close = get_close_matches(str(name), [str(option) for option in valid], n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    options = list(valid)
    more = f" and {len(options) - MOST_LISTED} more" if len(options) > MOST_LISTED else ""
    raise DataError(f"Unknown {what} {name!r}.{hint} Choose from {options[:MOST_LISTED]}{more}.")


def lists_options(function: Callable[Options, Result]) -> Callable[Options, Result]:
    """Make the error for a misspelt keyword list the valid ones, as Python's own does not."""
    valid = [name for name in inspect.signature(function).parameters if name != "self"]

    @wraps(function)
    def checked(*arguments: Options.args, **options: Options.kwargs) -> Result:
        for name in options:
            require_known("option", name, valid)
        return function(*arguments, **options)

    return checked
