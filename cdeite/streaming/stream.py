"""A stream: events go in, and forecasts come out."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from cdeite.estimators.fitted import Fitted, named, require_cohort
from cdeite.estimators.results import Answer, require_level
from cdeite.streaming.parser import EventParser
from cdeite.streaming.record import Record
from cdeite.streaming.replay import Replay
from cdeite.streaming.store import PatientStore
from irregular_data.cohort import Cohort
from irregular_data.decision import Plans
from irregular_data.errors import DataError, lists_options
from irregular_data.plan import Plan


class Stream:
    """A fitted model following patients. Its answers are those of `predict` on each whole record.

    `update` checks and files events. The next forecast steps through them, from the last snapshot
    that they left standing. Threads may share a stream, and take turns. `Estimator.stream` makes one.

    Args:
        fitted: What the estimator's fit left.
        cohort: The records to start from.
        options: How to read the events that will arrive.

    Example:
        >>> live = model.stream(cohort.subset([]))
        >>> live.update([(101, 0.0, "map", 61), (101, 0.2, "fluid", 500)])
        >>> live.predict(after=[1, 2])["mean"].shape
        (1, 1, 2, 1)
    """

    def __init__(self, fitted: Fitted, cohort: Cohort, options: Mapping[str, Any]) -> None:
        if fitted.strategy.couples:
            raise DataError("A stream follows each subject alone, but this model couples them. Call predict instead.")
        fitted.strategy.check(require_cohort(cohort))
        cohort = fitted.scaling.align(cohort)
        self._fitted, self._lock = fitted, threading.Lock()
        self._parser = EventParser(
            fitted.scaling,
            cohort,
            **{name: given for name, given in options.items() if given is not None or name == "unit"},
        )
        self._store = PatientStore(cohort, self._parser)
        self._blank = replace(cohort.take(np.arange(0)), person=None)
        self.audit: Counter[str] = Counter()  # Rows left out or adjusted, counted by cause.

    def __repr__(self) -> str:
        events = sum(len(record.rows) for record in self._store.records.values())
        return f"<Stream of {len(self.subjects):,} subjects and {events:,} rows>"

    @property
    def subjects(self) -> list[Any]:
        return sorted(self._store.records)

    def update(self, events: Any = (), *, retract: Any = ()) -> None:
        """Take back the rows in `retract`, then add `events`, whatever their times. If any is bad, nothing changes.

        Each is a table as `read_events` takes it, a row, or a list of rows. A row is a dict of those columns,
        or a tuple of subject, time, variable, value, and optionally end, reported and unit.
        """
        (added, audit), (retracted, _) = self._parser.read(events), self._parser.read(retract)
        with self._lock:
            self._store.change(added, retracted)
            if audit:
                self.audit += audit

    def discharge(self, subjects: Any) -> None:
        """Forget one patient, or a list of them."""
        with self._lock:
            for record in self._find(subjects, "discharge"):
                del self._store.records[record.subject]

    @lists_options
    def predict(
        self,
        *,
        at: Any = None,
        after: Any,
        plans: Mapping[str, Plans] | Plan | None = None,
        level: float = 0.9,
        subjects: Any = None,
    ) -> xr.Dataset:
        """As the model's `predict`. `subjects` is one patient or a list, by default all that `at` covers."""
        require_level(level)
        return self._answer(at, after, named(plans), subjects).prediction(level)

    @lists_options
    def effect(
        self, plan: Plans, *, versus: Plans, at: Any = None, after: Any, level: float = 0.9, subjects: Any = None
    ) -> xr.Dataset:
        """As the model's `effect`."""
        require_level(level)
        return self._answer(at, after, {"plan": plan, "versus": versus}, subjects).effect(level)

    def _answer(self, at: Any, after: Any, plans: Mapping[str, Plans], subjects: Any) -> Answer:
        with self._lock:
            records, times = self._moments(
                at, list(after) if isinstance(after, Mapping) and subjects is None else subjects
            )
            # A plan by subject may name any patient of the stream.
            roster = replace(self._blank, subjects=np.array(list(self._store.records), self._blank.subjects.dtype))
            replay = Replay(self._fitted, self._store, records, times, at is None, roster)
            if isinstance(after, Mapping):
                after = {record.subject: after.get(record.subject, []) for record in records}
            _, queries = self._fitted.queries(replay.decision, after)
            return self._fitted.respond(replay.decision, queries, plans, replay.encode, replay.summary())

    def _moments(self, at: Any, subjects: Any) -> tuple[list[Record], np.ndarray]:
        """Who is asked about, and each one's decision time."""
        each = dict(at.items()) if isinstance(at, Mapping | pd.Series) else None
        if subjects is not None:
            records = self._find(subjects, "subjects")
        else:
            records = self._find(self._store.records if each is None else each, "at")
        if not records:
            raise DataError("No subject is asked about. Update the stream, or give an `at` with at least one.")
        clock, starts = self._blank.clock, np.array([record.began for record in records])
        if each is not None:
            asked = zip((record.subject for record in records), starts[:, None], strict=True)
            times = np.ravel([clock.decision(each.get(subject), start, f"at[{subject!r}]") for subject, start in asked])
        else:
            times = np.array([record.last for record in records]) if at is None else clock.decision(at, starts)
        for lane in np.flatnonzero(np.isnan(times)):
            raise DataError(f"Subject {records[lane].subject!r} has no timed row to decide at. Give `at`.")
        return records, times

    def _find(self, subjects: Iterable[Any], where: str) -> list[Record]:
        records = self._store.records
        asked: list[Any] = [subjects] if np.isscalar(subjects) else list(subjects)
        for subject in asked:
            if subject not in records:
                raise DataError(
                    f"Subject {subject!r} in {where} is not in the stream, whose ids are like {self.subjects[:3]}."
                )
        return [records[subject] for subject in sorted(set(asked))]
