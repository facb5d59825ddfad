"""When each event may really have happened, given how such events were recorded.

An event that is written down at the next whole period, or found at a visit, is interval-censored. Taken at its
recorded time, it would teach a hazard to spike at that phase of the visits.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.stats import binom

from irregular_data.cohort import Cohort

Times = Float[np.ndarray, " subjects"]
Subjects = Bool[np.ndarray, " subjects"]

LEAST_HEAP = 3  # Stops at one time that make it a time of recording.
DIGITS = 7  # Stops that agree this far, as a share of the longest follow-up, are at one time.


class Intervals(NamedTuple):
    """How long before its recorded stop each subject's event happened, at most and at least. Both are 0 if exact."""

    most: Times
    least: Times


def event_intervals(cohort: Cohort, happened: Bool[np.ndarray, "subjects events"]) -> Intervals:
    """Each kind of event is judged apart, since deaths may be exact where relapses are found at visits."""
    assert cohort.followed is not None
    stop, visits = cohort.ends, cohort.where(~cohort.is_treatment)
    at_risk, owner = stop - cohort.followed["start"].to_numpy(), visits.owner
    gaps = np.diff(visits.time)[np.diff(owner) == 0]
    gaps = gaps[gaps > 0]
    long_gap = 1.25 * np.quantile(gaps, 0.95) if len(gaps) else 0.0

    unseen, at_visit = at_risk.copy(), np.zeros(len(cohort), bool)
    earlier = visits.time < stop[owner]
    np.minimum.at(unseen, owner[earlier], (stop[owner] - visits.time)[earlier])
    at_visit[owner[~earlier]] = True

    most = np.zeros(len(cohort))
    for own in (happened & (at_risk > 0)[:, None]).T:
        width = _since_last_heap(stop, at_risk, own)
        if _follow_whole_gaps(unseen[own & (unseen <= long_gap)], gaps):
            width = np.where(unseen <= long_gap, unseen, np.where(width > 0, width, long_gap))
        if 2 * (at_visit & own).sum() > own.sum():
            width = np.where(at_visit, unseen, width)
        most[own] = np.minimum(width, unseen)[own]
    # Where visits go on for as long as follow-up does, the event came before the first one that was missed.
    missed = (most == unseen) & ~at_visit & (2 * gaps.sum() > at_risk.sum())
    return Intervals(most, np.where(missed, most - long_gap, 0).clip(min=0))


def expected_share(cumulative_hazard: np.ndarray) -> np.ndarray:
    """The share of an interval that is expected to pass before an event, given that one happens in it."""
    hazard = cumulative_hazard.clip(1e-4, 500)
    return 1 / hazard - 1 / np.expm1(hazard)


def _since_last_heap(stop: Times, at_risk: Times, own: Subjects) -> Times:
    """If most of these events share their times, by the calendar or from entry, the time back to the previous one."""
    width, heaped = np.zeros(len(stop)), own.sum() / 2
    for time in (at_risk, stop - stop.min()):
        ticks = (time / (at_risk.max() or 1)).round(DIGITS)
        values, place, counts = np.unique(ticks, return_inverse=True, return_counts=True)
        on_heap, shared = counts[place] >= LEAST_HEAP, np.append(-np.inf, values[counts > 1])
        if (on_heap & own).sum() > heaped:
            previous = shared[shared.searchsorted(ticks) - 1]
            width, heaped = np.where(on_heap, (ticks - previous) * at_risk.max(), 0), (on_heap & own).sum()
    return width


def _follow_whole_gaps(unseen: Float[np.ndarray, " events"], gaps: Float[np.ndarray, " gaps"]) -> bool:
    """Whether far too few events come soon after a visit for their times to be exact."""
    if not len(gaps):
        return False
    soon = np.median(gaps) / 2
    expected, count = np.minimum(gaps, soon).sum() / gaps.sum(), (unseen < soon).sum()
    return bool(count < expected * len(unseen) / 2 and binom.cdf(count, len(unseen), expected) < 0.01)
