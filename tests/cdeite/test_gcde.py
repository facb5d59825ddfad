"""GCDE on a confounded cohort: it finds the effect, and its forecasts depend on the history and the plan alone."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, strategies as st
from safetensors import safe_open

import cdeite
from cdeite import DataError, Plan

WORLD, TEST = cdeite.datasets.icu(300, seed=0), cdeite.datasets.icu(60, seed=1)
EVENTS = TEST.events[TEST.events.subject < 6]
PLANS = {"none": Plan.stop(), "both": Plan().rate("norepinephrine", 0.12, start=0.5).bolus("fluid", 500, at=1)}
QUICK = {"epochs": 1, "networks": 2}
VALUES = ["mean", "lower", "upper", "mean_lower", "mean_upper", "support"]
seeds = st.integers(0, 10**6)


@pytest.fixture(scope="module")
def model():
    return cdeite.GCDE(horizon=6, epochs=12, networks=2).fit(WORLD.cohort)


def read(table, time_unit="hour", **options):
    if isinstance(table, list):
        table = pd.DataFrame(table, columns=["subject", "time", "variable", "value", "known"][: len(table[0])])
    options.setdefault("treatments", {"norepinephrine": "rate", "fluid": "bolus"})
    return cdeite.read_events(table, outcomes=["map"], time_unit=time_unit, **options)


def ask(model, table, at=8, after=(0.5, 2, 6), plans=PLANS, **options):
    return model.predict(read(table, **options), at=at, after=after, plans=plans)


def assert_same(left, right, tolerance=1e-3):
    for name in VALUES:
        np.testing.assert_allclose(left[name], right[name], atol=tolerance)


def test_it_recovers_a_confounded_effect(model):
    query = {"versus": TEST.plans["none"], "at": TEST.at, "after": [1, 4]}
    effect, truth = model.effect(TEST.cohort, TEST.plans["high"], **query), TEST.effect(TEST.plans["high"], **query)
    assert truth["mean"].mean() > 10
    assert cdeite.metrics.rmse(effect, truth) < 2.5
    average = model.average_effect(TEST.cohort, TEST.plans["high"], **query)
    np.testing.assert_allclose(average["mean"], effect["mean"].where(~effect["flagged"]).mean("subject"))
    assert ((average["lower"] < average["mean"]) & (average["mean"] < average["upper"])).all()


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_measurement_intervals_cover_at_their_level(model, level):
    world = cdeite.datasets.icu(300, seed=2)
    query = {"at": world.at, "after": [0.5, 2, 6], "plans": {"low": world.plans["low"]}}
    forecast, draw = model.predict(world.cohort, level=level, **query), world.predict(**query)["draw"]
    assert ((forecast["lower"] < draw) & (draw < forecast["upper"])).mean() == pytest.approx(level, abs=0.06)


def test_a_drug_that_does_nothing_has_an_interval_around_zero():
    world = cdeite.datasets.icu(150, seed=0, effect=0)
    model = cdeite.GCDE(horizon=6, epochs=12, networks=2).fit(world.cohort)
    effect = model.average_effect(world.cohort, world.plans["high"], versus=world.plans["none"], at=world.at, after=4)
    assert -5 < effect["lower"] < 0 < effect["upper"] < 5


@given(seed=seeds, at=st.floats(0, 20))
def test_later_rows_batch_mates_and_row_order_change_nothing(model, seed, at):
    subject = seed % 6
    past = (
        EVENTS.time.isna()
        | (EVENTS.time < at)
        | ((EVENTS.time == at) & ~EVENTS.variable.isin(["norepinephrine", "fluid"]))
    )
    alone = EVENTS[(EVENTS.subject == subject) & past]
    together = ask(model, EVENTS.sample(frac=1, random_state=seed), at)
    assert_same(together.sel(subject=[subject]), ask(model, alone, at))


@given(after=st.lists(st.floats(0, 6), min_size=1, max_size=4))
def test_other_query_times_change_nothing(model, after):
    several = ask(model, EVENTS, after=[*after, 1, 1])
    assert several["after"].values.tolist() == [*after, 1, 1]
    assert_same(several.isel(after=[0]), ask(model, EVENTS, after=after[0]))
    assert_same(several.isel(after=[-1]), ask(model, EVENTS, after=1))


@given(origin=st.floats(-1e5, 5e5), unit=st.sampled_from([("second", 3600), ("hour", 1), ("day", 1 / 24)]))
def test_the_time_origin_and_unit_change_nothing(model, origin, unit):
    name, per_hour = unit
    plans = {"both": Plan().rate("norepinephrine", 0.12, start=0.5 * per_hour).bolus("fluid", 500, at=per_hour)}
    table, after = EVENTS.assign(time=(EVENTS.time + origin) * per_hour), np.array([0.5, 1, 6])
    moved = ask(model, table, (8 + origin) * per_hour, after * per_hour, plans, time_unit=name)
    assert_same(moved, ask(model, EVENTS, after=after).sel(plan=["both"]))


def test_timestamps_give_the_same_forecast_as_numbers(model):
    origin = pd.Timestamp("2026-03-04 07:00")
    dated = EVENTS.assign(time=origin + pd.to_timedelta(EVENTS.time, "h"))
    assert_same(ask(model, dated, "2026-03-04 15:00", [pd.Timedelta("30min"), 2, 6]), ask(model, EVENTS))


def test_a_fit_is_the_same_in_any_time_unit_and_on_any_number_of_threads():
    table, threads = WORLD.events[WORLD.events.subject < 30], torch.get_num_threads()
    in_hours = cdeite.GCDE(horizon=6, **QUICK).fit(read(table))
    torch.set_num_threads(1 + threads % 2)
    try:
        in_seconds = cdeite.GCDE(horizon=6 * 3600, **QUICK).fit(
            read(table.assign(time=table.time * 3600 + 1.7e9), "second")
        )
    finally:
        torch.set_num_threads(threads)
    assert_same(ask(in_seconds, EVENTS), ask(in_hours, EVENTS), 0.02)


def test_a_lab_counts_only_once_it_is_known(model):
    def forecast(at, *rows):
        return ask(model, [(1, 0, "map", 70, 0), *rows], at, reported="known")

    assert_same(forecast(1, (1, 2, "lactate", 9, 2)), forecast(1), 0)
    assert_same(forecast(2, (1, 1, "lactate", 9, 3)), forecast(2), 0)
    assert abs(forecast(3, (1, 1, "lactate", 9, 3))["mean"] - forecast(3)["mean"]).max() > 0.5


def test_never_measured_is_not_zero_and_empty_rows_are_nothing(model):
    plain = ask(model, [(1, 0, "map", 70)], None)
    assert np.isfinite(plain["mean"]).all()
    assert abs(ask(model, [(1, 0, "map", 70), (1, 0, "heart_rate", 0)], None)["mean"] - plain["mean"]).max() > 0.1
    assert_same(ask(model, [(1, -5, "map", None), (1, 0, "map", 70), (1, 9, "lactate", None)], None), plain, 0)


def test_a_last_dose_counts_whether_it_is_history_or_plan(model):
    rows, idle = [(1, 0, "map", 70), (1, 1, "map", 62)], {"plan": Plan()}
    recorded = ask(model, [*rows, (1, 1, "fluid", 500)], None, plans=idle)["mean"]
    np.testing.assert_allclose(
        recorded, ask(model, rows, 1, plans={"plan": Plan().bolus("fluid", 500)})["mean"], atol=1e-3
    )
    assert (recorded - ask(model, rows, 1, plans=idle)["mean"]).max() > 1


def test_an_artefact_moves_a_forecast_only_a_little(model):
    rows = [(1, time, "map", 801 if time == 4 else 70) for time in range(8)]
    assert abs(ask(model, rows, 7)["mean"] - ask(model, rows[:4] + rows[5:], 7)["mean"]).max() < 4


def test_a_long_record_and_a_gap_of_years_give_finite_forecasts(model):
    rows = [(1, time / 2, "map", 70 + time % 7) for time in range(20_000)] + [
        (2, 0, "map", 70),
        (2, 1, "norepinephrine", 0.1),
    ]
    forecast = ask(model, rows, {1: 10_000, 2: 50_000})
    assert ((forecast["mean"] > 30) & (forecast["mean"] < 150)).all()


def test_a_failed_solve_is_flagged_and_printed(model, tmp_path):
    model.save(tmp_path / "model")
    broken = cdeite.load(tmp_path / "model")
    broken.fitted.ensemble.members[0].initial.data[0, 0] = torch.nan
    forecast = ask(broken, EVENTS)
    assert forecast["flagged"].all()
    assert "36 of 36 flagged: the solve failed" in repr(forecast)


def test_a_saved_model_is_whole_and_holds_no_ids(tmp_path):
    names = np.array([f"patient-{index:03}" for index in range(300)], object)
    cohort = replace(WORLD.cohort, subjects=names, static=WORLD.cohort.static.assign(surname=pd.Categorical(names)))
    model, path = cdeite.GCDE(horizon=6, **QUICK).fit(cohort), tmp_path / "model.cdeite"
    model.save(path)
    assert b"patient-" not in path.read_bytes()
    assert json.loads(safe_open(path, "pt").metadata()["cdeite"])["format"] == 6
    assert ask(cdeite.load(path), EVENTS).identical(ask(model, EVENTS))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-9], "cut off"),
        (lambda data: b"", "cut off"),
        (lambda data: data[:-9] + b"123456789", "damaged"),
    ],
)
def test_a_spoiled_file_is_refused(model, tmp_path, spoil, message):
    path = tmp_path / "model.cdeite"
    model.save(path)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(DataError, match=f"model.cdeite.*{message}.*again"):
        cdeite.load(path)


def test_a_failed_save_leaves_the_old_file(model, tmp_path, monkeypatch):
    def crash(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("disk full")

    path = tmp_path / "model.cdeite"
    path.write_bytes(b"old")
    monkeypatch.setattr("irregular_data.archive.save_file", crash)
    with pytest.raises(OSError, match="disk full"):
        model.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: ask(model, EVENTS, after=[1, 7]), "after=7 is past the model's horizon of 6 hours"),
        (lambda model: ask(model, EVENTS, after=-1), "after=-1"),
        (lambda model: ask(model, [(1, 0, "sodium", 140)]), "variable 'sodium'.*'lactate'"),
        (lambda model: ask(model, EVENTS, treatments={"norepinephrine": "rate", "fluid": "rate"}), "bolus in training"),
        (lambda model: ask(model, EVENTS, units={"map": "kPa"}), "mmHg in training but is in kPa"),
        (lambda model: model.predict(TEST.cohort, after=1, levle=0.9), "Did you mean 'level'"),
        (lambda model: model.predict(TEST.cohort, after=1, level=90), "level=90"),
        (lambda model: model.predict(EVENTS, after=1), "read_events"),
        (lambda _: cdeite.GCDE(horizon=6, sede=1), "Did you mean 'seed'"),
        (lambda _: cdeite.GCDE(horizon=6).predict(TEST.cohort, after=1), "not fitted"),
        (lambda _: cdeite.GCDE(horizon=1e9).fit(TEST.cohort), "Check the time unit"),
        (lambda _: cdeite.GCDE(horizon=6).fit(read([(1, 0, "map", 70), (2, 0, "fluid", 5)])), "'norepinephrine' never"),
    ],
)
def test_bad_calls_say_what_to_change(model, call, message):
    with pytest.raises(DataError, match=message):
        call(model)


@pytest.mark.parametrize("subjects", [2, 5])
def test_tiny_cohorts_with_no_treatment_or_static_feature_fit(subjects):
    cohort = read(
        [(subject, time, "map", 70.0 + time) for subject in range(subjects) for time in range(subject + 1)],
        treatments={},
    )
    assert np.isfinite(cdeite.GCDE(horizon=2, **QUICK).fit(cohort).predict(cohort, after=1)["upper"]).all()
