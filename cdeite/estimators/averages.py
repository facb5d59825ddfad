"""A study's main table: standardised means and risks under plans, and their contrasts, overall or by subgroup."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from cdeite.diagnostics.aalen_johansen import aalen_johansen
from cdeite.diagnostics.intervals import half_width
from cdeite.estimators.fitted import Fitted
from cdeite.estimators.model_averages import Averages
from cdeite.estimators.results import feasible, flag_summary, require_level
from cdeite.estimators.standardisation import standardise
from cdeite.likelihoods import Bernoulli
from irregular_data.cohort import Cohort
from irregular_data.cohort_data import locate
from irregular_data.decision import Decision, Plans
from irregular_data.errors import DataError, require_known
from irregular_data.names import matches

MOST_SUBGROUPS, MISSING = 20, "(missing)"

Times = Float[np.ndarray, " after"]


def average(
    fitted: Fitted, cohort: Cohort, at: Any, after: Any, plans: Mapping[str, Plans], by: str | None, level: float
) -> xr.Dataset:
    def table(decision: Decision, times: Times) -> xr.Dataset:
        result = curves(fitted, standardise(fitted, decision, times, plans, paired=False), times, level)
        if fitted.events:
            result["observed_incidence"] = (("after", "event"), aalen_johansen(decision, fitted.events, times))
        return result.assign_coords(plan=list(plans))

    return _by_subgroup(table, fitted, cohort, at, after, by, level)


def average_effect(
    fitted: Fitted, cohort: Cohort, at: Any, after: Any, plans: Mapping[str, Plans], by: str | None, level: float
) -> xr.Dataset:
    """The first plan against the second."""

    def table(decision: Decision, times: Times) -> xr.Dataset:
        return contrasts(fitted, standardise(fitted, decision, times, plans, paired=True), times, level)

    return _by_subgroup(table, fitted, cohort, at, after, by, level)


def curves(fitted: Fitted, averages: Averages, after: Times, level: float) -> xr.Dataset:
    outcomes, mean = fitted.ensemble.layout.outcomes, averages.mean
    reach = _reach(fitted, np.concatenate([averages.persons, averages.draws]), _shortfall(averages), level)
    ends = np.empty((3, *mean.shape))
    ends[0, ..., :outcomes] = feasible(fitted.ensemble, mean[..., :outcomes])
    for index, likelihood in enumerate(fitted.ensemble.likelihoods):
        ends[1:, ..., index] = likelihood.around(ends[0, ..., index], reach[..., index])
    ends[..., :outcomes] = feasible(fitted.ensemble, ends[..., :outcomes])
    most = np.maximum(_most(fitted, after), 1e-300)
    share = (mean[..., outcomes:] / most).clip(0, 1)
    ends[..., outcomes:] = most * np.array([share, *Bernoulli().around(share, reach[..., outcomes:] / most)])
    return _dataset(fitted, ends, averages, "incidence", ("plan", "after"), after)


def contrasts(fitted: Fitted, averages: Averages, after: Times, level: float) -> xr.Dataset:
    outcomes, mean = fitted.ensemble.layout.outcomes, averages.mean
    rows = np.concatenate([averages.persons, averages.draws])
    floor = _shortfall(averages) * ((rows[:, 0] != rows[:, 1]).any() | (mean[0] != mean[1]).any())
    reach = _reach(fitted, rows[:, 0] - rows[:, 1], floor.sum(0), level)
    # No difference is greater than the whole range.
    low, high = feasible(fitted.ensemble, np.array([[-np.inf], [np.inf]]).repeat(outcomes, 1))
    most = np.column_stack([np.tile(high - low, (len(after), 1)), _most(fitted, after)])
    ends = (mean[0] - mean[1] + np.multiply.outer([0, -1, 1], reach)).clip(-most, most)
    # The weaker method names the pair, and it is the later in the alphabet.
    notes = Averages(*(part[..., 0, :, :] for part in averages))._replace(method=averages.method.max(0))
    result = _dataset(fitted, ends, notes, "risk_difference", ("after",), after)
    if not fitted.events:
        return result
    with np.errstate(all="ignore"):  # A ratio of no risk to none is NaN.
        risks, relative = mean[..., outcomes:-2], (rows / mean)[..., outcomes:-2]
        known = (floor / np.square(mean))[..., outcomes:-2].sum(0)
        reach = _reach(fitted, relative[:, 0] - relative[:, 1], known, level)
        ratio = risks[0] / risks[1]
        bounds = np.where((risks > 0).all(0), ratio * np.exp([-reach, reach]), np.array([0, np.inf])[:, None, None])
    return result.assign(
        _with_ends("risk_ratio", ("after", "event"), [ratio, *np.where(np.isnan(ratio), np.nan, bounds)])
    )


def _shortfall(averages: Averages) -> np.ndarray:
    return np.asarray((averages.floor - np.square(averages.persons).sum(0)).clip(min=0))


def _reach(fitted: Fitted, deviations: np.ndarray, known: np.ndarray, level: float) -> np.ndarray:
    return half_width(deviations, level, fitted.ensemble.least_freedom.item(), known)


def _most(fitted: Fitted, after: Times) -> Float[np.ndarray, "after risks"]:
    """The greatest possible value of each column but the outcomes'."""
    return np.column_stack([np.ones((len(after), len(fitted.events) + 1)), after])


