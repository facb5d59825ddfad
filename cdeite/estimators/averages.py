"""An effect averaged over the subjects at risk."""

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Int

from cdeite.estimators.results import Answer
from irregular_data.errors import DataError

FLAGGED_SHARE = 0.2  # An average is flagged if more than this share of its subjects are.

Mask = Bool[np.ndarray, "subjects after outcomes"]
Average = Float[np.ndarray, "after outcomes"]


def average_effect(answer: Answer, level: float) -> xr.Dataset:
    """Flagged effects count only where the average is itself flagged, so a charting error cannot move it unseen."""
    if answer.after.ndim > 1:
        raise DataError("An average needs the same times for every subject. Give `after` as a list.")
    (effects, deviations), (_, reason) = answer.contrast, answer.weaker
    at_risk = np.broadcast_to(~answer.void[..., None], effects.shape)
    is_flagged = at_risk & (reason != "")
    share = is_flagged.sum(0) / np.maximum(at_risk.sum(0), 1)
    flagged = (share > FLAGGED_SHARE) | ~at_risk.any(0)
    counted = at_risk & np.isfinite(effects) & (flagged | ~is_flagged)

    mean = _mean(effects, counted)
    # The model's errors are shared between subjects, so they are averaged before they are squared.
    sampling = _sampling_variance(effects - mean, counted, answer.decision.cohort.persons)
    reach = answer.reach(_mean(deviations, counted, 1), level, sampling)
    values = {"mean": mean, **answer.around_effect(mean, reach), "subjects": counted.sum(0)}
    flags = {"flagged_share": share, "flagged": flagged, "reason": _commonest(reason, at_risk, flagged)}
    result = answer.dataset(values | flags, ("after", "outcome"), level)
    return result.assign(event_free=("after", _mean(answer.survival_gain, counted.all(2)))) if answer.events else result


def _mean(values: np.ndarray, counted: np.ndarray, axis: int = 0) -> np.ndarray:
    """Over the subjects that count, and NaN if none does."""
    return np.where(counted, values, 0).sum(axis) / np.where(counted.any(0), counted.sum(0), np.nan)


def _sampling_variance(residuals: np.ndarray, counted: Mask, persons: Int[np.ndarray, " subjects"]) -> Average:
    """Clustered on persons."""
    totals, present = np.zeros((2, persons.max() + 1, *counted.shape[1:]))
    np.add.at(totals, persons, np.where(counted, residuals, 0) / np.maximum(counted.sum(0), 1))
    np.maximum.at(present, persons, counted)
    return np.asarray(np.square(totals).sum(0) * present.sum(0) / np.maximum(present.sum(0) - 1, 1))


def _commonest(reason: np.ndarray, at_risk: Mask, flagged: Bool[np.ndarray, "after outcomes"]) -> np.ndarray:
    """Each flagged average's reason: the commonest among those at risk, or among everyone if nobody is."""
    reasons = np.full(flagged.shape, "", object)
    for place in zip(*flagged.nonzero(), strict=True):
        among = reason[:, *place][at_risk[:, *place] | ~at_risk[:, *place].any()]
        texts, counts = np.unique(among[among != ""], return_counts=True)
        reasons[place] = f"for {counts.max()} of {len(among)} subjects, {texts[counts.argmax()]}"
    return reasons
