import datetime
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings, strategies as st

from irregular_data.errors import DataError
from irregular_data.parsing import sources
from irregular_data.plan import Plan
from irregular_data.readers import assemble
from tests.irregular_data.tables import assert_same, order, read, series


def messy_rows(seed):
    """Many ties, overlaps and late reports, with values whose sum depends on its order."""
    random, count = np.random.default_rng(seed), 600
    time = random.integers(0, 12, count) / 4
    variable = random.choice(["map", "lab", "fluid", "pressor"], count)
    return pd.DataFrame(
        {
            "subject": random.integers(0, 9, count),
            "time": time,
            "variable": variable,
            "value": random.lognormal(0, 3, count),
            "end": np.where(variable == "pressor", time + random.integers(0, 5, count) / 4, np.nan),
            "reported": time + random.choice([np.nan, 0, 1], count),
        }
    )


@pytest.mark.parametrize("seed", range(3))
def test_row_order_batches_and_blocks_change_no_bit(seed, monkeypatch):
    rows, extra = messy_rows(seed), ["end", "reported"]
    expected = read(rows.sort_values(["subject", "time"]), extra)
    monkeypatch.setattr(sources, "BATCH_ROWS", 170)
    monkeypatch.setattr(assemble, "BLOCK_ROWS", 100)
    shuffled = rows.sample(frac=1, random_state=seed)
    assert_same(read([shuffled[:250], pl.from_pandas(shuffled[250:])], extra), expected)
    assert_same(read(rows[rows.subject == 4], extra), expected.subset([4]))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 5), st.sampled_from([0.1, 0.2, 0.7])), min_size=1))
def test_a_rate_is_the_sum_of_what_runs(infusions):
    rows = [(1, start, "pressor", level, start + length) for start, length, level in infusions]
    knots = sorted({time for row in rows for time in (row[1], row[4])})
    expected = [sum(level for _, start, _, level, end in rows if start <= time < end) for time in knots]
    times, levels = zip(*series(read(rows, ["end"], repeats="add"), "pressor"), strict=True)
    assert list(times) == knots
    assert levels == pytest.approx(expected, rel=1e-12, abs=0)


def test_an_open_rate_holds_until_the_next_row_and_an_end_counts_as_last():
    cohort = read([(1, 0, "pressor", 3, None), (1, 2, "pressor", 5, 4)], ["end"])
    assert series(cohort, "pressor") == [(0, 3), (2, 5), (4, 0)]
    assert cohort.last.tolist() == [4]


@pytest.mark.parametrize("hold", [2, datetime.timedelta(hours=2), {"pressor": 2}])
def test_a_hold_lapses_without_moving_the_last_time(hold):
    cohort = read([(1, time, "pressor", level) for time, level in [(0, 1), (2, 1), (5, 0), (9, 3)]], max_hold=hold)
    assert series(cohort, "pressor") == [(0, 1), (2, 1), (4, 0), (5, 0), (9, 3), (11, 0)]
    assert cohort.last.tolist() == [9]


def test_round_off_opens_no_gap_between_holds():
    times = pd.date_range("2150-01-01", periods=50, freq="20min")
    cohort = read([(1, time, "pressor", 1.0) for time in times], max_hold=datetime.timedelta(minutes=20))
    assert cohort.value.tolist() == [1] * 50 + [0]


def test_ties_are_merged_and_counted():
    rows = [(1, 1, name, value) for name, value in [("fluid", 100), ("map", 60), ("fluid", 100), ("map", 70)]]
    cohort = read([*rows, (1, 9, "map", None), (1, 3, "noise", 1)], covariates=[])
    assert (order(cohort), cohort.value.tolist(), cohort.last.tolist()) == (["map", "fluid"], [65, 200], [1])
    assert cohort.audit == {
        "boluses added to another at the same time": 1,
        "rows merged with another at the same time": 1,
        "rows of variables not asked for": 1,
        "rows with no value": 1,
    }


@pytest.mark.parametrize(
    ("ties", "expected"),
    [
        ("measurements_first", ["map", "lab", "fluid"]),
        ("treatments_first", ["fluid", "map", "lab"]),
        ("row_order", ["lab", "fluid", "map"]),
    ],
)
def test_order_at_one_time(ties, expected):
    assert order(read([(1, 0, name, 1) for name in ("lab", "fluid", "map")], ties=ties)) == expected


def test_report_times():
    rows = [(1, 1, "map", 60, 3), (1, 1, "map", 70, None), (1, 2, "map", 80, 1.5), (1, 2, "fluid", 5, 2.5)]
    cohort = read(rows, ["reported"])
    assert cohort.value.tolist() == [70, 60, 80, 5]
    assert cohort.reported.tolist() == [1, 3, 2, 2]
    assert cohort.last.tolist() == [3]


