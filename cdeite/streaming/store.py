"""Every patient's record, changed whole or not at all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from math import isclose, isnan
from typing import Any

import numpy as np
import pandas as pd

from cdeite.streaming.parser import Event, EventParser, Fact
from cdeite.streaming.record import Record, Row
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError
from irregular_data.parsing.ties import TieResolver, shown
from irregular_data.rows import Rows
from irregular_data.variables import SIGNS


class PatientStore:
    def __init__(self, cohort: Cohort, parser: EventParser) -> None:
        """The cohort is aligned to the model."""
        self.parser, self.variables, self.clock, self._arrivals = parser, cohort.variables, cohort.clock, count()
        self.rates = {index for index, variable in enumerate(self.variables) if variable.is_rate}
        self.records: dict[Any, Record] = {}
        features, reasons = cohort.static.astype(object).to_numpy(), cohort.reasons
        for index, subject in enumerate(cohort.subjects.tolist()):
            facts = zip(cohort.static, features[index], strict=True)
            record = self.records[subject] = Record(subject, opened=float(cohort.last[index]))
            record.static = dict(parser.fact(name, value) for name, value in facts if not pd.isna(value))
            if cohort.followed is not None:
                record.start, record.stop = (float(cohort.followed[end].iat[index]) for end in ("start", "stop"))
                record.reason = None if pd.isna(reasons[index]) else reasons[index]
            record.rows = sorted(self._rows_of(cohort, index), key=lambda row: row[:2])
            record.reaches = sorted(row.reach for row in record.rows)
            if record.last != record.opened and not isnan(record.opened):  # As when a bolus has an end.
                record.reaches = sorted([*record.reaches, record.opened])

    def change(self, added: Sequence[Event], retracted: Sequence[Event]) -> None:
        undo: list[Callable[[], object]] = []
        try:
            for subject, event in retracted:
                self._retract(self.records.get(subject) or Record(subject), event, undo)
            for subject, event in added:
                if subject not in self.records:
                    self.records[subject] = Record(subject)
                    undo.append(partial(self.records.pop, subject))
                self._add(self.records[subject], event, undo)
        except BaseException:
            for step in reversed(undo):
                step()
            raise

    def resolve(self, records: Sequence[Record], rows: Sequence[Sequence[Row]]) -> Rows:
        """These rows of each record, merged and ordered as a reader would."""
        table = np.array([row for part in rows for row in part], float).reshape(-1, len(Row._fields))
        columns = dict(zip(Row._fields, table.T.copy(), strict=True))
        columns["variable"] = columns["variable"].astype(np.int16)
        columns["censored"] = columns["censored"].astype(np.int8)
        columns["subject"] = np.repeat(np.arange(len(rows)), [len(part) for part in rows])
        if np.isnan(columns["end"]).all():
            del columns["end"]
        if self.parser.options.ties != "row_order":
            del columns["position"]
        subjects = np.array([record.subject for record in records], object)
        resolver = TieResolver("The stream", subjects, self.variables, self.clock, self.parser.options, Counter())
        return resolver.resolve(columns) if len(table) else columns

    def _add(self, record: Record, event: Row | Fact, undo: list[Callable[[], object]]) -> None:
        if isinstance(event, Fact):
            if (held := record.static.get(event.name, event.value)) != event.value:
                raise DataError(
                    f"Subject {record.subject}: the static feature {event.name!r} is both {held!r} and "
                    f"{event.value!r}. To correct it, give the old row in retract=."
                )
            undo.append(partial(record.describe, record.static))
            record.describe(record.static | {event.name: event.value})
            return
        row = Row(*event[:-1], next(self._arrivals))
        if alike := record.alike(row):
            self.resolve([record], [[*alike, row]])  # Raises if they contradict each other.
        record.add(row)
        undo.append(partial(record.remove, row))

    def _retract(self, record: Record, event: Row | Fact, undo: list[Callable[[], object]]) -> None:
        if isinstance(event, Fact):
            if (held := record.static.get(event.name)) != event.value:
                raise DataError(
                    f"Subject {record.subject}: cannot retract {event.name} {event.value!r}; it is {held!r}."
                )
            undo.append(partial(record.describe, record.static))
            record.describe({name: value for name, value in record.static.items() if name != event.name})
            return
        for row in (alike := record.alike(event)):
            if row[:-1] == event[:-1]:
                record.remove(row)
                undo.append(partial(record.add, row))
                return
        raise DataError(
            f"Subject {record.subject}: cannot retract {self.variables[event.variable].name} {self._shown(event)} at "
            f"{self._when(event.time)}, where the stream holds {' and '.join(map(self._shown, alike)) or 'none'}. "
            "Give the row as it is held."
        )

    def _shown(self, row: Row) -> str:
        end = "" if row.end is None else f" until {self._when(row.end)}"
        reported = "" if row.reported == row.time else f" reported at {self._when(row.reported)}"
        return SIGNS[row.censored] + shown(self.variables[row.variable], row.value) + end + reported

    def _when(self, time: float) -> str:
        return str(self.clock.labels(np.array([time]))[0])

    def _rows_of(self, cohort: Cohort, subject: int) -> list[Row]:
        """Rows that settle into this subject's events, and that later rows combine with as the originals would."""
        events = slice(*cohort.offsets[subject : subject + 2])
        reported = cohort.time if cohort.reported is None else cohort.reported
        columns = (
            part[events].tolist() for part in (cohort.time, cohort.variable, cohort.value, reported, cohort.sides)
        )
        given = [
            Row(time, variable, value, None, known, side, next(self._arrivals))
            for time, variable, value, known, side in zip(*columns, strict=True)
        ]
        rows = [row for row in given if row.variable not in self.rates]
        for rate in self.rates:
            name, levels = self.variables[rate].name, [row for row in given if row.variable == rate]
            hold, ends = self.parser.options.max_hold.get(name, np.inf), name in cohort.rules.get("ends", ())
            for before, row, following in zip([None, *levels], levels, [*levels[1:], None], strict=False):
                # A stop that an end or a lapsed hold made is made again, so that it moves if they do.
                if row.value == 0 and before and before.value != 0 and (ends or _lapses(before, row, hold)):
                    continue
                lasts = ends and following and (following.time <= cohort.last[subject])
                rows.append(row._replace(end=following.time) if lasts and following else row)
        return rows


def _lapses(row: Row, stop: Row, hold: float) -> bool:
    return isclose(row.time + hold, stop.time, rel_tol=1e-15)
