"""Cohort risks and contrasts, against tables whose truth is a sum over their few possible courses."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import cdeite
from cdeite import DataError, Plan
from cdeite.strategies.doubly_robust import balancing, sequential
from cdeite.strategies.doubly_robust.basis import FeatureMap
from cdeite.strategies.doubly_robust.weights import Weights
from irregular_data.decision import Decision

PERIODS, QUICK = 2, {"epochs": 1, "networks": 2, "linear": False}
ALWAYS, NEVER = Plan().rate("A", 1), Plan().rate("A", 0)


def sickens(sick, treated):
    return 0.3 + 0.4 * sick - 0.25 * treated


def is_treated(sick):
    return 0.3 + 0.4 * sick


def dies(sick, treated):
    return 0.1 + 0.4 * sick - 0.07 * treated


def table(size, seed=0):
    """The sick are treated and lost more. Some are lost during a period, and some never come back for the next."""
    random, rows = np.random.default_rng(seed), []
    sick, here = random.random(size) < 0.4, np.ones(size, bool)
    for period in range(PERIODS):
        treated, lost = random.random((2, size)) < [is_treated(sick), 0.02 + 0.15 * sick]
        died, score = random.random(size) < dies(sick, treated), 2 * sick - treated + random.normal(size=size)
        row = {"id": range(size), "t": period, "sick": 1 * sick, "A": 1 * treated, "C": 1 * lost}
        row |= {"D": np.where(lost, np.nan, died), "score": np.where(lost | died, np.nan, score)}
        rows.append(pd.DataFrame(row | {"sex": np.resize(["f", "m"], size)})[here])
        here &= ~lost & ~died & (random.random(size) > 0.15 * sick)
        sick = random.random(size) < sickens(sick, treated)
    return pd.concat(rows)


def read(rows):
    roles = {"treatments": {"A": "rate"}, "events": {"death": "D"}, "censoring": "C", "outcomes": ["score"]}
    return cdeite.read_periods(rows, subject="id", time="t", static=["sex"], **roles)


def truth(chance_of_treatment):
    """The risk by the end, and the survivors' last score. Treatment may depend on the period, sickness and itself."""
    alive = total = 0
    for course in product((0, 1), repeat=2 * PERIODS):
        chance, sickness, before = 1, 0.4, 0
        for period, (sick, treated) in enumerate(np.reshape(course, (-1, 2))):
            given = chance_of_treatment(period, sick, before)
            chance *= (
                (sickness if sick else 1 - sickness) * (given if treated else 1 - given) * (1 - dies(sick, treated))
            )
            sickness, before = sickens(sick, treated), treated
        alive, total = alive + chance, total + chance * (2 * sick - treated)
    return 1 - alive, total / alive


COHORT = read(table(8000))
PLANS = {
    "always": (ALWAYS, lambda *_: 1),
    "never": (NEVER, lambda *_: 0),
    "once sick": (
        Plan().rule("A", when="sick == 1", value=1, otherwise=None),
        lambda _, sick, before: max(sick, before),
    ),
    "grace": (Plan().rate("A", 1, grace=1), lambda period, sick, _: 1 if period else is_treated(sick)),
}


@pytest.fixture(scope="module")
def model():
    return cdeite.GCDE(horizon=PERIODS, **QUICK).fit(read(table(150, seed=1)))


@pytest.fixture(scope="module")
def curves(model):
    plans = {name: plan for name, (plan, _) in PLANS.items()}
    return model.average(COHORT, plans=plans, at=0, after=[1, 1.5, 2], level=0.99)


@pytest.mark.parametrize("name", PLANS)
def test_a_barely_trained_model_still_gives_the_true_risk_and_mean(curves, name):
    (risk, score), own = truth(PLANS[name][1]), curves.sel(plan=name, after=2).squeeze()
    assert own["method"] == own["event_method"] == "doubly robust"
    assert own["incidence_lower"] < risk < own["incidence_upper"] < own["incidence_lower"] + 0.07
    assert own["lower"] < score < own["upper"] < own["lower"] + 0.3


def test_curves_add_up_and_their_area_is_the_restricted_mean(curves):
    assert (curves["incidence"].diff("after") > 0).all()
    xr.testing.assert_allclose(curves["event_free"], 1 - curves["incidence"].sum("event"))
    area = curves["event_free"].cumulative_integrate("after")
    np.testing.assert_allclose(curves["event_free_time"], area + (1 + curves["event_free"].sel(after=1)) / 2)


