"""Times as float64 numbers of one unit. Timestamps count from 1970, in UTC if they have a zone."""

import datetime
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from irregular_data.errors import DataError, require_known

SECONDS = {"second": 1.0, "minute": 60.0, "hour": 3600.0, "day": 86400.0, "week": 604800.0}
SECONDS |= {"month": 2629800.0, "year": 31557600.0}  # A year has 365.25 days, and twelve equal months.
STEP = "step"  # A unit of no stated length, which converts to no other. Dates have one, so their step is a day.
SECONDS[STEP] = SECONDS["day"]


@dataclass(frozen=True)
class Clock:
    unit: str
    dated: bool = False  # Whether the table held timestamps.
    zoned: bool = False  # Whether those had a time zone or a UTC offset.

    def __post_init__(self) -> None:
        require_known("time_unit", self.unit, SECONDS)
        if self.dated and self.unit == STEP:
            object.__setattr__(self, "unit", "day")

    def from_microseconds(self, microseconds: Any) -> Any:
        """The one conversion for rows and queries alike, so that equal timestamps stay equal."""
        return microseconds / (SECONDS[self.unit] * 1e6)

    def instant(self, value: Any, what: str = "at") -> float:
        """A time on the table's own clock, as a number."""
        if not self.dated:
            if not isinstance(value, Real) or not np.isfinite(float(value)):
                raise DataError(f"{what}={value!r} is not a finite number, as this cohort's times are.")
            return float(value)
        try:
            stamp = pd.Timestamp(datetime.datetime.fromisoformat(value) if isinstance(value, str) else value)
        except (ValueError, TypeError):
            stamp = None
        if stamp is None or pd.isna(stamp) or isinstance(value, Real):
            raise DataError(
                f"{what}={value!r} is not a timestamp, as this cohort's times are. Write 2026-03-04 14:30, or a "
                "timedelta for a time into each record."
            )
        if (stamp.tzinfo is not None) != self.zoned:
            advice = "have a UTC offset, so add one" if self.zoned else "have no UTC offset, so leave it out"
            raise DataError(f"{what}={value!r} cannot be placed: this cohort's timestamps {advice}.")
        return float(self.from_microseconds(stamp.as_unit("us").asm8.astype(np.int64)))

    def decision(self, at: Any, starts: Float[np.ndarray, " subjects"], what: str = "at") -> np.ndarray:
        """A time for each of the records that begin at `starts`: an instant, or a timedelta into each."""
        if not isinstance(at, datetime.timedelta | np.timedelta64):
            return np.full(len(starts), self.instant(at, what))
        later, starts = self.duration(at, what), np.nan_to_num(starts)
        if not self.dated:
            return starts + later
        # Adding whole ticks, as the table's own timestamps were, keeps a row at that very time in the history.
        ticks = starts * (SECONDS[self.unit] * 1e6)
        ticks = np.where(self.from_microseconds(ticks.round(-3)) == starts, ticks.round(-3), ticks.round())
        return np.asarray(self.from_microseconds(ticks + round(later * SECONDS[self.unit] * 1e6)))

    def duration(self, value: Any, what: str) -> float:
        """A number of this clock's units, or a timedelta, as a number."""
        if isinstance(value, datetime.timedelta | np.timedelta64):
            if self.unit == STEP:
                raise DataError(f"{what}={value!r} needs a unit, and a step has none. Give a number, or a time_unit.")
            value = pd.Timedelta(value) / pd.Timedelta(seconds=SECONDS[self.unit])
        if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
            raise DataError(f"{what}={value!r} must be a number of {self.unit}s, or a timedelta, of at least 0.")
        return float(value)

    def labels(self, times: Float[np.ndarray, " rows"]) -> np.ndarray:
        """Times as the table showed them: numbers, or timestamps (in UTC if zoned)."""
        return np.round(times * (SECONDS[self.unit] * 1e6)).astype("datetime64[us]") if self.dated else times

    def shown(self, times: Float[np.ndarray, " rows"]) -> np.ndarray | pd.DatetimeIndex:
        """`labels` for a frame, which can keep their zone."""
        return pd.DatetimeIndex(self.labels(times), tz="UTC") if self.zoned else self.labels(times)
