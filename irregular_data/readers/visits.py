"""Tables with one row per visit and a column per variable."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from irregular_data.cohort import Cohort
from irregular_data.errors import DataError
from irregular_data.readers.assemble import assemble
from irregular_data.readers.intake import NOT_ASKED, Intake
from irregular_data.readers.numbers import marks
from irregular_data.readers.options import Names, Options, Outcomes
from irregular_data.readers.sources import Wanted, tables
from irregular_data.readers.table import Table


def read_visits(
    source: Any,
    *,
    outcomes: Outcomes,
    treatments: Mapping[str, str] | None = None,
    time_unit: str,
    subject: str = "subject",
    time: str = "time",
    covariates: Names = None,
    static: Names = None,
    end: str | None = None,
    reported: str | None = None,
    person: str | None = None,
    **options: Any,
) -> Cohort:
    """Read a table with one row per visit and a column per variable. An empty cell is no event.

    `static` names the columns that hold one value per subject. Every other column is a covariate,
    unless `covariates` lists those to keep. `end` is when the row's rates stop. The other arguments
    are those of `read_events`.
    """
    roles = {"outcomes": outcomes, "treatments": treatments, "covariates": covariates, "static": static}
    chosen = Options.of(read_visits, time_unit=time_unit, **roles, **options)
    extras = {"time": time, "end": end, "reported": reported, "person": person}
    named = {role: name for role, name in extras.items() if name is not None}
    wanted = Wanted({"subject": subject}, somewhere=named | {f"={name}": name for name in chosen.declared}, others=True)
    intake = Intake(chosen)
    return assemble(_melted(tables(source, wanted, chosen), intake), intake)


def _melted(visits: Iterable[Table], intake: Intake) -> Iterator[Table]:
    """A table of events for each column whose name starts with "="."""
    options, count = intake.options, 0
    for table in visits:
        marks(table)  # One column's numbers may show how to read another's.
        names = [name[1:] for name in table.columns if name.startswith("=")]
        filled = {name: table.filled(f"={name}") for name in names}
        used = np.any(list(filled.values()), axis=0)
        shared = table.only("subject", "time", "end", "reported", "person")
        time = np.full(len(table), np.nan)
        time[used] = intake.times.read(intake.keep(shared, used, "rows with no value"), "time")
        shared = shared.with_times(time=time)
        position, count = 2 * (count + np.arange(len(table))), count + len(table)
        for name in names:
            events = shared.with_columns(
                variable=name, value=table[f"={name}"], position=position + (name in options.treatments)
            ).where(filled[name])
            if name in (options.static or []):
                yield events.with_times(time=np.full(len(events), np.nan))
            elif options.covariates is not None and name not in options.declared:
                intake.audit[NOT_ASKED] += len(events)
            elif "time" not in table:
                raise DataError(f"{table.source} has no time column for {name!r}. Add one, or list it in static=.")
            else:
                yield events
