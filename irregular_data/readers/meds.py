"""The Medical Event Data Standard: Parquet shards of subject_id, time, code and value."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool

from irregular_data.clock import SECONDS
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, lists_options, require_known
from irregular_data.names import lookalike
from irregular_data.parsing.columns import Wanted
from irregular_data.parsing.ids import id_texts
from irregular_data.parsing.numbers import numbers
from irregular_data.parsing.options import (
    Bounds,
    Censored,
    Conversions,
    DateOnly,
    Decimal,
    Hold,
    Missing,
    Names,
    Options,
    Outcomes,
    Repeats,
    Sheet,
    Ties,
    listed,
    names_by_code,
)
from irregular_data.parsing.parser import TableParser
from irregular_data.parsing.sources import whole
from irregular_data.parsing.table import Table, labels, texts
from irregular_data.readers.assemble import assemble
from irregular_data.readers.episodes import as_table, during, static_table
from irregular_data.readers.exposures import highest
from irregular_data.variables import RATES

START, END = "INFUSION_START", "INFUSION_END"
EXTRAS = {"began": "start", "ended": "end", "origin": "table"}  # What meds_etl adds.


@lists_options
def read_meds(
    root: str | os.PathLike[str],
    *,
    outcomes: Outcomes,
    treatments: Mapping[str, str] | None = None,
    time_unit: str,
    codes: Mapping[str, Names] | None = None,
    split: Names = None,
    episode: str | None = None,
    span: tuple[str, str] | None = None,
    occurrences: Names = None,
    order: str = "order_id",
    unit: str | None = "unit",
    covariates: Names = None,
    static: Names = None,
    categorical: Names = None,
    follow_up: Any = None,
    units: Mapping[str, str] | None = None,
    convert: Conversions | None = None,
    bounds: Bounds | None = None,
    ties: Ties | None = None,
    repeats: Repeats | None = None,
    date_only: DateOnly | None = None,
    max_hold: Hold = None,
    missing: Missing = None,
    censored: Censored = None,
    decimal: Decimal = None,
    dayfirst: bool | None = None,
    time_format: str | None = None,
    encoding: str = Options.encoding,
    sheet: Sheet = None,
    ignore_columns: Names = None,
) -> Cohort:
    """Read the variables named here from a MEDS dataset, one shard at a time.

    Args:
        root: The folder that holds `data/` and `metadata/`.
        outcomes, treatments, time_unit: As in `read_events`.
        codes: Each name's codes. "LAB//220052" covers "LAB//220052//mmHg". A name not given here is its own code.
        split: The splits of `metadata/subject_splits.parquet` to read. By default, everyone.
        episode: A column such as "icustay_id". Each of its values becomes a subject, whose person is subject_id.
        span: The codes that open and close an episode. By default, its first and last rows do.
        occurrences: Names whose rows count as 1, for codes that have no value. Such a rate is on or off.
        order: The column that pairs an INFUSION_START row with its INFUSION_END.
        unit: The column with each row's unit, if the shards have it. None turns the check of units off.
        repeats: What to do with equal doses. By default they add up, but are refused under one order.
        date_only: Which rows may be dates among timestamps. By default, "midnight": a date means 00:00.
        covariates, static, categorical, follow_up, units, convert, bounds, ties, max_hold, missing, censored, decimal,
            dayfirst, time_format, encoding, sheet, ignore_columns: As in `read_events`.

    Returns:
        The cohort. Print it to see what was merged or left out.

    Example:
        >>> import os, pandas as pd
        >>> os.makedirs("meds/data")
        >>> times = pd.to_datetime(["2026-01-05 08:00", "2026-01-05 09:30"])
        >>> rows = {"subject_id": 1, "time": times, "code": "LAB//220052//mmHg", "numeric_value": [58.0, 67.0]}
        >>> pd.DataFrame(rows).to_parquet("meds/data/0.parquet")
        >>> cdeite.read_meds("meds", outcomes=["map"], codes={"map": "LAB//220052"}, time_unit="hour")
        Cohort of 1 subjects (1 persons) and 2 events, in hours...
    """
    chosen = Options.of(locals())
    patterns = names_by_code({name: name for name in chosen.declared} | dict(codes or {}))
    if chosen.covariates is not None:
        chosen.covariates += [name for name in codes or {} if name not in chosen.declared]
    folder = Path(root).expanduser()
    shards = sorted(folder.glob("data/**/*.parquet"))
    if not shards:
        raise DataError(f"{folder} has no data/**/*.parquet. Give the folder that holds data/ and metadata/.")
    wanted = Wanted(
        {"person": "subject_id", "time": "time", "code": "code"} | ({"episode": episode} if episode else {}),
        {"value": "numeric_value", "text": "text_value", "order": order} | EXTRAS | ({"unit": unit} if unit else {}),
    )
    parser = TableParser(chosen)
    reader = _Shards(parser, patterns, span, listed(occurrences) or [], unit is not None, repeats is None)
    return assemble(reader.events(shards, wanted, _members(folder, listed(split), chosen)), parser)


def _members(root: Path, splits: list[str] | None, options: Options) -> set[str] | None:
    if splits is None:
        return None
    table = whole(root / "metadata/subject_splits.parquet", Wanted({"id": "subject_id", "split": "split"}), options)
    found = texts(table["split"])
    for split in splits:
        require_known("split", split, sorted(set(found)))
    return set(id_texts(table, "id")[np.isin(found, splits)])


def _prefixes(code: str) -> list[str]:
    """The code and its parents, longest first. meds_etl parts them with one slash, and others with two."""
    mark = "//" if "//" in code else "/"
    parts = code.split(mark)
    return [mark.join(parts[:count]) for count in range(len(parts), 0, -1)]


def _under(table: Table, *patterns: str) -> Bool[np.ndarray, " rows"]:
    which, codes = labels(table["code"])
    return np.array([not set(patterns).isdisjoint(_prefixes(code)) for code in codes])[which]


@dataclass
class _Shards:
    parser: TableParser
    patterns: dict[str, str]  # The name that each code, and every code under it, is read as.
    span: tuple[str, str] | None
    occurrences: list[str]
    checks_units: bool
    refuses_copies: bool
    seen: set[str] = field(default_factory=set)

    def events(self, shards: list[Path], wanted: Wanted, members: set[str] | None) -> Iterator[Table]:
        parser, spans = self.parser, []
        for shard in shards:
            table = whole(shard, wanted, parser.options)
            self.seen.update(prefix for code in labels(table["code"])[1] for prefix in _prefixes(code))
            if members is not None:
                inside = pd.Series(id_texts(table, "person")).isin(members).to_numpy()
                table = parser.keep(table, inside, "rows of other splits")
            if not len(table):
                continue
            table = self._timed(table)
            episodes = self._episodes(table)
            spans.append(episodes[["subject", "start", "stop", "reason"]])
            if episodes["age"].notna().any() and "age" not in self.patterns.values():
                yield static_table(episodes.dropna(subset="age"), "age", table.source)
            asked = self._bounded(parser.named(table, "code", self._name))
            self._refuse_copies(asked)
            asked = self._paired(asked, table.where(_under(table, END)))
            yield from self._valued(self._placed(asked, episodes))
        for code in self.span or ():
            require_known("code in span", code, self.seen if code in self.seen else sorted(self.seen))
        unasked = self.seen.difference(*map(_prefixes, self.patterns))
        for pattern in self.patterns.keys() - self.seen:
            if close := lookalike(pattern, unasked):
                raise DataError(f"No row has the code {pattern!r}, but some have {close!r}. Correct it in codes=.")
        if parser.options.follow_up is None and spans:
            parser.options.follow_up = as_table(pd.concat(spans), "the episodes")

    def _pattern(self, code: str) -> str:
        return next((prefix for prefix in _prefixes(code) if prefix in self.patterns), "")

    def _name(self, code: str) -> str | None:
        return self.patterns.get(self._pattern(code))

    def _kind(self, table: Table, *kinds: str) -> Bool[np.ndarray, " rows"]:
        names = [name for name in self.patterns.values() if self.parser.catalogue.kind(name) in kinds]
        return np.isin(texts(table["variable"]), names)

    def _timed(self, table: Table) -> Table:
        """meds_etl stamps sex and race with the time of birth. They are static, and start no record."""
        time, birth = self.parser.times.read(table, "time"), _under(table, "MEDS_BIRTH")
        born = pd.Series(np.where(birth, time, np.nan)).groupby(id_texts(table, "person")).transform("min").to_numpy()
        which, codes = labels(table["code"])
        has_role = np.array([self._name(code) in self.parser.options.kinds for code in codes])[which]
        event = has_role | table.filled("value") | _under(table, "MEDS_BIRTH", "MEDS_DEATH", *self.span or ())
        return table.with_times(time=np.where((time == born) & ~event, np.nan, time))

    def _episodes(self, table: Table) -> pd.DataFrame:
        """Each episode's subject, person, start, stop, age at the start, and reason for stopping."""
        person, time = id_texts(table, "person"), self.parser.times.read(table, "time")
        birth = _under(table, "MEDS_BIRTH")
        opens, closes = (_under(table, code) for code in self.span) if self.span else (~birth, ~birth)
        rows = pd.DataFrame({"subject": id_texts(table, "episode") if "episode" in table else person, "person": person})
        for name, which in {"start": opens, "stop": closes, "born": birth, "died": _under(table, "MEDS_DEATH")}.items():
            rows[name] = np.where(which, time, np.nan)
        episodes = rows[rows["subject"] != ""].groupby(["subject", "person"]).agg({"start": "min", "stop": "max"})
        episodes = episodes.reset_index().join(rows.groupby("person")[["born", "died"]].min(), on="person")
        years = SECONDS[self.parser.options.time_unit] / SECONDS["year"]
        episodes["age"] = (episodes["start"] - episodes["born"]) * years
        dies = episodes["died"] <= episodes["stop"]
        episodes["reason"] = np.where(dies, "death", "")
        if not self.span:  # Bills and prescriptions run on after a death, which is often only a date.
            died, times = episodes["died"].to_numpy(), self.parser.times
            latest = np.where(times.at_midnight(died), times.next_day(died), died)
            episodes["stop"] = np.fmin(episodes["stop"], np.where(dies & ~(latest < episodes["start"]), latest, np.nan))
        return episodes

    def _refuse_copies(self, table: Table) -> None:
        """Equal doses are common in hospital records, but not under one order."""
        ordered = table.where(table.filled("order") & self._kind(table, "bolus", *RATES) & self.refuses_copies)
        keys = {name: id_texts(ordered, name) for name in ("person", "order")} | {"code": texts(ordered["code"])}
        ordered.refuse(
            pd.DataFrame(keys | {"time": self.parser.times.read(ordered, "time")}).duplicated().to_numpy(),
            "{code} repeats a row of order {order}, which would double the dose. Give repeats='drop' to keep one of "
            "each, or repeats='add' if both were given.",
        )

    def _bounded(self, table: Table) -> Table:
        """meds_etl keeps a dose's end in a column, and its start too where `time` is when it was entered."""
        times, is_rate = self.parser.times, self._kind(table, *RATES)
        time, end = times.read(table, "time").copy(), np.full(len(table), np.nan)
        given = self._kind(table, "bolus", *RATES) & table.filled("began")
        time[given], end[is_rate] = times.read(table.where(given), "began"), times.read(table.where(is_rate), "ended")
        if "origin" in table:  # An OMOP end date includes its day.
            dated = (texts(table["origin"]) == "drug_exposure") & times.at_midnight(end)
            end = np.where(dated, times.next_day(end), end)
        return table.with_times(time=time, end=end) if (given | ~np.isnan(end)).any() else table

    def _paired(self, table: Table, ends: Table) -> Table:
        """Give each infusion's start the time of its end and, if it is a bolus, the amount and unit stated there.

        Replaying the rows would fail: at a change of rate, the new start may come before the old end.
        """
        parser, starts = self.parser, _under(table, START)
        if not starts.any():
            return table
        table.refuse(starts & ~table.filled("order"), "{code} has no order id to find its end by. Give order=.")

        def keys(rows: Table) -> pd.MultiIndex:
            item = [code.partition("//")[2] for code in texts(rows["code"])]
            parts = [id_texts(rows, "person"), id_texts(rows, "order"), np.array(item, object)]
            turn = pd.Series(parser.times.read(rows, "time")).groupby(parts).rank(method="first")
            return pd.MultiIndex.from_arrays([*parts, turn])

        partner = np.full(len(table), -1)
        partner[starts] = keys(ends).get_indexer(keys(table.where(starts)))
        parser.audit["infusions with no end, held until the next row"] += int((starts & (partner < 0)).sum())
        bolus, options = starts & self._kind(table, "bolus"), parser.options
        rate, amount = numbers(table, "value", options), np.append(numbers(ends, "value", options), np.nan)[partner]
        end = np.where(
            starts, np.append(parser.times.read(ends, "time"), np.nan)[partner], parser.times.read(table, "end")
        )
        seconds = np.round((end - parser.times.read(table, "time")) * SECONDS[options.time_unit])
        # A start with no rate is a bolus if it ends within a minute. A longer one runs at its amount per hour.
        uncharted = (
            starts & np.isnan(rate) & self._kind(table, *RATES) & ~np.isin(texts(table["variable"]), self.occurrences)
        )
        spread = uncharted & (seconds > 60)
        value = np.select([bolus, spread], [amount, 3600 * amount / np.where(spread, seconds, 1)], rate)
        if "unit" in table:
            stated = np.append(texts(ends["unit"]), "")[partner]
            unit = np.select([bolus, spread & (stated != "")], [stated, stated + "/hour"], texts(table["unit"]))
            table = table.with_columns(unit=unit)
        infused, pushed = bolus & ~np.isnan(rate), uncharted & ~spread
        parser.audit["infusions of a drug read as a bolus"] += int(infused.sum())
        parser.audit["boluses of a drug read as a rate"] += int(pushed.sum())
        return table.with_columns(value=value).with_times(end=end).where(~infused & ~pushed)

    def _placed(self, table: Table, episodes: pd.DataFrame) -> Table:
        """A row with no episode goes to the one it falls in, or, with no time either, to each of the person's."""
        if "episode" not in table:
            return table.with_columns(subject=table["person"])
        subject, person = id_texts(table, "episode"), id_texts(table, "person")
        time = self.parser.times.read(table, "time")
        subject = np.where(subject == "", during(episodes, person, time), subject)
        shared = np.flatnonzero((subject == "") & np.isnan(time))
        copies = pd.DataFrame({"row": shared, "person": pd.array(person[shared], "string")}).merge(
            episodes, on="person"
        )
        rows = np.concatenate([np.flatnonzero(subject != ""), copies["row"]])
        self.parser.audit["rows outside every episode"] += len(table) - len(np.unique(rows))
        return table.take(rows).with_columns(subject=np.concatenate([subject[subject != ""], copies["subject"]]))

    def _valued(self, table: Table) -> Iterator[Table]:
        """What follows a pattern in a code is a number's unit, as in LAB//1//mmHg, or a category, as in GENDER//F."""
        which, codes = labels(table["code"])
        rest = np.array([re.sub("^//?", "", code[len(self._pattern(code)) :]) for code in codes], object)[which]
        counted = np.isin(texts(table["variable"]), self.occurrences)
        number = np.where(counted, 1.0, numbers(table, "value", self.parser.options))
        coded = ~table.filled("time") | self._kind(table, "choice", "category")
        text, unit = (texts(table[name]) if name in table else np.full(len(table), "") for name in ("text", "unit"))
        unit = np.where(unit == "", np.where(coded, "", rest), unit)
        unit[(unit == "UNK") | counted | (not self.checks_units)] = ""
        last = np.array([code.rpartition("/")[2] for code in codes], object)[which]  # Where each code is listed whole.
        text = np.where(coded & (text == ""), np.where(rest == "", last, rest), text)
        table.refuse(
            self._kind(table, "bolus", *RATES) & np.isnan(number) & (text == "") & ~_under(table, START),
            "{code} has no value, so the dose of {variable!r} is unknown. Count each such row as 1 with "
            "occurrences=[{variable!r}].",
        )
        on = counted & table.filled("end") & self._kind(table, *RATES)
        table = table.only("subject", "person", "time", "end", "variable")
        table = table.with_columns(unit=pa.array(unit, pa.string()), value=number)
        yield table.where(~np.isnan(number) & ~on)
        yield table.with_columns(value=pa.array(text, pa.string())).where(np.isnan(number))
        if on.any():
            yield highest(table.where(on), self.parser)
