"""Sampled courses and the chances of a condition, on a process whose joint distribution is known."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import cdeite
from cdeite import DataError, Plan

MEMORY, NOISE, HAZARD = 4.0, 0.5, 0.05
RULE = Plan().rule("shot", "y < 0", 1, every=2)
QUESTION = {"at": {0: 0, 1: 4}, "after": [0, 2, 2.01, 4], "plans": RULE}


def records(subjects):
    """An Ornstein-Uhlenbeck process of variance 1, read with noise at random times. Shots and deaths ignore it."""
    random, ids = np.random.default_rng(0), np.arange(subjects)
    gaps = random.exponential(1, (subjects, 24))
    state, kept = random.normal(size=gaps.shape), np.exp(-gaps / MEMORY)
    for visit in range(1, 24):
        state[:, visit] = kept[:, visit] * state[:, visit - 1] + np.sqrt(1 - kept[:, visit] ** 2) * state[:, visit]
    values = {"y": state + NOISE * random.normal(size=gaps.shape)}
    values |= {name: 1.0 * (random.random(gaps.shape) < 0.3) for name in ("flag", "shot")}
    table = pd.DataFrame({"subject": ids.repeat(24), "time": gaps.cumsum(1).ravel()})
    table = table.assign(**{name: part.ravel() for name, part in values.items()}).melt(["subject", "time"])
    stop = np.where(ids < 2, 16, random.exponential(1 / HAZARD, subjects).clip(max=16))
    ends = pd.DataFrame({"subject": ids, "start": 0, "stop": stop, "reason": np.where(stop < 16, "death", None)})
    table = table[table["time"] < stop[table["subject"]]]
    kinds = {"outcomes": {"y": "continuous", "flag": "binary"}, "treatments": {"shot": "bolus"}}
    return cdeite.read_events(table, **kinds, time_unit="hour", follow_up=ends)


COHORT = records(150)


@pytest.fixture(scope="module")
def model():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cdeite.training.loop.LEAST_UPDATES", 1)
        patch.setattr("cdeite.training.members.LINEAR_STEPS", 25)
        return cdeite.GCDE(horizon=4, epochs=1, networks=2).fit(COHORT)


@pytest.fixture(scope="module")
def courses(model):
    return model.sample(COHORT, draws=400, **QUESTION)


@pytest.fixture(scope="module")
def chances(model):
    return model.probability(COHORT, "y < 0", **QUESTION)


def test_each_time_has_the_distribution_of_the_forecast(model, courses):
    forecast, value = model.predict(COHORT, **QUESTION), courses["value"]
    np.testing.assert_allclose(value.mean("draw"), forecast["mean"], atol=0.06)
    for beyond in (value < forecast["lower"], value > forecast["upper"]):
        np.testing.assert_allclose((beyond.sum("draw") / value.count("draw")).sel(outcome="y"), 0.05, atol=0.015)
    np.testing.assert_allclose(courses["event_free"].mean("draw"), forecast["event_free"], atol=0.02)
    np.testing.assert_allclose(courses["dose"].mean("draw"), forecast["dose"], atol=0.25)
    assert set(value.sel(outcome="flag").fillna(0).values.flat) == {0, 1}
    assert (value.isnull() == (courses["event"] == "death")).all()
    assert (courses["event_free"].diff("after") <= 0).all()


def test_times_share_the_state_and_not_the_noise(courses):
    """With nothing measured yet, the covariance is the process's own."""
    lags = abs(np.subtract.outer(QUESTION["after"], QUESTION["after"]))
    truth = np.where(lags, np.exp(-lags / MEMORY) / (1 + NOISE**2), 1)
    found = courses["value"].sel(subject=0, plan="plan", outcome="y").to_pandas().corr().to_numpy()
    assert found[1, 2] == pytest.approx(truth[1, 2], abs=0.07)
    np.testing.assert_allclose(found, truth, atol=0.2)  # So small a fit overstates the memory, in its own visits too.


def test_plans_share_their_draws_and_subjects_do_not_meet(model):
    plans = {"one": Plan(), "twin": Plan()}
    both = model.sample(COHORT, at=QUESTION["at"], after=[1, 0.5, 1], plans=plans, draws=3)["value"]
    alone = model.sample(COHORT.subset([1]), at=4, after=[0.5, 1], draws=3)["value"]
    np.testing.assert_array_equal(both[:, 0], both[:, 1])
    np.testing.assert_allclose(both[1, 0], alone[0, 0, :, [1, 0, 1]], atol=1e-4)


def test_chances_are_those_of_the_courses(courses, chances):
    y = courses["value"].sel(outcome="y")
    np.testing.assert_allclose(chances["probability"], (y < 0).sum("draw") / y.count("draw"), atol=0.04)
    assert (chances["probability_by"].diff("after") > -0.01).all()
    first = chances.sel(subject=0, plan="plan", after=4)
    assert first["time"] == pytest.approx((1 - np.exp(-4 * HAZARD)) / HAZARD / 2, abs=0.3)
    # The truth: visits at a rate of 1 and a last measurement, up to any death.
    random = np.random.default_rng(0)
    times = np.minimum(random.exponential(1, (4000, 12)).cumsum(1), 4)
    covariance = np.exp(-abs(times[:, :, None] - times[:, None]) / MEMORY) + NOISE**2 * np.eye(12)
    low = (np.linalg.cholesky(covariance) @ random.normal(size=(4000, 12, 1)))[..., 0] < 0
    counted = (np.diff(times, prepend=0) > 0) & (times < random.exponential(1 / HAZARD, (4000, 1)))
    assert first["probability_by"] == pytest.approx((low & counted).any(1).mean(), abs=0.07)


def test_a_chance_ignores_other_times_and_subjects(model, chances):
    alone = model.probability(COHORT, "y < 0", at={1: 4}, after=2.01, plans=RULE)
    xr.testing.assert_allclose(alone, chances.sel(subject=[1], after=[2.01]), atol=1e-4)


def test_muddled_or_vast_questions_are_refused(model):
    with pytest.raises(DataError, match="Did you mean 'flag'"):
        model.probability(COHORT, "flags == 1", after=1)
    with pytest.raises(DataError, match="draws=0"):
        model.sample(COHORT, after=1, draws=0)
    for cohort, message in ((COHORT, "some subjects at a time"), (COHORT.subset([0]), "fewer draws")):
        with pytest.raises(DataError, match=message):
            model.sample(cohort, at=0, after=np.linspace(0, 4, 200), draws=10_000)
