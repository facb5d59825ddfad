"""When the rows of a person-period table start and end, and how each person's last one ends."""

from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float

from irregular_data.clock import SECONDS, STEP
from irregular_data.errors import DataError
from irregular_data.parsing.ids import as_text, read_ids, refuse_respelt, unite
from irregular_data.parsing.numbers import marks, values_of
from irregular_data.parsing.options import Options
from irregular_data.parsing.parser import TableParser
from irregular_data.parsing.table import Table

CENSORING = "censoring"  # The role of its column.
ANSWERS = {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0, "t": 1.0, "f": 0.0}
LTMLE = {"censored": 1.0, "uncensored": 0.0}
EVEN = 0.01  # Of a period. It lets through rounded fractions of a year, and leap days.


class PeriodRows:
    """The timed rows of every table, checked, in the order of subject and time.

    `flags` maps the role of each column of events or censoring to its name. In `rows`, `ending` is the position among
    them of the one that is set, or -1, and `lost` says whether the period's outcomes are unknown.
    """

    def __init__(self, tables: list[Table], flags: Mapping[str, str], parser: TableParser, period: Any) -> None:
        self.flags, self.parser = flags, parser
        self.tables = [table.without_blank_rows() for table in tables]
        timed = {part: table for part, table in enumerate(self.tables) if "time" in table and len(table)}
        for table in (table for table in self.tables if "time" not in table):
            for role in flags.keys() & table.columns:
                raise DataError(f"{table.source} has no time column for {flags[role]!r}. Add one.")
        if not timed:
            raise DataError(f"{tables[0].source} has no row with a time. Check the file and the names given.")
        codes, ids = zip(*(read_ids(table, "subject") for table in timed.values()), strict=True)
        refuse_respelt(ids, [table.origin for table in timed.values()], tables[0].source)
        self.subjects, positions = unite(ids)
        frames = [
            self._read(table).assign(part=part, position=np.arange(len(table)), subject=position[own])
            for (part, table), position, own in zip(timed.items(), positions, codes, strict=True)
        ]
        rows = pd.concat(frames, ignore_index=True).sort_values(["subject", "time"], kind="stable")
        self._refuse_repeats(rows)
        rows = self._until_the_end(rows)
        self.period = self._period(rows, period)
        self.rows = rows.assign(end=self._ends(rows))

    def by_table(self) -> Iterator[tuple[Table, pd.DataFrame | None]]:
        """Each table's rows that are kept, with what is known of them if they have times."""
        for part, table in enumerate(self.tables):
            own = self.rows[self.rows["part"] == part].sort_values("position")
            yield (table.take(own["position"].to_numpy()), own) if "time" in table else (table, None)

    def follow_up(self, events: list[str]) -> Table:
        rows, clock = self.rows, self.parser.times.clock
        start = rows.groupby("subject")["time"].min().to_numpy()
        last = rows.sort_values(["subject", "time", "ending"]).drop_duplicates("subject", keep="last")
        stop = np.where(last["lost"], last["time"], last["end"])
        if not clock.dated and rows["time"].max() >= 0:
            self._refuse(
                last[(last["time"] < 0) & last["ending"].between(0, len(events) - 1)],
                lambda row: (
                    f"{self._flag(row.ending)!r} is 1 at {row.time:g}, before entry at 0. Remove this subject or, if "
                    "follow-up does start before 0, add a constant to every time."
                ),
            )
            start = np.minimum(start.clip(min=0), stop)
        reason = np.array([*events, "", ""])[last["ending"]]
        table = Table(self.tables[0].source, {"subject": as_text(self.subjects)}, np.arange(len(last)) + 1)
        return table.with_columns(reason=pa.array(reason)).with_times(start=start, stop=stop)

    def _read(self, table: Table) -> pd.DataFrame:
        options, none = self.parser.options, np.zeros(len(table), bool)
        marks(table)
        time = self.parser.times.read(table, "time")
        table.refuse(np.isnan(time), "the time is empty. Give the start of the row's period, or remove the row.")
        ending, unknown = np.full(len(table), -1), none
        for place, role in enumerate(self.flags):
            if role in table:
                value = self._indicator(table, role)
                for row in np.flatnonzero((value == 1) & (ending >= 0))[:1]:
                    raise DataError(f"{table.place(row)}: {self._both(ending[row], place)}")
                ending[value == 1] = place
                if role != CENSORING and (value == 0).any():  # In a column of ones and blanks, a blank means no.
                    unknown = unknown | np.isnan(value)
        # A binary outcome may be carried forward too, like the event that it stands for.
        unread = [*(options.static or []), *(name for name, kind in options.outcomes.items() if kind == "binary")]
        columns = [name for name in table.columns if name.startswith("=") and name[1:] not in unread]
        columns = [name for name in columns if options.covariates is None or name[1:] in options.declared]
        filled = np.any([none, *(has_value(table, name, options) for name in columns)], axis=0)
        return pd.DataFrame({"time": time, "ending": ending, "unknown": unknown, "filled": filled})

    def _indicator(self, table: Table, role: str) -> Float[np.ndarray, " rows"]:
        read = values_of(table.with_columns(value=table[role]).only("value"), self.parser.options)
        value, words = read.number, ANSWERS | (LTMLE if role == CENSORING else {})
        if read.word is not None and read.words is not None:
            meant = np.array([words.get(word.lower(), np.nan) for word in read.words.to_pylist()])
            value = np.where(read.word < 0, value, meant[read.word])
        table.refuse(
            read.filled & ~np.isin(value, (0, 1)),
            lambda row: (
                f"{self.flags[role]!r} is {table.cell(role, row)!r}. Write 1 in the period when it happens and 0 "
                "before, with a column for each kind of event, or list that value in missing=."
            ),
        )
        return value

    def _refuse_repeats(self, rows: pd.DataFrame) -> None:
        """Sources may share a period, if they hold different columns."""
        columns = {name for table in self.tables for name in table.columns} - {"subject", "time", "person"}
        for parts in {tuple(part for part, table in enumerate(self.tables) if name in table) for name in columns}:
            own = rows[rows["part"].isin(parts)]
            self._refuse(
                own[own.duplicated(["subject", "time"])],
                lambda row: (
                    f"the period at {self._shown(row.time)} has two rows. Keep one, or give each episode its own id."
                ),
            )

    def _until_the_end(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Without the empty rows that follow an ending in a table that was wide."""
        endings = rows[rows["ending"] >= 0].drop_duplicates("subject").set_index("subject")
        rows = rows.join(endings[["time", "ending"]].add_prefix("final_"), on="subject")
        after, other = (
            rows["time"] > rows["final_time"],
            (rows["ending"] >= 0) & (rows["ending"] != rows["final_ending"]),
        )
        self._refuse(rows[other & ~after], lambda row: self._both(row.final_ending, row.ending))

        def problem(row: Any) -> str:
            is_event = list(self.flags)[int(row.final_ending)] != CENSORING
            fix = (
                "if it does not end follow-up, list it in outcomes="
                if is_event
                else "if 1 means observed, swap 0 and 1"
            )
            return (
                f"there is a row at {self._shown(row.time)}, but {self._flag(row.final_ending)!r} ended follow-up in "
                f"the period at {self._shown(row.final_time)}. Remove the later rows or, {fix}."
            )

        self._refuse(rows[after & (rows["filled"] | other)], problem)
        self.parser.audit["empty rows after the end of follow-up"] += int(after.sum())
        rows = rows[~after]
        is_last = rows["time"] == rows.groupby("subject")["time"].transform("max")
        unknown = (rows["unknown"] & is_last).groupby(rows["subject"]).transform("any") & rows["final_time"].isna()
        censored = rows["final_ending"] == (len(self.flags) - 1 if CENSORING in self.flags else np.nan)
        self.parser.audit["last rows with an empty event, taken as censored"] += rows["subject"][unknown].nunique()
        return rows.assign(lost=is_last & (censored | unknown))

    def _period(self, rows: pd.DataFrame, stated: Any) -> float:
        clock, rows = self.parser.times.clock, rows.assign(gap=rows.groupby("subject")["time"].diff())
        rows = rows[rows["gap"] > 0]
        if stated is not None:
            period = clock.duration(stated, "period")
        else:  # The lower median is a gap that occurs. Rounding takes off what the subtraction added.
            period = (
                float(f"{rows['gap'].quantile(interpolation='lower'):.10g}")
                if len(rows)
                else 1.0 * (clock.unit == STEP)
            )
        if not period:
            raise DataError(f"The length of a period is unknown or 0. Give period=, as a number of {clock.unit}s.")
        self._refuse(
            rows[abs(rows["gap"] / period - 1) > EVEN],
            lambda row: (
                f"the row at {self._shown(row.time)} follows one at {self._shown(row.time - row.gap)}, but a period "
                f"lasts {period:g}. Give every period a row, even an empty one. Number calendar months 0, 1, 2 and so "
                "on, and read uneven times with read_visits."
            ),
        )
        return period

    def _ends(self, rows: pd.DataFrame) -> Float[np.ndarray, " rows"]:
        """Where a row starts as a period ends, the two times are equal to the last bit."""
        clock, (times, which) = self.parser.times.clock, np.unique(rows["time"], return_inverse=True)
        if clock.dated:
            ends = clock.decision(timedelta(seconds=round(self.period * SECONDS[clock.unit], 3)), times)
        else:
            ends = np.array([float(f"{end:.15g}") for end in times + self.period])
        near = times[times.searchsorted(ends - 1e-9 * self.period).clip(max=len(times) - 1)]
        ends = np.where(abs(near - ends) <= 1e-9 * self.period, near, ends)[which]
        starts = rows.drop_duplicates(["subject", "time"])
        following = starts.groupby("subject")["time"].shift(-1).to_numpy()
        following = following[(~rows.duplicated(["subject", "time"])).cumsum().to_numpy() - 1]
        return np.where(np.isnan(following), ends, following)

    def _refuse(self, bad: pd.DataFrame, problem: Callable[[Any], str]) -> None:
        for row in bad.head(1).itertuples():
            others = f" ({len(bad) - 1:,} more like it.)" if len(bad) > 1 else ""
            raise DataError(f"{self.tables[row.part].place(row.position)}: {problem(row)}{others}")

    def _flag(self, place: float) -> str:
        return list(self.flags.values())[int(place)]

    def _both(self, one: float, other: float) -> str:
        return (
            f"both {self._flag(one)!r} and {self._flag(other)!r} are set, and follow-up can end in only one way. Keep "
            "the one that came first, and make the other 0 or empty."
        )

    def _shown(self, time: float) -> str:
        clock = self.parser.times.clock
        return str(np.datetime_as_string(clock.labels(np.array(time)), "auto")) if clock.dated else f"{time:.10g}"


def has_value(table: Table, column: str, options: Options) -> Bool[np.ndarray, " rows"]:
    """Which cells are neither empty nor a mark for a missing value, such as NA."""
    return values_of(table.with_columns(value=table[column]).only("value"), options).filled
