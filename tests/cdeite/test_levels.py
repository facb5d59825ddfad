"""A signed exposure in a table of periods, with a known linear effect on an outcome and on a log hazard."""

import numpy as np
import pandas as pd
import pytest

import cdeite
from cdeite import Plan
from cdeite.likelihoods.point_process import _edges

LEVELS = np.array([-1.5, 0, 1.5])
PLANS = {f"{level:g}": Plan().rate("A", level) for level in LEVELS}


def risk(level):
    return -np.expm1(-np.exp(-1 - 0.5 * level))


def simulate(subjects, seed=0):
    random = np.random.default_rng(seed)
    table = pd.MultiIndex.from_product([range(subjects), range(3)], names=["subject", "time"]).to_frame(index=False)
    table["L"] = random.normal(size=len(table))
    table["A"] = 0.5 * table["L"] + random.normal(size=len(table))
    table["score"] = 2 * table["A"] + 0.3 * random.normal(size=len(table))
    table["Y"] = 1 * (random.random(len(table)) < risk(table["A"]))
    table = table[table.groupby("subject")["Y"].cumsum() == table["Y"]]
    return cdeite.read_periods(table, treatments={"A": "level"}, outcomes=["score"], events={"failure": "Y"})


@pytest.fixture(scope="module")
def model():
    return cdeite.GCDE(horizon=2, epochs=1, networks=2).fit(simulate(600))


def test_a_signed_effect_is_recovered(model):
    asked = {"cohort": simulate(6, seed=1), "plans": PLANS, "at": 0, "after": 1}
    forecast, survival = model.predict(**asked), model.survival(**asked)
    np.testing.assert_allclose(forecast["mean"].mean("subject").squeeze(), 2 * LEVELS, atol=0.3)
    np.testing.assert_allclose(survival["incidence"].mean("subject").squeeze(), risk(LEVELS), atol=0.06)
    assert survival["event"].values.tolist() == ["failure"]


def test_events_at_the_end_of_a_period_pass_the_natural_course(model):
    checks = model.checks_.set_index(["check", "outcome"])
    assert checks.loc[("natural course", "failure"), "passed"]


def test_each_sign_has_its_own_support(model):
    plans = {"usual": Plan().rate("A", -1), "far": Plan().rate("A", -9)}
    reason = model.predict(simulate(2, seed=1), plans=plans, at=0, after=1)["reason"]
    assert "negative A is above almost any" in reason.sel(plan="far").values.flat[0]
    assert "negative A" not in reason.sel(plan="usual").values.flat[0]


def test_a_negative_level_lapses_and_adds_up():
    table = pd.DataFrame({"subject": 1, "time": [0, 1, 5], "A": [-1, -2, -4], "end": [2, 3, None]})
    cohort = cdeite.read_visits(table, outcomes=[], treatments={"A": "level"}, time_unit="hour", max_hold=2)
    assert dict(zip(cohort.time, cohort.value, strict=True)) == {0: -1, 1: -3, 2: -2, 3: 0, 5: -4, 7: 0}


def test_negative_doses_have_bins_of_their_own():
    assert (_edges(np.linspace(-1, 1, 100), 12) < 0).sum() == 6
