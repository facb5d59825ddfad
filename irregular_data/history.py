"""When each subject is asked about, and which of its events were known by then."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from irregular_data.cohort_data import CohortData, Data, locate
from irregular_data.conditions import known_features, known_values, parse, require_readable
from irregular_data.errors import DataError
from irregular_data.last_values import last_values


def decision_times(cohort: Data, at: Any) -> tuple[Data, Float[np.ndarray, " asked"]]:
    """The subjects that `at` asks about, and their times.

    It is one time for all, a mapping from subject to time, or a condition that each subject may come to meet.
    """
    if isinstance(at, str) and set(at) & set("<>="):
        return first_meeting(cohort, at)
    if not isinstance(at, Mapping | pd.Series):
        return cohort, cohort.clock.decision(at, cohort.starts)
    at = dict(at.items())
    positions = locate(cohort, list(at), "at")
    asked = zip(at.items(), cohort.starts[positions, None], strict=True)
    times = np.ravel([cohort.clock.decision(time, start, f"at[{subject!r}]") for (subject, time), start in asked])
    order = positions.argsort()
    return cohort.take(positions[order]), times[order]


def first_meeting(cohort: Data, text: str) -> tuple[Data, Float[np.ndarray, " met"]]:
    """Those who ever meet the condition under follow-up, and the first time that they were known to.

    It reads what a plan would there: that instant's measurements, and the treatments from before it.
    """
    require_readable(condition := parse(text), cohort.variables, cohort.static)
    read = [index for index, one in enumerate(cohort.variables) if one.name in condition.names]
    variables, rows = tuple(cohort.variables[index] for index in read), cohort.where(np.isin(cohort.variable, read))
    when, owner = rows.time if rows.reported is None else rows.reported, rows.owner
    # A dose is known only once it is given, so it can make a subject eligible at the next measurement.
    shown = np.where(rows.is_treatment, np.nextafter(when, np.inf), when)
    order = np.lexsort((shown, owner))
    order = order[_is_newest(rows, order)]
    counts, variable = np.bincount(owner[order], minlength=len(rows)), np.searchsorted(read, rows.variable[order])
    rows = replace(rows.with_events(order, counts), time=shown[order], variable=variable, variables=variables)

    visits, entry = cohort.where(~cohort.is_treatment), cohort.entries
    lane = np.append(np.arange(len(cohort)), visits.owner)
    time = np.append(entry, visits.time if visits.reported is None else visits.reported)
    order = np.lexsort((time, lane))
    lane, time = lane[order], time[order]
    known = {name: column[lane] for name, column in known_features(cohort.static).items() if name in condition.names}
    known |= known_values(variables, last_values(rows.past_limits(), lane, time).value)
    meets = condition.holds(known) & (entry[lane] <= time) & (time <= cohort.ends[lane])
    subjects, first = np.unique(lane[meets], return_index=True)
    if not len(subjects):
        raise DataError(f"No subject ever meets at={text!r} under follow-up. Check its limits and their units.")
    return cohort.take(subjects), time[meets][first]


def _is_newest(rows: CohortData, order: Int[np.ndarray, " events"]) -> Bool[np.ndarray, " events"]:
    """A result that arrives after a later one of its variable never becomes the last value."""
    time = pd.Series(rows.time[order])
    return np.asarray(time == time.groupby([rows.owner[order], rows.variable[order]]).cummax())


def known_by(
    cohort: CohortData, times: Float[np.ndarray, " subjects"], whole: bool = False
) -> Bool[np.ndarray, " events"]:
    """Which events were known by each subject's time.

    A treatment at that very time is for the plan to decide, so it ends the history, unless that is to be `whole`.
    """
    owner = cohort.owner
    at = times[owner]
    known = (cohort.time if cohort.reported is None else cohort.reported) <= at
    planned = np.flatnonzero(cohort.is_treatment & (cohort.time == at) & (not whole))
    end = cohort.offsets[1:].copy()
    np.minimum.at(end, owner[planned], planned)
    return known & (np.arange(len(at)) < end[owner])
