"""A cohort's mean course under each plan: doubly robust where its follow-up allows, and otherwise the model's mean."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from cdeite.estimators.fitted import Fitted
from cdeite.estimators.results import Answer, weakest
from cdeite.strategies.doubly_robust import DoublyRobust, can_correct
from cdeite.strategies.incidence import Survival
from irregular_data.decision import Decision, Plans
from irregular_data.endings import DEATH
from irregular_data.policy import split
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
    corrected = _corrected(fitted, decision, after, plans, paired)
    is_missing, names = corrected.method == "", np.array(list(plans), object)
    is_missing |= is_missing.any(0) & paired
    is_wanted = is_missing.any((1, 2))
    if fitted.ensemble.care is None and not is_missing.all():  # What could be answered is worth more than an error.
        lacks = np.array([any(one.usual for one in split(decision, plan, 0)[1]) for plan in plans.values()])
        lacks |= lacks.any() & paired
        blank, is_wanted = is_missing & lacks[:, None, None], is_wanted & ~lacks
        corrected.mean[blank], corrected.method[blank], corrected.reason[blank] = np.nan, "", NO_CARE
    if not is_wanted.any():
        return corrected
    times = is_missing[is_wanted].any((0, 2))
    answer = fitted.respond(decision, after[times], {name: plans[name] for name in names[is_wanted]})
    modelled, (plan, time) = of_answer(answer, paired), np.ix_(is_wanted, times)
    corrected = corrected._replace(draws=np.zeros((len(modelled.draws), *is_missing.shape)))
    for part, own in zip(corrected, modelled, strict=True):
        part[..., plan, time, :] = np.where(is_missing[plan, time], own, part[..., plan, time, :])
    return corrected


def _corrected(
    fitted: Fitted, decision: Decision, after: Float[np.ndarray, " after"], plans: Mapping[str, Plans], paired: bool
) -> Averages:
    ensemble, cohort = fitted.ensemble, decision.cohort
    shape = (len(plans), len(after), ensemble.layout.outcomes + len(fitted.events) + 2)
    mean, floor, share, method = *np.zeros((3, *shape)), np.full(shape, "", object)
    influence = np.zeros((len(decision), *shape))
    kept = np.flatnonzero(~decision.ended_in([DEATH, *fitted.events]).any(1) & (cohort.ends >= decision.at))
    if ensemble.chart and not fitted.strategy.couples and can_correct(followed := decision.take(kept), fitted.events):
        columns = fitted.relevance.columns if fitted.relevance else list(range(ensemble.layout.readings))
        estimator = DoublyRobust(ensemble, followed, fitted.horizon_in(cohort.time_unit), columns)
        found = [estimator.follow(plan, after.max()) for plan in plans.values()]
        for place, one in enumerate(found):
            if one and (all(found) or not paired):
                with one_thread_each():
                    _, mean[place], influence[kept, place], floor[place], method[place] = estimator.curves(*one).at(
                        after
                    )
    persons, reason = _by_person(influence, cohort.persons), np.full(shape, "", object)
    return Averages(mean, persons, np.zeros((0, *shape)), floor, method, np.full(shape, len(kept)), share, reason)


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
    count = np.where(counted.any(0), counted.sum(0), np.nan)
    mean, draws = np.where(counted, values, 0).sum(0) / count, np.where(counted, deviations, 0).sum(1) / count
    persons = _by_person(np.where(counted, values - mean, 0) / count, answer.decision.cohort.persons)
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
