"""What a cohort holds once per subject: static features, persons and follow-up."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float
from numpy.typing import NDArray

from irregular_data.cohort import Cohort
from irregular_data.errors import DataError
from irregular_data.names import spellings
from irregular_data.parsing.columns import STOPS, WHEN, Meaning, Wanted
from irregular_data.parsing.ids import as_text, find, id_texts, loosely, unite
from irregular_data.parsing.numbers import MISSING
from irregular_data.parsing.parser import TableParser
from irregular_data.parsing.sources import whole
from irregular_data.parsing.table import Table, flags, labels
from irregular_data.parsing.ties import shown
from irregular_data.rows import Rows
from irregular_data.variables import Variable

WITHOUT_EVENTS = "follow-up rows of subjects with no events"
FOLLOW_UP = Wanted(
    {"subject": "subject", "stop": "stop"},
    {"start": "start", "reason": "reason"},
    meanings=[
        Meaning(
            "reason",
            r"(?:end|stop|exit|discharge|vital|death|censor(?:ing)?|followup|fu|event)?"
            r"(?:reason|cause|status|event|outcome|disposition)(?:s|type|code|of\w+|for\w+)?|dod|cnsr|\w*expireflag|"
            rf"(?:is|dateof|timeof)?(?:alive|dead|died|death|deceased|mortality|censor(?:ed|ing)?){WHEN}",
            "If it says why follow-up stops, make it a column 'reason' of words such as 'death', empty where censored.",
        ),
        Meaning(
            "start",
            rf"{WHEN}(?:start(?:ed)?|begin|entry|enrol+(?:ed|ment)|from){WHEN}|intime|t0",
            "If it says when follow-up starts, rename it 'start'.",
        ),
        Meaning(
            "end",
            STOPS,
            "If it says when follow-up stops, move it to 'stop', which is empty.",
            lambda table, column: table.filled(column) & ~table.filled("stop"),
        ),
    ],
)


def static_features(
    rows: Rows, features: tuple[Variable, ...], subjects: NDArray[Any], parser: TableParser
) -> pd.DataFrame:
    cell = (rows["subject"], rows["variable"])
    grid = np.full((len(subjects), len(features)), np.nan)
    grid[cell] = rows["value"]
    for row in np.flatnonzero(grid[cell] != rows["value"])[:1]:
        subject, feature = rows["subject"][row], rows["variable"][row]
        one, two = (shown(features[feature], value) for value in (rows["value"][row], grid[subject, feature]))
        raise DataError(
            f"{parser.source}, subject {subjects[subject]}: the static feature {features[feature].name!r} is both "
            f"{one} and {two}. Keep one value, or make it a covariate with times."
        )
    parser.audit["repeats of a static value"] += len(rows["value"]) - int(np.count_nonzero(~np.isnan(grid)))
    columns = {
        feature.name: pd.Categorical.from_codes(np.nan_to_num(values, nan=-1).astype(int), list(feature.categories))
        if feature.kind == "category"
        else values
        for feature, values in zip(features, grid.T, strict=True)
    }
    return pd.DataFrame(columns, index=pd.RangeIndex(len(subjects)))


def persons(subjects: NDArray[Any], parser: TableParser) -> NDArray[Any] | None:
    if not parser.persons:
        return None
    owners, names = zip(*parser.persons, strict=True)
    subject = pc.index_in(pa.concat_arrays(owners), as_text(subjects)).to_numpy()
    ids, parts = unite(names)
    stated, person = np.concatenate(parts), np.full(len(subjects), -1)
    person[subject] = stated
    for row in np.flatnonzero(person[subject] != stated)[:1]:
        raise DataError(
            f"{parser.source}: subject {subjects[subject[row]]} belongs to the persons {ids[stated[row]]} and "
            f"{ids[person[subject[row]]]}. Give each episode an id of its own."
        )
    for subject in subjects[person < 0][:1]:
        raise DataError(f"{parser.source}: subject {subject} has no person. Add the column to a table that it is in.")
    return ids[person]


def with_follow_up(cohort: Cohort, parser: TableParser) -> Cohort:
    """Subjects that the table omits, and its empty cells, get first row to last."""
    table = parser.options.follow_up
    if not isinstance(table, Table):
        wanted = replace(FOLLOW_UP, aliases={"subject": [parser.subject], "stop": ["end"]})
        table = whole(table, wanted, parser.options, "follow_up")
    table = table.without_blank_rows()
    subject = find(table, "subject", as_text(cohort.subjects))
    known = subject >= 0
    if not known.any():
        table.refuse(~known, f"no subject of this table has events. Use their ids, such as {cohort.subjects[0]}.")
    absent = table.where(~known)
    alike = pc.is_in(
        loosely(pa.array(id_texts(absent, "subject"), pa.string())),
        loosely(as_text(np.delete(cohort.subjects, subject[known]))),
    )
    absent.refuse(
        flags(alike), "the events spell this id with other leading zeros or letter case. Spell the two alike."
    )
    parser.audit[WITHOUT_EVENTS] += int((~known).sum())
    table, subject = table.where(known), subject[known]
    table.refuse(np.bincount(subject)[subject] > 1, "the subject has several rows. Give each episode its own id.")

    start, stop = np.full((2, len(cohort)), np.nan)
    start[subject], stop[subject] = parser.times.read(table, "start"), _stops(table, cohort.last[subject], parser)
    table.refuse((stop < start)[subject], "follow-up stops at {stop}, before its start at {start}. Correct the row.")
    start = np.where(np.isnan(start), np.fmin(cohort.starts, stop), start)
    stop = np.where(np.isnan(stop), np.fmax(cohort.last, start), stop)
    reason = np.full(len(cohort), None, object)
    if "reason" in table:
        codes, words = labels(table["reason"])
        table.refuse_errors("reason", codes, pa.array(words))
        empty = {*MISSING, *map(str.lower, parser.options.missing)}
        spelt = spellings(words[code] for code in np.unique(codes) if words[code].lower() not in empty)
        reason[subject] = np.array([spelt.get(word) for word in words], object)[codes]
    frame = pd.DataFrame({"start": start, "stop": stop, "reason": pd.Series(reason, dtype=object)})
    return replace(cohort, followed=frame, clock=parser.times.clock)


def _stops(table: Table, last: Float[np.ndarray, " rows"], parser: TableParser) -> Float[np.ndarray, " rows"]:
    """Among timestamps, follow-up that stops on a date includes that day."""
    times = parser.times
    stop, is_date = times.parse(table, "stop")
    if not times.has_hours:
        return stop
    stated = ~np.isnan(stop)
    # pandas holds a date as a midnight, which shows once somebody has a row later on their last day.
    if times.at_midnight(stop[stated]).all() and ((stop < last) & (last < times.next_day(stop))).any():
        is_date = stated
    parser.audit["follow-up stops with no time, moved to the day's end"] += int(is_date.sum())
    return np.where(is_date, times.next_day(stop), stop)
