"""What estimators, encoders, heads and likelihoods share: settings that are checked, and that JSON can hold."""

import datetime
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, is_dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd

from irregular_data.errors import DataError, require_known
from solvers.choice import Solver


class ListsOptions:
    """Makes the error for a misspelt keyword of a dataclass list the valid ones."""

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        for name in options if is_built_in(cls) else ():
            require_known("option", name, setting_names(cls))
        return super().__new__(cls)


class Part(ListsOptions):
    """A file holds a part as its class's name and its dataclass fields, and finds the class again by that name."""

    def __init__(self) -> None:
        """A part that is not a dataclass has no settings."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self) or ''})"

    def stand_in(self) -> "Part | None":
        """What a loaded model can use in place of this part, where its class is not defined."""
        return None


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("cdeite.")


def setting_names(kind: type) -> list[str]:
    return [setting.name for setting in fields(kind) if setting.init] if is_dataclass(kind) else []


def describe(value: Any) -> Any:
    """The value as JSON can hold it. Each object becomes a dict whose first key says what it was."""
    if isinstance(value, Part):
        return _describe_part(value)
    if isinstance(value, Solver):
        return {"solver": asdict(value)}
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return {"nanoseconds": pd.Timedelta(value).value}
    if isinstance(value, Mapping):
        return {"mapping": {name: describe(item) for name, item in value.items()}}
    if isinstance(value, tuple):
        return {"tuple": describe(list(value))}
    if isinstance(value, list | np.ndarray | pd.Index | pd.Series):
        return [describe(item) for item in value]
    if not isinstance(value := value.item() if isinstance(value, np.generic) else value, str | Real | None):
        raise DataError(f"A file cannot hold the setting {value!r:.200}. Use numbers, text, and lists of those.")
    return value


def rebuild(description: Any) -> Any:
    """The inverse of `describe`. It imports nothing, so a file can only choose among the parts already defined."""
    match description:
        case {"class": name, "module": module, "else": stand_in} if not _classes(name, module):
            return rebuild(stand_in)
        case {"class": name, "module": module, "with": settings}:
            if not (classes := _classes(name, module)):
                raise DataError(f"This model uses the class {name}, from {module}. Import or define it, then load.")
            return classes[-1](**{key: rebuild(value) for key, value in settings.items()})
        case {"solver": settings}:
            return Solver(**settings)
        case {"nanoseconds": count}:
            return pd.Timedelta(count)
        case {"mapping": items}:
            return {name: rebuild(item) for name, item in items.items()}
        case {"tuple": items}:
            return tuple(rebuild(items))
        case [*items]:
            return [rebuild(item) for item in items]
    return description


def _describe_part(part: Part) -> dict[str, Any]:
    kind, settings = type(part), {name: getattr(part, name) for name in setting_names(type(part))}
    stand_in = None if is_built_in(kind) else part.stand_in()
    is_opaque = not is_dataclass(kind) and kind.__init__ is not Part.__init__
    # A table among the settings may be about patients, so it is left out of the file wherever a forecast can do so.
    if stand_in and (is_opaque or not all(isinstance(value, str | Real | None) for value in settings.values())):
        return _describe_part(stand_in)
    if is_opaque:
        raise DataError(f"{kind.__name__} could not be rebuilt from a file. Make it a dataclass of its settings.")
    names = {"class": kind.__name__, "module": "cdeite" if is_built_in(kind) else kind.__module__}
    fallback = {"else": _describe_part(stand_in)} if stand_in else {}
    return names | {"with": {name: describe(value) for name, value in settings.items()}} | fallback


def _classes(name: str, module: str) -> list[type[Part]]:
    """The definitions of a part, oldest first. A user's may have moved, as from a notebook to a module."""
    named = [kind for kind in _descendants(Part) if kind.__name__ == name and is_built_in(kind) == (module == "cdeite")]
    return [kind for kind in named if kind.__module__ == module] or named


def _descendants(kind: type[Part]) -> Iterator[type[Part]]:
    for child in kind.__subclasses__():
        yield from (child, *_descendants(child))


def require_between(least: float, most: float, **settings: object) -> None:
    for name, value in settings.items():
        if not isinstance(value, Real) or not math.isfinite(value) or not least <= float(value) <= most:
            raise DataError(f"{name}={value!r} must be a finite number {_span(least, most)}.")


def require_whole(least: int, most: float = math.inf, **settings: object) -> None:
    for name, value in settings.items():
        if not isinstance(value, Integral) or not least <= int(value) <= most:
            raise DataError(f"{name}={value!r} must be a whole number {_span(least, most)}.")


def _span(least: float, most: float) -> str:
    return f"from {least:g} to {most:g}" if math.isfinite(most) else f"of at least {least:g}"