def test_a_contrast_is_that_of_its_curves_whatever_else_is_asked(model, curves):
    effect = model.average_effect(COHORT, ALWAYS, versus=NEVER, at=0, after=1).squeeze()
    always, never = (curves.sel(plan=name, after=1).squeeze() for name in ("always", "never"))
    assert effect["risk_difference"] == pytest.approx((always["incidence"] - never["incidence"]).item())
    assert effect["risk_ratio"] == pytest.approx((always["incidence"] / never["incidence"]).item())
    assert effect["risk_ratio_lower"] < effect["risk_ratio"] < effect["risk_ratio_upper"] < 1
    assert effect["mean"] == pytest.approx((always["mean"] - never["mean"]).item())


@pytest.mark.parametrize(("outcome", "treatment"), [(True, False), (False, True), (True, True)])
def test_either_model_alone_removes_the_confounding(model, monkeypatch, outcome, treatment):
    if outcome:
        monkeypatch.setattr(sequential, "PENALTIES", [(1e9, 1e9)])
        monkeypatch.setattr(balancing, "PENALTIES", (1e9, 1e9))
    if treatment:
        sound = Weights.of
        monkeypatch.setattr(
            Weights,
            "of",
            lambda basis, *rest: sound(FeatureMap(basis.layout, basis.real, [], basis.summary[..., :0]), *rest),
        )
    risk = model.average(COHORT, plans=ALWAYS, at=0, after=2)["incidence"].item()
    bias = abs(risk - truth(lambda *_: 1)[0])
    assert (bias > 0.1) if outcome and treatment else (bias < 0.02), bias


def test_a_subgroup_is_a_cohort_of_its_own_and_a_plan_equals_itself(model, tmp_path):
    some, question = COHORT.subset(range(400)), {"plans": ALWAYS, "at": 0, "after": 1}
    groups, men = model.average(some, by="sex", **question), model.average(some.subset(range(1, 400, 2)), **question)
    xr.testing.assert_equal(groups.sel(sex="m", drop=True), men)
    cdeite.plot(some, groups, path=tmp_path / "curves.png")
    nothing = model.average_effect(some, ALWAYS, versus=ALWAYS, at=0, after=1)
    assert nothing["risk_difference_upper"] == nothing["upper"] == nothing["risk_ratio_upper"] - 1 == 0
    with pytest.raises(DataError, match="Did you mean 'sex'"):
        model.average(some, by="sexx", **question)


def test_a_dose_that_nobody_got_is_left_to_the_model_and_flagged(model):
    some = COHORT.subset(range(70))
    result = model.average(some, plans=Plan().rate("A", 9), at=0, after=1).squeeze()
    assert (result["event_method"], result["flagged"]) == ("model, bootstrapped", True)
    each = model.survival(some, plans=Plan().rate("A", 9), at=0, after=1)["incidence"]
    assert result["incidence"] == pytest.approx(each.mean().item())
    each = model.predict(some, plans=Plan().rate("A", 9), at=0, after=1).squeeze()
    assert result["mean"] == pytest.approx(each["mean"].weighted(each["event_free"]).mean().item())
    assert model.average(some, plans=Plan().rate("A", 0.5), at=0, after=1)["flagged"]


def test_a_risk_carries_on_from_where_the_follow_up_stops_supporting_the_plan(model):
    some, late = COHORT.subset(range(150)), Plan.usual().rate("A", 1).rate("A", 9, start=1)
    curve = model.average(some, plans=late, at=0, after=[1, 2]).squeeze()
    assert curve["event_method"].values.tolist() == ["doubly robust", "model, bootstrapped"]
    free = model.survival(some, plans=late, at=0, after=[1, 2])["event_free"].mean("subject").values.ravel()
    assert curve["event_free"][1] / curve["event_free"][0] == pytest.approx(free[1] / free[0])
    xr.testing.assert_allclose(model.average(some, plans=late, at=0, after=2).squeeze(), curve.sel(after=2))


def test_a_cohort_that_was_read_without_its_events_is_not_taken_to_have_none(model):
    result = model.average(read(table(70).assign(D=0)), plans=Plan(), at=0, after=1).squeeze()
    assert (result["event_method"], result["incidence"] > 0.1) == ("model, bootstrapped", True)


def test_an_outcome_that_only_a_model_of_usual_care_could_give_does_not_hold_back_the_rest(model):
    result = model.average(COHORT.subset(range(200)), plans=Plan.usual(), at=0, after=[0, 1]).squeeze()
    assert result["mean"].isnull().values.tolist() == result["flagged"].values.tolist() == [True, False]
    assert result["reason"][0].item().endswith("usual_care=True")
    assert result["incidence"][0] == 0


def test_the_observed_curve_is_aalen_johansens(model):
    rows = table(60, seed=2)
    observed = model.average(read(rows), plans=ALWAYS, at=0, after=[1, 2])["observed_incidence"].squeeze()
    np.testing.assert_allclose(observed, 1 - (1 - rows.groupby("t")["D"].mean()).cumprod())


