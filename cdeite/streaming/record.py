"""One patient's rows as they were given, and the snapshots that they have not changed since."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Collection
from dataclasses import dataclass, field
from math import inf, nan
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from cdeite.models.ensemble import States


class Row(NamedTuple):
    time: float
    variable: int  # As the model numbers them.
    value: float
    end: float | None
    reported: float  # The time itself, unless a measurement became known later.
    censored: int = 0  # As in `Cohort.censored`.
    position: int = 0  # In order of arrival.

    @property
    def reach(self) -> float:
        return self.reported if self.end is None else max(self.end, self.reported)


class Snapshot(NamedTuple):
    """What a record passes on from `time`. That is an event's time, since a gap is stepped from its left end."""

    exposure: Float[np.ndarray, "drugs measures"]
    time: float = -inf
    began: float = nan
    known: float = -inf  # It holds results reported up to this time,
    pending: float = inf  # and lacks one that is reported at this time.
    states: States | None = None
    # The time, variable, value and censoring of each variable's last event.
    latest: Float[np.ndarray, "4 variables"] = np.empty((4, 0))
    running: tuple[Row, ...] = ()  # The rates that may go on.


TIME, PLACE, MOMENT = itemgetter(0), itemgetter(0, 1), attrgetter("time")


@dataclass(eq=False)
class Record:
    subject: Any
    static: dict[str, float | str] = field(default_factory=dict)
    start: float = nan  # Of follow-up, if the cohort gave one.
    stop: float = nan
    reason: str | None = None
    opened: float = nan  # The record's last time when the stream began.
    rows: list[Row] = field(default_factory=list)  # Sorted.
    reaches: list[float] = field(default_factory=list)  # Sorted, so that a retraction needs no search for the last.
    snapshots: list[Snapshot] = field(default_factory=list)  # Sorted by time.

    @property
    def began(self) -> float:
        return float(np.fmin(self.start, self.rows[0].time if self.rows else nan))

    @property
    def last(self) -> float:
        return self.reaches[-1] if self.reaches else nan

    @property
    def followed_until(self) -> float:
        """A row that arrives shows that the patient was still followed, unless follow-up stopped for a reason."""
        extended = self.reason is None and self.last > self.opened and self.last > self.stop
        return self.last if extended or np.isnan(self.stop) else self.stop

    def alike(self, row: Row) -> list[Row]:
        """The rows of the same variable at the same time."""
        return self.rows[bisect_left(self.rows, row[:2], key=PLACE) : bisect_right(self.rows, row[:2], key=PLACE)]

    def add(self, row: Row) -> None:
        self.rows.insert(bisect_right(self.rows, row[:2], key=PLACE), row)
        insort(self.reaches, row.reach)
        self._forget(row.time)

    def remove(self, row: Row) -> None:
        del self.rows[self.rows.index(row, bisect_left(self.rows, row[:2], key=PLACE))]
        del self.reaches[bisect_right(self.reaches, row.reach) - 1]
        self._forget(row.time)

    def describe(self, static: dict[str, float | str]) -> None:
        """Static features drive every step, so a change replays the record."""
        if static != self.static:
            self.static = static
            self._forget(-inf)

    def between(self, start: float, stop: float) -> list[Row]:
        """The rows after `start`, up to and including `stop`."""
        return self.rows[bisect_right(self.rows, start, key=TIME) : bisect_right(self.rows, stop, key=TIME)]

    def resume(self, at: float) -> Snapshot | None:
        """The last snapshot that holds just what was known of its stretch at `at`."""
        for index in reversed(range(bisect_left(self.snapshots, at, key=MOMENT))):
            if self.snapshots[index].pending <= at:
                del self.snapshots[index]
            elif self.snapshots[index].known <= at:
                return self.snapshots[index]
        return None

    def mark(self, previous: Snapshot, reached: Snapshot, at: float, rates: Collection[int]) -> Snapshot:
        """Keep a snapshot that was reached from `previous`, in the history of a decision at `at`."""
        rows = self.between(previous.time, reached.time)
        infusions = [*previous.running, *(row for row in rows if row.variable in rates)]
        newest = {row.variable: row.time for row in infusions}
        reached = reached._replace(
            known=max([previous.known, *(row.reported for row in rows if row.reported <= at)]),
            pending=min([previous.pending, *(row.reported for row in rows if row.reported > at)]),
            running=tuple(
                row
                for row in infusions
                if (row.time == newest[row.variable] if row.end is None else row.end > reached.time)
            ),
        )
        insort(self.snapshots, reached, key=MOMENT)
        return reached

    def _forget(self, since: float) -> None:
        while self.snapshots and self.snapshots[-1].time >= since:
            self.snapshots.pop()
