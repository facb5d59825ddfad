"""Forecasts that a model has to beat. Each is one number per subject, whatever the plan and the horizon."""

from typing import Any

import numpy as np
import pandas as pd

from irregular_data.cohort import Cohort
from irregular_data.decision import Decision
from irregular_data.errors import require_known

__all__ = ["best_time_constant", "last_value", "smoothed"]


def last_value(cohort: Cohort, outcome: str, at: Any = None) -> pd.Series:
    """The latest measurement known at the decision.

    Args:
        cohort: The records.
        outcome: The name of one outcome.
        at: The decision time, or a mapping from subject to time. By default, each subject's last event.

    Returns:
        A value for each subject, NaN where nothing is measured yet.

    Example:
        >>> cdeite.simple_forecasts.last_value(cohort, "map", at=12).shape
        (16,)
    """
    decision = Decision.of(cohort, at)
    return pd.Series(decision.latest[:, _position(cohort, outcome)], decision.cohort.subjects)


def smoothed(cohort: Cohort, outcome: str, time_constant: float, at: Any = None) -> pd.Series:
    """The mean of the measurements known at the decision, each weighted by exp(-age / time_constant).

    Args:
        cohort: The records.
        outcome: The name of one outcome.
        time_constant: In the cohort's time unit. `best_time_constant` chooses one.
        at: The decision time, or a mapping from subject to time. By default, each subject's last event.

    Returns:
        A value for each subject, NaN where nothing is measured yet.

    Example:
        >>> cdeite.simple_forecasts.smoothed(cohort, "map", time_constant=2, at=12).shape
        (16,)
    """
    return _smooth(_measurements(Decision.of(cohort, at).history, outcome), time_constant)


def _smooth(history: Cohort, time_constant: float) -> pd.Series:
    # Ages count from the newest measurement, whose weight then cannot underflow.
    weight = np.exp((history.time - history.time[history.offsets[1:][history.owner] - 1]) / time_constant)
    total, mass = (np.bincount(history.owner, part, len(history)) for part in (weight * history.value, weight))
    return pd.Series(total / np.where(mass > 0, mass, np.nan), history.subjects)


def best_time_constant(cohort: Cohort, outcome: str, horizon: float) -> float:
    """The time constant with which `smoothed` best forecasts a cohort, by absolute error, which resists artefacts.

    Args:
        cohort: The records.
        outcome: The name of one outcome.
        horizon: How far ahead forecasts are scored, in the cohort's time unit.

    Returns:
        The best of 1/64 to 16 horizons, in doublings.

    Example:
        >>> cdeite.simple_forecasts.best_time_constant(cohort, "map", horizon=4) <= 64
        True
    """
    candidates = horizon * 2.0 ** np.arange(-6, 5)
    errors = np.zeros(len(candidates))
    record = _measurements(cohort, outcome)
    record = record.take(np.flatnonzero(record.counts > 1)[:2000])
    for share in (0.1, 0.3, 0.5, 0.7, 0.9):
        at = record.time[record.offsets[:-1] + (share * (record.counts - 1)).astype(int)]
        after = record.time - at[record.owner]
        later = (after > 0) & (after <= horizon)
        history = Decision(record, at).history
        for index, candidate in enumerate(candidates):
            guess = _smooth(history, candidate).to_numpy()
            errors[index] += np.nansum(np.abs(record.value[later] - guess[record.owner[later]]))
    return float(candidates[errors.argmin()])


def _measurements(cohort: Cohort, outcome: str) -> Cohort:
    return cohort.where(cohort.variable == _position(cohort, outcome))


def _position(cohort: Cohort, outcome: str) -> int:
    require_known("outcome", outcome, cohort.names("outcome"))
    return [variable.name for variable in cohort.variables].index(outcome)
