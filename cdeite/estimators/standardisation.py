"""A cohort's mean course under each plan: doubly robust where its follow-up allows, and otherwise the model's mean."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Int

from cdeite.estimators.fitted import Fitted
from cdeite.estimators.model_averages import Averages, by_person, of_answer
from cdeite.strategies.doubly_robust import DoublyRobust, can_correct
from cdeite.strategies.doubly_robust.curves import Curves
from cdeite.strategies.doubly_robust.follow_up import snapped
from irregular_data.decision import Decision, Plans
from irregular_data.endings import DEATH
from irregular_data.policy import split
from solvers.threads import one_thread_each

NO_CARE = "too little follow-up supports this, and the model cannot simulate it. Fit with usual_care=True"

Times = Float[np.ndarray, " after"]


def standardise(fitted: Fitted, decision: Decision, after: Times, plans: Mapping[str, Plans], paired: bool) -> Averages:
    """If `paired`, the plans get the same method and the same subjects, so that they can be compared."""
    curves, kept = _follow_up(fitted, decision, after.max(), plans, paired)
    # Where each plan's correction ends. That time is answered too, since the model carries on from it.
    ends = snapped(np.array([curve.times[-1] if curve else 0.0 for curve in curves]), np.union1d(after, 0))
    ends = ends.clip(max=min(ends.min() if paired else np.inf, after.max()))
    times = np.union1d(after, ends[ends > 0])
    result = _corrected(fitted, decision, curves, kept, times)
    is_missing = (result.method == "") | (times > ends[:, None])[..., None]
    is_missing = (is_missing | (is_missing.any(0) & paired)) & np.isin(times, after)[:, None]
    if fitted.ensemble.care is None and ends.any():  # What could be answered is worth more than an error.
        lacks = np.array([any(one.usual for one in split(decision, plan, 0)[1]) for plan in plans.values()])
        blank = is_missing & (lacks | (lacks.any() & paired))[:, None, None]
        result.mean[blank], result.method[blank], result.reason[blank], is_missing[blank] = np.nan, "", NO_CARE, False
    if len(wanted := np.flatnonzero(is_missing.any((1, 2)))):
        asked = np.flatnonzero(is_missing.any((0, 2)) | np.isin(times, ends[wanted]))
        answer = fitted.respond(decision, times[asked], dict([*plans.items()][index] for index in wanted))
        modelled, (plan, time) = of_answer(answer, paired), np.ix_(wanted, asked)
        result = result._replace(draws=np.zeros((len(modelled.draws), *is_missing.shape)))
        for place, index in enumerate(wanted.tolist()):
            if ends[index] and fitted.events:
                start, end = (int(own.searchsorted(ends[index])) for own in (times[asked], times))
                _carry_on(modelled, (place, start), result, (index, end), slice(fitted.ensemble.layout.outcomes, None))
        for part, other in zip(result, modelled, strict=True):
            part[..., plan, time, :] = np.where(is_missing[plan, time], other, part[..., plan, time, :])
    return Averages(*(part[..., times.searchsorted(after), :] for part in result))


def _follow_up(
    fitted: Fitted, decision: Decision, until: float, plans: Mapping[str, Plans], paired: bool
) -> tuple[list[Curves | None], Int[np.ndarray, " kept"]]:
    """Each plan's doubly robust curves, as far as they go, and the subjects that they rest on."""
    ensemble, cohort = fitted.ensemble, decision.cohort
    kept = np.flatnonzero(~decision.ended_in([DEATH, *fitted.events]).any(1) & (cohort.ends >= decision.at))
    if not ensemble.chart or fitted.strategy.couples or not can_correct(followed := decision.take(kept), fitted.events):
        return [None] * len(plans), kept
    columns = fitted.relevance.columns if fitted.relevance else list(range(ensemble.layout.readings))
    estimator = DoublyRobust(ensemble, followed, fitted.horizon_in(cohort.time_unit), columns)
    found = [estimator.follow(plan, until) for plan in plans.values()]
    with one_thread_each():
        curves = [estimator.curves(*one) if one and (all(found) or not paired) else None for one in found]
    return [curve if curve and len(curve.times) > 1 else None for curve in curves], kept


def _corrected(
    fitted: Fitted, decision: Decision, curves: list[Curves | None], kept: Int[np.ndarray, " kept"], times: Times
) -> Averages:
    shape = (len(curves), len(times), fitted.ensemble.layout.outcomes + len(fitted.events) + 2)
    (mean, floor, share), (method, reason) = np.zeros((3, *shape)), np.full((2, *shape), "", object)
    influence = np.zeros((len(decision), *shape))
    for place, curve in enumerate(curves):
        if curve:
            _, mean[place], influence[kept, place], floor[place], method[place] = curve.at(times)
    persons = by_person(influence, decision.cohort.persons)
    return Averages(mean, persons, np.zeros((0, *shape)), floor, method, np.full(shape, len(kept)), share, reason)


def _carry_on(
    modelled: Averages, start: tuple[int, int], corrected: Averages, end: tuple[int, int], risks: slice
) -> None:
    """Make the model's risks go on from where a corrected curve ends, for those who are still event-free there."""
    survival = max(modelled.mean[*start, -2], 1e-9)
    ratio, gain = corrected.mean[*end, -2] / survival, modelled.mean[start[0], :, risks] - modelled.mean[*start, risks]
    for rows, known in ((modelled.persons, corrected.persons), (modelled.draws, corrected.draws)):  # The delta method.
        own, anchor = rows[:, start[0], :, risks], known[:, *end, None, risks]
        there = own[:, start[1], None]
        own[:] = anchor + ratio * (own - there) + gain * (anchor - ratio * there)[..., -2:-1] / survival
    modelled.mean[start[0], :, risks] = corrected.mean[*end, risks] + ratio * gain
    modelled.floor[start[0], :, risks] = corrected.floor[*end, risks]
