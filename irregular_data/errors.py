"""The error for bad input, and the check behind every "unknown name" message."""

from collections.abc import Collection
from difflib import get_close_matches


class DataError(ValueError):
    """Input that cannot be used as it is. The message names the place, the value and the way out."""


def require_known(what: str, name: object, valid: Collection[object]) -> None:
    if name in valid:
        return
    close = get_close_matches(str(name), [str(option) for option in valid], n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    options = list(valid)
    more = f" and {len(options) - 30} more" if len(options) > 30 else ""
    raise DataError(f"Unknown {what} {name!r}.{hint} Choose from {options[:30]}{more}.")
