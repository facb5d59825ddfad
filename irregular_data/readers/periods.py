"""Person-period tables, as gfoRmula and pygformula take them."""

import datetime
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, lists_options
from irregular_data.names import key, matches
from irregular_data.parsing.columns import Wanted, record_columns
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
    Sheet,
    listed,
)
from irregular_data.parsing.parser import TableParser
from irregular_data.parsing.sources import tables
from irregular_data.parsing.table import Table
from irregular_data.privacy import HANDFUL
from irregular_data.readers.assemble import assemble
from irregular_data.readers.period_rows import CENSORING, PeriodRows, has_value
from irregular_data.readers.visits import melted


@lists_options
def read_periods(
    source: Any,
    *,
    subject: str = "subject",
    time: str = "time",
    treatments: Mapping[str, str] | None = None,
    outcomes: Outcomes | None = None,
    events: Mapping[str, str] | Names = None,
    censoring: str | None = None,
    time_unit: str = "step",
    period: float | datetime.timedelta | None = None,
    covariates: Names = None,
    static: Names = None,
    person: str | None = None,
    categorical: Names = None,
    units: Mapping[str, str] | None = None,
    convert: Conversions | None = None,
    bounds: Bounds | None = None,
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
    """Read a table with one row per person and period, as gfoRmula and pygformula do.

    A row holds the covariates at its time, and then the treatment. Its outcomes and events happen by the next period,
    so they get that period's time. Rows before time 0 are history from before entry.

    Args:
        source, treatments: As in `read_events`.
        subject, time: The columns that say who, and when the period starts.
        outcomes: What is measured at the end of each period, or only of the last. It may be left out.
        events: The columns of 0 and 1 that end follow-up, or a mapping from each event's name to its column. A fit
            models them all as competing events.
        censoring: The column that is 1, or "censored", where the person is lost during the period. Follow-up then
            stops at the row's own time, as it does where a last row leaves an event empty.
        time_unit: What the times count. A "step" has no stated length. Dates are counted in days by default.
        period: The length of a period. By default, the time from one row to the next.
        covariates, static, person: As in `read_visits`.
        categorical, units, convert, bounds, max_hold, missing, censored, decimal, dayfirst, time_format, encoding,
            sheet, ignore_columns: As in `read_events`.

    Returns:
        The cohort, with each subject's follow-up.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"id": [1, 1, 2], "t0": [0, 1, 0], "A": [1, 0, 1], "Y": [0, 1, 0]})
        >>> cdeite.read_periods(table, subject="id", time="t0", treatments={"A": "rate"}, events=["Y"]).follow_up
           start  stop reason
        0    0.0   2.0      Y
        1    0.0   1.0   None
    """
    chosen = Options.of(locals(), outcomes=[])
    named = events.items() if isinstance(events, Mapping) else [(name, name) for name in listed(events) or []]
    ends = {str(name): str(column) for name, column in named}
    chosen.outcomes = {name: kind for name, kind in chosen.outcomes.items() if not matches(name, ends.values())}
    flags = {f"event {place}": column for place, column in enumerate(ends.values())}
    flags |= {} if censoring is None else {CENSORING: censoring}
    _require_one_role([subject, time, *chosen.declared], list(flags.values()))

    declared = {f"={name}": name for name in chosen.declared}
    wanted = _Long({"subject": subject}, somewhere={"time": time} | declared | flags, others=True, units=True)
    parser = TableParser(chosen, subject)
    parts = list(tables(source, record_columns(wanted, chosen, person=person), chosen))
    rows = PeriodRows(parts, flags, parser, period)
    chosen.follow_up = rows.follow_up(list(ends))
    cohort = assemble(melted(_visits(rows), parser), parser)
    parser.catalogue.refuse_stray_rows()
    _warn_of_events(cohort)
    return replace(cohort, rules=cohort.rules | {"events": list(ends), "period": rows.period})


class _Long(Wanted):
    """Recognises the wide form of ltmle and lmtp."""

    def find(self, header: list[str], source: str) -> dict[str, int]:
        try:
            return super().find(header, source)
        except DataError as error:
            numbered = [found for name in header if (found := re.fullmatch(r"(.+?)([._]?)\d+", name))]
            stems = pd.Series([found[1] for found in numbered], dtype=object)
            repeated = list(stems[stems.duplicated()].unique())
            if len(repeated) < 2 or matches(self.somewhere["time"], header):
                raise
            raise DataError(
                f"{error} If it has a row per person and a column per period, make it long first, as with "
                f"pd.wide_to_long(table, {repeated}, i={self.required['subject']!r}, j={self.somewhere['time']!r}, "
                f"sep={numbered[-1][2]!r}). Each outcome must then be on the row of the treatment that precedes it."
            ) from None


def _require_one_role(others: list[str], flags: list[str]) -> None:
    for place, column in enumerate(flags):
        if key(column) in map(key, [*others, *flags[:place]]):
            raise DataError(
                f"The column {column!r} has two roles. Give each event, and censoring, a column of its own."
            )


def _visits(rows: PeriodRows) -> Iterator[Table]:
    """Tables of visits: each row's covariates and treatments at its start, and its outcomes at its end."""
    parser = rows.parser
    outcomes = [f"={name}" for name in parser.options.outcomes]
    for table, own in rows.by_table():
        if own is None:
            yield table
            continue
        rest = table.only(*(name for name in table.columns if name not in outcomes))
        if any(name.startswith("=") for name in rest.columns):
            yield rest.with_times(time=own["time"].to_numpy())
        for name in (name for name in outcomes if name in table):
            one = table.only("subject", "person", name, f"unit of {key(name[1:])}").with_times(
                time=own["end"].to_numpy()
            )
            known = has_value(table, name, parser.options)
            yield parser.keep(one.where(known), ~own["lost"].to_numpy()[known], "outcomes of censored periods")


def _warn_of_events(cohort: Cohort) -> None:
    """An outcome that ends the record whenever it is 1 is an event, and its forecast would not be its risk."""
    for index, name in enumerate(cohort.names("outcome")):
        own = cohort.where(cohort.variable == index)
        raised, final = own.value == 1, own.time == cohort.ends[own.owner]
        if np.isin(own.value, (0, 1)).all() and raised.sum() >= HANDFUL <= (~final).sum() and final[raised].all():
            warnings.warn(
                f"The outcome {name!r} is 1 only on last rows, so it seems to end follow-up. As an outcome, its "
                f"forecast is the chance in one period. For the risk up to a time, list {name!r} in events= instead.",
                stacklevel=4,
            )
