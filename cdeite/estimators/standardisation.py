"""A cohort's mean course under each plan: doubly robust where its follow-up allows, and otherwise the model's mean."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from cdeite.estimators.fitted import Fitted
from cdeite.estimators.results import Answer, weakest
from cdeite.strategies.doubly_robust import DoublyRobust, can_correct
from cdeite.strategies.doubly_robust.curves import Curves
from cdeite.strategies.doubly_robust.follow_up import snapped
from cdeite.strategies.incidence import Survival
from irregular_data.decision import Decision, Plans
from irregular_data.endings import DEATH
from irregular_data.policy import reached, split
from solvers.threads import one_thread_each

FLAGGED_SHARE = 0.2  # An average is flagged if more than this share of its subjects are.
MODEL = "model, bootstrapped"
NO_CARE = "too little follow-up supports this, and the model cannot simulate it. Fit with usual_care=True"

Cells = Float[np.ndarray, "plans after columns"]
Texts = Shaped[np.ndarray, "plans after columns"]


class Averages(NamedTuple):
    """Columns are the outcomes, each event's incidence, the chance of no event, and the time with none."""

    mean: Cells
    # The squares of these two add up to the variance, and two plans' rows subtract to those of their difference.
    persons: Float[np.ndarray, "persons plans after columns"]
    draws: Float[np.ndarray, "draws plans after columns"]
    floor: Cells  # The least variance. What it adds is not shared by two different plans.
    method: Texts
    subjects: Int[np.ndarray, "plans after columns"]
    flagged_share: Cells
    reason: Texts


def standardise(
    fitted: Fitted, decision: Decision, after: Float[np.ndarray, " after"], plans: Mapping[str, Plans], paired: bool
) -> Averages:
    """If `paired`, the plans get the same method and the same subjects, so that they can be compared."""
    curves, kept = _follow_up(fitted, decision, after.max(), plans, paired)
    ends = np.array(
        [snapped(curve.times[-1:], np.union1d(after, 0))[0] if curve else 0.0 for curve in curves]
    )  # Of the corrections.
    ends = ends.clip(max=min(ends.min() if paired else np.inf, after.max()))
    times = np.union1d(after, ends[ends > 0])
    result = _corrected(fitted, decision, curves, kept, times)
    is_missing = (result.method == "") | ~reached(times, ends[:, None])[..., None]
    is_missing |= is_missing.any(0) & paired
    is_missing &= np.isin(times, after)[:, None]
    is_wanted, names = is_missing.any((1, 2)), np.array(list(plans), object)
    if fitted.ensemble.care is None and ends.any():  # What could be answered is worth more than an error.
        lacks = np.array([any(one.usual for one in split(decision, plan, 0)[1]) for plan in plans.values()])
        lacks |= lacks.any() & paired
        blank, is_wanted = is_missing & lacks[:, None, None], is_wanted & ~lacks
        result.mean[blank], result.method[blank], result.reason[blank] = np.nan, "", NO_CARE
    if is_wanted.any():
        asked = is_missing[is_wanted].any((0, 2)) | np.isin(times, ends[is_wanted & (ends > 0)])
        answer = fitted.respond(decision, times[asked], {name: plans[name] for name in names[is_wanted]})
        modelled, (plan, time) = of_answer(answer, paired), np.ix_(is_wanted, asked)
        result = result._replace(draws=np.zeros((len(modelled.draws), *is_missing.shape)))
        for place, index in enumerate(np.flatnonzero(is_wanted)):
            if ends[index] and fitted.events:
                own, other = (index, times.searchsorted(ends[index])), (place, times[asked].searchsorted(ends[index]))
                _carry_on(modelled, other, result, own, slice(fitted.ensemble.layout.outcomes, None))
        for part, other_part in zip(result, modelled, strict=True):
            part[..., plan, time, :] = np.where(is_missing[plan, time], other_part, part[..., plan, time, :])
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
    fitted: Fitted,
    decision: Decision,
    curves: list[Curves | None],
    kept: Int[np.ndarray, " kept"],
    times: Float[np.ndarray, " after"],
) -> Averages:
    shape = (len(curves), len(times), fitted.ensemble.layout.outcomes + len(fitted.events) + 2)
    (mean, floor, share), (method, reason) = np.zeros((3, *shape)), np.full((2, *shape), "", object)
    influence = np.zeros((len(decision), *shape))
    for place, curve in enumerate(curves):
        if curve:
            _, mean[place], influence[kept, place], floor[place], method[place] = curve.at(times)
    persons = _by_person(influence, decision.cohort.persons)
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


