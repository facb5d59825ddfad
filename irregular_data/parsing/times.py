"""Times as people write them: numbers, elapsed times or timestamps, all on one clock."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

from irregular_data.clock import SECONDS, Clock
from irregular_data.errors import DataError
from irregular_data.parsing.numbers import cells
from irregular_data.parsing.options import Options
from irregular_data.parsing.table import Table, distinct, fit, flags, trimmed

ELAPSED = r"-?(?:\d+ days?,? \+?)?\d+:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
ZONED = r".*\d:?\d\d(?:[.,]\d+)?\s*(?:[AaPp][Mm]\s*)?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)"
NAMED_ZONE = r".*:\d\d.*[A-Z]{3,}"  # Such as EST or CST, which stand for several offsets.
HAS_CLOCK = r".*(?:\d:\d|\dT\d).*"
YEAR_LAST = r"^(?P<first>\d{1,2})[./-] ?(?P<second>\d{1,2})[./-] ?(?P<year>\d{4}|\d\d)(?P<rest>(?:[ T,].*)?)$"
# The general parser would complete a partial date from today's, so it sees only whole ones.
WHOLE_DATE = r"(?i)\d{4}[./-]\d\d?[./-]\d.*|(?:[a-z]+,? )?(?:\d\w*\W*[a-z]{3,}|[a-z]{3,}\W*\d\w*\W)\W*\d\d.*"
RESPELLINGS = [
    (r"(?:GMT|UTC) ?([+-])(\d)((?::\d\d)?)$", r"\10\2\3"),  # The general parser would reverse the sign of GMT+1.
    (r"(?:GMT|UTC) ?([+-]\d\d(?::?\d\d)?)(?: \(.*\))?$", r"\1"),  # As JavaScript writes it.
    (r"^(\d\d?[A-Za-z]{3}\d+):", r"\1 "),  # As SAS writes it.
]
END_OF_DAY = r"([ T])24:00((?::00(?:\.0+)?)?(?:$|[^:.\d]))"
DAY = 86_400_000_000  # Microseconds.
EXCEL_EPOCH = -25_569  # The day that a spreadsheet counts from.
SERIAL_DATES = (32_874, 54_789)  # 1990 to 2050.
COMPACT = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}  # By their number of digits.
FAR_DATES = ("2900-01-01", "2099-12-31", "2262-04-11")  # From the first on; a custom; the last that pandas once held.
LONGEST = 100  # Characters of a time.
NUMERIC_FORMATS = ("number", "excel")


class Times:
    """Reads every time column of one cohort, and holds them to one clock."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.clock = Clock(options.time_unit)
        self.has_hours = False  # Whether some event has a time of day, so that a date alone is vague.
        self._first: str | None = None  # The time that set the clock, and where.

    def keep_to(self, clock: Clock, example: str) -> None:
        """Hold times to a clock that earlier rows have set."""
        self.clock, self._first = clock, example

    def read(self, table: Table, column: str) -> Float[np.ndarray, " rows"]:
        """The column on the clock, with NaN for its empty cells or if it is absent."""
        return self.parse(table, column)[0]

    def parse(self, table: Table, column: str) -> tuple[Float[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
        """`read`, and which cells hold a date with no time of day."""
        none, stated = np.zeros(len(table), bool), f"{column} is a date"
        if column not in table:
            return np.full(len(table), np.nan), none
        if column in table.clocked:
            return table[column].to_numpy(zero_copy_only=False), flags(table[stated]) if stated in table else none
        typed = pa.types.is_temporal(table[column].type) and not pa.types.is_time(table[column].type)
        time, is_date = self._typed(table, column) if typed else self._written(table, column)
        if self.clock.dated:  # Databases write "no end" as a far date.
            far, *near = (self.clock.from_microseconds(np.datetime64(day, "us").astype(int)) for day in FAR_DATES)
            if column in ("time", "reported", "start"):
                table.refuse(
                    time >= far, f"the {column} {{{column}}} stands for no date. Correct it, or remove the row."
                )
            else:
                endless = np.any([time >= far, *((time >= day) & (time < self.next_day(day)) for day in near)], axis=0)
                time, is_date = np.where(endless, np.nan, time), is_date & ~endless
        return time, is_date

    def next_day(self, midnight: Any) -> Any:
        """Through whole days, so that it equals the next day's date to the last bit."""
        return self.clock.from_microseconds((self._days(midnight) + 1) * DAY)

    def at_midnight(self, time: Float[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        return self.clock.from_microseconds(self._days(time) * DAY) == time

    def are_dates(self, parts: Sequence[Float[np.ndarray, " rows"]]) -> bool:
        """Whether timestamps are several midnights and nothing else, which is how pandas holds dates."""
        return all(self.at_midnight(part).all() for part in parts) and len(np.unique(np.concatenate(parts))) > 1

    def _days(self, time: Any) -> Any:
        return np.round(time * (SECONDS[self.clock.unit] / SECONDS["day"]))

    def _typed(self, table: Table, column: str) -> tuple[Float[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
        values, kind = table[column], table[column].type
        stamped, zone = not pa.types.is_duration(kind), getattr(kind, "tz", None)
        ticks = values.cast(pa.timestamp("us", zone) if stamped else pa.duration("us"), safe=False).cast(pa.int64())
        time, filled = self.clock.from_microseconds(ticks.fill_null(0).to_numpy()), flags(ticks.is_valid())
        time[~filled] = np.nan
        self._hold(table, column, filled, stamped, zone is not None)
        return time, filled & pa.types.is_date(kind)

    def _written(self, table: Table, column: str) -> tuple[Float[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
        time, word, words = read = cells(table, column, self.options)
        pattern = self.options.time_format or self._compact(table, column, time)
        dated = zoned = is_date = np.zeros(len(table), bool)
        if pattern == "excel":  # To the second, since a serial date is often saved with five decimals.
            time = self.clock.from_microseconds(np.round((time.clip(-1e9, 1e9) + EXCEL_EPOCH) * SECONDS["day"]) * 1e6)
            dated = ~np.isnan(time)
        elif pattern not in (None, "number") and not np.isnan(time).all():  # Such as 20260304, which is a number too.
            values = table[column]
            whole = pa.types.is_floating(values.type) and not (np.nan_to_num(time, posinf=0.5).clip(0, 1e15) % 1).any()
            codes, found = distinct(values.cast(pa.int64(), safe=False) if whole else values)
            word = np.where(read.filled, codes.astype(np.int64), -1)
            time, words = np.full(len(table), np.nan), pc.replace_substring_regex(trimmed(found), r"^(\d+)\.0$", r"\1")
        unreadable = np.isinf(time)
        if word is not None:
            ticks, *kinds = self._spelt(table, column, words, word, None if pattern in NUMERIC_FORMATS else pattern)
            has_date, zoned, is_date = (np.append(kind, False)[word] for kind in kinds)
            spelt = np.where(np.isnat(ticks), np.nan, self.clock.from_microseconds(ticks.view(np.int64)))
            time, dated = np.where(word >= 0, spelt[word], time), dated | has_date
            unreadable |= (word >= 0) & np.isnan(time)
        table.refuse(
            unreadable,
            lambda row: (
                f"the {column} {table.cell(column, row)!r} cannot be read. Write a number of {self.clock.unit}s or a "
                "timestamp such as 2026-03-04 14:30, or give time_format=."
                + " If the column is something else, list it in ignore_columns=."
                * (column in ("end", "reported"))
            ),
        )
        styles = [(~np.isnan(time) & ~dated, False, False), (dated & ~zoned, True, False), (zoned, True, True)]
        for rows, *style in sorted(styles, key=lambda style: -np.count_nonzero(style[0])):  # Blame the rarer.
            self._hold(table, column, rows, *style)
        return time, is_date

    def _compact(self, table: Table, column: str, number: Float[np.ndarray, " rows"]) -> str | None:
        """The pattern of numbers that are dates, such as 20260131. Those that may count from an epoch are refused."""
        if self._first is not None and not self.clock.dated:
            return None
        low, high = np.fmin.reduce(number, initial=np.inf), np.fmax.reduce(number, initial=-np.inf)
        if not SERIAL_DATES[0] <= low <= high < np.inf:
            return None
        filled, unit = ~np.isnan(number), self.clock.unit
        found = np.unique(number[filled])
        whole = not (found % 1).any()
        likely = self.clock.dated or f"{low:.0f}"[:2] in ("19", "20", "21")
        if whole and likely and (pattern := COMPACT.get(len(f"{low:.0f}"))):
            stamps = _stamps(pa.array([f"{one:.0f}" for one in found[:1000]]), pattern)
            if np.isnat(stamps).mean() < 0.5:
                return pattern
        # As days they are right either way. Whole seconds or minutes of this size are likelier what they claim to be.
        serial = high < SERIAL_DATES[1] and unit != "day" and not (whole and unit in ("second", "minute"))
        unix = whole and ((1e9 < low <= high < 2.2e9 and unit != "second") or 1e12 < low <= high < 2.2e12)
        if serial or unix:
            what = "a spreadsheet's date. Give time_format='excel'" if serial else "a Unix time. Make it a timestamp"
            table.refuse(
                filled,
                f"the {column} {{{column}}} looks like {what}, or time_format='number' if it is a number of {unit}s.",
            )
        return None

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
        self, table: Table, column: str, words: pa.Array, word: Int[np.ndarray, " rows"], pattern: str | None
    ) -> tuple[np.ndarray, ...]:
        """Each word as datetime64[us] (NaT if unreadable), and whether it has a date, a zone, and only a date."""
        words = pc.if_else(pc.greater(pc.binary_length(words), LONGEST), "?", words)
        for old, new in RESPELLINGS if not pattern and fit(words, r".*[A-Za-z]{3}.*").any() else ():
            words = pc.replace_substring_regex(words, old, new)
        elapsed = fit(words, ELAPSED) & (pattern is None)
        closing = fit(words, f".*{END_OF_DAY}.*") & ~elapsed
        if closing.any():
            words = pc.if_else(closing, pc.replace_substring_regex(words, END_OF_DAY, r"\100:00\2"), words)
        if pattern:
            zoned, is_date = "%z" in pattern.lower(), not re.search("%[HIXcT]", pattern)
            ticks = _stamps(words, pattern) + closing * DAY
            return ticks, ~elapsed, np.full(len(words), zoned), np.full(len(words), is_date)
        ticks = np.full(len(words), np.datetime64("NaT", "us"))
        if elapsed.any():
            spans = pc.replace_substring_regex(words.filter(elapsed), r"^([^:]*:\d\d)$", r"\1:00")
            ticks[elapsed] = pd.to_timedelta(spans.to_pylist(), errors="coerce").as_unit("us").to_numpy().view("M8[us]")
        words = self._year_first(table, column, words, word)
        iso = fit(words, r"\d{4}-\d\d?-\d.*|\d{8}T\d.*")
        ticks[iso] = _stamps(words.filter(iso), "ISO8601")
        if np.isnat(ticks).any():
            other = np.isnat(ticks) & fit(words, WHOLE_DATE) & (fit(words, ZONED) | ~fit(words, NAMED_ZONE))
            ticks[other] = _stamps(words.filter(other), "mixed")
        ticks[~elapsed & (ticks < np.datetime64("1000", "us"))] = np.datetime64("NaT")  # It had no year.
        has_clock = fit(words, HAS_CLOCK)
        is_date = ~elapsed & ~has_clock & (ticks.view(np.int64) % DAY == 0)
        return ticks + closing * DAY, ~elapsed, ~elapsed & fit(words, ZONED) & has_clock, is_date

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
            if "year last" not in table.habits and _may_open_with_year(words.filter(found), first, second, year):
                table.refuse(
                    np.append(found, False)[word],
                    f"the {column} {{{column}!r}} may start or end with its year. If it ends with it, say which comes "
                    "first with dayfirst=True or dayfirst=False. If not, give a time_format= such as '%y-%m-%d'.",
                )
            table.habits.add("year last")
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


def _may_open_with_year(words: pa.Array, first: np.ndarray, second: np.ndarray, last: np.ndarray) -> bool:
    """Whether dates such as 26-03-14 lie closer together that way round. With hyphens, as close is enough."""
    if not (
        fit(words, r"\d\d\D\d\d\D\d\d(?:\D.*)?").all() and second.max() <= 12 and 1 <= last.min() <= last.max() <= 31
    ):
        return False
    if (first == last).all():
        return False
    return bool(np.ptp(first) < np.ptp(last) + fit(words, r"\d\d-.*").all())


def _stamps(words: pa.Array, pattern: str) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # What it cannot read is reported by row.
        try:
            stamps = pd.to_datetime(words.to_numpy(zero_copy_only=False), format=pattern, utc=True, errors="coerce")
        except (ValueError, re.error) as error:
            raise DataError(f"time_format={pattern!r} is no strptime pattern, such as '%Y%m%d': {error}") from None
    ticks = stamps.tz_localize(None).as_unit("us").to_numpy()
    # Before pandas 3, parsing stops at the year 2262.
    return (
        np.where(fit(words, r"9999-?12-?31.*"), np.datetime64("9999-12-31", "us"), ticks) if stamps.hasnans else ticks
    )
