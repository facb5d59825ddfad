"""Times as people write them: numbers, elapsed times or timestamps, all on one clock."""

from __future__ import annotations

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

from irregular_data.clock import Clock
from irregular_data.readers.numbers import cells
from irregular_data.readers.options import Options
from irregular_data.readers.table import Table, distinct, fit, flags, trimmed

ELAPSED = r"-?(?:\d+ days?,? \+?)?\d+:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
ZONED = r".*\d:?\d\d(?:[.,]\d+)?\s*(?:[AaPp][Mm]\s*)?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)"
NAMED_ZONE = r".*:\d\d.*[A-Z]{3,}"  # Such as EST or CST, which stand for several offsets.
HAS_CLOCK = r".*(?:\d:\d|\dT\d).*"
YEAR_LAST = r"^(?P<first>\d{1,2})[./-] ?(?P<second>\d{1,2})[./-] ?(?P<year>\d{4}|\d\d)(?P<rest>(?:[ T,].*)?)$"
# The general parser would complete a partial date from today's, so it sees only whole ones.
WHOLE_DATE = r"(?i)\d{4}[./-]\d\d?[./-]\d.*|(?:[a-z]+,? )?(?:\d\w*\W*[a-z]{3,}|[a-z]{3,}\W*\d\w*\W)\W*\d\d.*"


