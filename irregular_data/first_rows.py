"""Where a format has no static features of its own, a column is static only until some later row changes it.

A model must see a first row's values as it did in training, or those later rows would move its forecasts.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Bool

from irregular_data.cohort import Cohort
from irregular_data.errors import DataError
from irregular_data.ragged import offsets_of
from irregular_data.variables import Variable

RULE = "static from first rows"  # Among a cohort's rules.


def as_in_training(cohort: Cohort, static: Collection[str], timed: Collection[str]) -> Cohort:
    """The cohort with these names static, and these timed, if its reader chose between the two."""
    if not cohort.rules.get(RULE):
        return cohort
    for name in [name for name in cohort.names("covariate") if name in static and name not in timed]:
        cohort = _to_static(cohort, name)
    for name in [name for name in cohort.static if name in timed and name not in static]:
        cohort = _to_timed(cohort, str(name))
    return cohort


def _opening(cohort: Cohort) -> Bool[np.ndarray, " events"]:
    """Which events are covariates that come before anything else in their record."""
    covariate = np.array([variable.role == "covariate" for variable in cohort.variables])[cohort.variable]
    other = ~covariate | (cohort.time > cohort.time[cohort.offsets[cohort.owner]])
    return offsets_of(other)[1:] == offsets_of(other)[cohort.offsets[cohort.owner]]


def _to_static(cohort: Cohort, name: str) -> Cohort:
    index = [variable.name for variable in cohort.variables].index(name)
    first, value = _opening(cohort) & (cohort.variable == index), np.full(len(cohort), np.nan)
    for row in np.flatnonzero(first & (cohort.sides != 0))[:1]:
        raise DataError(
            f"Subject {cohort.subjects[cohort.owner[row]]}: {name!r} is censored, but was a static feature in "
            "training. Say how to read its bound with censored='limit', 'half' or 'omit'."
        )
    value[cohort.owner[first]] = cohort.value[first]
    categories = list(cohort.variables[index].categories)
    column = pd.Categorical.from_codes(np.nan_to_num(value, nan=-1).astype(int), categories) if categories else value
    return replace(cohort.where(cohort.variable != index), static=cohort.static.assign(**{name: column}))


def _to_timed(cohort: Cohort, name: str) -> Cohort:
    column = cohort.static[name]
    categories = tuple(column.cat.categories) if isinstance(column.dtype, pd.CategoricalDtype) else ()
    added = Variable(name, "covariate", "category" if categories else "auto", categories)
    index = len(cohort.names("outcome")) + sum(other < name for other in cohort.names("covariate"))
    known = column.notna().to_numpy() & (cohort.counts > 0)
    # Each goes among its record's opening covariates, in the order of the variables.
    before = np.bincount(cohort.owner[_opening(cohort) & (cohort.variable < index)], minlength=len(cohort))
    first = cohort.offsets[:-1][known]
    place, time = first + before[known], cohort.time[first]
    return replace(
        cohort,
        variables=(*cohort.variables[:index], added, *cohort.variables[index:]),
        offsets=offsets_of(cohort.counts + known),
        time=np.insert(cohort.time, place, time),
        variable=np.insert(cohort.variable + (cohort.variable >= index), place, index),
        value=np.insert(cohort.value, place, (column.cat.codes if categories else column).to_numpy()[known]),
        censored=None if cohort.censored is None else np.insert(cohort.censored, place, 0),
        static=cohort.static.drop(columns=name),
    )
