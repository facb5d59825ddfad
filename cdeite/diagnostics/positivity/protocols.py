"""Treatments that all but a handful of persons got on one schedule, so that the data show no alternative."""

import numpy as np
from jaxtyping import Bool, Float

from cdeite.diagnostics.positivity.exposure import TOTALS, Drugs, Exposure
from cdeite.diagnostics.positivity.limits import TINY, Arrays, Ratios
from irregular_data.cohort import Cohort
from irregular_data.decision import Treatments
from irregular_data.privacy import HANDFUL

Schedule = Float[np.ndarray, "3 rows"]  # Horizons since the record began, variables and values.


def learn(cohort: Cohort, drugs: Drugs, horizon: float, began: np.ndarray, ends: np.ndarray) -> Arrays:
    owner, time, exposure = drugs.trace(cohort, horizon, ends)
    elapsed, lengths = (time - began[owner]) / horizon, (ends - began) / horizon
    fixed, parts = np.zeros(len(drugs.names), bool), [np.empty((3, 0))]
    # If fewer than a handful depart from a schedule, then one of any handful follows it.
    persons, ranked = cohort.persons, np.argsort(-lengths, kind="stable")
    longest = ranked[np.sort(np.unique(persons[ranked], return_index=True)[1])][:HANDFUL]
    for subject in longest if persons.max() + 1 >= 2 * HANDFUL else ():
        record = cohort.take(np.array([subject]))
        schedule = np.stack([(record.time - began[subject]) / horizon, record.variable, record.value])
        schedule = schedule[:, record.is_treatment & (schedule[0] <= lengths[longest[-1]])]
        departs = _departs(schedule, drugs, exposure, elapsed) & (elapsed <= lengths[longest[-1]])[:, None]
        for variable in np.unique(schedule[1]):
            own = drugs.variables == variable
            if not fixed[own].any() and len(np.unique(persons[owner[departs[:, own].any(1)]])) < HANDFUL:
                fixed[own] = True
                rows = schedule[:, schedule[1] == variable]
                # When a running rate was charted again is the subject's own detail.
                parts.append(rows[:, np.diff(rows[2], prepend=np.nan) != 0] if drugs.holds[own].any() else rows)
    schedule = np.concatenate(parts, 1)
    return {"fixed": fixed, "schedule": schedule[:, schedule[0].argsort(kind="stable")]}


def ratios(limits: Arrays, drugs: Drugs, exposure: Exposure, elapsed: Float[np.ndarray, " queries"]) -> Ratios:
    if not limits["fixed"].any():
        return {}
    departs = _departs(limits["schedule"], drugs, exposure, elapsed)
    reason = "{} almost never varied in training, and this departs from what the others got"
    return {reason.format(drugs.names[drug]): departs[:, drug] / TINY for drug in np.flatnonzero(limits["fixed"])}


def _departs(
    schedule: Schedule, drugs: Drugs, exposure: Exposure, elapsed: Float[np.ndarray, " queries"]
) -> Bool[np.ndarray, "queries drugs"]:
    rows = Treatments(np.array([0, schedule.shape[1]]), schedule[0], schedule[1], schedule[2], np.array([np.inf]))
    order, departs = elapsed.argsort(), np.ones(exposure.shape[:2], bool)
    for nudge in (-1e-6, 1e-6):  # Round-off may put an instant on either side of a dose.
        usual = drugs.expose(rows, 1.0, np.zeros(len(order), np.int64), elapsed[order] + nudge)
        departs[order] &= (np.abs(exposure[order] - usual)[..., TOTALS:] > 0.01).any(2)
    return departs
