"""A stream reads its rows by the readers' rules."""

import pandas as pd
import pytest

from cdeite import DataError
from cdeite.streaming.parser import EventParser
from cdeite.streaming.store import PatientStore
from irregular_data.scaling import Scaling
from tests.irregular_data.tables import frame, read

NOON = "2026-03-04 12:00"
ROWS = [("map", 60), ("pressor", 1), ("fluid", 5), ("rhythm", "sinus")]


@pytest.fixture(scope="module")
def cohort():
    times = ("2026-03-04 08:00", "2026-03-04 09:00")
    return read([(subject, time, *row) for subject in range(6) for time in times for row in ROWS])


def parser(cohort, **options):
    return EventParser(Scaling.of(cohort), cohort, **options)


def test_a_column_named_like_an_options(cohort):
    row = {"subject": 1, "time": NOON, "variable": "pressor", "value": 2, "stop": "2026-03-04 13:00"}
    for events in (row, pd.DataFrame([row])):
        with pytest.raises(DataError, match="end='stop'"):
            parser(cohort).read(events)
        assert parser(cohort, end="stop").read(events)[0][0][1].end == cohort.clock.instant(row["stop"])
        assert parser(cohort, ignore_columns=["stop"]).read(events)[0][0][1].end is None


def test_dates_categories_and_slips(cohort):
    [(_, row)], _ = parser(cohort).read((1, "2026-03-04", "rhythm", "Sinus"))
    assert (row.time, row.value) == (cohort.clock.instant("2026-03-05"), 0)
    with pytest.raises(DataError, match="'presor' looks like a slip"):
        parser(cohort, ignore_unknown=True).read(frame([(1, NOON, "presor", 0)]))


def test_an_infusion_that_is_sent_twice(cohort):
    events, _ = parser(cohort).read([(9, NOON, "pressor", 2, "2026-03-04 13:00")] * 2)
    with pytest.raises(DataError, match="repeats='add'"):
        PatientStore(cohort, parser(cohort)).change(events, [])
    store = PatientStore(cohort, parser(cohort, repeats="add"))
    store.change(events, [])
    assert len(store.records[9].rows) == 2
