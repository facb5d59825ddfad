"""The options that every reader shares. `read_events` describes them."""

from __future__ import annotations

import datetime
import io
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np

from irregular_data.clock import Clock
from irregular_data.errors import DataError, require_known
from irregular_data.variables import OUTCOME_KINDS, RATES, TREATMENT_KINDS

Outcomes = str | Iterable[str] | Mapping[str, str]
Names = str | Iterable[str] | None
Ties = Literal["measurements_first", "treatments_first", "row_order"]
Repeats = Literal["refuse", "add", "drop"]
DateOnly = Literal["measurements", "day", "midnight"]
Censored = Literal["limit", "half", "omit", None]
Decimal = Literal[".", ",", None]
Conversions = Mapping[str, Mapping[str, float | Callable[[Any], Any] | None]]
Bounds = Mapping[str, tuple[float | None, float | None]]
Hold = float | datetime.timedelta | Mapping[str, float | datetime.timedelta] | None
Missing = str | float | Iterable[str | float] | None
Sheet = str | int | list[str | int] | None

# How any file is read. These apply to streams too.
FILE_OPTIONS = ("missing", "decimal", "dayfirst", "time_format", "encoding", "sheet", "ignore_columns")
# The defaults for a plain table. A format's own specification says what its repeats and dates mean.
PLAIN_TABLE = {"repeats": "refuse", "date_only": "measurements"}


@dataclass
class Options:
    """Checked options, with the defaults for those that a reader is given as None."""

    outcomes: Any  # Becomes a mapping from name to kind.
    treatments: Any
    time_unit: str
    covariates: Any = None  # Becomes a list, or stays None to keep every other variable.
    static: Any = None
    categorical: Any = ()
    follow_up: Any = None
    units: Mapping[str, str] = field(default_factory=dict)
    convert: Conversions = field(default_factory=dict)
    bounds: Any = field(default_factory=dict)  # Its open ends become infinite.
    ties: str = "measurements_first"
    max_hold: Any = None  # Becomes a mapping from rate to duration.
    missing: Any = ()
    censored: str | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    time_format: str | None = None
    encoding: str = "utf-8"
    sheet: Sheet = None
    ignore_columns: Any = ()
    repeats: str = "add"
    date_only: str = "midnight"

    @classmethod
    def of(cls, arguments: Mapping[str, Any], **defaults: Any) -> Options:
        """The options among a reader's `arguments`. One that is None takes the format's default, or else ours."""
        given = {name: value for name in cls.__dataclass_fields__ if (value := arguments.get(name)) is not None}
        required: dict[str, Any] = dict.fromkeys(["outcomes", "treatments", "time_unit"])
        return cls(**required | defaults | given)

    def __post_init__(self) -> None:
        clock = Clock(self.time_unit)
        self.treatments = self.treatments or {}
        examples = {"treatments": "'rate'", "units": "'mL/h'", "convert": "{'mL/min': 60}", "bounds": "(0, 100)"}
        for name, example in examples.items():
            if not isinstance(value := getattr(self, name), Mapping):
                raise DataError(f"{name}={value!r} must be a mapping, such as {{'pressor': {example}}}.")
        if self.outcomes is None:
            raise DataError("No outcome is named. Give some, as in outcomes=['map'], or outcomes=[] for events alone.")
        if not isinstance(self.outcomes, Mapping):
            self.outcomes = dict.fromkeys(listed(self.outcomes) or [], "auto")
        self.outcomes = _kinds("outcome", self.outcomes, OUTCOME_KINDS)
        self.treatments = _kinds("treatment", self.treatments, TREATMENT_KINDS)
        self.covariates, self.static = listed(self.covariates), listed(self.static)
        self.categorical, self.missing = listed(self.categorical), listed(self.missing)
        self.ignore_columns = listed(self.ignore_columns)
        for name, count in Counter([*self.kinds, *self.treatments.keys() & self.outcomes, *self.features]).items():
            if count > 1:
                raise DataError(f"{name!r} has two roles. Name it as one of outcome, treatment and covariate.")
        for name in self.kinds.keys() & self.categorical:
            raise DataError(f"categorical= lists {name!r}, which has a kind already. List only covariates and static.")
        self.bounds = {str(name): _bounds(name, pair) for name, pair in self.bounds.items()}

        require_known("ties", self.ties, get_args(Ties))
        require_known("censored", self.censored, get_args(Censored))
        require_known("decimal", self.decimal, get_args(Decimal))
        require_known("dayfirst", self.dayfirst, (True, False, None))
        require_known("repeats", self.repeats, get_args(Repeats))
        require_known("date_only", self.date_only, get_args(DateOnly))
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except (LookupError, TypeError):
            raise DataError(f"encoding={self.encoding!r} is not one of Python's codecs, such as 'cp1252'.") from None
        for name, factors in self.convert.items():
            if name not in self.units or not isinstance(factors, Mapping):
                raise DataError(f"convert= needs units={{{name!r}: ...}} to convert to, and a factor per other unit.")

        rates = [name for name, kind in self.treatments.items() if kind in RATES]
        if not isinstance(self.max_hold, Mapping):
            self.max_hold = {} if self.max_hold is None else dict.fromkeys(rates, self.max_hold)
        self.max_hold = {name: clock.duration(hold, "max_hold") for name, hold in self.max_hold.items()}
        for name, hold in self.max_hold.items():
            require_known("rate in max_hold", name, rates)
            if hold == 0:
                raise DataError(f"max_hold is 0 for {name!r}, so it would never run. Give a longer time, or None.")

    @property
    def kinds(self) -> dict[str, str]:
        return self.outcomes | self.treatments

    @property
    def features(self) -> list[str]:
        return list(dict.fromkeys([*(self.covariates or []), *(self.static or [])]))

    @property
    def declared(self) -> list[str]:
        return [*self.kinds, *self.features]


def for_plain_table(options: Mapping[str, Any]) -> dict[str, Any]:
    return PLAIN_TABLE | {name: value for name, value in options.items() if value is not None}


def listed(names: Any) -> list[str] | None:
    if names is None:
        return None
    several = isinstance(names, Iterable) and not isinstance(names, str)
    return list(dict.fromkeys(map(str, names if several else [names])))


def names_by_code(codes: Mapping[str, Any]) -> dict[str, str]:
    """Turn a mapping from each name to its code or codes around."""
    names: dict[str, str] = {}
    for name, own in codes.items():
        for code in listed(own) or []:
            if names.setdefault(code, name) != name:
                raise DataError(f"The code {code} is given for both {names[code]!r} and {name!r}. Keep one.")
    return names


def _bounds(name: str, pair: Any) -> tuple[float, float]:
    if np.iterable(pair) and len(ends := list(pair)) == 2:
        low, high = (side * math.inf if end is None else end for side, end in zip((-1, 1), ends, strict=True))
        if isinstance(low, Real) and isinstance(high, Real) and low < high:
            return float(low), float(high)
    raise DataError(f"The bounds of {name!r} are {pair!r}. Give a low and a higher one, as in (0, 100) or (0, None).")


def _kinds(role: str, kinds: Mapping[Any, str], valid: tuple[str, ...]) -> dict[str, str]:
    for name, kind in kinds.items():
        require_known(f"kind of the {role} {name!r}:", kind, valid)
    return {str(name): kind for name, kind in kinds.items()}