def _with_ends(name: str, dimensions: tuple[str, ...], ends: Any) -> dict[str, Any]:
    return {name + suffix: (dimensions, end) for suffix, end in zip(("", "_lower", "_upper"), ends, strict=True)}


def _dataset(
    fitted: Fitted, ends: np.ndarray, averages: Averages, risk: str, dimensions: tuple[str, ...], after: Times
) -> xr.Dataset:
    """The flags are by outcome, or for a model with none they are the events'."""
    outcomes, values = fitted.ensemble.layout.outcomes, dict[str, Any]()
    flagged, own = ((*dimensions, "outcome"), slice(outcomes)) if outcomes else (dimensions, 0)
    labels: dict[str, Any] = {"after": after}
    if outcomes:
        labels["outcome"] = [variable.name for variable in fitted.scaling.variables[:outcomes]]
        values |= {name: (flagged, end[..., own]) for name, end in zip(("mean", "lower", "upper"), ends, strict=True)}
    if fitted.events:
        labels["event"] = fitted.events
        values |= _with_ends(risk, (*dimensions, "event"), ends[..., outcomes:-2])
        values |= _with_ends("event_free", dimensions, ends[..., -2])
        values |= _with_ends("event_free_time", dimensions, ends[..., -1])
        values["event_method"] = (dimensions, averages.method[..., -1])
    notes = {name: getattr(averages, name) for name in ("method", "subjects", "flagged_share")}
    notes |= {"flagged": averages.reason != "", "reason": averages.reason}
    return xr.Dataset(values | {name: (flagged, note[..., own]) for name, note in notes.items()}, labels)


def labelled(result: xr.Dataset, fitted: Fitted, time_unit: str, level: float) -> xr.Dataset:
    notes = {"flags": flag_summary(result["reason"].values), "level": level, "time_unit": time_unit}
    if fitted.events and "outcome" in result.dims:
        notes["among"] = f"those still free of {' and '.join(fitted.events)} under each plan"
    return result.assign_attrs(notes)


def _by_subgroup(
    table: Callable[[Decision, Times], xr.Dataset],
    fitted: Fitted,
    cohort: Cohort,
    at: Any,
    after: Any,
    by: str | None,
    level: float,
) -> xr.Dataset:
    """Each subgroup is a cohort of its own, so that no regression borrows an effect from the others."""
    require_level(level)
    if isinstance(after, Mapping):
        raise DataError("An average needs the same times for every subject. Give `after` as a list.")
    decision = fitted.decide(cohort, at)
    times = fitted.times(after, decision.cohort.clock)
    if by is None:
        return labelled(table(decision, times), fitted, cohort.time_unit, level)
    groups = _subgroups(cohort, decision, by)
    parts = [table(decision.take(members), times) for members in groups.values()]
    if by in parts[0].variables:
        raise DataError(f"by={by!r} is also a name in the result. Rename that static feature.")
    result = xr.concat(parts, pd.Index(list(groups), name=by)).transpose(..., by)
    return labelled(result, fitted, cohort.time_unit, level).assign_attrs(by=by)


def _subgroups(cohort: Cohort, decision: Decision, by: object) -> dict[Any, np.ndarray]:
    if not isinstance(by, str):
        raise DataError(f"by={by!r:.200} must name one static feature, from {list(cohort.static)}.")
    require_known("static feature to group by", name := [*matches(by, list(cohort.static)), by][0], list(cohort.static))
    column = cohort.static[name].iloc[locate(cohort, decision.cohort.subjects.tolist(), "at")]
    codes, labels = pd.factorize(column, sort=True)
    if len(labels) > MOST_SUBGROUPS:
        raise DataError(
            f"by={by!r} has {len(labels):,} values, such as {labels.tolist()[0]!r}, and the limit is {MOST_SUBGROUPS}. "
            "Add a static feature that groups them, or ask about each group's cohort.subset."
        )
    groups = {label: np.flatnonzero(codes == code) for code, label in enumerate(labels)}
    return groups | ({MISSING: np.flatnonzero(codes < 0)} if (codes < 0).any() else {})