def of_answer(answer: Answer, paired: bool) -> Averages:
    """The model's errors are shared between subjects, so each draw is averaged before it is squared.

    Flagged outcomes count only where the average is itself flagged, so that a charting error cannot move it unseen.
    A risk is bounded, and the flagged are often the sickest, so there everyone counts.
    """
    values, deviations, reason = _columns(answer)
    if paired:
        reason = weakest(1.0 * (reason == ""), reason, axis=1)[1][:, None].repeat(len(answer.plans), 1)
    at_risk = np.broadcast_to(~answer.void[:, None, :, None], values.shape)
    is_flagged, is_risk = at_risk & (reason != ""), np.arange(values.shape[3]) >= answer.ensemble.layout.outcomes
    share = is_flagged.sum(0) / np.maximum(at_risk.sum(0), 1)
    flagged = (share > FLAGGED_SHARE) | ~at_risk.any(0)
    is_finite = np.isfinite(values).all(1, keepdims=True) if paired else np.isfinite(values)
    counted = at_risk & is_finite & (flagged | ~is_flagged | is_risk)
    # A mean outcome is among the event-free, so a subject counts by its chance of being one of them.
    weights = np.where(counted, values[..., -2:-1] ** ~is_risk if answer.events else 1.0, 0)
    weights = np.nan_to_num(weights) / np.where(counted.any(0), np.nansum(weights, 0) + 1e-300, np.nan)
    values, deviations = np.where(counted, values, 0), np.where(counted, deviations, 0)
    mean, draws = (weights * values).sum(0), (weights * deviations).sum(1)
    persons = _by_person(weights * (values - mean), answer.decision.cohort.persons)
    method, reason = np.full(mean.shape, MODEL, object), _commonest(reason, at_risk, flagged)
    return Averages(mean, persons, draws, np.zeros(mean.shape), method, counted.sum(0), share, reason)


def _columns(answer: Answer) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each subject's values, their posterior draws, and the reasons for their flags."""
    outcomes, shape = answer.ensemble.layout.outcomes, answer.forecast.mean.shape[:3]
    risks = np.zeros((1, *shape, 2))
    if answer.events:
        parts = [answer.extras[name].reshape(*answer.extras[name].shape[:4], -1) for name in Survival._fields]
        risks = np.moveaxis(np.concatenate(parts, 4), 3, 0)
    values, own = answer.mean if outcomes else np.zeros((*shape, 0)), answer.forecast.deviations[..., :outcomes]
    deviations = np.zeros((max(len(own), len(risks) - 1), *shape, outcomes + risks.shape[4]))
    deviations[: len(own), ..., :outcomes], deviations[: len(risks) - 1, ..., outcomes:] = own, risks[1:]
    reasons = [
        answer.flags[1][..., :outcomes],
        weakest(*answer.of_events.flags, -1)[1][..., None].repeat(risks.shape[4], 3),
    ]
    return np.concatenate([values, risks[0]], 3), deviations, np.concatenate(reasons, 3)


def _by_person(parts: Float[np.ndarray, " subjects *cells"], persons: Int[np.ndarray, " subjects"]) -> np.ndarray:
    """Each person's total, widened for the mean that they were centred on."""
    found, person = np.unique(persons, return_inverse=True)
    totals = np.zeros((len(found), *parts.shape[1:]))
    np.add.at(totals, person, parts)
    count = (totals != 0).sum(0)
    return np.asarray(totals * np.sqrt(count / np.maximum(count - 1, 1)))


def _commonest(reason: np.ndarray, at_risk: np.ndarray, flagged: Bool[np.ndarray, "plans after columns"]) -> Texts:
    """Each flagged average's reason: the commonest among those at risk, or among everyone if nobody is."""
    reasons = np.full(flagged.shape, "", object)
    for place in zip(*flagged.nonzero(), strict=True):
        among = reason[:, *place][at_risk[:, *place] | ~at_risk[:, *place].any()]
        texts, counts = np.unique(among[among != ""], return_counts=True)
        reasons[place] = f"for {counts.max()} of {len(among)} subjects, {texts[counts.argmax()]}"
    return reasons
