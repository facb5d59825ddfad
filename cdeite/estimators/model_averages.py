"""The mean of a model's forecasts over the subjects at risk."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from cdeite.estimators.results import Answer, weakest
from cdeite.strategies.incidence import Survival

FLAGGED_SHARE = 0.2  # An average is flagged if more than this share of its subjects are.
MODEL = "model, bootstrapped"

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
    persons = by_person(weights * (values - mean), answer.decision.cohort.persons)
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
    of_risks = weakest(*answer.of_events.flags, -1)[1][..., None]  # Events rest on every outcome's course.
    reasons = [answer.flags[1][..., :outcomes], of_risks.repeat(risks.shape[4], 3)]
    return np.concatenate([values, risks[0]], 3), deviations, np.concatenate(reasons, 3)


def by_person(parts: Float[np.ndarray, " subjects *cells"], persons: Int[np.ndarray, " subjects"]) -> np.ndarray:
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
