"""Tables with one row per visit and a column per variable."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, lists_options
from irregular_data.names import key
from irregular_data.parsing.columns import Wanted, record_columns
from irregular_data.parsing.numbers import marks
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
    for_plain_table,
)
from irregular_data.parsing.parser import NOT_ASKED, TableParser
from irregular_data.parsing.sources import tables
from irregular_data.parsing.table import Table
from irregular_data.readers.assemble import assemble


@lists_options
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
    """Read a table with one row per visit and a column per variable. An empty cell is no event.

    A column such as `fluid_unit` holds each row's unit of `fluid`.

    Args:
        source, outcomes, treatments, time_unit: As in `read_events`. Every declared name must be a column.
        subject, time: The columns that say who and when.
        covariates: The other timed columns to keep. By default, all.
        static: The columns that hold one value per subject.
        end: The column that says when the row's rates stop.
        reported, person: Further columns, as in `read_events`.
        categorical, follow_up, units, convert, bounds, ties, repeats, date_only, max_hold, missing, censored, decimal,
            dayfirst, time_format, encoding, sheet, ignore_columns: As in `read_events`.

    Returns:
        The cohort. Print it to see what was merged or left out.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"subject": 1, "time": [0, 42], "marker": [11.2, 9.8], "steroid": [20, None]})
        >>> cdeite.read_visits(table, outcomes=["marker"], treatments={"steroid": "rate"}, time_unit="day")
        Cohort of 1 subjects and 3 events, in days...
    """
    chosen = Options.of(for_plain_table(locals()))
    declared = {f"={name}": name for name in chosen.declared}
    wanted = Wanted({"subject": subject}, somewhere={"time": time} | declared, others=True, units=True)
    wanted = record_columns(wanted, chosen, end=end, reported=reported, person=person)
    parser = TableParser(chosen, subject)
    cohort = assemble(melted(tables(source, wanted, chosen), parser), parser)
    parser.catalogue.refuse_stray_rows()
    if ties is None:
        _refuse_final_outcomes(cohort, parser.source)
    return cohort


def melted(visits: Iterable[Table], parser: TableParser) -> Iterator[Table]:
    """A table of events for each column whose name starts with "="."""
    options, count = parser.options, 0
    for table in visits:
        marks(table)  # One column's numbers may show how to read another's.
        names = [name[1:] for name in table.columns if name.startswith("=")]
        filled = {name: table.filled(f"={name}") for name in names}
        used = np.any(list(filled.values()), axis=0)
        shared = table.only("subject", "time", "end", "reported", "person")
        time, is_date = np.full(len(table), np.nan), np.zeros(len(table), bool)
        time[used], is_date[used] = parser.times.parse(parser.keep(shared, used, "rows with no value"), "time")
        shared = shared.with_times(time=time).with_columns(**{"time is a date": is_date})
        position, count = 2 * (count + np.arange(len(table))), count + len(table)
        for name in names:
            columns = {
                "variable": name,
                "value": table[f"={name}"],
                "position": position + (name in options.treatments),
            }
            if (unit := f"unit of {key(name)}") in table:
                columns["unit"] = table[unit]
            events = shared.with_columns(**columns).where(filled[name])
            if name in (options.static or []):
                yield events.with_times(time=np.full(len(events), np.nan))
            elif options.covariates is not None and name not in options.declared:
                parser.audit[NOT_ASKED] += len(events)
            elif "time" not in table:
                raise DataError(f"{table.source} has no time column for {name!r}. Add one, or list it in static=.")
            else:
                yield events


def _refuse_final_outcomes(cohort: Cohort, source: str) -> None:
    """In a table of periods the outcome follows its row's treatment. Read as coming first, it reverses the effect."""
    if len(cohort) < 2 or not cohort.names("treatment"):
        return
    ended = np.array([variable.name in cohort.rules["ends"] for variable in cohort.variables])
    visits = cohort.where(~(ended[cohort.variable] & (cohort.value == 0)))  # A rate's stop is no visit.
    owner = visits.owner
    final = visits.time == visits.time[visits.offsets[owner + 1] - 1]
    if final.all():  # One visit each, as of new patients.
        return
    beside = np.bincount(owner[final & visits.is_treatment], minlength=len(cohort)) > 0
    returned = np.bincount(owner[~final], minlength=len(cohort)) > 0
    for index, name in enumerate(cohort.names("outcome")):
        occurs = visits.variable == index
        if binary := np.isin(visits.value[occurs], (0, 1)).all():
            occurs &= visits.value == 1
        if not final[occurs].all():
            continue
        for event in np.flatnonzero(occurs & (beside & (returned | binary))[owner])[:1]:
            raise DataError(
                f"{source}, subject {cohort.subjects[owner[event]]}: {name!r} is {visits.value[event]:g} at "
                f"{cohort.clock.labels(visits.time[event])}. It occurs only on last rows, beside a treatment, so it "
                "may follow that treatment, but would be read as coming before it. If it follows, give it in a second "
                "table whose time is the period's end, t + 1. If it is an event, you can instead drop it, name another "
                "outcome, and give follow_up= a table of subject, stop = t + 1 and reason. For even periods, "
                "read_periods does both. If it does come first, give ties='measurements_first'."
            )
