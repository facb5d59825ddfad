"""Dosing records in NONMEM's layout: a row per dose or observation, in the order they happened."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool

from irregular_data.cohort import Cohort, spans
from irregular_data.errors import DataError, require_known
from irregular_data.readers.assemble import assemble
from irregular_data.readers.ids import id_texts
from irregular_data.readers.intake import Intake
from irregular_data.readers.names import key
from irregular_data.readers.nonmem_text import records
from irregular_data.readers.numbers import cells, marks, numbers, with_bounds
from irregular_data.readers.options import Options, Outcomes
from irregular_data.readers.rows import changes
from irregular_data.readers.sources import Wanted
from irregular_data.readers.table import Table, texts

MAX_DOSES = 10_000_000
NUMBERS = ("EVID", "MDV", "AMT", "RATE", "DUR", "ADDL", "II", "SS", "CENS")
DATES = ("DATE", "DAT1", "DAT2", "DAT3")


def read_nonmem(
    source: Any,
    *,
    time_unit: str = "hour",
    outcomes: Outcomes | None = None,
    treatments: Mapping[str, str] | None = None,
    columns: Sequence[str] | None = None,
    ignore: str = "#",
    occasion: str = "OCC",
    steady_state: int | None = None,
    **options: Any,
) -> Cohort:
    """Read a NONMEM data set as the outcome `dv` and the treatment `dose`. Rows at one time keep their order.

    Several endpoints (DVID, or else CMT) become `dv_1`, `dv_2` and so on, and doses into several
    compartments `dose_1`, `dose_2`. With both boluses and infusions, the latter are `infusion`.
    Other columns, in lower case, are static features if no subject's value changes, or else covariates.

    Args:
        source: A path or a frame.
        outcomes: The endpoints to forecast; the others become covariates. By default, all.
        treatments: The doses' names and kinds, where a file must match another that had more of them.
        columns: The columns' names by position, as in $INPUT. "DROP" skips one.
        ignore: The first character of comment lines, as in IGNORE=. "@" stands for any letter.
        occasion: The column whose change allows TIME to start again.
        steady_state: How many earlier doses stand for a steady-state (SS) row. Without it, such rows are refused.
        **options: The options of `read_events`.
    """
    options = {"ties": "row_order"} | options
    chosen = Options.of(read_nonmem, outcomes=outcomes or "dv", treatments=treatments, time_unit=time_unit, **options)
    if steady_state is not None and (not isinstance(steady_state, int) or steady_state < 1):
        raise DataError(f"steady_state={steady_state!r} must be a whole number of doses, at least 1.")
    optional = {name: name for name in (*NUMBERS, *DATES, "CMT", "DVID", "C")} | {"occasion": occasion}
    wanted = Wanted({"subject": "ID", "time": "TIME", "DV": "DV"}, optional, others=True)
    columns = columns and ["" if name.upper() in ("DROP", "SKIP") else name for name in columns]
    intake = Intake(chosen)
    data = _Records(records(source, wanted, columns, ignore, chosen), steady_state, intake)

    observations, doses, covariates = data.observations(), data.doses(), list(data.covariates())
    endpoints, given = (sorted(set(texts(table["variable"]))) for table in (observations, doses))
    kinds = dict(zip(texts(doses["variable"]), np.where(doses.filled("end"), "rate", "bolus").tolist(), strict=True))
    for name in chosen.outcomes if len(endpoints) > 1 and outcomes else ():
        require_known("outcome", name, endpoints)
    for name in given if treatments else ():
        if chosen.treatments.get(name) != kinds[name]:
            raise DataError(f"{doses.source} holds the {kinds[name]} {name!r}. Declare it so in treatments=.")
    intake.declare(
        replace(
            chosen,
            outcomes=chosen.outcomes if outcomes or not endpoints else endpoints,
            treatments=treatments or {name: kinds[name] for name in given},
        )
    )
    return assemble([*covariates, observations, doses], intake)


class _Records:
    def __init__(self, table: Table, steady_state: int | None, intake: Intake) -> None:
        self.intake, self.steady_state = intake, steady_state
        options = intake.options
        for name in table.columns.keys() & DATES:
            raise DataError(f"{table.source} has the column {name}. Join it to TIME as one timestamp, or drop it.")
        marks(table)
        table = intake.keep(table, table.filled("subject") | table.filled("time"), "rows with no value")
        self.time = intake.times.read(table, "time")
        table.refuse(
            np.isnan(self.time), "TIME is empty. If the row is a comment, give its first character as ignore=."
        )
        self.number = {name: np.nan_to_num(numbers(table, name, options)) for name in NUMBERS}  # A null is 0.
        evid, amount = self.number["EVID"], self.number["AMT"]
        self.is_dose = (amount != 0) | (self.number["RATE"] != 0)
        if "EVID" in table:
            # rxode2 writes a bolus into compartment n as n01.
            self.is_dose = np.isin(evid, (1, 4)) | ((evid % 100 == 1) & (evid > 0) & (evid < 10_000))
            table.refuse(~self.is_dose & ~np.isin(evid, (0, 2, 3)), "EVID is {EVID}. Use NONMEM's codes, 0 to 4.")
            table.refuse(~self.is_dose & (amount != 0), "AMT is {AMT}, but EVID is {EVID}. A dose has EVID 1 or 4.")
        self.table = self._with_episodes(table.with_times(time=self.time))

    def _with_episodes(self, table: Table) -> Table:
        """A reset, a new steady state, a restart of TIME or a return to an earlier ID opens another episode."""
        person = id_texts(table, "subject")
        arrives, falls = changes(person), np.diff(self.time, prepend=-np.inf) < 0
        new = arrives | np.isin(self.number["EVID"], (3, 4))
        if "occasion" in table:
            new |= falls & changes(texts(table["occasion"]))
        earlier_doses = pd.Series(self.is_dose).groupby(new.cumsum()).cumsum().to_numpy() - self.is_dose
        new |= self.is_dose & np.isin(self.number["SS"], (1, 3)) & (earlier_doses > 0)
        table.refuse(
            falls & ~new,
            "TIME falls to {time}. Sort the rows, mark a reset with EVID 3 or 4, or name the column of occasions "
            "with occasion=.",
        )
        number = pd.Series(new).groupby(person).cumsum().to_numpy()
        self.episode = new.cumsum()
        table = table.with_columns(position=3 * np.arange(len(table)))
        if not (number > 1).any():
            return table
        self.intake.audit["episodes that follow another with the same ID"] += int((new & (number > 1)).sum())
        return table.with_columns(person=person, subject=person + "/" + number.astype(str).astype(object))

    def _events(self, turn: int, **columns: Any) -> Table:
        """Within one row, covariates come first, then the observation, then the dose."""
        table = self.table.only("subject", "person", "time")
        return table.with_columns(position=self.table["position"].to_numpy() + turn, **columns)

    def _names(self, stem: Any, rows: Bool[np.ndarray, " rows"], *by: str) -> pa.Array:
        """The stem, with a suffix from the first of these columns if the rows or the options have several."""
        suffix = next((id_texts(self.table, name) for name in by if name in self.table), np.full(len(rows), "", object))
        names = np.where(suffix == "", stem, stem + np.full(len(rows), "_", object) + suffix)
        several = len(set(suffix[rows])) > 1 or set(names[rows]) & set(self.intake.options.declared)
        return pa.array(names if several else np.broadcast_to(stem, len(rows)).astype(object), pa.string())

    def observations(self) -> Table:
        table, number = self.table, self.number
        value = cells(table, "DV", self.intake.options)
        stated = value.filled & (value.number != 0)  # A 0 also stands for no value.
        counts = number["MDV"] % 100 == 0
        observed = counts & np.where(self.is_dose, stated & ("MDV" in table), number["EVID"] == 0)
        self.intake.audit["DV values on rows that are no observation"] += int((stated & ~observed).sum())
        signs = np.array(["", "<", ">"], object)[np.sign(number["CENS"]).astype(int)]
        names = self._names("dv", observed, "DVID", "CMT")
        return self._events(1, variable=names, value=with_bounds(table, "DV", signs)).where(observed)

    def doses(self) -> Table:
        table, dosed = self.table, self.is_dose
        amount, rate, duration, more, gap, steady = (self.number[n] for n in ("AMT", "RATE", "DUR", "ADDL", "II", "SS"))
        rate = np.divide(amount, duration, out=rate.copy(), where=(duration > 0) & np.isin(rate, (0, -2)))
        for bad, problem in [
            (
                rate < 0,
                "RATE is {RATE}, which leaves the infusion's length to a model. Give its rate, or a column DUR.",
            ),
            ((rate > 0) & (amount == 0), "an infusion has no AMT, so it has no length. Give the amount infused."),
            ((more < 0) | (more % 1 != 0), "ADDL is {ADDL}. Give the number of further doses."),
            (((more > 0) | (steady != 0)) & (gap <= 0), "ADDL or SS needs the time between doses. Give II."),
            (
                (steady != 0) & (self.steady_state is None),
                "SS is {SS}, which implies earlier doses that are not listed. Say how many with steady_state=.",
            ),
        ]:
            table.refuse(dosed & bad, problem)
        earlier = np.where(dosed & (steady != 0), self.steady_state or 0, 0)
        counts = np.where(dosed, earlier + 1 + more, 0)
        table.refuse(
            counts.cumsum() > MAX_DOSES, f"ADDL and SS make over {MAX_DOSES:,} doses. Check ADDL, or split the file."
        )

        infused = rate > 0
        mixed = (dosed & ~infused).any() or any(name.startswith("infusion") for name in self.intake.options.treatments)
        names = self._names(np.where(infused & mixed, "infusion", "dose").astype(object), dosed, "CMT")
        row = np.repeat(np.arange(len(table)), counts.astype(np.int64))
        repeat = spans(-earlier, counts.astype(np.int64))
        self.intake.audit["doses added for ADDL and SS"] += int(np.count_nonzero(repeat))
        # Rounded so that 3 times 0.1 ties with a row at 0.3, where an unlisted dose comes last.
        time = np.where(repeat == 0, self.time[row], np.round(self.time[row] + repeat * gap[row], 10))
        length = np.divide(amount, rate, out=np.full(len(table), np.nan), where=infused)
        doses = self._events(2, variable=names, value=np.where(infused & (amount > 0), rate, amount)).take(row)
        position = np.where(repeat == 0, doses["position"].to_numpy(), 3 * len(table))
        return doses.with_times(time=time, end=np.round(time + length[row], 10)).with_columns(position=position)

    def covariates(self) -> Iterator[Table]:
        """A column is repeated on every row, so only its changes are events."""
        options = self.intake.options
        for column in (name for name in self.table.columns if name.startswith("=")):
            name, value = column[1:].lower(), cells(self.table, column, options)
            rows = np.flatnonzero(value.filled)
            word = np.zeros(len(rows)) if value.word is None else value.word[rows]
            rows = rows[changes(self.episode[rows], np.nan_to_num(value.number[rows]), word)]
            events = self._events(0, variable=name, value=self.table[column]).take(rows)
            constant = changes(self.episode[rows]).all() and key(name) not in map(key, options.covariates or [])
            static = constant or key(name) in map(key, options.static or [])
            yield events.with_times(time=np.full(len(rows), np.nan)) if static else events
