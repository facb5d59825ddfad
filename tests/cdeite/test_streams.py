import datetime
import re
from functools import partial

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import cdeite
from cdeite import DataError, Plan
from cdeite.models.ensemble import Ensemble

COLUMNS = ["subject", "time", "variable", "value", "end", "reported"]
ROLES = {
    "outcomes": ["map"],
    "treatments": {"pressor": "rate", "drip": "rate", "fluid": "bolus", "mode": "choice"},
    "time_unit": "hour",
    "end": "end",
    "reported": "reported",
}
PLANS = {
    "continue": Plan(),
    "observed": Plan.observed(),
    "push": Plan.stop().rate("pressor", 0.9, start=0.5).bolus("fluid", 300).choice("mode", "b"),
}
QUESTION = {"after": [0, 1, 3], "plans": PLANS}
TINY = {"horizon": 3, "epochs": 2, "networks": 2}


def stay(subject, random, events=40):
    """Rows on a coarse grid, so that many tie. `pressor` is charted as levels, and `drip` as overlapping infusions."""
    rows = [(subject, None, "age", float(random.integers(40, 90))), (subject, None, "unit_type", "ab"[subject % 2])]
    rows = [(*row, None, None) for row in rows]
    for time in np.sort(random.integers(0, events, events)).tolist():
        time, late = time / 4, time / 4 + random.integers(1, 30) / 4
        options = [
            ("map", random.normal(75, 8), None, None),
            ("lactate", random.gamma(4, 0.5), None, late),
            ("rhythm", "xy"[int(time) % 2], None, None),
            ("pressor", time % 3 / 10, None, None),
            ("drip", float(random.integers(1, 5)), late, None),
            ("fluid", random.uniform(100, 500), None, None),
            ("mode", "ab"[int(time) % 2], None, None),
        ]
        rows.append((subject, time, *options[random.choice(7, p=[0.4, 0.15, 0.05, 0.12, 0.12, 0.1, 0.06])]))
    return rows


def frame(rows):
    return pd.DataFrame([(*row, None, None)[:6] for row in rows], columns=COLUMNS)


def read(rows, **options):
    return cdeite.read_events(frame(rows), **ROLES, **options)


def assert_same(found, expected):
    xr.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-4)
    assert found.attrs == expected.attrs


@pytest.fixture(scope="module")
def training():
    random = np.random.default_rng(0)
    return read([row for subject in range(24) for row in stay(subject, random)])


@pytest.fixture(scope="module")
def model(training):
    return cdeite.GCDE(**TINY).fit(training)


@pytest.fixture
def rows():
    return stay(1, np.random.default_rng(1))


@pytest.fixture
def close_checkpoints(monkeypatch):
    monkeypatch.setattr("cdeite.streaming.replay.MARGIN", 1)


def follow(model, seed, rounds=7, **options):
    """Feed rows late and out of order, retract and correct some, and compare with `predict` after each round."""
    random = np.random.default_rng(seed)
    rows = [row for subject in (3, 4, 8) for row in stay(subject, random, 70)]
    rows.sort(key=lambda row: (row[1] or 0) + 6 * (row[0] == 8) + random.exponential(1) * random.choice([0.2, 3]))
    first, *batches = np.array_split(np.arange(len(rows)), rounds + 1)
    # A cohort keeps only the mean of tied measurements, so a second one has to come through the stream.
    held = list({rows[index][:3]: rows[index] for index in first}.values())
    live, fed = model.stream(read(held, **options)), [rows[index] for index in first if rows[index] not in held]
    live.update(fed)
    for batch in batches:
        wrong = [fed.pop(random.integers(len(fed))) for _ in range(min(len(fed), random.integers(3)))]
        corrected = [(*row[:3], row[3] + 1, *row[4:]) for row in wrong if row[2] in ("map", "drip", "age")]
        new = [rows[index] for index in batch] + corrected
        live.update(frame(new) if random.random() < 0.3 else new, retract=wrong)
        fed += new
        whole = read(held + fed, **options)
        now = {subject: last for subject, last in zip(whole.subjects, whole.last, strict=True) if last >= 0}
        earlier = {subject: random.integers(-1, 4 * last + 1) / 4 for subject, last in now.items()}
        for at in (None if len(now) == len(whole) else now, earlier, max(now.values()) - random.uniform(0, 7)):
            assert_same(live.predict(at=at, **QUESTION), model.predict(whole, at=at, **QUESTION))
    question = {"plan": {3: PLANS["push"]}, "versus": Plan.stop(), "at": {4: 15, 3: 16}, "after": 2, "level": 0.8}
    assert_same(live.effect(**question), model.effect(whole, **question))


