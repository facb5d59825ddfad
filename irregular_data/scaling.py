"""Scales learned from a training cohort. They resist artefacts, and hold no subject's rows."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from irregular_data.alignment import renamed, renumbered
from irregular_data.bounds import OPEN, evident_bounds
from irregular_data.clock import SECONDS, STEP
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError
from irregular_data.first_rows import as_in_training
from irregular_data.names import respelt
from irregular_data.privacy import HANDFUL, shared
from irregular_data.variables import Variable

SAMPLE_EVENTS = 2_000_000  # Scales need no more than this, however large the cohort.
HEADROOM = 20  # How far above the cohort's high values a forecast in logs may go.
UNSEEN = 100  # How much further down a simulated reading in logs may go, if the lowest real ones are censored.
MAX_CATEGORIES = 50
MOST_LEVELS = 16  # A number that takes no more values than this is a score or a flag.
STEPS = 8  # In a horizon, where events are all there is to forecast and no gap between rows sets a unit of time.
BURST = 0.01  # Of the horizon. Gaps below this may belong to a burst of readings.


@dataclass(frozen=True)
class Scale:
    """(x - centre) / spread, after log(x + shift) if there is a shift."""

    centre: float = 0.0
    spread: float = 1.0
    shift: float | None = None
    floor: float = 0.0  # What a value of zero or less is raised to before its log.
    ceiling: float = 0.0  # The most that undoing a log can give, since the exponential magnifies any error.
    levels: tuple[float, ...] = ()  # The values that it takes, if they are few.

    def apply(self, values: np.ndarray) -> np.ndarray:
        if self.shift is not None:
            values = np.log(np.maximum(values + self.shift, self.floor))
        return (values - self.centre) / self.spread

    def invert(self, scaled: np.ndarray) -> np.ndarray:
        values = scaled * self.spread + self.centre
        if self.shift is None:
            return values
        return np.maximum(np.exp(np.minimum(values, np.log(self.ceiling + self.shift))) - self.shift, 0.0)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Scale:
        return replace(cls(**saved), levels=tuple(saved.get("levels", ())))

    def coarse(self) -> Scale:
        """Near enough to compute with, and too rough to give away the few values that it came from."""
        spread = 4.0 ** np.ceil(np.log2(max(self.spread, abs(self.centre) / 16)) / 2)
        return replace(self, centre=float(spread * round(self.centre / spread)), spread=float(spread))

    @classmethod
    def of_measurements(cls, values: np.ndarray, owner: Int[np.ndarray, " values"], kind: str = "auto") -> Scale:
        if not len(values) or kind == "binary":
            return cls()
        shift, floor = None, 0.0
        if kind != "continuous" and (positive := values[values > 0]).size and (values < 0).mean() < 0.01:
            smallest = _extreme(positive, 0.01)
            offset, floor = (smallest if (values <= 0).mean() > 0.002 else 0.0), smallest / 10
            if kind == "positive" or _logs_fit_better(np.maximum(values + offset, floor), owner):
                shift = offset
        ceiling = 0.0 if shift is None else HEADROOM * _extreme(positive, 0.999)
        values = cls(shift=shift, floor=floor).apply(values)
        core = np.clip(values, *np.quantile(values, [0.01, 0.99]))
        return cls(float(core.mean()), float(core.std() or values.std() or 1.0), shift, floor, ceiling)

    @classmethod
    def of_doses(cls, values: np.ndarray) -> Scale:
        """Zero stays zero, and a typical dose is about 1."""
        given = abs(values[values != 0])
        if not len(given):
            return cls()
        return cls(spread=float(np.sqrt(np.mean(np.minimum(given, np.quantile(given, 0.98)) ** 2))))


def _extreme(values: np.ndarray, share: float) -> float:
    """A quantile, rounded to one digit if too few values lie beyond it for it to be nobody's own."""
    quantile = float(np.quantile(values, share))
    return quantile if len(values) * min(share, 1 - share) >= HANDFUL else float(f"{quantile:.0e}")


def _logs_fit_better(values: np.ndarray, owner: Int[np.ndarray, " values"]) -> bool:
    """A quick test: whether changes grow with the level or, with too few of those, whether values are skewed."""
    follows = np.flatnonzero(np.diff(owner) == 0)
    if len(follows) < 60:
        low, middle, high = np.quantile(values, [0.05, 0.5, 0.95])
        return bool(high - middle > 2 * (middle - low) > 0)
    levels, changes = values[follows] + values[follows + 1], abs(values[follows + 1] - values[follows])
    lower, _, upper = np.array_split(levels.argsort(kind="stable"), 3)
    small, large = (np.minimum(changes[third], np.quantile(changes[third], 0.9)).mean() for third in (lower, upper))
    # Changes go as the level to the power 0 on a plain scale, and 1 on a log scale. A close call goes to plain.
    halfway = np.sqrt(np.median(levels[upper]) / np.median(levels[lower]))
    return bool(large > small * halfway * (1 + 1 / np.sqrt(len(lower))))


