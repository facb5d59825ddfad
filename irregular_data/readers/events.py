"""Tables with one row per measurement or treatment record."""

from collections.abc import Mapping
from typing import Any

from irregular_data.cohort import Cohort
from irregular_data.errors import lists_options
from irregular_data.parsing.columns import Wanted, record_columns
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
from irregular_data.parsing.parser import TableParser
from irregular_data.parsing.sources import tables
from irregular_data.readers.assemble import assemble


@lists_options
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
    reported: str | None = None,
    person: str | None = None,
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
    """Read a table with one row per measurement or treatment record. A row with no time is a static feature.

    Args:
        source: A CSV, Parquet or xlsx, Stata, SAS or SPSS path, a pandas or polars frame, or a list of these.
        outcomes: Names, or a mapping from name to "auto", "continuous", "positive", "binary", "count" or "ordinal".
            With an empty list, only the events in `follow_up` can be forecast.
        treatments: A mapping from name to "bolus", "rate", "choice", or "level" for a rate that may be negative.
        time_unit: "second", "minute", "hour", "day", "week", "month", "year", or "step" if it has no stated length.
            Times are numbers of it, or timestamps.
        subject, time, variable, value: The columns that every source has.
        end: The column that says when a rate stops. Rates with an end add up where they overlap.
        reported: The column that says when a value became known.
        person: The column that groups episodes, so that splits keep a person whole.
        unit: The column with each row's unit, or None for no check. This and the three above default to a column of
            their own name, if there is one.
        covariates: The other timed variables to keep. By default, all.
        static: The static features to keep. By default, all.
        categorical: The covariates and static features whose numbers are categories.
        follow_up: A table of `subject`, `stop`, and optionally `start` and `reason`. By default, first row to last.
        units: Each variable's unit, which is checked against each row's.
        convert: For each variable, the other units that it comes in. Each maps to a factor, to a function of an
            array, or to None to leave those rows out.
        bounds: The least and the greatest possible value of any measurement, as in {"spo2": (0, 100)}. None leaves an
            end open. A value outside is refused, and no forecast lies outside.
        ties: The order of rows at one time. By default, "measurements_first".
        repeats: What to do with a dose that looks copied: "refuse" (the default), "add" it, or "drop" it.
        date_only: Which rows may be dates among timestamps: "measurements" (the default), "day" for treatments too,
            or "midnight" if a date means 00:00.
        max_hold: How long a rate with no end lasts without a new row, for all rates or by name. By default, for ever.
        missing: More texts or numbers that mean no value, such as ["haemolysed", -1].
        censored: How to read <0.5 and >90: as the "limit", as "half" the limit for <, or "omit" them. By default,
            they are censored: the model is told only that the value lies beyond the limit.
        decimal: The decimal mark, where the file leaves it open.
        dayfirst: Whether 03/04/2026 is 3 April, where the file leaves it open.
        time_format: A `strptime` pattern, "excel" for serial dates, or "number" for numbers that look like dates.
        encoding: Any of Python's codecs. Excel's Western CSV is "cp1252".
        sheet: A workbook's sheet, by name or position, or a list of them. By default, the one with the columns.
        ignore_columns: Columns to leave unread, such as one that is only named like an end.

    Returns:
        The cohort. Print it to see what was merged or left out.

    Raises:
        DataError: Naming the source, the row or subject, the value and the way out.

    Example:
        >>> import pandas as pd
        >>> rows = [(1, 0, "map", 58), (1, 0.25, "pressor", 0.1), (1, 1.5, "map", 67)]
        >>> table = pd.DataFrame(rows, columns=["subject", "time", "variable", "value"])
        >>> cdeite.read_events(table, outcomes=["map"], treatments={"pressor": "rate"}, time_unit="hour")
        Cohort of 1 subjects and 3 events, in hours...
    """
    chosen = Options.of(for_plain_table(locals()))
    wanted = Wanted({"subject": subject, "time": time, "variable": variable, "value": value})
    unit_column = {} if unit is None else {"unit": None if unit == "unit" else unit}
    wanted = record_columns(wanted, chosen, end=end, reported=reported, person=person, **unit_column)
    parser = TableParser(chosen, subject)
    cohort = assemble(tables(source, wanted, chosen), parser)
    parser.catalogue.refuse_stray_rows()
    return cohort