@pytest.mark.usefixtures("close_checkpoints")
@pytest.mark.parametrize(
    ("seed", "options"),
    [(0, {}), (1, {"max_hold": 1.5}), (2, {"ties": "treatments_first"}), (3, {"ties": "row_order"})],
)
def test_a_stream_equals_predict_on_the_whole_record(model, seed, options):
    follow(model, seed, **options)


@pytest.mark.usefixtures("close_checkpoints")
@pytest.mark.parametrize(
    "estimator", [cdeite.TECDE, cdeite.CFODE, partial(cdeite.GCDE, encoder=cdeite.encoders.SDE(), linear=False)]
)
def test_other_estimators_stream_too(training, estimator):
    follow(estimator(**TINY).fit(training), seed=4, rounds=2)


@pytest.mark.usefixtures("close_checkpoints")
def test_censored_values_stream_too(model, rows):
    rows = [(*row[:3], "<73", *row[4:]) if row[2] == "map" and row[3] < 73 else row for row in rows]
    live, wrong = model.stream(read(rows[:20])), (1, 9, "lactate", ">7")
    live.update([*rows[20:], wrong])
    assert_same(live.predict(after=1), model.predict(read([*rows, wrong]), after=1))
    with pytest.raises(DataError, match="the stream holds >7"):
        live.update(retract=(1, 9, "lactate", 7))
    live.update(retract=wrong)
    assert_same(found := live.predict(after=1), model.predict(read(rows), after=1))
    assert (found["mean"] != model.predict(read(rows, censored="limit"), after=1)["mean"]).all()


def test_the_work_of_a_forecast_does_not_grow_with_the_record(model, monkeypatch):
    rows = [row for row in stay(1, np.random.default_rng(2), 1500) if row[2] != "lactate"]
    live, steps, advance = model.stream(read(rows)), [], Ensemble.advance
    live.predict(at=375, after=1)
    monkeypatch.setattr(Ensemble, "advance", lambda *given: steps.append(given[2].steps) or advance(*given))
    for time in range(375, 435):
        live.update([(1, time, "map", 70), (1, time - 1.5, "fluid", 100)])
        live.predict(at=time, after=1)
    assert len(steps) < 80
    assert max(steps) < 200


def test_a_cohort_answered_in_chunks_gets_the_same_answer(model, training, monkeypatch):
    question = {"at": dict.fromkeys(range(2, 20), 6), "after": [1, 3], "plans": {"some": {3: PLANS["push"]}, **PLANS}}
    whole = model.predict(training, **question)
    monkeypatch.setattr("cdeite.estimators.fitted.CHUNK_EVENTS", 200)
    assert_same(model.predict(training, **question), whole)


def test_the_last_dose_and_an_end_given_later_count(model, rows):
    live, opened, closed = model.stream(read(rows)), (1, 20.0, "drip", 4), (1, 20.0, "drip", 4, 21.0)
    before = live.predict(at=22, after=1)["mean"]
    live.update([opened, (1, 22, "fluid", 400)])
    assert_same(live.predict(**QUESTION), model.predict(read([*rows, opened, (1, 22, "fluid", 400)]), **QUESTION))
    live.update(closed, retract=[opened, (1, 22, "fluid", 400)])
    assert_same(live.predict(at=22, **QUESTION), model.predict(read([*rows, closed]), at=22, **QUESTION))
    assert live.predict(at=22, after=1)["mean"] != before


