"""Bring patients from their snapshots to a decision time, leaving new snapshots on the way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from cdeite.diagnostics.positivity import Summary
from cdeite.diagnostics.positivity.exposure import MEMORIES, TOTALS, Exposure
from cdeite.estimators.fitted import Fitted
from cdeite.models.ensemble import States
from cdeite.models.state import beginning, concatenate, take
from cdeite.streaming.record import Record, Snapshot
from cdeite.streaming.store import PatientStore
from irregular_data.alignment import with_features
from irregular_data.cohort import Cohort, offsets_of
from irregular_data.cohort_data import if_any
from irregular_data.decision import Decision

# A snapshot leaves at least this many events after it, so that a result which is a little late does not undo it.
MARGIN = 16
Times = Float[np.ndarray, " subjects"]


class Replay:
    """Its decision holds, for each patient, the last event of each variable at the snapshot and every event since."""

    def __init__(
        self, fitted: Fitted, store: PatientStore, records: Sequence[Record], at: Times, whole: bool, roster: Cohort
    ) -> None:
        self.fitted, self.store, self.records = fitted, store, records
        self.horizon = fitted.horizon_in(store.clock.unit)
        self.origin = Snapshot(np.zeros((len(fitted.positivity.drugs.names), TOTALS + len(MEMORIES))))
        self.points = [record.resume(time) or self.origin for record, time in zip(records, at, strict=True)]
        self.decision = Decision(self._recent(roster, at + 1.01 * self.horizon), at, whole, roster)

    def summary(self) -> Summary:
        exposure = self._expose(self.decision.history, self.points, self.decision.at)
        return self.fitted.positivity.summarise(self.decision)._replace(exposure=exposure)

    def encode(self, positions: Int[np.ndarray, " subjects"], history: Cohort) -> States:
        """The states at the decision time of the patients at these positions."""
        points, at = [self.points[position] for position in positions], self.decision.at[positions]
        while all(member.resumable for member in self.fitted.ensemble.members):
            ends = np.array([_next_stop(history, lane, point, at[lane]) for lane, point in enumerate(points)])
            if not len(lanes := np.flatnonzero(~np.isnan(ends))):
                break
            reached = self._reach(history.take(lanes), [points[lane] for lane in lanes], ends[lanes])
            for lane, point in zip(lanes, reached, strict=True):
                points[lane] = self.records[positions[lane]].mark(points[lane], point, at[lane], self.store.rates)
        return self._advance(history, points, at)

    def _recent(self, roster: Cohort, until: Times) -> Cohort:
        pairs = list(zip(self.records, self.points, strict=True))
        rows = [
            [*point.running, *record.between(point.time, end)]
            for (record, point), end in zip(pairs, until, strict=True)
        ]
        new = self.store.resolve(self.records, rows)
        since = new["time"] > np.array([point.time for point in self.points])[new["subject"]]
        old = np.concatenate([point.latest for point in self.points], 1)
        carried = np.repeat(np.arange(len(pairs)), [point.latest.shape[1] for point in self.points])
        owner = np.append(carried, new["subject"][since])
        order = owner.argsort(kind="stable")
        time, variable, value, sides, reported = (
            np.append(old[index], new[name][since])[order]
            for index, name in [(0, "time"), (1, "variable"), (2, "value"), (3, "censored"), (0, "reported")]
        )
        static = pd.DataFrame([record.static for record in self.records], pd.RangeIndex(len(pairs)))
        spans = [(np.fmin(record.start, point.began), record.followed_until, record.reason) for record, point in pairs]
        return replace(
            roster,
            subjects=np.array([record.subject for record in self.records], roster.subjects.dtype),
            offsets=offsets_of(np.bincount(owner, minlength=len(pairs))),
            time=time,
            variable=variable.astype(np.int16),
            value=value,
            reported=reported,
            censored=if_any(sides.astype(np.int8)),
            static=with_features(static, {one.name: one.categories for one in self.fitted.scaling.static}),
            last=np.array([record.last for record in self.records]),
            followed=pd.DataFrame(spans, columns=["start", "stop", "reason"]),
        )

    def _reach(self, history: Cohort, points: Sequence[Snapshot], ends: Times) -> list[Snapshot]:
        states, exposure = self._advance(history, points, ends), self._expose(history, points, ends)
        began, reached = history.starts, []
        for lane, end in enumerate(ends.tolist()):
            first, last = history.offsets[lane : lane + 2]
            last = first + history.time[first:last].searchsorted(end, "right")
            latest = np.sort(last - 1 - np.unique(history.variable[first:last][::-1], return_index=True)[1])
            events = np.stack([part[latest] for part in (history.time, history.variable, history.value, history.sides)])
            own = take(states, np.array([lane]))
            reached.append(Snapshot(exposure[lane].copy(), end, began[lane], states=own, latest=events))
        return reached

    def _advance(self, history: Cohort, points: Sequence[Snapshot], ends: Times) -> States:
        ensemble, layout = self.fitted.ensemble, self.fitted.ensemble.layout
        began, unit = np.fmin(history.starts, ends), layout.scaling.per_model_time(history.time_unit)
        marks = np.array([point.time for point in points])
        since = np.maximum(marks, began)
        # What is running is stated again at the snapshot. The clock counts from the record's start, as noise does.
        holds = np.array([variable.holds for variable in history.variables])[history.variable]
        owner = history.owner
        rows = history.where((holds | (history.time > marks[owner])) & (history.time <= ends[owner]))
        events = layout.events(rows, (np.maximum(rows.time, since[rows.owner]) - began[rows.owner]) / unit)
        control = layout.control(
            events, (ends - began) / unit, layout.scaling.encode_static(rows), (since - began) / unit
        )
        if not any(point.states for point in points):
            return ensemble.advance(None, control)
        fresh = {} if all(point.states for point in points) else ensemble.advance(None, beginning(control))
        saved = [point.states or take(fresh, np.array([lane])) for lane, point in enumerate(points)]
        return ensemble.advance(concatenate(saved), control)

    def _expose(self, history: Cohort, points: Sequence[Snapshot], ends: Times) -> Exposure:
        marks = np.array([point.time for point in points])
        since, rows = (
            np.maximum(marks, np.fmin(history.starts, ends)),
            history.where(history.time > marks[history.owner]),
        )
        rows = replace(rows, time=rows.time - since[rows.owner])
        start, lanes = np.stack([point.exposure for point in points]), np.arange(len(points))
        return self.fitted.positivity.drugs.expose(rows, self.horizon, lanes, ends - since, inclusive=True, start=start)


def _next_stop(history: Cohort, lane: int, point: Snapshot, at: float) -> float:
    """The next snapshot's time, or NaN. Gaps shrink by fours, so a replay is a few times an event's lateness."""
    times = history.time[history.offsets[lane] : history.offsets[lane + 1]]
    times = times[(times > point.time) & (times < at)]
    return times[-max(MARGIN, len(times) // 4) - 1] if len(times) >= 3 * MARGIN else np.nan