def test_variables_categories_and_static_features():
    rows = [(2, 0, "rhythm", "sinus"), (2, 1, "rhythm", "af"), (2, 0, "Heart Rate", 80), (2, 1, "heart_rate", 90)]
    rows += [(2, 0, "arm", 10), (2, 1, "arm", "2.0"), (2, 2, "arm", "none"), (2, 0, " MAP", 70)]
    rows += [(1, None, "sex", "M"), (2, None, "age", "51"), (2, None, "ward", 3), (3, None, "sex", "F")]
    cohort = read(rows, treatments={"fluid": "bolus", "arm": "choice"}, categorical=["ward"])
    assert [(one.name, one.kind, one.categories) for one in cohort.variables] == [
        ("map", "auto", ()),
        ("heart_rate", "auto", ()),
        ("rhythm", "category", ("af", "sinus")),
        ("fluid", "bolus", ()),
        ("arm", "choice", ("10", "2", "none")),
    ]
    assert series(cohort, "arm") == [(0, 0), (1, 1), (2, 2)]
    assert Plan().choice("arm", 2).events(cohort.variables, 1) == [(0, 4, 1)]
    assert cohort.counts.tolist() == [0, 8, 0]
    expected = {"age": [np.nan, 51, np.nan], "sex": ["M", None, "F"], "ward": [None, "3", None]}
    pd.testing.assert_frame_equal(cohort.static, pd.DataFrame(expected).astype({"sex": "category", "ward": "category"}))


def test_covariates_and_static_features_are_chosen_apart():
    rows = [(1, 0, "lab", 1), (1, 0, "weight", 71), (1, None, "weight", 70), (1, None, "age", 50)]
    cohort = read(rows, covariates=["weight", "urine"], static=["weight"])
    assert (cohort.names("covariate"), cohort.static.to_dict("list")) == (["weight", "urine"], {"weight": [70]})
    assert list(read([rows[0], rows[3]], covariates=[]).static) == ["age"]


def test_a_subject_with_only_static_rows_is_a_cohort():
    cohort = read([(1, None, "age", 50)])
    assert (cohort.counts.tolist(), np.isnan(cohort.last).all()) == ([0], True)


def test_follow_up_and_persons():
    rows = [(1, 2, "map", 60, "a"), (1, 9, "map", 60, "a"), (2, 3, "map", 60, "b"), (2, 4, "map", 60, "b")]
    follow_up = pd.DataFrame({"subject": [7, 1], "start": 0, "stop": 5, "reason": "death"})
    cohort = read(rows, ["person"], follow_up=follow_up)
    assert cohort.follow_up.to_dict("list") == {"start": [0, 3], "stop": [5, 4], "reason": ["death", None]}
    assert (len(cohort.time), cohort.person.tolist()) == (4, ["a", "b"])
    assert cohort.audit == {"follow-up rows of subjects with no events": 1}


def test_units_are_recorded_converted_or_left_out():
    rows = [(1, 0, "map", 60, "mmHg"), (1, 1, "map", 8, "kPa"), (1, 2, "map", 1, "?"), (1, 0, "fluid", 5, "mL")]
    cohort = read(rows, ["unit"], units={"map": "mmHg"}, convert={"map": {"kPa": 7.5, "?": None}})
    assert series(cohort, "map") == [(0, 60), (1, 60)]
    assert [variable.unit for variable in cohort.variables] == ["mmHg", None, "mL"]
    assert cohort.audit == {"rows left out for their unit": 1}


@pytest.mark.parametrize(("rule", "values"), [("limit", [0.5, 9, 2]), ("half", [0.25, 9, 2]), ("omit", [2])])
def test_bounds(rule, values):
    rows = [(1, time, "map", value) for time, value in enumerate(["<0.5", "> 9", "2", "clotted"])]
    assert read(rows, censored=rule, missing=["Clotted"]).value.tolist() == values


@pytest.mark.parametrize("spell", [float, str])
def test_a_number_that_means_no_value_is_still_a_time(spell):
    rows = [(1, spell(-1), "map", spell(60)), (1, spell(0), "map", spell(-1))]
    assert series(read(rows, missing=[-1]), "map") == [(-1, 60)]


