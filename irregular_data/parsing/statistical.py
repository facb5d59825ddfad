"""The files of Stata, SAS and SPSS, as frames. Special and user-defined missing values are empty cells."""

import codecs
import datetime
from collections.abc import Callable, Collection
from pathlib import Path

import pandas as pd

FORMATS = {".dta": "dta", ".sas7bdat": "sas7bdat", ".xpt": "xport", ".sav": "sav", ".zsav": "sav"}


def read_statistical(path: Path, encoding: str, textual: Callable[[list[str]], Collection[str]]) -> pd.DataFrame:
    """`textual` picks, from the header, the columns to show as their value labels if every value has one."""
    import pyreadstat

    form, codec = FORMATS[path.suffix.lower()], codecs.lookup(encoding).name
    read = getattr(pyreadstat, f"read_{form}")
    stated = None if codec == "utf-8" else codec  # Most of these files state their own.
    try:
        frame, about = read(path, encoding=stated)
        # pyreadstat makes a duration a time of day, so that 47:00 would be 23:00.
        if spans := [name for name in frame if isinstance(next(iter(frame[name].dropna()), None), datetime.time)]:
            ticks = read(path, encoding=stated, usecols=spans, disable_datetime_conversion=True)[0]
            frame[spans] = ticks[spans].apply(pd.to_timedelta, unit="ms" if form == "dta" else "s")
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, OverflowError) as error:
        raise ValueError(f"{error}. If it is delimited text, give it a name that ends in .csv.") from error
    for name in textual(list(frame)):
        labels = about.variable_value_labels.get(name, {})
        if labels and frame[name].dropna().isin(list(labels)).all():
            frame[name] = frame[name].map(labels)
    return frame