class Times:
    """Reads every time column of one cohort, and holds them to one clock."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.clock = Clock(options.time_unit)
        self._first: str | None = None  # The time that set the clock, and where.

    def keep_to(self, clock: Clock, example: str) -> None:
        """Hold times to a clock that earlier rows have set."""
        self.clock, self._first = clock, example

    def read(self, table: Table, column: str) -> Float[np.ndarray, " rows"]:
        """The column on the clock, with NaN for its empty cells or if it is absent."""
        if column not in table:
            return np.full(len(table), np.nan)
        values, kind = table[column], table[column].type
        if column in table.clocked:
            return values.to_numpy(zero_copy_only=False)
        if pa.types.is_duration(kind) or pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            stamped, zone = not pa.types.is_duration(kind), getattr(kind, "tz", None)
            ticks = values.cast(pa.timestamp("us", zone) if stamped else pa.duration("us"), safe=False).cast(pa.int64())
            time = self.clock.from_microseconds(ticks.fill_null(0).to_numpy())
            time[flags(ticks.is_null())] = np.nan
            self._hold(table, column, ~np.isnan(time), stamped, zone is not None)
            return time

        time, word, words = read = cells(table, column, self.options)
        if self.options.time_format and not np.isnan(time).all():  # Such as 20260304, which also reads as a number.
            codes, found = distinct(values)
            word = np.where(read.filled, codes.astype(np.int64), -1)
            time, words = np.full(len(table), np.nan), trimmed(found)
        unreadable, zoned, dated = np.isinf(time), np.zeros(len(table), bool), np.zeros(len(table), bool)
        if word is not None:
            ticks, *kinds = self._spelt(table, column, words, word)
            dated, zoned = (np.append(kind, False)[word] for kind in kinds)
            spelt = np.where(np.isnat(ticks), np.nan, self.clock.from_microseconds(ticks.view(np.int64)))
            time = np.where(word >= 0, spelt[word], time)
            unreadable |= (word >= 0) & np.isnan(time)
        table.refuse(
            unreadable,
            lambda row: (
                f"the {column} {table.cell(column, row)!r} cannot be read. Write a number of {self.clock.unit}s or a "
                "timestamp such as 2026-03-04 14:30, or give time_format=."
            ),
        )
        styles = [(~np.isnan(time) & ~dated, False, False), (dated & ~zoned, True, False), (zoned, True, True)]
        for rows, *style in sorted(styles, key=lambda style: -np.count_nonzero(style[0])):  # Blame the rarer.
            self._hold(table, column, rows, *style)
        return time

    def _hold(self, table: Table, column: str, rows: Bool[np.ndarray, " rows"], dated: bool, zoned: bool) -> None:
        clock = Clock(self.clock.unit, dated, zoned)
        if self._first is None and rows.any():
            first = int(rows.argmax())
            self.clock, self._first = clock, f"{table.place(first)} has {str(table.cell(column, first))!r}"
        if clock != self.clock:
            fix = "a UTC offset, or none" if dated == self.clock.dated else "a date, or none"
            table.refuse(
                rows,
                lambda row: (
                    f"the {column} is {str(table.cell(column, row))!r}, but {self._first}. Give every time {fix}."
                ),
            )

    def _spelt(
        self, table: Table, column: str, words: pa.Array, word: Int[np.ndarray, " rows"]
    ) -> tuple[np.ndarray, Bool[np.ndarray, " words"], Bool[np.ndarray, " words"]]:
        """Each word as datetime64[us] (NaT if unreadable), whether it has a date, and whether it has a zone."""
        if pattern := self.options.time_format:
            zoned = np.full(len(words), "%z" in pattern.lower())
            return _stamps(words, pattern), np.ones(len(words), bool), zoned
        ticks = np.full(len(words), np.datetime64("NaT", "us"))
        elapsed = fit(words, ELAPSED)
        if elapsed.any():
            spans = pc.replace_substring_regex(words.filter(elapsed), r"^([^:]*:\d\d)$", r"\1:00")
            ticks[elapsed] = pd.to_timedelta(spans.to_pylist(), errors="coerce").as_unit("us").to_numpy().view("M8[us]")
        words = self._year_first(table, column, words, word)
        iso = fit(words, r"\d{4}-\d\d?-\d.*|\d{8}T\d.*")
        ticks[iso] = _stamps(words.filter(iso), "ISO8601")
        if np.isnat(ticks).any():
            other = np.isnat(ticks) & fit(words, WHOLE_DATE) & (fit(words, ZONED) | ~fit(words, NAMED_ZONE))
            ticks[other] = _stamps(words.filter(other), "mixed")
        return ticks, ~elapsed, ~elapsed & fit(words, ZONED) & fit(words, HAS_CLOCK)

    def _year_first(self, table: Table, column: str, words: pa.Array, word: Int[np.ndarray, " rows"]) -> pa.Array:
        """Rewrite dates such as 13/04/2026 in ISO order, once it is known which part is the day."""
        parts = pc.extract_regex(words, YEAR_LAST)
        found = flags(parts.is_valid())
        if not found.any():
            return words
        parts = parts.filter(found)
        first, second, year = (parts.field(name).cast(pa.int64()).to_numpy() for name in ("first", "second", "year"))
        table.habits.update(name for name, part in [("day", first), ("month", second)] if (part > 12).any())
        dayfirst = self.options.dayfirst
        if dayfirst is None:
            dayfirst = "day" in table.habits
            if dayfirst == ("month" in table.habits):
                unclear = np.zeros(len(words) + 1, bool)
                unclear[np.flatnonzero(found)] = first != second
                table.refuse(
                    unclear[word],
                    lambda row: (
                        f"the {column} {table.cell(column, row)!r} may start with the day or the month, and the other "
                        "dates do not settle it. Say which with dayfirst=True or dayfirst=False."
                    ),
                )
        day, month = (first, second) if dayfirst else (second, first)
        year = np.where(year < 100, 1969 + (year - 69) % 100, year)  # As strptime reads a year of two digits.
        date = pc.binary_join_element_wise(*(pa.array(part).cast(pa.string()) for part in (year, month, day)), "-")
        date = pc.if_else(month <= 12, date, "?")  # The general parser would swap them back.
        return pc.replace_with_mask(words, found, pc.binary_join_element_wise(date, parts.field("rest"), ""))


def _stamps(words: pa.Array, pattern: str) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # What it cannot read is reported by row.
        stamps = pd.to_datetime(words.to_numpy(zero_copy_only=False), format=pattern, utc=True, errors="coerce")
    return stamps.tz_localize(None).as_unit("us").to_numpy()
