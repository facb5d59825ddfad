"""Cumulative incidence, event-free survival and restricted mean time as labelled datasets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from cdeite.estimators.fitted import Fitted
from cdeite.estimators.results import DIMENSIONS, require_level, weakest
from cdeite.likelihoods.base import around_probability
from cdeite.strategies.incidence import Survival
from irregular_data.cohort import Cohort
from irregular_data.decision import Plans
from irregular_data.errors import DataError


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
    answer = fitted.answer(cohort, at, after, plans).of_events
    dimensions = ("subject", "after") if contrast else DIMENSIONS[:3]
    # Events rest on every outcome's course, so a flag on any of them counts.
    support, reason = weakest(*(answer.weaker if contrast else answer.flags), axis=-1)
    values, longest = {}, np.maximum(answer.times if contrast else answer.times[:, None], 1e-300)
    for name in Survival._fields:
        draws = np.moveaxis(answer.extras[name], 3, 0)
        draws = draws[:, :, 0] - draws[:, :, 1] if contrast else draws
        mean, reach = draws[0], answer.reach(draws[1:], level)
        most = longest if name == "event_free_time" else np.array(1.0)
        share, reach = mean / most, reach / most
        ends = np.clip([share - reach, share + reach], -1, 1) if contrast else around_probability(share, reach)
        bounds = most * ends
        for suffix, table in zip(("", "_lower", "_upper"), (mean, *bounds), strict=True):
            values[name + suffix] = ((*dimensions, "event")[: table.ndim], table)
    flags = {"support": support, "flagged": reason != "", "reason": reason}
    return answer.dataset(flags, dimensions, level).assign(values).assign_coords(event=fitted.events)