def test_timestamps_text_ids_and_other_column_names(model, rows):
    def dated(row):
        time, end, reported = (
            None if hours is None else datetime.datetime(2026, 3, 1) + datetime.timedelta(hours=hours)
            for hours in (row[1], *row[4:])
        )
        return ("007", time, *row[2:4], end, reported)

    rows = [dated(row) for row in rows]
    live = model.stream(read(rows[:10]), subject="bed", unit=None)
    for index, row in enumerate(rows[10:]):
        spelt = (row[0], row[1].isoformat(), *row[2:]) if index % 3 else row
        live.update(dict(zip(["bed", *COLUMNS[1:]], spelt, strict=True)) if index % 2 else spelt)
    question = {"at": "2026-03-01 09:10", **QUESTION}
    assert_same(live.predict(**question), model.predict(read(rows), **question))


def test_a_saved_cohort_keeps_its_rules_and_follow_up(model, rows, tmp_path):
    options = {"max_hold": 2, "follow_up": pd.DataFrame({"subject": [1], "start": [-3], "stop": [30]})}
    read(rows, **options).save(tmp_path / "cohort")
    live, new = model.stream(cdeite.load_cohort(tmp_path / "cohort")), [(1, 18, "pressor", 0.2), (1, 9, "drip", 1, 19)]
    live.update(new)
    assert_same(live.predict(at=21, **QUESTION), model.predict(read(rows + new, **options), at=21, **QUESTION))


def test_patients_come_and_go(model, rows):
    live = model.stream(read(rows).subset([]), ignore_unknown=True)
    live.update([*rows, (2, 0, " MAP", "71.5"), (2, 0, "shoe size", 9), (2, 1, "map", None)])
    assert live.audit == {"rows of variables not asked for": 1, "rows with no value": 1}
    assert_same(live.predict(after=1, subjects=2), model.predict(read([(2, 0, "map", 71.5)]), after=1))
    live.discharge(2)
    assert live.subjects == [1]
    with pytest.raises(DataError, match="Subject 2 in at is not in the stream"):
        live.predict(at={2: 1}, after=1)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((1, 11, "mapp", 70), "Did you mean 'map'"),
        ((1, 11, "fluid", -5), "cannot be negative"),
        ((1, 11, "map", float("inf")), "Give a finite number"),
        ((1, 11, "map", "high"), "not a number"),
        ((1, 11, "lactate", "high"), "was a number in training"),
        ((1, 11, "lactate", "<high"), "was a number in training"),
        ((1, None, "age", ">89"), "censored="),
        ((1, 11, "mode", "c"), "Unknown category of mode 'c'"),
        ((1, 11, "mode", "a", 12), "what holds after that is unknown"),
        ((1, 11, "drip", 1, 10), "before its start"),
        ((1, 11, "pressor", 0.3), "is both 0.2 and 0.3"),
        ((1, None, "fluid", 5), "with no time"),
        ((1, float("nan"), "fluid", 5), "with no time"),
        ((1, "soon", "fluid", 5), "cannot be read"),
        ((1, datetime.datetime(2026, 1, 1), "fluid", 5), "the stream's times are numbers"),
        ((1, None, "age", 3), "static feature 'age' is both"),
        ((1, 11, "age", 3), "Unknown timed variable 'age'"),
        ((1, None, "lactate", 3), "Unknown static feature 'lactate'"),
        ((None, 11, "map", 70), "the subject is empty"),
        (("one", 11, "map", 70), "ids are integers"),
        ((1, 11, "map"), "has 3 cells"),
    ],
)
def test_a_bad_update_changes_nothing(model, rows, bad, message):
    live = model.stream(read(rows))
    live.update((1, 10, "map", 50))
    before = live.predict(after=1)
    with pytest.raises(DataError, match=re.escape(message)):
        live.update([(5, 0, "map", 60), (1, 11, "pressor", 0.2), bad], retract=(1, 10, "map", 50))
    xr.testing.assert_identical(live.predict(after=1), before)


def test_a_retraction_must_match_what_is_held(model, rows):
    live = model.stream(read(rows))
    live.update((1, 30, "drip", 2, 31))
    with pytest.raises(DataError, match=r"the stream holds 2 until 31\.0"):
        live.update(retract=(1, 30, "drip", 2))
    with pytest.raises(DataError, match="Did you mean 'censored'"):
        model.stream(read(rows), censor="half")
