"""NONMEM's date items, which turn clock times into hours since a subject's first row."""

import datetime
import re

import numpy as np
from jaxtyping import Float, Int

from irregular_data.errors import DataError
from irregular_data.parsing.parser import TableParser
from irregular_data.parsing.table import Table, labels, texts
from irregular_data.readers.nonmem_labels import DATES

LAST_20 = 50  # NM-TRAN's default: two-digit years up to this one are 20xx.


def hours(table: Table, item: str, person: Int[np.ndarray, " rows"], parser: TableParser) -> Float[np.ndarray, " rows"]:
    """`person` numbers the records, each of which starts at 0."""
    clock, codes, words = parser.times.read(table, "time"), *labels(table[item])
    if parser.times.clock.unit != "hour" or parser.times.clock.dated:
        raise DataError(
            f"{table.source} has the column {item}, which makes TIME the hour of the day. Give time_unit='hour', or, "
            f"if TIME is whole without it, columns={{'{item}': 'DROP'}}."
        )
    order = "dmy" if parser.options.dayfirst and item == "DATE" else DATES[item]
    day = np.array([_day(word, order) for word in words])[codes]
    table.refuse(
        np.isnan(day),
        f"{item} is {{{item}!r}}, which is no date in the order {'-'.join(order)}. Correct it, or label the column by "
        f"its order, as in columns={{{{'{item}': 'DAT1'}}}}: DATE is m-d-y, DAT1 d-m-y, DAT2 y-m-d and DAT3 y-d-m.",
    )
    first = np.unique(person, return_index=True)[1][person]
    table.refuse(
        (clock >= 24) & (texts(table["time"]) != "24:00") & (day != day[first]),
        f"TIME is {{time}} on a later {item}, so its days would count twice. If TIME is the time elapsed, give "
        f"columns={{{{'{item}': 'DROP'}}}}.",
    )
    return np.round((day - day[first]) * 24 + clock - clock[first], 10)


def _day(word: str, order: str) -> float:
    """One number is a day of the study, and two lack the year."""
    if re.fullmatch(r"-?\d{1,6}(\.0*)?", word):
        return float(word)
    parts = re.split(r"\D", re.sub(r"[ T]00:00:00[.0]*$", "", word))
    if len(parts[0]) == 4 and order[0] != "y":  # A frame's own dates.
        order = "ymd"
    try:
        date = dict(zip(order if len(parts) == 3 else order.replace("y", ""), map(int, parts), strict=True))
        year = date.get("y", 2001)
        year += 0 if year > 99 else 2000 if year <= LAST_20 else 1900
        return datetime.date(year, date["m"], date["d"]).toordinal()
    except (ValueError, OverflowError):
        return np.nan
