"""Scales learned from a training cohort. They resist artefacts, and hold no subject's rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from irregular_data.clock import SECONDS
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, require_known
from irregular_data.variables import Variable

SAMPLE_EVENTS = 2_000_000  # Scales need no more than this, however large the cohort.
HEADROOM = 20  # How far above the cohort's high values a forecast in logs may go.
MAX_CATEGORIES = 50
LEAST_SHARING = 3  # A category that fewer subjects share could be someone's name, and is not kept.


@dataclass(frozen=True)
class Scale:
    """(x - centre) / spread, after log(x + shift) if there is a shift."""

    centre: float = 0.0
    spread: float = 1.0
    shift: float | None = None
    floor: float = 0.0  # What a value of zero or less is raised to before its log.
    ceiling: float = 0.0  # The most that undoing a log can give, since the exponential magnifies any error.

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
    def of_measurements(cls, values: np.ndarray, owner: Int[np.ndarray, " values"], kind: str = "auto") -> Scale:
        if not len(values) or kind == "binary":
            return cls()
        shift, floor = None, 0.0
        if kind != "continuous" and (positive := values[values > 0]).size and (values < 0).mean() < 0.01:
            smallest = float(np.quantile(positive, 0.01))
            offset, floor = (smallest if (values <= 0).mean() > 0.002 else 0.0), smallest / 10
            if kind == "positive" or _logs_fit_better(np.maximum(values + offset, floor), owner):
                shift = offset
        ceiling = 0.0 if shift is None else HEADROOM * float(np.quantile(positive, 0.999))
        values = cls(shift=shift, floor=floor).apply(values)
        core = np.clip(values, *np.quantile(values, [0.01, 0.99]))
        return cls(float(core.mean()), float(core.std() or values.std() or 1.0), shift, floor, ceiling)

    @classmethod
    def of_doses(cls, values: np.ndarray) -> Scale:
        """Zero stays zero, and a typical dose is about 1."""
        given = values[values > 0]
        if not len(given):
            return cls()
        return cls(spread=float(np.sqrt(np.mean(np.minimum(given, np.quantile(given, 0.98)) ** 2))))


def _logs_fit_better(values: np.ndarray, owner: Int[np.ndarray, " values"]) -> bool:
    """A quick test: whether changes grow with the level or, with too few of those, whether values are skewed."""
    follows = np.flatnonzero(np.diff(owner) == 0)
    if len(follows) < 60:
        low, middle, high = np.quantile(values, [0.05, 0.5, 0.95])
        return bool(high - middle > 2 * (middle - low) > 0)
    levels, changes = values[follows] + values[follows + 1], abs(values[follows + 1] - values[follows])
    lower, _, upper = np.array_split(levels.argsort(kind="stable"), 3)
    small, large = (np.minimum(changes[third], np.quantile(changes[third], 0.9)).mean() for third in (lower, upper))
    # Changes go as the level to the power 0 on a plain scale, and 1 on a log scale. Doubt favours the plain one.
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

    @classmethod
    def of(cls, cohort: Cohort, undeclared: str = "auto") -> Scaling:
        """`undeclared` is the kind of each outcome whose kind is "auto"."""
        sample = cohort.take(np.arange(0, len(cohort), 1 + len(cohort.time) // SAMPLE_EVENTS))
        owner, scales, gaps = sample.owner, [], []
        for index, variable in enumerate(cohort.variables):
            _require_few(variable.name, variable.categories)
            rows = np.flatnonzero(sample.variable == index)
            if variable.categories:
                scales.append(Scale())
            elif variable.role == "treatment":
                scales.append(Scale.of_doses(sample.value[rows]))
            else:
                kind = undeclared if (variable.role, variable.kind) == ("outcome", "auto") else variable.kind
                scales.append(Scale.of_measurements(sample.value[rows], owner[rows], kind))
            if variable.role == "outcome":
                gaps.append(np.diff(sample.time[rows])[np.diff(owner[rows]) == 0])
        gaps.append(np.diff(sample.time)[np.diff(owner) == 0])
        usual = [np.median(gap[gap > 0]) for gap in gaps if (gap > 0).any()]
        static = tuple(_static(str(name), column) for name, column in cohort.static.items())
        time_scale = float(min(usual[:-1] or usual or [1.0]))
        return cls(cohort.variables, tuple(scales), static, cohort.time_unit, time_scale)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Scaling:
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        variables = tuple(Variable(**part | {"categories": tuple(part["categories"])}) for part in saved["variables"])
        static = tuple(
            Static(part["name"], part["scale"] and Scale(**part["scale"]), tuple(part["categories"]))
            for part in saved["static"]
        )
        scales = tuple(Scale(**part) for part in saved["scales"])
        return cls(variables, scales, static, saved["time_unit"], saved["time_scale"])

    @cached_property
    def positions(self) -> dict[str, int]:
        return {variable.name: index for index, variable in enumerate(self.variables)}

    def convert(self, duration: float, time_unit: str) -> float:
        """A duration in the training cohort's unit, in this one."""
        return duration * SECONDS[self.time_unit] / SECONDS[time_unit]

    def per_model_time(self, time_unit: str) -> float:
        """How many of these units make one unit of the model's time."""
        return self.convert(self.time_scale, time_unit)

    def encode_static(self, cohort: Cohort) -> Float[np.ndarray, "subjects static"]:
        blank = pd.Series(np.full(len(cohort), np.nan))
        parts = [feature.encode(cohort.static.get(feature.name, blank)) for feature in self.static]
        return np.concatenate([np.empty((len(cohort), 0)), *parts], 1)

    def align(self, cohort: Cohort) -> Cohort:
        """The cohort with its variables and categories numbered as in training."""
        known = [feature.name for feature in self.static]
        for name in cohort.static:
            require_known("static feature", name, known)
        if cohort.variables == self.variables:
            return cohort
        variable, value = cohort.variable.copy(), cohort.value.copy()
        for index, theirs in enumerate(cohort.variables):
            rows = cohort.variable == index
            if not rows.any():
                continue
            require_known("variable", theirs.name, self.positions)
            variable[rows] = self.positions[theirs.name]
            ours = self.variables[self.positions[theirs.name]]
            _require_alike(ours, theirs)
            for code in np.unique(cohort.value[rows]).astype(int) if ours.categories else ():
                require_known(f"category of {ours.name}", theirs.categories[code], ours.categories)
                value[rows & (cohort.value == code)] = ours.categories.index(theirs.categories[code])
        if (np.diff([self.positions[one.name] for one in cohort.variables if one.name in self.positions]) > 0).all():
            return replace(cohort, variables=self.variables, variable=variable, value=value)
        # Measurements made together must stay in the order of the variables, as must treatments.
        changes = (np.diff(cohort.owner) != 0) | (np.diff(cohort.time) != 0) | np.diff(cohort.is_treatment)
        order = np.lexsort((variable, np.append(0, changes.cumsum())[: len(variable)]))
        reported = None if cohort.reported is None else cohort.reported[order]
        return replace(
            cohort, variables=self.variables, variable=variable[order], value=value[order], reported=reported
        )