def test_a_shift_of_a_continuous_dose_gets_an_orthogonal_correction():
    random, size = np.random.default_rng(0), 2000
    severity = random.normal(size=size)
    dose = severity + random.normal(size=size)
    rows = pd.DataFrame({"id": range(size), "t": 0, "x": severity, "A": dose})
    rows["y"] = 2 * severity - dose + 0.2 * dose**2 + random.normal(size=size)
    cohort = cdeite.read_periods(rows, subject="id", time="t", treatments={"A": "level"}, outcomes=["y"])
    model = cdeite.GCDE(horizon=1, **QUICK).fit(cohort.subset(range(100)))
    effect = model.average_effect(cohort, Plan.usual().shift("A", plus=0.5), versus=Plan.usual(), at=0, after=1)
    assert effect["method"] == "orthogonal correction"
    assert effect["mean"].item() == pytest.approx(-0.5 + 0.2 * 0.25, abs=0.04)
    assert model.average(cohort.subset(range(300)), plans=ALWAYS, at=0, after=1)["method"] == "model, bootstrapped"


def test_switches_and_losses_at_irregular_times_are_weighted_away():
    """A marker rises at a random visit. It triples the hazard, and brings the drug and loss to follow-up."""
    random, ids = np.random.default_rng(0), np.arange(2500)
    visit, is_high, switches = random.uniform(0, 1, len(ids)), *(random.random((2, len(ids))) < [[0.5], [0.6]])
    early, late, loss = random.exponential(size=(3, len(ids)))
    death = np.where(early / 0.2 < visit, early / 0.2, visit + late / np.where(is_high, 0.6, 0.2))
    stop = np.minimum(np.minimum(death, 2.5), visit + loss / np.where(is_high, 0.5, 0.05))
    second = pd.DataFrame({"subject": ids, "time": visit, "marker": 1 * is_high, "A": 1 * (is_high & switches)})
    rows = pd.concat([second.assign(time=0.0, marker=0, A=0), second[visit < stop]])
    ends = pd.DataFrame({"subject": ids, "stop": stop, "reason": np.where(stop == death, "death", None)})
    cohort = cdeite.read_visits(rows, outcomes=[], treatments={"A": "rate"}, follow_up=ends, time_unit="year")
    model = cdeite.GCDE(horizon=2, **QUICK).fit(cohort.subset(range(100)), known_in_advance=["marker"])
    result = model.average(cohort, plans=NEVER, at=0, after=2).squeeze()
    assert result["method"] == "doubly robust"
    assert result["incidence"] == pytest.approx((death < 2).mean(), abs=0.025)


def test_one_decision_that_rests_on_a_long_past_reading_is_adjusted_for():
    world = cdeite.datasets.cardiovascular(600)
    model = cdeite.GCDE(horizon=10, **QUICK).fit(world.cohort.subset(range(40)))
    question = {"plan": world.plans["treat"], "versus": world.plans["none"], "at": 15, "after": 10}
    effect = model.average_effect(world.cohort, **question)
    assert effect["method"] == "doubly robust"
    assert effect["lower"] < world.effect(**question)["mean"].mean() < effect["upper"] < effect["lower"] + 2


def test_a_cohort_with_no_treatment_gets_its_own_mean():
    rows = pd.DataFrame({"subject": np.arange(80).repeat(2), "time": [0, 1] * 80, "y": np.sin(np.arange(160))})
    cohort = cdeite.read_visits(rows, outcomes=["y"], time_unit="day")
    average = cdeite.GCDE(horizon=1, **QUICK).fit(cohort).average(cohort, at=0, after=1)
    assert average["mean"].item() == pytest.approx(rows["y"][1::2].mean())


def test_time_zero_is_when_a_condition_is_first_known_to_hold():
    rows = [(1, 0, "y", 5, 0), (1, 1, "y", 1, 3), (1, 4, "y", 0, 4), (2, 0, "y", 9, 0), (3, 0, "A", 1, 0)]
    rows += [(3, 1, "y", 1, 1), (3, 2, "A", 0, 2), (3, 2, "y", 1, 2), (3, 5, "y", 1, 5)]
    rows += [(4, 0, "y", 1, 6), (4, 2, "y", 7, 2), (4, 8, "y", 7, 8)]  # The low value arrives after a newer one.
    frame = pd.DataFrame(rows, columns=["subject", "time", "variable", "value", "reported"])
    cohort = cdeite.read_events(frame, outcomes=["y"], treatments={"A": "rate"}, time_unit="day")
    decision = Decision.of(cohort, "y < 2 and A == 0")
    assert (decision.cohort.subjects.tolist(), decision.at.tolist()) == ([1, 3], [3, 5])
    with pytest.raises(DataError, match="No subject ever meets"):
        Decision.of(cohort, "y > 10")
