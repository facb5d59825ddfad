"""Visits that follow the chart, and the check of simulated courses against real ones."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import cdeite
from cdeite.diagnostics.intervals import half_width
from cdeite.diagnostics.natural_course import check_natural_course
from cdeite.strategies.appointments import Appointments

SOON, LATE, DAYS = 1, 5, 30


def clinic(subjects, trend=0.0, hazard=0.02, at_once=False):
    """A high reading brings a visit the next day, with a lab test then or `at_once`. Others are seen in five days."""
    random, rows = np.random.default_rng(0), []
    y, due, death = random.normal(size=subjects), np.zeros(subjects), random.exponential(1 / hazard, subjects)
    is_high = np.zeros(subjects, bool)
    for day in range(DAYS):
        y, here = 0.9 * y + 0.44 * random.normal(size=subjects), (due == day) & (day < death)
        lab = np.where(y > 0.5 if at_once else is_high, random.normal(size=subjects), np.nan)
        rows.append(pd.DataFrame({"subject": range(subjects), "time": day, "y": y + trend * day, "lab": lab})[here])
        is_high = np.where(here, y > 0.5, is_high)
        due = np.where(here, day + np.where(is_high, SOON, LATE), due)
    ends = {"subject": range(subjects), "stop": death.clip(max=DAYS), "reason": np.where(death < DAYS, "death", None)}
    return cdeite.read_visits(pd.concat(rows), outcomes=["y"], follow_up=pd.DataFrame(ends), time_unit="day")


@pytest.fixture(scope="module")
def model():
    return cdeite.GCDE(horizon=8, epochs=4, networks=2, linear=False).fit(clinic(700))


@pytest.mark.parametrize(("y", "elapsed", "wait", "tested"), [(1.5, 0, SOON, 1), (-1, 0, LATE, 0), (-1, 2, 3, 0)])
def test_the_next_visit_and_its_tests_follow_the_last_reading(model, y, elapsed, wait, tested):
    rows = pd.DataFrame({"subject": np.arange(32).repeat(2), "time": [0, 5] * 32, "y": [0, y] * 32})
    fitted, lanes = model.fitted, np.arange(32)
    states = fitted.states(fitted.decide(cdeite.read_visits(rows, outcomes=["y"], time_unit="day"), 5 + elapsed))
    appointments = Appointments(fitted.ensemble, lanes, 32)
    appointments.book(lanes, np.zeros(32), states, torch.zeros(32, 0))
    assert np.isclose(appointments.time * fitted.scaling.time_scale, wait).mean() > 0.9
    np.testing.assert_allclose(appointments.seen(np.zeros((32, 2))).mean(0), [1, tested], atol=0.1)


def test_a_test_that_an_abnormal_reading_prompts_at_once_is_drawn_then():
    cohort = clinic(150, hazard=1e-9, at_once=True)
    fitted = cdeite.GCDE(horizon=8, epochs=1, networks=2, linear=False).fit(cohort).fitted
    appointments, y = Appointments(fitted.ensemble, np.arange(150), 150), np.resize([0.2, 0.8, -2], 150)
    appointments.book(np.arange(150), np.zeros(150), fitted.states(fitted.decide(cohort, 10)), torch.zeros(150, 0))
    seen = appointments.seen(np.column_stack([fitted.scaling.scales[0].apply(y), 0 * y]))
    assert (seen[:, 1] == (y > 0.5)).mean() > 0.95


def test_a_sound_fit_matches_the_natural_course(model):
    checks = model.checks_.query("check == 'natural course'")
    assert checks.set_index("outcome")["passed"].to_dict() == {"y": True, "death": True}


@pytest.mark.parametrize(
    ("change", "fault"), [({"trend": 0.15}, "y is too low"), ({"hazard": 0.07}, "death is too rare")]
)
def test_a_course_that_the_model_does_not_follow_fails_and_is_flagged(model, training_data, change, fault):
    fitted, cohort = model.fitted, clinic(700, **change)
    data = replace(training_data(cohort), layout=fitted.ensemble.layout, horizon=8 / fitted.scaling.time_scale)
    (failed,) = (check for check in check_natural_course(fitted.ensemble, data) if not check.passed)
    assert failed.meaning.endswith(fault)
    answer = replace(fitted, checks=[failed]).answer(cohort.subset([0]), 0, 5, {"plan": cdeite.Plan()})
    assert answer.prediction(0.9)["reason"].item() == failed.meaning


def test_an_interval_from_a_few_equal_draws_is_students():
    for draws in (2, 5, 400):
        assert half_width(np.ones((draws, 1)), 0.9, 2) == pytest.approx(stats.t.ppf(0.95, draws) * draws**0.5, 1e-4)
    assert half_width(np.zeros((3, 1)), 0.95, 2, known=4) == pytest.approx(2 * stats.norm.ppf(0.975))
    assert half_width(np.zeros((3, 1)), 0.95, 2) == 0


@pytest.fixture(scope="module")
def one_decision():
    world = cdeite.datasets.cardiovascular(500)
    return world, cdeite.GCDE(horizon=10, epochs=3, networks=2, linear=False, usual_care=True).fit(world.cohort)


def test_usual_care_gives_a_dose_only_at_the_time_when_real_care_does(one_decision):
    world, model = one_decision
    some, ask = world.cohort.subset(range(20)), {"after": 10, "plans": cdeite.Plan.usual()}
    assert model.predict(some, at=15, **ask)["dose"].mean() == pytest.approx(0.5, abs=0.2)
    assert model.predict(some, at=2, **ask)["dose"].max() == 0


def test_an_error_that_the_members_share_widens_the_intervals_of_effects(one_decision, model):
    world, shared = one_decision
    ask = {"plan": world.plans["treat"], "versus": world.plans["none"], "at": 15, "after": 6}
    effect, truth = shared.effect(world.cohort, **ask), world.effect(**ask)["mean"]
    assert ((effect["lower"] <= truth) & (truth <= effect["upper"])).mean() > 0.75
    assert not model.fitted.calibration.shared.any()
