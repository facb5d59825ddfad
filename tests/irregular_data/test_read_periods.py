import datetime

import numpy as np
import pandas as pd
import pytest

from irregular_data.errors import DataError
from irregular_data.readers import load_cohort, read_periods, read_visits
from irregular_data.scaling import Scaling
from tests.irregular_data.tables import assert_same

NA = np.nan
TABLE = pd.DataFrame(
    [
        (1, 0, 0.5, 1, 50, 3.0, 0, 0, 0),
        (1, 1, 0.7, 1, 50, 4.0, 0, 0, 1),
        (2, 0, 0.1, 0, 60, NA, 0, 1, NA),
        (3, 0, 0.2, 0, 70, 5.0, 0, 0, 0),
        (3, 1, 0.3, 1, 70, 6.0, 1, NA, NA),
        (4, 0, 0.4, 1, 80, NA, 0, 0, 0),
        (4, 1, 0.6, 1, 80, NA, 0, 0, 0),
        (4, 2, 0.8, 0, 80, 7.0, 0, 0, 0),
    ],
    columns=["id", "t0", "L", "A", "age", "score", "C", "D", "Y"],
)
ROLES = {"subject": "id", "time": "t0", "treatments": {"A": "rate"}, "outcomes": ["score"], "static": ["age"]}
ENDS = {"events": {"relapse": "Y", "death": "D"}, "censoring": "C"}


def read(table=TABLE, **options):
    return read_periods(table, **ROLES | ENDS | options)


def changed(row, **cells):
    table = TABLE.astype(dict.fromkeys(cells, object))
    table.loc[row, list(cells)] = list(cells.values())
    return table


def test_outcomes_and_events_come_at_the_end_of_their_period():
    outcomes = pd.DataFrame({"id": [1, 1, 3, 4], "t0": [1, 2, 1, 3], "score": [3, 4, 5, 7]})
    ends = {"id": [1, 2, 3, 4], "start": 0, "stop": [2, 1, 1, 3], "reason": ["relapse", "death", None, None]}
    visits = [TABLE[["id", "t0", "L", "A", "age"]], outcomes]
    expected = read_visits(visits, **ROLES, time_unit="step", follow_up=pd.DataFrame(ends), ties="measurements_first")
    assert_same(read(), expected)
    pd.testing.assert_frame_equal(read().follow_up, expected.follow_up)


@pytest.mark.parametrize(("start", "period"), [(0, 30), (2001, 0.5), (0.1, 0.1), (-9, 1)])
def test_periods_have_any_even_length(start, period):
    cohort = read(TABLE.assign(t0=start + period * TABLE["t0"]))
    np.testing.assert_allclose(cohort.time, start + period * read().time)
    np.testing.assert_allclose(cohort.ends, start + period * read().ends)
    assert cohort.variable.tolist() == read().variable.tolist()
    assert len(set(cohort.time)) == 4  # An outcome ties with the next row to the last bit.


def test_dates_count_days():
    cohort = read(TABLE.assign(t0=pd.Timestamp("2026-01-05") + pd.to_timedelta(7 * TABLE["t0"], "D")))
    assert (cohort.time_unit, (cohort.ends - cohort.starts).tolist()) == ("day", [14, 7, 7, 21])


def test_other_spellings_and_layouts_read_alike(tmp_path):
    spelt = TABLE.assign(C=np.where(TABLE["C"], "censored", "uncensored"), Y=TABLE["Y"].map({0: "FALSE", 1: "TRUE"}))
    spelt[::-1].to_csv(tmp_path / "periods.csv", sep=";", decimal=",", na_rep="NA", index=False)
    padded = pd.concat([TABLE, pd.DataFrame({"id": [1, 3], "t0": 2, "age": [50, 70], "Y": [1, NA]})])
    apart = [TABLE[["id", "t0", "L", "A"]], TABLE.drop(columns=["L", "A", "age"]), TABLE[["id", "age"]]]
    blanks = TABLE.assign(D=TABLE["D"].replace(0, NA))
    for source in (tmp_path / "periods.csv", padded, blanks, apart, [TABLE[:4], TABLE[4:]]):
        assert_same(read(source), read())
        pd.testing.assert_frame_equal(read(source).follow_up, read().follow_up)
    # With no column for censoring, an empty event shows it.
    assert read(TABLE.drop(columns="C"), censoring=None).ends.tolist() == read().ends.tolist()


def test_rows_before_zero_are_history():
    cohort = read(pd.concat([TABLE, TABLE[:1].assign(t0=-1)]))
    assert (cohort.starts[0], cohort.follow_up["start"][0]) == (-1, 0)


def test_the_events_outlast_a_subset_and_a_file(tmp_path):
    read().subset([1, 2]).save(tmp_path / "cohort")
    assert load_cohort(tmp_path / "cohort").rules["events"] == ["relapse", "death"]


def test_an_outcome_that_ends_records_is_pointed_out():
    table = pd.concat([TABLE.assign(id=TABLE["id"] + 10 * copy) for copy in range(5)])
    with pytest.warns(UserWarning, match="list 'Y' in events="):
        read(table, outcomes={"Y": "binary"}, events=["D"])
    assert read(table, outcomes={"Y": "binary"}, events=["Y", "D"]).names("outcome") == []


def test_a_step_converts_to_no_other_unit():
    with pytest.raises(DataError, match="a step has none"):
        read(period=datetime.timedelta(days=1))
    with pytest.raises(DataError, match="time_unit='step'"):
        Scaling.of(read()).convert(1, "day")


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (changed(2, t0=-1), {}, r"row 3 \(subject 2\): 'D' is 1 at -1, before entry"),
        (changed(7, t0=1), {}, r"row 8 \(subject 4\): the period at 1 has two rows"),
        (changed(6, Y=1), {}, r"row 8 \(subject 4\): there is a row at 2, but 'Y' ended .* at 1"),
        (changed(5, C=1), {}, "if 1 means observed, swap"),
        (changed(2, Y=1), {}, r"row 3 \(subject 2\): both 'Y' and 'D' are set"),
        (changed(4, Y=1), {}, "both 'Y' and 'C' are set"),
        (changed(7, t0=2.5), {}, r"row 8 \(subject 4\): the row at 2.5 follows one at 1, but a period lasts 1"),
        (changed(7, t0=3), {}, "Give every period a row"),
        (changed(7, t0=None), {}, "row 8 .* the time is empty"),
        (changed(1, Y=2), {}, r"row 2 \(subject 1\): 'Y' is '2'. Write 1"),
        (changed(1, D="dead"), {}, "'D' is 'dead'"),
        (changed(0, A=-1), {}, "declare it 'level'"),
        (TABLE, {"censoring": "D"}, "'D' has two roles"),
        (TABLE, {"censoring": "lost"}, "no column 'lost'"),
        (TABLE[:1], {"time_unit": "month"}, "Give period="),
        (TABLE[:0], {}, "no row with a time"),
        (pd.DataFrame(columns=["id", "A_0", "Y_0", "A_1", "Y_1"]), {}, r"wide_to_long\(table, \['A', 'Y'\]"),
    ],
)
def test_bad_tables_are_refused(table, options, message):
    with pytest.raises(DataError, match=message):
        read(table, **options)
