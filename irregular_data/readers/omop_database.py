"""An OMOP database's tables, their dates, and the episodes that their rows belong to."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from irregular_data.errors import DataError
from irregular_data.parsing.columns import Wanted
from irregular_data.parsing.ids import id_texts
from irregular_data.parsing.parser import TableParser
from irregular_data.parsing.sources import joined, locate, tables, whole
from irregular_data.parsing.table import Table, distinct, fit, trimmed
from irregular_data.parsing.times import Times
from irregular_data.readers.codes import with_codes
from irregular_data.readers.episodes import as_table, during
from irregular_data.readers.exposures import Instants, days_later

PERIOD = "observation_period_id"
LOCAL_MIDNIGHT = r".*[T ]00:00(?::00(?:\.0*)?)? ?[+-].*"


class Database:
    def __init__(
        self, source: str | os.PathLike[str] | Mapping[str, Any], episode: str | None, parser: TableParser
    ) -> None:
        self.source, self.episode, self.parser = source, episode and episode.lower(), parser
        self._dates = Times(parser.options)  # Apart from the datetimes, which may have a zone.
        self.episodes = self._episodes()

    def table(self, name: str, wanted: Wanted) -> Table | None:
        """A table that need not be there."""
        found = self._find(name)
        return None if found is None else whole(found, wanted, self.parser.options)

    def rows(self, name: str, wanted: Wanted, more: Mapping[str, str], names: Mapping[str, str]) -> Table:
        """The rows of these concepts, with their subject, their time and, if that is only a date, its `day_end`."""
        parser, found = self.parser, self._find(name)
        if found is None:
            raise DataError(
                f"There is no {name} table. Give a folder with {name}.csv or .parquet, or a mapping with it."
            )
        ids = {"person": "person_id"} | ({} if self.episode == PERIOD else {"subject": self.episode or "person_id"})
        parts = []
        for table in tables(found, Wanted({**ids, **wanted.required}, {**wanted.optional, **more}), parser.options):
            parts.append(parser.named(with_codes(table, "concept", parser.options), "concept", names.get))
        table = joined(parts)
        time, day_end = self.when(table, "time")
        table.refuse(np.isnan(time), "{variable!r} has no date. Add it, or remove the row.")
        table = table.with_times(time=time, day_end=day_end)
        if self.episode is None:
            return table
        subject = id_texts(table, "subject")
        if self.episodes is not None:  # The day's end belongs to the next day.
            spans = self.episodes.assign(stop=np.nextafter(self.episodes["stop"], -np.inf))
            subject = np.where(subject == "", during(spans, id_texts(table, "person"), time), subject)
        table = table.with_columns(subject=pa.array(subject, pa.string()))
        return parser.keep(table, subject != "", "rows outside every episode")

    def when(self, table: Table, column: str) -> tuple[Instants, Instants]:
        """The datetime, or else the date; and the end of that day where no time of day is known."""
        times = self.parser.times
        time = times.read(table, column)
        dated = np.isnan(time) & table.filled(f"{column}_date")
        time = time.copy()
        time[dated] = self._dates.read(table.where(dated), f"{column}_date")
        table.refuse(
            np.where(dated, not self._dates.clock.dated, not times.clock.dated) & ~np.isnan(time),
            "its date is a number. Write dates as 2026-03-04, or give time_format=.",
        )
        unknown = times.at_midnight(time)
        if times.clock.zoned and column in table:
            codes, values = distinct(table[column])
            unknown |= fit(trimmed(values), LOCAL_MIDNIGHT)[codes]
        return time, np.where(unknown, days_later(time, 1, times.clock), np.nan)

    def follow_up(self) -> None:
        """Fix the clock, and each subject's start, stop and reason. Call it once the events' times are read."""
        parser, spans = self.parser, self.episodes
        wanted = Wanted({"person": "person_id", "time_date": "death_date"}, {"time": "death_datetime"})
        deaths = self.table("death", wanted) if parser.options.follow_up is None else None
        died = pd.DataFrame(columns=["earliest", "latest"], dtype=float)
        if deaths:
            time, day_end = self.when(deaths, "time")
            died = pd.DataFrame({"earliest": time, "latest": np.fmax(time, day_end)})
            died = died.groupby(id_texts(deaths, "person")).min()
        if not parser.times.clock.dated:
            parser.times.keep_to(self._dates.clock, "the tables have dates")

        if spans is None:
            spans = pd.DataFrame(columns=["subject", "person", "start", "stop"]).astype({"start": float, "stop": float})
        if self.episode is None:
            parser.audit["gaps between a person's observation periods"] += int(spans["person"].duplicated().sum())
            spans = spans.groupby("person").agg({"start": "min", "stop": "max"})
            spans = spans.reindex(spans.index.union(died.index)).rename_axis("person").reset_index()
            spans["subject"] = spans["person"]
        spans = spans.join(died, on="person")
        # Counting deaths that came to light after follow-up, but not the survival of the others, would raise risks.
        late = (spans["earliest"] >= spans["stop"]) & (spans["latest"] > spans["stop"])
        dies = spans["earliest"].notna() & ~late & ~(spans["latest"] < spans["start"])
        parser.audit["deaths outside follow-up"] += len(died) - spans["person"][dies].nunique()
        spans["stop"] = np.fmin(spans["stop"], spans["latest"].where(dies))
        spans["reason"] = np.where(dies, "death", "")
        if parser.options.follow_up is None and len(spans):
            parser.options.follow_up = as_table(spans[["subject", "start", "stop", "reason"]], "the follow-up")

    def _find(self, name: str) -> Any:
        if isinstance(self.source, Mapping):
            return next((table for given, table in self.source.items() if given.lower() == name), None)
        return locate(Path(self.source).expanduser(), name)

    def _episodes(self) -> pd.DataFrame | None:
        """The subject, person, start and stop of each observation period, or of each visit if those are asked for."""
        column = self.episode or PERIOD
        name = column.removesuffix("_id")
        stem, ends = name.removesuffix("_occurrence"), {"start": "start", "stop": "end"}
        wanted = Wanted(
            {"subject": self.episode or "person_id", "person": "person_id"}
            | {f"{role}_date": f"{stem}_{end}_date" for role, end in ends.items()},
            {role: f"{stem}_{end}_datetime" for role, end in ends.items()},
        )
        table = self.table(name, wanted)
        if table is None and self.episode == PERIOD:
            raise DataError(f"episode={PERIOD!r} needs the observation_period table. Add it, or leave episode= out.")
        if table is None:
            return None
        frame = pd.DataFrame({role: id_texts(table, role) for role in ("subject", "person")})
        return frame.assign(start=self.when(table, "start")[0], stop=np.fmax(*self.when(table, "stop")))
