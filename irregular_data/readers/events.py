"""Tables with one row per measurement or treatment record."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from irregular_data.cohort import Cohort
from irregular_data.readers.assemble import assemble
from irregular_data.readers.intake import Intake
from irregular_data.readers.options import Names, Options, Outcomes
from irregular_data.readers.sources import Wanted, tables
from irregular_data.readers.table import Table


def read_events(
    source: Any,
    *,
    outcomes: Outcomes,
    treatments: Mapping[str, str] | None = None,
    time_unit: str,
    subject: str = "subject",
    time: str = "time",
    variable: str = "variable",
    value: str = "value",
    end: str | None = None,
    covariates: Names = None,
    reported: str | None = None,
    person: str | None = None,
    unit: str | None = "unit",
    **options: Any,
) -> Cohort:
    """Read a table with one row per measurement or treatment record. A row with no time is a static feature.

    Args:
        source: A CSV, Parquet or xlsx path, a pandas or polars frame, or a list of these.
        outcomes: Names, or a mapping from name to "auto", "continuous", "positive" or "binary".
        treatments: A mapping from name to "bolus", "rate" or "choice".
        time_unit: "second", "minute", "hour", "day", "week" or "year". Times are numbers of it, or timestamps.
        subject, time, variable, value: The columns that every source has.
        end: The column that says when a rate stops. Rates with an end add up where they overlap.
        covariates: The other timed variables to keep. By default, all.
        reported: The column that says when a value became known.
        person: The column that groups episodes, so that splits keep a person whole.
        unit: The column with each row's unit, which is checked if the table has it.
        **options: `follow_up`, `units`, `ties`, `max_hold` and the other options in docs/data.md.

    Raises:
        DataError: Naming the source, the row or subject, the value and the way out.
    """
    chosen = Options.of(
        read_events, outcomes=outcomes, treatments=treatments, time_unit=time_unit, covariates=covariates, **options
    )
    extras = {"end": end, "reported": reported, "person": person, "unit": None if unit == "unit" else unit}
    named = {role: name for role, name in extras.items() if name is not None}
    wanted = Wanted(
        {"subject": subject, "time": time, "variable": variable, "value": value},
        optional=({"unit": "unit"} if unit == "unit" else {}) | ({} if end else {"unused": "end"}),
        somewhere=named,
    )
    return assemble(_with_warning(tables(source, wanted, chosen), chosen), Intake(chosen))


def _with_warning(batches: Iterator[Table], options: Options) -> Iterator[Table]:
    """An infusion whose end is overlooked would run for ever."""
    for table in batches:
        if "unused" in table and "rate" in options.treatments.values():
            message = f"{table.source} has a column 'end' that is not read. If rates stop then, give end='end'."
            warnings.warn(message, stacklevel=4)
        yield table
