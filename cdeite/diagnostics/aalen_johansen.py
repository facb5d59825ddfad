"""The cumulative incidence that a cohort really had, with no model."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from irregular_data.decision import Decision
from irregular_data.endings import endings


def aalen_johansen(
    decision: Decision, events: Sequence[str], after: Float[np.ndarray, " after"]
) -> Float[np.ndarray, "after events"]:
    """From each subject's decision, allowing for late entry. NaN past the end of everyone's follow-up."""
    cohort = decision.cohort
    entry = cohort.entries
    entry, stop = (np.nan_to_num(time - decision.at).round(9) for time in (entry, cohort.ends))
    kept = stop > entry.clip(min=0)
    entry, stop, event = entry[kept], stop[kept], endings(cohort, events)[kept]
    times, place = np.unique(stop, return_inverse=True)
    counts = np.zeros((len(times), len(events) + 1))
    np.add.at(counts, (place, event), 1)
    at_risk = np.sort(entry).searchsorted(times) - np.sort(stop).searchsorted(times)
    hazards = counts[:, :-1] / at_risk[:, None]
    free = np.cumprod(np.append(1, 1 - hazards.sum(1)))
    curve = np.cumsum(np.pad(free[:-1, None] * hazards, ((1, 0), (0, 0))), 0)
    is_known = (after <= times.max(initial=0)) | (free[-1] == 0)
    return np.where(is_known[:, None], curve[times.searchsorted(after + 1e-9)], np.nan)