def _static(name: str, column: pd.Series) -> Static:
    if pd.api.types.is_numeric_dtype(column):
        values = column.dropna().to_numpy(float)
        return Static(name, Scale.of_measurements(values, np.arange(len(values))))
    counts = column.value_counts()
    categories = tuple(sorted(counts.index[counts >= LEAST_SHARING]))
    _require_few(name, categories)
    return Static(name, None, categories)


def _require_few(name: str, categories: tuple[str, ...]) -> None:
    if len(categories) > MAX_CATEGORIES:
        raise DataError(
            f"{name!r} has {len(categories)} categories, such as {categories[0]!r}, and the limit is "
            f"{MAX_CATEGORIES}. Group them, or leave it out with `covariates=`."
        )


def _require_alike(ours: Variable, theirs: Variable) -> None:
    def meaning(variable: Variable) -> str:
        return variable.kind if variable.role == "treatment" or variable.kind == "category" else "number"

    if meaning(ours) != meaning(theirs):
        raise DataError(
            f"{ours.name!r} was a {meaning(ours)} in training but is a {meaning(theirs)} here. Read both alike."
        )
    if ours.unit and theirs.unit and ours.unit != theirs.unit:
        raise DataError(f"{ours.name!r} was in {ours.unit} in training but is in {theirs.unit} here. Convert it first.")
