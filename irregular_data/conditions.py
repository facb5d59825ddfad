"""Conditions on what is known now, such as "map < 65 and rhythm == 'af'". They are parsed, never run as code."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Shaped

from irregular_data.errors import DataError, require_known
from irregular_data.orders import label_of
from irregular_data.variables import Variable

if TYPE_CHECKING:
    import pandas as pd

EQUALITIES = {"==": operator.eq, "!=": operator.ne}
COMPARISONS = {"<=": operator.le, ">=": operator.ge, **EQUALITIES, "<": operator.lt, ">": operator.gt}
NAME = r"`(?P<quoted>[^`]+)`|(?P<name>[^<>=!()`]++)"  # Possessive, as below, so that failing takes linear time.
NUMBER = r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?"
LABEL = r"'[^']++'|\"[^\"]++\""
TEST = re.compile(
    rf"(?:{NAME})\s*(?P<sign>{'|'.join(COMPARISONS)})\s*(?:(?P<limit>{NUMBER})(?![\w.])|(?P<label>{LABEL}))"
)
MOST_BRACKETS, LONGEST = 50, 100_000

Column = Shaped[np.ndarray, "*rows"]  # Numbers with NaN for none, or the labels of categories with "" for none.
Known = Mapping[str, Column]
Static: TypeAlias = "pd.DataFrame | Mapping[str, pd.Series]"  # As in `Cohort.static`.


class Comparison(NamedTuple):
    name: str
    sign: str
    limit: float | str

    @property
    def comparisons(self) -> list[Comparison]:
        return [self]

    @property
    def names(self) -> list[str]:
        return [self.name]

    def holds(self, latest: Known) -> Bool[np.ndarray, "*rows"]:
        """False for a variable that was never measured, whatever the sign."""
        values = np.asarray(latest[self.name])
        limit = label_of(self.limit) if values.dtype.kind == "U" else self.limit
        return COMPARISONS[self.sign](values, limit) & ~is_missing(values)


class Joined(NamedTuple):
    word: str
    parts: tuple[Condition, ...]

    @property
    def comparisons(self) -> list[Comparison]:
        return [one for part in self.parts for one in part.comparisons]

    @property
    def names(self) -> list[str]:
        return [one.name for one in self.comparisons]

    def holds(self, latest: Known) -> Bool[np.ndarray, "*rows"]:
        each = np.broadcast_arrays(*(part.holds(latest) for part in self.parts))
        return (np.all if self.word == "and" else np.any)(each, 0)


Condition = Comparison | Joined


def is_missing(values: Column) -> Bool[np.ndarray, "*rows"]:
    return values == "" if values.dtype.kind == "U" else np.isnan(values)


def known_values(variables: Sequence[Variable], latest: Float[np.ndarray, "*rows variables"]) -> dict[str, Column]:
    """Each measurement's last value, and each rate and choice in force, as a condition reads them."""
    known = {}
    for variable, values in zip(variables, np.moveaxis(latest, -1, 0), strict=True):
        if variable.categories:
            known[variable.name] = np.array([*variable.categories, ""])[np.nan_to_num(values, nan=-1).astype(int)]
        elif variable.kind != "bolus":
            known[variable.name] = np.nan_to_num(values) if variable.is_rate else values
    return known


def known_features(static: Static) -> dict[str, Column]:
    """Static features, as a condition reads them."""
    known = {}
    for name, column in static.items():
        if labels := _categories(column):
            known[str(name)] = np.array([*labels, ""])[column.astype("category").cat.codes]
        else:
            known[str(name)] = column.astype(float).to_numpy()
    return known


def _categories(column: pd.Series) -> tuple[str, ...]:
    return () if column.dtype.kind in "biuf" else tuple(map(label_of, column.astype("category").cat.categories))


def require_readable(condition: Condition, variables: Sequence[Variable], static: Static) -> None:
    """Every name must be known, and be compared with a number or with one of its categories, as it needs."""
    categories = {str(name): _categories(column) for name, column in static.items()}
    blank = {name for name, own in categories.items() if not own and static[name].isna().all()}  # Of either kind.
    categories |= {variable.name: variable.categories for variable in variables if variable.kind != "bolus"}
    for name, sign, limit in condition.comparisons:
        require_known("measurement, rate, choice or static feature", name, categories)
        if (own := categories[name]) and sign not in EQUALITIES:
            raise DataError(f"{name!r} has categories, so {sign} cannot compare it. Write {name} == {own[0]!r}.")
        if own:
            require_known(f"category of {name}", label_of(limit), own)
        elif isinstance(limit, str) and name not in blank:
            raise DataError(f"{name!r} is a number, but is compared with {limit!r}. Give a number, without quotes.")


def parse(text: object) -> Condition:
    """`and` binds more tightly than `or`, and brackets group."""
    if not isinstance(text, str) or text.count("(") > MOST_BRACKETS or len(text) > LONGEST:
        raise _unreadable(text, str(text))
    condition, rest = _joined(text, text, "or")
    if rest:
        raise _unreadable(text, rest)
    return condition


def _joined(text: str, rest: str, word: str) -> tuple[Condition, str]:
    parts = []
    while True:
        part, rest = _joined(text, rest, "and") if word == "or" else _single(text, rest.lstrip())
        parts.append(part)
        if not re.match(rf"{word}\b", rest, re.IGNORECASE):
            return part if len(parts) == 1 else Joined(word, tuple(parts)), rest
        rest = rest[len(word) :]


def _single(text: str, rest: str) -> tuple[Condition, str]:
    if rest.startswith("("):
        inner, rest = _joined(text, rest[1:], "or")
        if not rest.startswith(")"):
            raise _unreadable(text, rest)
        return inner, rest[1:].lstrip()
    if not (found := TEST.match(rest)) or (found["label"] and found["sign"] not in EQUALITIES):
        raise _unreadable(text, rest)
    limit = found["label"][1:-1] if found["label"] else float(found["limit"])
    comparison = Comparison(found["quoted"] or found["name"].rstrip(), found["sign"], limit)
    return comparison, rest[found.end() :].lstrip()


def _unreadable(text: object, rest: str) -> DataError:
    return DataError(
        f"The condition {text!r:.200} cannot be read at {repr(rest[:30]) if rest else 'its end'}. Compare a name with "
        f"a number by one of {list(COMPARISONS)}, or with a category in quotes by == or !=, as in "
        "\"map < 65 and (rhythm == 'af' or `pulse (/min)` >= 120)\"."
    )