@dataclass(frozen=True)
class Static:
    """A number with a mark for when it is missing, or a category as one column per level."""

    name: str
    scale: Scale | None
    categories: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return 2 if self.scale else len(self.categories)

    def encode(self, column: pd.Series) -> Float[np.ndarray, "subjects width"]:
        numeric = pd.api.types.is_numeric_dtype(column)
        if self.scale is None:
            labels = column.map("{:.15g}".format) if numeric else column
            return labels.to_numpy(object)[:, None] == np.array(self.categories, object)
        if not numeric and column.notna().any():
            raise DataError(f"{self.name!r} was a number in training, but is {column.dropna().iloc[0]!r} here.")
        values = self.scale.apply(column.to_numpy(float, na_value=np.nan))
        return np.column_stack([np.nan_to_num(values).clip(-6, 6), np.isnan(values)])


@dataclass(frozen=True)
class Scaling:
    """Everything that turns a cohort into a model's numbers."""

    variables: tuple[Variable, ...]
    scales: tuple[Scale, ...]
    static: tuple[Static, ...]
    time_unit: str
    time_scale: float  # The model's unit of time, in `time_unit`: the usual gap between outcomes.
    rules: dict[str, Any] = field(default_factory=dict, hash=False)  # How the cohort was read: its `Cohort.rules`.
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict, hash=False)  # Declared, or else evident.

    @classmethod
    def of(cls, cohort: Cohort, undeclared: str = "auto", horizon: float = 0.0) -> Scaling:
        """`undeclared` is the kind of each outcome whose kind is "auto"."""
        sample = cohort.take(np.arange(0, len(cohort), 1 + len(cohort.time) // SAMPLE_EVENTS))
        owner, scales, gaps = sample.owner, [], []
        bounds = {variable.name: variable.bounds for variable in cohort.variables if variable.bounds}
        for index, variable in enumerate(cohort.variables):
            _require_few(variable.name, variable.categories, "covariates")
            rows = np.flatnonzero(sample.variable == index)
            kind = undeclared if (variable.role, variable.kind) == ("outcome", "auto") else variable.kind
            readings = sample.value[rows], owner[rows], sample.persons, sample.sides[rows]
            scales.append(_scale(replace(variable, kind=kind), *readings))
            if variable.role == "outcome":
                gaps.append(np.diff(sample.time[rows])[np.diff(owner[rows]) == 0])
                if variable.kind not in ("continuous", "binary") and not variable.bounds:
                    low, high = evident_bounds(*readings)
                    bounds[variable.name] = max(low, 0.0) if variable.kind in ("positive", "count") else low, high
        gaps.append(np.diff(sample.time)[np.diff(owner) == 0])
        usual = [_usual_gap(gap[gap > 0], horizon) for gap in gaps if (gap > 0).any()]
        static = tuple(_static(str(name), column, cohort.persons) for name, column in cohort.static.items())
        fallback = 1.0 if cohort.names("outcome") or not horizon else horizon / STEPS
        time_scale = float(min(usual[:-1] or usual or [fallback]))
        return cls(cohort.variables, tuple(scales), static, cohort.time_unit, time_scale, cohort.rules, bounds)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Scaling:
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        variables = tuple(map(Variable.from_dict, saved["variables"]))
        static = tuple(
            Static(part["name"], part["scale"] and Scale.from_dict(part["scale"]), tuple(part["categories"]))
            for part in saved["static"]
        )
        scales = tuple(map(Scale.from_dict, saved["scales"]))
        bounds = {name: tuple(pair) for name, pair in saved.get("bounds", {}).items()}
        return cls(variables, scales, static, saved["time_unit"], saved["time_scale"], saved.get("rules", {}), bounds)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {variable.name: index for index, variable in enumerate(self.variables)}

    @cached_property
    def limits(self) -> Float[np.ndarray, "2 variables"]:
        """The least and the greatest possible value of each variable."""
        return np.transpose([self.bounds.get(variable.name, OPEN) for variable in self.variables])

    def convert(self, duration: float, time_unit: str) -> float:
        """A duration in the training cohort's unit, in this one."""
        if (time_unit == STEP) != (self.time_unit == STEP):
            raise DataError(
                f"The model counts {self.time_unit}s and this cohort {time_unit}s, and a step has no stated length. "
                f"Read the cohort with time_unit={self.time_unit!r}."
            )
        return duration * (SECONDS[self.time_unit] / SECONDS[time_unit])  # Exact when the units are the same.

    def per_model_time(self, time_unit: str) -> float:
        """How many of these units make one unit of the model's time."""
        return self.convert(self.time_scale, time_unit)

    def encode_static(self, cohort: Cohort) -> Float[np.ndarray, "subjects static"]:
        blank = pd.Series(np.full(len(cohort), np.nan))
        parts = [feature.encode(cohort.static.get(feature.name, blank)) for feature in self.static]
        return np.concatenate([np.empty((len(cohort), 0)), *parts], 1)

    def align(self, cohort: Cohort) -> Cohort:
        """The cohort with its variables and categories spelt and numbered as in training."""
        cohort = as_in_training(cohort, [feature.name for feature in self.static], self.positions)
        static = renamed(cohort.static, {feature.name: feature.categories for feature in self.static})
        self._require_same_holds(cohort)
        return replace(renumbered(cohort, self.variables), static=static)

    def _require_same_holds(self, cohort: Cohort) -> None:
        """The same rows are another history if their rates lapse at other times."""
        holds = {name: self.convert(hold, cohort.time_unit) for name, hold in self.rules.get("max_hold", {}).items()}
        for name, own in respelt([one.name for one in cohort.variables], holds).items():
            hold = cohort.rules.get("max_hold", {}).get(name)
            # Where training had only the hold to stop a rate, rows that state their own ends need none.
            has_ends = name in cohort.rules.get("ends", ()) and own not in self.rules["ends"]
            if not (has_ends or np.isclose(hold or 0, holds[own], atol=0)):
                raise DataError(
                    f"In training, {own!r} lapsed after {holds[own]:g} {cohort.time_unit}s without a row, but this "
                    f"cohort has max_hold={hold}. Read it with max_hold={{{name!r}: {holds[own]:g}}}."
                )


def _scale(
    variable: Variable,
    values: np.ndarray,
    owner: Int[np.ndarray, " values"],
    persons: Int[np.ndarray, " subjects"],
    sides: Int[np.ndarray, " values"],
) -> Scale:
    if variable.categories or variable.kind == "binary":
        return Scale()
    if variable.role == "treatment":
        scale, owner = Scale.of_doses(values), owner[values != 0]
    elif sides.any():  # A limit is no level.
        scale = Scale.of_measurements(values, owner, variable.kind)
        scale = replace(scale, floor=scale.floor / UNSEEN if -1 in sides else scale.floor)
    else:
        scale = Scale.of_measurements(values, owner, variable.kind)
        levels = shared(values, persons[owner]) if len(np.unique(values[:1000])) <= 2 * MOST_LEVELS else []
        if 1 < len(levels) <= MOST_LEVELS and np.isin(values, levels).mean() >= 0.99:
            scale = replace(scale, levels=tuple(levels))
    return scale.coarse() if len(np.unique(persons[owner])) < HANDFUL else scale


def _usual_gap(gaps: Float[np.ndarray, " gaps"], horizon: float) -> float:
    """The median, leaving out bursts: readings that are dense beside the horizon, and fill little of the records."""
    median, dense = float(np.median(gaps)), gaps < BURST * horizon
    if median >= BURST * horizon or gaps[dense].sum() > gaps.sum() / 10:
        return median
    between = float(np.median(gaps[~dense]))
    # Gaps far past the horizon are breaks between episodes, and the bursts are then the records themselves.
    return between if between <= 5 * horizon else BURST * horizon


def _static(name: str, column: pd.Series, persons: Int[np.ndarray, " subjects"]) -> Static:
    if pd.api.types.is_numeric_dtype(column):
        values = column.dropna().to_numpy(float)
        return Static(name, Scale.of_measurements(values, np.arange(len(values))))
    categories = tuple(shared(column.to_numpy(object), persons))
    _require_few(name, categories, "static")
    return Static(name, None, categories)


def _require_few(name: str, categories: tuple[str, ...], option: str) -> None:
    if len(categories) > MAX_CATEGORIES:
        raise DataError(
            f"{name!r} has {len(categories)} categories, such as {categories[0]!r}, and the limit is {MAX_CATEGORIES}. "
            f"Group them, or {leave_out(option)}."
        )


def leave_out(option: str) -> str:
    """How to read a cohort without one of its features. In a table of visits, any column not static is a covariate."""
    also = ", and for read_visits in covariates= too" if option == "static" else ""
    return f"leave it out by listing the features to keep in the reader's {option}={also}"
