"""Cumulative incidence, event-free survival and restricted mean time as labelled datasets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from cdeite.diagnostics.calibration import gaussian_width
from cdeite.diagnostics.positivity import grid
from cdeite.estimators.fitted import Fitted
from cdeite.estimators.results import DIMENSIONS, around_chance, require_level, weakest
from irregular_data.cohort import Cohort
from irregular_data.decision import Plans
from irregular_data.errors import DataError

PLACES: dict[str, slice | int] = {"incidence": slice(-2), "event_free": -2, "event_free_time": -1}  # In a fate.


def survival(
    fitted: Fitted,
    cohort: Cohort,
    at: Any,
    after: Any,
    plans: Mapping[str, Plans],
    level: float,
    contrast: bool = False,
) -> xr.Dataset:
    """With `contrast`, the first plan minus the second."""
    require_level(level)
    if not fitted.events:
        raise DataError(
            "This model knows no events. Give the reader a follow_up table with a `reason` column, and fit GCDE "
            "with the reasons that are events, as in events=['death']."
        )
    answer = fitted.answer(cohort, at, after, plans)
    # Events come between visits too, so the visits' grid does not limit them.
    answer = replace(answer, scores={reason: score for reason, score in answer.scores.items() if reason != grid.REASON})
    fate, dimensions = answer.extras["fate"], ("subject", "after") if contrast else DIMENSIONS[:3]
    # Events rest on every outcome's course, so a doubt about any of them counts.
    support, reason = weakest(*(answer.weaker if contrast else answer.flags), axis=-1)
    if contrast:
        fate = fate[:, 0] - fate[:, 1]
    mean = fate[..., 0, :]
    reach = gaussian_width(level) * np.sqrt(np.square(fate[..., 1:, :] - mean[..., None, :]).mean(-2))
    bounds = mean - reach, mean + reach
    if not contrast:
        most = np.ones(mean.shape)
        most[..., -1] = np.maximum(answer.times[:, None], 1e-300)
        bounds = most * around_chance(mean / most, reach / most)

    flags = {"support": support, "flagged": reason != "", "reason": reason}
    values = {}
    for name, place in PLACES.items():
        for suffix, table in zip(("", "_lower", "_upper"), (mean, *bounds), strict=True):
            values[name + suffix] = ((*dimensions, "event") if name == "incidence" else dimensions, table[..., place])
    return answer.dataset(flags, dimensions, level).assign(values).assign_coords(event=fitted.events)
