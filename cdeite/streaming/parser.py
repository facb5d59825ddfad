"""Arriving events as rows. Plainly valid ones are taken at once, and the readers judge everything else."""

from __future__ import annotations

import datetime
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from math import inf, isnan
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cdeite.streaming.record import Row
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, require_known
from irregular_data.names import label_key, matches, respelt
from irregular_data.parsing.columns import Wanted, record_columns
from irregular_data.parsing.dates import place_dates
from irregular_data.parsing.options import Options, for_plain_table
from irregular_data.parsing.parser import TableParser
from irregular_data.parsing.sources import tables
from irregular_data.parsing.table import Table, labels
from irregular_data.rows import Rows, column
from irregular_data.scaling import Scaling

COLUMNS = ("subject", "time", "variable", "value", "end", "reported", "unit")  # Also the order in a tuple.
NUMBERS, INTEGERS = (float, int, np.float64, np.int64), (int, np.int64)
SIGNED = ("auto", "continuous", "ordinal", "level")
ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:\d\d)?")


class Fact(NamedTuple):
    """A static feature's value."""

    name: str
    value: float | str


Event = tuple[Any, Row | Fact]  # With its subject.


class EventParser:
    def __init__(self, scaling: Scaling, cohort: Cohort, ignore_unknown: bool = False, **options: Any) -> None:
        self.scaling, self.clock, self.ignore_unknown = scaling, cohort.clock, ignore_unknown
        self.numbered = cohort.subjects.dtype.kind == "i"
        self.features = {feature.name: feature for feature in scaling.static}
        self.names = list(scaling.positions | self.features)
        self.texts: set[str] = set()  # Ids that the readers have passed as they are.
        unit = options.pop("unit", "unit")  # None turns that check off, as in the readers.
        self.columns = {role: options.pop(role, None) or role for role in COLUMNS[:-1]} | {"unit": unit}
        variables = scaling.variables
        self.options = Options(
            outcomes={one.name: one.kind for one in variables if one.role == "outcome"},
            treatments={one.name: one.kind for one in variables if one.role == "treatment"},
            time_unit=cohort.time_unit,
            units={one.name: one.unit for one in (*cohort.variables, *variables) if one.unit},
            bounds={one.name: one.bounds for one in (*cohort.variables, *variables) if one.bounds},
            categorical=[one.name for one in variables if one.kind == "category"]
            + [one.name for one in scaling.static if not one.scale],
            ties=cohort.rules.get("ties", Options.ties),
            max_hold=cohort.rules.get("max_hold"),
            **for_plain_table({"date_only": cohort.rules.get("date_only", Options.date_only)} | options),
        )
        # A column that the user names must be there, or a misspelling would leave infusions running.
        named = {role: None if name == role else name for role, name in self.columns.items() if name is not None}
        wanted = Wanted({role: self.columns[role] for role in COLUMNS[:4]})
        wanted = record_columns(wanted, self.options, **{role: named[role] for role in COLUMNS[4:] if role in named})
        self.wanted = replace(wanted, required={**wanted.required, **wanted.somewhere})
        self._needed = set(self.wanted.required.values())
        self._known = set(self.columns.values()) - {None, *self.options.ignore_columns} | self._needed
        self.options.covariates = [name for name in self.names if name not in self.options.kinds]
        self.options.static = [name for name in self.features if name in scaling.positions]

    def read(self, events: Any) -> tuple[list[Event], Counter[str] | None]:
        """The events in a table, a row or a list of rows, and a count of what was left out."""
        if isinstance(events, dict) or (isinstance(events, tuple) and events and np.isscalar(events[0])):
            events = [events]
        if isinstance(events, list | tuple) and all(isinstance(row, tuple | list | dict) for row in events):
            plain = [event for row in events if (event := self._plain(row))]
            if len(plain) == len(events):
                return plain, None
            events = self._frame(events)
        parsed = self._parse(events)
        return list(self._events(parsed)), parsed.audit

    def _plain(self, row: Any) -> Event | None:
        """The event, if the readers would surely take it as it is."""
        if isinstance(row, dict):
            if not self._needed <= row.keys() <= self._known:
                return None
            row = [row.get(name) for name in self.columns.values()]
        if not 4 <= len(row) <= len(COLUMNS) or self.options.missing or self.options.time_format:
            return None
        cells: list[Any] = [*row, None, None, None]
        subject, time, name, value, end, reported, unit = cells[: len(COLUMNS)]
        numbered = type(subject) in INTEGERS and -(2**63) <= subject < 2**63
        if not (numbered if self.numbered else type(subject) is str and subject in self.texts):
            return None
        if type(name) is not str or name not in self.scaling.positions:
            return None
        variable = self.scaling.variables[self.scaling.positions[name]]
        if variable.categories:
            valid = type(value) is str and value in variable.categories and end is None
        else:
            low, high = self.options.bounds.get(name, (-inf, inf))
            valid = type(value) in NUMBERS and abs(value) < 1e300 and low <= value <= high
            valid = valid and (variable.kind != "count" or value % 1 == 0)
            valid = valid and (value in (0, 1) if variable.kind == "binary" else value >= 0 or variable.kind in SIGNED)
        try:
            time = self._instant(time)
            end = None if end is None else self._instant(end)
            reported = time if reported is None else self._instant(reported)
        except DataError:
            return None
        ordered = time <= reported and (end is None or time <= end)
        if not (valid and ordered) or unit not in (None, self.options.units.get(name)):
            return None
        return int(subject) if numbered else subject, self._row(time, name, value, end, reported)

    def _instant(self, time: Any) -> float:
        if type(time) in NUMBERS or isinstance(time, datetime.datetime) or (type(time) is str and ISO.fullmatch(time)):
            return self.clock.instant(time)
        raise DataError("The readers know other ways to write a time.")

    def _row(self, time: float, name: str, value: Any, end: float | None, reported: float, side: int = 0) -> Row:
        position = self.scaling.positions[name]
        variable = self.scaling.variables[position]
        if variable.categories:
            value = variable.code(_label(value, variable.categories), pooled=True)
        return Row(time, position, _number(name, value), end, time if variable.role == "treatment" else reported, side)

    def _frame(self, rows: Any) -> pd.DataFrame:
        names = list(self.columns.values())
        for row in rows:
            if not isinstance(row, dict) and not 4 <= len(row) <= len(COLUMNS):
                raise DataError(f"The row {row!r} has {len(row)} cells. Give the first four or more of {COLUMNS}.")
        padded = [
            row if isinstance(row, dict) else dict.fromkeys(names) | dict(zip(names, row, strict=False)) for row in rows
        ]
        return pd.DataFrame(padded, dtype=object)

    def _parse(self, source: Any) -> TableParser:
        parsed = TableParser(self.options)
        example = "timestamps with" + " an" * self.clock.zoned + " no" * (not self.clock.zoned) + " offset"
        parsed.times.keep_to(self.clock, f"the stream's times are {example if self.clock.dated else 'numbers'}")
        parsed.times.has_hours = True  # Where the cohort had only dates, the rule is "midnight".
        for table in tables(source, self.wanted, self.options):
            if self.ignore_unknown:
                table = self._known_rows(table, parsed)
            if len(table):
                parsed.add(table)
        for entry in parsed.catalogue.entries:
            require_known("variable", entry.name, self.names)
        parsed.catalogue.variables()  # Refuses words among numbers, and other units.
        place_dates(parsed)
        return parsed

    def _known_rows(self, table: Table, parsed: TableParser) -> Table:
        codes, names = labels(table["variable"])
        firsts = zip(*np.unique(codes, return_index=True), strict=True)
        unknown = [(names[code], table.place(row)) for code, row in firsts if not matches(names[code], self.names)]
        parsed.catalogue.refuse_slips(unknown, "leave it out")
        return parsed.named(table, "variable", lambda name: next(iter(matches(name, self.names)), None))

    def _events(self, parsed: TableParser) -> Iterator[Event]:
        for ids, timed, static in zip(parsed.ids, parsed.timed, parsed.static, strict=True):
            subjects = [self._subject(text) for text in ids.to_pylist()]
            for subject, time, name, value, end, reported, side in (*_cells(static, parsed), *_cells(timed, parsed)):
                try:
                    if isnan(time):
                        require_known("static feature", name, self.features)
                        yield subjects[subject], self.fact(name, value)
                    else:
                        require_known("timed variable", name, self.scaling.positions)
                        late = reported if reported > time else time
                        yield subjects[subject], self._row(time, name, value, None if isnan(end) else end, late, side)
                except DataError as error:
                    raise DataError(f"{parsed.source}, subject {subjects[subject]}: {error}") from None

    def fact(self, name: str, value: Any) -> Fact:
        feature = self.features[name]
        return Fact(name, _number(name, value) if feature.scale else _label(value, feature.categories))

    def _subject(self, text: str) -> int | str:
        if not self.numbered:
            self.texts.add(text)
            return text
        if not re.fullmatch(r"0|-?[1-9]\d*", text) or not -(2**63) <= int(text) < 2**63:
            raise DataError(f"The subject {text!r} is text, but this stream's ids are integers. Give an integer.")
        return int(text)


def _cells(rows: Rows, parsed: TableParser) -> Iterator[tuple[Any, ...]]:
    entries, words = parsed.catalogue.entries, list(parsed.catalogue.words)
    names = ("subject", "time", "variable", "value", "word", "end", "reported", "censored")
    for subject, time, entry, number, word, *rest in zip(*(column(rows, name).tolist() for name in names), strict=True):
        yield subject, time, entries[entry].name, number if word < 0 or rest[-1] else words[word], *rest


def _label(value: Any, categories: tuple[str, ...]) -> str:
    """As the model spells it."""
    label = value if isinstance(value, str) else f"{value + 0.0:.15g}"
    return label if label in categories else respelt([label], categories, label_key).get(label, label)


def _number(name: str, value: Any) -> float:
    if isinstance(value, str):
        raise DataError(f"{name!r} is {value!r}, but was a number in training. Correct it, or list it in missing=.")
    return float(value) + 0.0
