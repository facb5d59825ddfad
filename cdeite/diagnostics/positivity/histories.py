"""Histories unlike those of the training cohort."""

import numpy as np
from jaxtyping import Float, Int

from cdeite.diagnostics.positivity.exposure import TOTALS, Drugs
from cdeite.diagnostics.positivity.limits import MARGIN, TINY, TRACE, Arrays, Ratios, above, coarsen, highest
from cdeite.diagnostics.positivity.summary import Summary
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision
from irregular_data.privacy import HANDFUL, persons_with

LEEWAY = 1.5  # Standard deviations past the training range.
FAR = 2.0  # Times the longest record, the longest gap between measurements or the largest total of a drug.


def learn(cohort: Cohort, drugs: Drugs, horizon: float, began: np.ndarray, ends: np.ndarray) -> Arrays:
    scaling, owner, subjects, persons = drugs.scaling, cohort.owner, np.arange(len(cohort)), cohort.persons
    ranges, shared = [], np.zeros((len(scaling.variables), max(len(one.categories) for one in scaling.variables)))
    for index, (variable, scale) in enumerate(zip(scaling.variables, scaling.scales, strict=True)):
        values, person = cohort.value[cohort.variable == index], persons[owner[cohort.variable == index]]
        ranges.append(_range(scale.apply(values)[:, None], person))
        if count := len(variable.categories):
            shared[index, :count] = persons_with(values.astype(int), person, count)

    lengths, first = (ends - began) / horizon, _first_known(cohort, began) / horizon
    final = Summary.at(cohort, drugs, horizon, subjects, ends)
    measured, gaps = ~cohort.is_treatment, final.silence.copy()
    within = np.diff(owner[measured]) == 0
    np.maximum.at(gaps, owner[measured][1:][within], np.diff(cohort.time[measured])[within] / horizon)
    return {
        "values": np.concatenate(ranges, 1),
        "shared": np.minimum(shared, HANDFUL),
        "static": _range(final.static, persons),
        "longest": coarsen(highest(np.column_stack([lengths, gaps]), persons)),
        "measured_by": coarsen(highest(first, persons)),
        "has_baseline": np.array([len(np.unique(persons[first.min(1) == 0])) >= HANDFUL]),
    }


def _first_known(cohort: Cohort, began: np.ndarray) -> Float[np.ndarray, "subjects variables"]:
    """The earliest age at which a decision's history holds each outcome. Infinite for the other variables."""
    owner, rows = cohort.owner, np.flatnonzero(cohort.variable < len(cohort.names("outcome")))
    age = (cohort.time if cohort.reported is None else cohort.reported) - began[owner]
    # A measurement that follows a dose at the record's start is known only just after it.
    age += ~Decision(cohort, began).is_past * (age == 0) * 1e-6 * (age.max(initial=0) or 1)
    first = np.full((len(cohort), len(cohort.variables)), np.inf)
    np.minimum.at(first, (owner[rows], cohort.variable[rows]), age[rows])
    return first


def _range(
    values: Float[np.ndarray, "rows columns"], person: Int[np.ndarray, " rows"]
) -> Float[np.ndarray, "2 columns"]:
    """Rounded outwards, so that it is nobody's own value."""
    return np.ceil(4 * np.stack([highest(-values, person), highest(values, person)]) - 1e-6) / 4 * [[-1], [1]]


def _outside(values: np.ndarray, limits: Float[np.ndarray, "2 columns"]) -> np.ndarray:
    return np.fmax(np.fmax(limits[0] - values, values - limits[1]), 0)


def ratios(limits: Arrays, drugs: Drugs, summary: Summary) -> Ratios:
    scaling, result = drugs.scaling, {}
    distance = _outside(summary.latest, limits["values"])
    for index, variable in enumerate(scaling.variables):
        if variable.role == "treatment":
            continue
        latest, ratio = summary.latest[:, index], distance[:, index] / LEEWAY
        if variable.categories:
            ratio = (latest >= 0) * (limits["shared"][index, np.nan_to_num(latest).astype(int)] < HANDFUL) / TINY
        result[f"the latest {variable.name} is unlike those in training"] = ratio
        if variable.role == "outcome":
            overdue = np.isnan(latest) & (summary.elapsed >= MARGIN * limits["measured_by"][index])
            result[f"{variable.name} has not been measured, as it almost always was by now"] = overdue / TINY

    distance, column = _outside(summary.static, limits["static"]), 0
    for index, feature in enumerate(scaling.static):
        part = distance[:, column : column + feature.width]
        column += feature.width
        if feature.scale:
            result[f"{feature.name} is missing, as it almost never was in training"] = part[:, 1] / TINY
            ratio = part[:, 0] * (summary.static[:, column - 1] == 0) / LEEWAY
        else:
            ratio = (part.any(1) | summary.unseen[:, index]) / TINY
        result[f"{feature.name} is unlike that of the training subjects"] = ratio

    earlier = above(summary.exposure[..., TOTALS:], FAR * limits["most"][:, TOTALS:] + TRACE).max(2)
    for drug, name in enumerate(drugs.names):
        result[f"the recent doses of {name} are unlike those in training"] = earlier[:, drug]
    length, silence = above(np.stack([summary.elapsed, summary.silence]), FAR * limits["longest"][:, None]) ** 2
    result["the record is far longer than those in training"] = length
    result["the last measurement is far older than any in training"] = silence
    return result
