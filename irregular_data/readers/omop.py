"""Measurements, drug exposures and follow-up in the OMOP Common Data Model."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Int

from irregular_data.clock import SECONDS
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, lists_options, require_known
from irregular_data.names import unit_key
from irregular_data.parsing.columns import Wanted
from irregular_data.parsing.ids import id_texts
from irregular_data.parsing.numbers import numbers, with_bounds
from irregular_data.parsing.options import (
    Bounds,
    Censored,
    Conversions,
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
from irregular_data.parsing.table import Table, distinct, texts
from irregular_data.readers.assemble import assemble
from irregular_data.readers.episodes import static_table
from irregular_data.readers.exposures import Instants, days_later, highest, trust_ids
from irregular_data.readers.omop_database import Database

OPERATORS = {"4171756": "<", "4171754": "<=", "4172704": ">", "4171755": ">="}
SEXES = {"8507": "M", "8532": "F"}
MEASUREMENT = Wanted(
    {"concept": "measurement_concept_id", "time_date": "measurement_date", "value": "value_as_number"},
    {"time": "measurement_datetime", "operator": "operator_concept_id"},
)
PERSON = Wanted({"id": "person_id", "sex": "gender_concept_id", "born": "year_of_birth"})
EXPOSURE = Wanted(
    {"concept": "drug_concept_id", "time_date": "drug_exposure_start_date"},
    {"time": "drug_exposure_start_datetime", "end": "drug_exposure_end_datetime", "end_date": "drug_exposure_end_date"}
    | {name: name for name in ("drug_exposure_id", "quantity", "days_supply", "refills")},
)


@lists_options
def read_omop(
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    outcomes: Outcomes,
    treatments: Mapping[str, str] | None = None,
    time_unit: str,
    concepts: Mapping[str, Any],
    episode: str | None = None,
    occurrences: Names = None,
    daily: Names = None,
    unit: str | None = "unit_source_value",
    covariates: Names = None,
    static: Names = None,
    categorical: Names = None,
    follow_up: Any = None,
    units: Mapping[str, str] | None = None,
    convert: Conversions | None = None,
    bounds: Bounds | None = None,
    ties: Ties | None = None,
    repeats: Repeats | None = None,
    date_only: Literal["midnight"] | None = None,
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
    """Read measurements and drug exposures, with sex, year of birth and follow-up where their tables are there.

    Args:
        source: A folder of the tables, or a mapping from a table's name to its path or frame.
        outcomes, time_unit: As in `read_events`.
        treatments: A "bolus" is `quantity` at the start. A "rate" is `quantity` spread over the exposure.
        concepts: Each name's concept ids. For a drug, a mapping from id to strength multiplies each `quantity`.
        episode: "visit_occurrence_id", "observation_period_id" or another column, whose values become the subjects.
        occurrences: Drugs whose quantity is not read. A bolus counts as 1, and a rate is 1 while any exposure runs.
        daily: Rates whose quantity is not read, since `concepts` maps each of their ids to the dose a day.
        unit: The column that spells a measurement's unit. None turns the check of units off.
        follow_up: A table, as in `read_events`. By default, from the observation periods or visits, and deaths.
        date_only: "midnight" takes a measurement with only a date as known at 00:00. By default, where other rows
            have a time of day, it is known only at the day's end.
        covariates, static, categorical, units, convert, bounds, ties, repeats, max_hold, missing, censored, decimal,
            dayfirst, time_format, encoding, sheet, ignore_columns: As in `read_events`.

    Returns:
        The cohort. Print it to see what was merged or left out.

    Example:
        >>> import pandas as pd
        >>> rows = {"person_id": 1, "measurement_concept_id": 1001, "value_as_number": [8.9, 7.6]}
        >>> tables = {"measurement": pd.DataFrame(rows).assign(measurement_date=["2026-01-05", "2026-03-02"])}
        >>> cdeite.read_omop(tables, outcomes=["hba1c"], concepts={"hba1c": [1001]}, time_unit="day")
        Cohort of 1 subjects (1 persons) and 2 events, in days...
    """
    require_known("date_only", date_only, ("midnight", None))
    chosen = Options.of(locals(), repeats="refuse")
    for name in [*chosen.kinds, *(chosen.covariates or [])]:
        require_known("name in concepts:", name, concepts)
    for name, kind in chosen.treatments.items():
        require_known(f"kind of the drug {name!r}:", kind, ("bolus", "rate"))
    drugs = _Drugs(
        {name: concepts[name] for name in chosen.treatments}, listed(occurrences) or [], listed(daily) or [], chosen
    )
    measured = {name: ids for name, ids in concepts.items() if name not in chosen.treatments}
    parser = TableParser(chosen)
    return assemble(_events(Database(source, episode, parser), measured, drugs, unit, date_only), parser)


def _events(
    database: Database, measured: Mapping[str, Any], drugs: _Drugs, unit: str | None, date_only: str | None
) -> Iterator[Table]:
    parser = database.parser
    units = {"unit": unit, "unit_id": "unit_concept_id"} if unit else {}
    rows = [_measurements(database.rows("measurement", MEASUREMENT, units, names_by_code(measured)), parser.options)]
    if drugs.concepts:
        units = {"unit": "dose_unit_source_value"} if unit else {}
        rows.append(database.rows("drug_exposure", EXPOSURE, units, names_by_code(drugs.concepts)))
        trust_ids(rows[-1], parser, "drug_exposure_id")
    database.follow_up()

    # Where there are only dates, a day's measurements come before its doses. Among times, they may be of any hour.
    measurements, *exposures = rows
    timed = any(not table.filled("day_end").all() for table in rows)
    if timed and not date_only and measurements.filled("day_end").any():
        measurements = measurements.with_times(reported=parser.times.read(measurements, "day_end"))
        parser.audit["measurements with no time of day, known at its end"] += int(measurements.filled("day_end").sum())
    yield measurements
    for table in exposures:
        yield from drugs.doses(table, database)

    if people := database.table("person", PERSON):
        sex = [SEXES.get(concept) for concept in id_texts(people, "sex")]
        known = {"sex": sex, "year_of_birth": numbers(people, "born", parser.options)}
        pairs = (_distinct_rows(table, "subject", "person")[0] for table in rows)
        members = [pd.DataFrame({role: id_texts(table, role) for role in ("subject", "person")}) for table in pairs]
        episodes = pd.concat(members).drop_duplicates().join(pd.DataFrame(known, id_texts(people, "id")), on="person")
        yield from (static_table(episodes, name, people.source) for name in known)


def _measurements(table: Table, options: Options) -> Table:
    """One unit concept is one unit, however it is spelt. It goes by the spelling that the options use, if any."""
    few, which = _distinct_rows(table, "variable", "unit_id", "unit")
    units = pd.DataFrame({"name": texts(few["variable"]), "id": id_texts(few, "unit_id")})
    units["spelt"] = texts(few["unit"]) if "unit" in few else ""
    label = units["spelt"].to_numpy(object, copy=True)
    for (name, concept), rows in units[~units["id"].isin(["", "0"])].groupby(["name", "id"]):
        spellings = [*sorted(set(rows["spelt"]) - {""}), concept]
        stated = [options.units.get(name), *options.convert.get(name, ())]
        chosen = next(
            (one for wanted in stated for one in spellings if unit_key(one) == unit_key(wanted)), spellings[0]
        )
        label[(units["name"] == name) & units["spelt"].isin(spellings) & units["id"].isin(["", "0"])] = chosen
        label[rows.index] = chosen
    table = table.with_columns(unit=pa.DictionaryArray.from_arrays(which, pa.array(label, pa.string())))
    few, which = _distinct_rows(table, "variable", "operator")
    signs = np.array([OPERATORS.get(concept, "") for concept in id_texts(few, "operator")], object)
    return table.with_columns(value=with_bounds(table, "value", signs[which]))


def _distinct_rows(table: Table, *columns: str) -> tuple[Table, Int[np.ndarray, " rows"]]:
    """One row for each combination of these columns' values, and which of those each row has."""
    codes = [distinct(table[name])[0] for name in columns if name in table]
    combined = np.ravel_multi_index(codes, [int(own.max(initial=0)) + 1 for own in codes])
    _, first, which = np.unique(combined, return_index=True, return_inverse=True)
    return table.take(first), which


