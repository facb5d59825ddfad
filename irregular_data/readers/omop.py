"""The measurement, drug_exposure and person tables of the OMOP Common Data Model."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from irregular_data.clock import SECONDS
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, require_known
from irregular_data.readers.assemble import assemble
from irregular_data.readers.episodes import static_table
from irregular_data.readers.ids import id_texts
from irregular_data.readers.intake import Intake
from irregular_data.readers.numbers import numbers, with_bounds
from irregular_data.readers.options import Names, Options, Outcomes, listed, names_by_code
from irregular_data.readers.sources import Wanted, locate, tables, whole
from irregular_data.readers.table import Table, texts

OPERATORS = {"4171756": "<", "4171754": "<=", "4172704": ">", "4171755": ">="}
SEXES = {"8507": "M", "8532": "F"}
COLUMNS = {
    "measurement": Wanted(
        {"concept": "measurement_concept_id", "time_date": "measurement_date", "value": "value_as_number"},
        {
            "time": "measurement_datetime",
            "operator": "operator_concept_id",
            "unit": "unit_source_value",
            "unit_id": "unit_concept_id",
        },
    ),
    "drug_exposure": Wanted(
        {"concept": "drug_concept_id", "time_date": "drug_exposure_start_date", "end_date": "drug_exposure_end_date"},
        {
            "time": "drug_exposure_start_datetime",
            "end": "drug_exposure_end_datetime",
            "value": "quantity",
            "unit": "dose_unit_source_value",
        },
    ),
}


def read_omop(
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    outcomes: Outcomes,
    treatments: Mapping[str, str] | None = None,
    time_unit: str,
    concepts: Mapping[str, Any],
    episode: str | None = None,
    occurrences: Names = None,
    **options: Any,
) -> Cohort:
    """Read measurements and drug exposures, with sex and year of birth if there is a person table.

    Args:
        source: A folder of the tables, or a mapping from a table's name to its path or frame.
        treatments: A "bolus" is `quantity` at the start. A "rate" is `quantity` per `time_unit` until the end.
        concepts: Each name's concept ids. For a drug, a mapping from id to strength multiplies each `quantity`.
        episode: A column such as "visit_occurrence_id". Each of its values becomes a subject.
        occurrences: Drugs whose exposures count as 1, whatever their quantity.
        **options: The options of `read_events`.
    """
    chosen = Options.of(read_omop, outcomes=outcomes, treatments=treatments, time_unit=time_unit, **options)
    for name in [*chosen.kinds, *(chosen.covariates or [])]:
        require_known("name in concepts:", name, concepts)
    for name, kind in chosen.treatments.items():
        require_known(f"kind of the drug {name!r}:", kind, ("bolus", "rate"))
    if not isinstance(source, Mapping):
        source = {name: locate(Path(source).expanduser(), name) for name in (*COLUMNS, "person")}
    intake = Intake(chosen)
    return assemble(_events(source, concepts, episode, listed(occurrences) or [], intake), intake)


def _events(
    sources: Mapping[str, Any], concepts: Mapping[str, Any], episode: str | None, occurrences: list[str], intake: Intake
) -> Iterator[Table]:
    options, members = intake.options, []
    for name, columns in COLUMNS.items():
        drugs = name == "drug_exposure"
        own = {variable: ids for variable, ids in concepts.items() if (variable in options.treatments) == drugs}
        if not own:
            continue
        if sources.get(name) is None:
            raise DataError(
                f"There is no {name} table. Give a folder with {name}.csv or .parquet, or a mapping with it."
            )
        wanted = Wanted(
            {"subject": episode or "person_id", "person": "person_id", **columns.required}, columns.optional
        )
        for table in tables(sources[name], wanted, options):
            table = table.with_columns(concept=pa.array(id_texts(table, "concept"), pa.string()))
            table = intake.named(table, "concept", names_by_code(own).get)
            table = intake.keep(table, table.filled("subject") | (episode is None), "rows outside every episode")
            members.append(
                pd.DataFrame({role: id_texts(table, role) for role in ("subject", "person")}).drop_duplicates()
            )
            table = table.with_times(time=_when(table, "time", intake))
            yield _doses(table, own, occurrences, intake) if drugs else _measurements(table, options)
    if sources.get("person") is not None:
        columns = Wanted({"id": "person_id", "sex": "gender_concept_id", "born": "year_of_birth"})
        table = whole(sources["person"], columns, options)
        sex = [SEXES.get(concept) for concept in id_texts(table, "sex")]
        people = pd.DataFrame({"sex": sex, "year_of_birth": numbers(table, "born", options)}, id_texts(table, "id"))
        episodes = pd.concat(members).drop_duplicates().join(people, on="person")
        yield from (static_table(episodes, name, table.source) for name in people)


def _when(table: Table, column: str, intake: Intake, days_after_date: int = 0) -> np.ndarray:
    """The datetime where there is one, and otherwise the date."""
    exact, date = intake.times.read(table, column), np.full(len(table), np.nan)
    date[np.isnan(exact)] = intake.times.read(table.where(np.isnan(exact)), f"{column}_date")
    per_day = SECONDS["day"] / SECONDS[intake.options.time_unit]
    if days_after_date:  # Through whole days, so that it equals the next day's date to the last bit.
        date = intake.times.clock.from_microseconds((np.round(date / per_day) + days_after_date) * 86_400e6)
    return np.where(np.isnan(exact), date, exact)


def _measurements(table: Table, options: Options) -> Table:
    concept = id_texts(table, "unit_id")
    spelt = texts(table["unit"]) if "unit" in table else ""
    unit = np.where(table.filled("unit"), spelt, np.where(concept == "0", "", concept))
    signs = np.array([OPERATORS.get(concept, "") for concept in id_texts(table, "operator")], object)
    return table.with_columns(value=with_bounds(table, "value", signs), unit=pa.array(unit, pa.string()))


def _doses(table: Table, concepts: Mapping[str, Any], occurrences: list[str], intake: Intake) -> Table:
    options, names = intake.options, texts(table["variable"])
    strengths = {str(id_): one for ids in concepts.values() if isinstance(ids, Mapping) for id_, one in ids.items()}
    strength = np.array([strengths.get(concept, np.nan) for concept in texts(table["concept"])], float)
    amount = numbers(table, "value", options) * np.nan_to_num(strength, nan=1)
    is_rate = np.isin(names, [name for name, kind in options.treatments.items() if kind == "rate"])
    counted = np.isin(names, occurrences)
    end = np.where(is_rate, _when(table, "end", intake, days_after_date=1), np.nan)  # An end date includes its day.
    length = np.where(is_rate, end - intake.times.read(table, "time"), 1)
    table.refuse(
        ~(length > 0) & ~np.isnan(amount) & ~counted,
        "the exposure to {variable!r} does not end after it starts, so it has no rate. Correct it, or read a 'bolus'.",
    )
    table = table.with_times(end=end).with_columns(value=np.where(counted, 1, amount / np.where(length > 0, length, 1)))
    if "unit" not in table:
        return table
    unit = texts(table["unit"])
    unit = np.where(is_rate & (unit != ""), unit + f"/{options.time_unit}", unit)
    return table.with_columns(unit=pa.array(np.where(counted | ~np.isnan(strength), "", unit), pa.string()))
