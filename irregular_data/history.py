"""When each subject is asked about, and which of its events were known by then."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from irregular_data.cohort_data import CohortData, Data, locate


def decision_times(cohort: Data, at: Any) -> tuple[Data, Float[np.ndarray, " asked"]]:
    """The subjects that `at` asks about, and their times. It is one time for all, or a mapping from subject to time."""
    if not isinstance(at, Mapping | pd.Series):
        return cohort, cohort.clock.decision(at, cohort.starts)
    at = dict(at.items())
    positions = locate(cohort, list(at), "at")
    asked = zip(at.items(), cohort.starts[positions, None], strict=True)
    times = np.ravel([cohort.clock.decision(time, start, f"at[{subject!r}]") for (subject, time), start in asked])
    order = positions.argsort()
    return cohort.take(positions[order]), times[order]


def known_by(
    cohort: CohortData, times: Float[np.ndarray, " subjects"], whole: bool = False
) -> Bool[np.ndarray, " events"]:
    """Which events were known by each subject's time.

    A treatment at that very time is for the plan to decide, so it ends the history, unless that is to be `whole`.
    """
    owner = cohort.owner
    at = times[owner]
    known = (cohort.time if cohort.reported is None else cohort.reported) <= at
    planned = np.flatnonzero(cohort.is_treatment & (cohort.time == at) & (not whole))
    end = cohort.offsets[1:].copy()
    np.minimum.at(end, owner[planned], planned)
    return known & (np.arange(len(at)) < end[owner])