@dataclass
class _Drugs:
    concepts: Mapping[str, Any]
    occurrences: list[str]
    daily: list[str]
    options: Options

    def __post_init__(self) -> None:
        self.rates = [name for name, kind in self.options.treatments.items() if kind == "rate"]
        for name in self.occurrences:
            require_known("drug in occurrences", name, self.concepts)
        for name in self.daily:
            require_known("rate in daily", name, self.rates)
            if not isinstance(self.concepts[name], Mapping):
                raise DataError(
                    f"daily= lists {name!r}. Give its doses, as in concepts={{{name!r}: {{19078106: 25}}}}."
                )

    def doses(self, table: Table, database: Database) -> Iterator[Table]:
        options, names = self.options, texts(table["variable"])
        is_rate, counted, stated = (np.isin(names, group) for group in (self.rates, self.occurrences, self.daily))
        strengths = {
            str(id_): one for ids in self.concepts.values() if isinstance(ids, Mapping) for id_, one in ids.items()
        }
        strength = np.array([strengths.get(concept, np.nan) for concept in texts(table["concept"])], float)
        quantity = numbers(table, "quantity", options)
        table.refuse(
            ~(quantity > 0) & ~counted & ~stated,
            lambda row: (
                f"the quantity of {names[row]!r} is {'empty' if np.isnan(quantity[row]) else f'{quantity[row]:g}'}, so "
                f"its dose is unknown. Read it as given or not with occurrences=[{names[row]!r}], or, for a rate, map "
                f"each id to its dose a day in concepts= and give daily=[{names[row]!r}]."
            ),
        )
        end, length = self._extent(table, is_rate, database)
        table.refuse(
            is_rate & ~(length > 0) & ~counted & ~stated,
            "this {variable!r} does not end after it starts, so it has no rate. Correct it, or read a 'bolus'.",
        )
        per_day = SECONDS[options.time_unit] / SECONDS["day"]
        amount = quantity * np.nan_to_num(strength, nan=1) / np.where(is_rate & (length > 0), length, 1)
        unit = texts(table["unit"]) if "unit" in table else np.full(len(table), "", object)
        unit = np.where(is_rate & (unit != ""), unit + f"/{options.time_unit}", unit)
        table = table.with_times(end=np.where(is_rate, end, np.nan)).with_columns(
            value=np.select([counted, stated], [1, strength * per_day], amount),
            unit=pa.array(np.where(counted | ~np.isnan(strength), "", unit), pa.string()),
        )
        level = is_rate & (counted | stated)
        yield table.where(~level)
        if level.any():
            yield highest(table.where(level), database.parser)

    def _extent(
        self, table: Table, is_rate: Bool[np.ndarray, " rows"], database: Database
    ) -> tuple[Instants, Instants]:
        """When each exposure ends, and the time that its quantity is meant to last."""
        options, parser = self.options, database.parser
        start, clock = parser.times.read(table, "time"), parser.times.clock
        end, day_end = database.when(table, "end")
        # A timed exposure that runs into the next midnight is taken at its word.
        exact = table.filled("end") & ~table.filled("day_end") & (start < end) & (end <= days_later(start, 1, clock))
        whole_days = ~np.isnan(day_end) & ~exact
        supply = numbers(table, "days_supply", options)
        supplied = np.where(supply > 0, days_later(start, supply, clock), np.nan)
        end = np.where(whole_days, day_end, np.where(np.isnan(end), supplied, end))
        table.refuse(
            is_rate & np.isnan(end),
            "the exposure to {variable!r} has neither an end nor a days_supply. Give one, or read a 'bolus'.",
        )
        # The daily dose is neither raised by stopping early nor lowered by refills.
        refilled = numbers(table, "refills", options) > 0
        by_supply = is_rate & whole_days & (end > start) & ((supplied > end) | (refilled & (supplied < end)))
        parser.audit["exposures whose rate is by days_supply, which their dates differ from"] += int(by_supply.sum())
        return end, np.where(by_supply, supplied, end) - start