GOOD = (1, 0, "map", 60)
SPAN = pd.DataFrame({"subject": [1], "start": [5], "stop": [2]})


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([GOOD, (7, 1, "fluid", -5)], {}, r"The frame, row 2 \(subject 7\).*'fluid' is -5.*negative"),
        ([(7, 3, "pressor", 1, 2)], {"extra": ["end"]}, "subject 7.*ends at 2.0, before its start at 3"),
        ([GOOD, (7, 1, "map", "high")], {}, "row 2.*subject 7.*'high'.*missing="),
        ([(1, 0, "lab", 2), (7, 1, "lab", "high")], {}, "row 2.*'high'.*categorical="),
        ([(7, None, "lab", "<0.5")], {}, "'<0.5'.*censored="),
        ([(7, 1, "map", "<5")], {"outcomes": {"map": "count"}}, "'<5'.*censored="),
        ([(7, 1, "fluid", "<5")], {}, "'<5', which is not a number"),
        ([(7, 1, "map", "<5"), (7, 1, "map", ">9")], {}, "subject 7.*both below a limit and above"),
        ([(7, 1, "map", np.inf)], {}, "subject 7.*inf.*finite"),
        ([GOOD, (7, "noon", "map", 1)], {}, "row 2.*'noon'.*time_format="),
        ([GOOD, (7, np.inf, "map", 1)], {}, "row 2.*inf cannot be read"),
        ([GOOD, (7, None, "fluid", 1)], {}, "row 2.*'fluid'.*no time"),
        ([GOOD, (None, 1, "map", 1)], {}, "row 2.*subject is empty"),
        ([GOOD, (1, 1, None, 4)], {}, "row 2.*no variable"),
        ([(2.0**60, 1, "map", 4)], {}, "lost digits"),
        ([(7, 1, "pressor", 1), (7, 1, "pressor", 2)], {}, "subject 7: 'pressor' at 1.0 is both 1 and 2"),
        ([(7, 1, "arm", "a"), (7, 1, "arm", "b")], {"treatments": {"arm": "choice"}}, "both 'a' and 'b'"),
        ([(7, 1, "arm", "a", 2)], {"treatments": {"arm": "choice"}, "extra": ["end"]}, "choice 'arm' ends"),
        ([(7, None, "age", 50), (7, None, "age", 51)], {}, "subject 7.*'age' is both 50 and 51"),
        ([(7, None, "lab", 1), (7, 2, "lab", 1)], {}, "row 1.*'lab' has no time.*static="),
        ([(7, 1, "presor", 1)], {}, "'pressor', but some hold 'presor'"),
        ([(7, 1, "presor", 1)], {"covariates": []}, "'pressor', but some hold 'presor'"),
        ([GOOD], {"outcomes": {"map": "binary"}}, "is 60.*0 or 1"),
        ([(7, 1, "map", -1)], {"outcomes": {"map": "positive"}}, "is -1.*'continuous'"),
        ([(1, 0, "map", 1, "a"), (1, 1, "map", 1, "b")], {"extra": ["person"]}, "persons a and b"),
        ([(1, 0, "map", 1, "kPa"), (1, 1, "map", 1, "mmHg")], {"extra": ["unit"]}, "'kPa'.*'mmHg'.*convert="),
        ([(1, 0, "map", None)], {"time": "hours"}, r"no column 'hours'; it has \['subject'"),
        ([GOOD], {"end": "stop"}, "no column 'stop'"),
        ([GOOD], {"follow_up": SPAN}, "follow_up.*subject 1.*stops at 2"),
        ([GOOD], {"follow_up": SPAN.assign(subject="01")}, "no subject of this table has events"),
        ([GOOD], {"treatments": {"pressor": "drip"}}, "'drip'.*'bolus', 'rate', 'choice'"),
        ([GOOD], {"treatments": ["pressor"]}, "must be a mapping"),
        ([GOOD], {"covariates": ["map"]}, "two roles"),
        ([GOOD], {"time_unit": "hours"}, "Did you mean 'hour'"),
        ([GOOD], {"ties": "first"}, "'measurements_first'"),
        ([GOOD], {"maxhold": 2}, "Did you mean 'max_hold'"),
        ([GOOD], {"max_hold": {"fluid": 2}}, r"'fluid'.*\['pressor'\]"),
        ([GOOD], {"units": {"mapp": "mmHg"}}, "Did you mean 'map'"),
    ],
)
def test_bad_input_is_named(rows, options, message):
    with pytest.raises(DataError, match=message):
        read(rows, **options)


def test_a_lookalike_passes_once_it_is_declared():
    cohort = read([(1, 0, "pressure", 1)], treatments={"pressures": "rate"}, covariates=["pressure"])
    assert order(cohort) == ["pressure"]


def test_endless_overlaps_are_refused(monkeypatch):
    monkeypatch.setattr("irregular_data.parsing.ties.MAX_OVERLAPS", 100)
    with pytest.raises(DataError, match="runs through 20 changes"):
        read([(1, start, "pressor", 1, 99) for start in range(20)], ["end"])


def test_frames_need_neither_torch_nor_duckdb():
    code = """import sys, pandas
from irregular_data.readers import read_events
rows = pandas.DataFrame({"subject": [1], "time": 0, "variable": "y", "value": 1})
repr(read_events(rows, outcomes="y", time_unit="day"))
print(sorted({"torch", "duckdb", "xarray"} & set(sys.modules)))"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
