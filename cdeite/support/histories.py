"""Histories unlike those of the training cohort."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from cdeite.support.exposure import TOTALS, Drugs
from cdeite.support.limits import HANDFUL, TINY, TRACE, Arrays, Strains, above, blur, highest
from cdeite.support.summary import Summary
from irregular_data.cohort import Cohort

LEEWAY = 1.5  # Standard deviations past the training range.
FAR = 2.0  # Times the longest record, the longest silence or the largest total of a drug.


def learn(cohort: Cohort, drugs: Drugs, horizon: float, began: np.ndarray, ends: np.ndarray) -> Arrays:
    scaling, owner, subjects = drugs.scaling, cohort.owner, np.arange(len(cohort))
    ranges, shared = [], np.zeros((len(scaling.variables), max(len(one.categories) for one in scaling.variables)))
    for index, (variable, scale) in enumerate(zip(scaling.variables, scaling.scales, strict=True)):
        rows = np.flatnonzero(cohort.variable == index)
        ranges.append(_range(scale.apply(cohort.value[rows])[:, None], owner[rows]))
        for code in range(len(variable.categories)):
            shared[index, code] = len(np.unique(owner[rows][cohort.value[rows] == code]))

    lengths = (ends - began) / horizon
    final = Summary.at(cohort, drugs, horizon, subjects, ends)
    measured, gaps = ~cohort.is_treatment, final.silence.copy()
    within = np.diff(owner[measured]) == 0
    np.maximum.at(gaps, owner[measured][1:][within], np.diff(cohort.time[measured])[within] / horizon)
    return {
        "values": np.concatenate(ranges, 1),
        "shared": np.minimum(shared, HANDFUL),
        "static": _range(final.static, subjects),
        "longest": blur(highest(np.column_stack([lengths, gaps]), subjects)),
    }


def _range(
    values: Float[np.ndarray, "rows columns"], owner: Int[np.ndarray, " rows"]
) -> Float[np.ndarray, "2 columns"]:
    """Rounded outwards, so that it is nobody's own value."""
    return np.ceil(4 * np.stack([highest(-values, owner), highest(values, owner)]) - 1e-6) / 4 * [[-1], [1]]


def _outside(values: np.ndarray, limits: Float[np.ndarray, "2 columns"]) -> np.ndarray:
    return np.fmax(np.fmax(limits[0] - values, values - limits[1]), 0)


def strains(limits: Arrays, drugs: Drugs, summary: Summary) -> Strains:
    scaling, result = drugs.scaling, {}
    distance = _outside(summary.latest, limits["values"])
    for index, variable in enumerate(scaling.variables):
        if variable.role == "treatment":
            continue
        latest, strain = summary.latest[:, index], distance[:, index] / LEEWAY
        if variable.categories:
            strain = (latest >= 0) * (limits["shared"][index, np.nan_to_num(latest).astype(int)] < HANDFUL) / TINY
        result[f"the latest {variable.name} is unlike those in training"] = strain

    distance, column = _outside(summary.static, limits["static"]), 0
    for index, feature in enumerate(scaling.static):
        part = distance[:, column : column + feature.width]
        column += feature.width
        if feature.scale:
            result[f"{feature.name} is missing, as it almost never was in training"] = part[:, 1] / TINY
            strain = part[:, 0] * (summary.static[:, column - 1] == 0) / LEEWAY
        else:
            strain = (part.any(1) | summary.unseen[:, index]) / TINY
        result[f"{feature.name} is unlike that of the training subjects"] = strain

    earlier = above(summary.exposure[..., TOTALS:], FAR * limits["most"][:, TOTALS:] + TRACE).max(2)
    for drug, name in enumerate(drugs.names):
        result[f"the recent doses of {name} are unlike those in training"] = earlier[:, drug]
    length, silence = above(np.stack([summary.elapsed, summary.silence]), FAR * limits["longest"][:, None]) ** 2
    result["the record is far longer than those in training"] = length
    result["the last measurement is far older than any in training"] = silence
    return result
