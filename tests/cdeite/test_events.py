"""Events that end follow-up, and binary outcomes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import cdeite
from cdeite import Aim, DataError, Plan, metrics

QUICK = {"horizon": 5, "epochs": 1, "networks": 2}
DRUG, TEST = "norepinephrine", cdeite.datasets.icu(40, seed=1, events=True, binary=True)
PLANS = {"none": Plan.stop(), "low": Plan().rate(DRUG, 0.08)}


def constant_hazards(subjects, reasons=("death", "discharge"), late_rows=False):
    """Two hazards of 0.1 and censoring at 0.15, with half of the subjects at risk only from hour 2."""
    random, ids = np.random.default_rng(0), np.arange(subjects)
    waits, start = random.exponential(1 / np.array([0.1, 0.1, 0.15]), (subjects, 3)), 2.0 * (ids % 2)
    reason = np.array([*reasons, None])[waits.argmin(1)]
    follow_up = pd.DataFrame({"subject": ids, "start": start, "stop": start + waits.min(1), "reason": reason})
    rows = pd.DataFrame({"subject": ids.repeat(10), "time": np.tile(np.arange(10) * 3.0, subjects), "variable": "y"})
    rows["value"] = random.normal(size=len(rows))
    rows = rows if late_rows else rows[rows["time"] <= rows["subject"].map(follow_up["stop"])]
    return cdeite.read_events(rows, outcomes={"y": "continuous"}, treatments={}, time_unit="hour", follow_up=follow_up)


@pytest.fixture(scope="module")
def model():
    cohort = cdeite.datasets.icu(250, events=True, binary=True).cohort
    return cdeite.GCDE(horizon=6, epochs=3, networks=2).fit(cohort)


@pytest.fixture(scope="module")
def answers(model):
    question = {"at": TEST.at, "after": [0, 3, 6], "plans": PLANS}
    return model.predict(TEST.cohort, **question), model.survival(TEST.cohort, **question), TEST.predict(**question)


def test_competing_events():
    cohort = constant_hazards(3000)
    model = cdeite.GCDE(linear=False, **QUICK).fit(cohort)
    result = model.survival(cohort.subset(range(0, 60, 2)), at=0, after=5).mean("subject").squeeze()
    np.testing.assert_allclose(result["incidence"], 0.316, atol=0.025)
    assert result["event_free"] == pytest.approx(0.368, abs=0.025)
    assert result["event_free_time"] == pytest.approx((1 - np.exp(-1)) / 0.2, abs=0.1)


def test_rows_after_an_event_add_nothing():
    cut, whole = constant_hazards(40), constant_hazards(40, late_rows=True)
    results = [cdeite.GCDE(linear=False, **QUICK).fit(one).survival(cut, at=0, after=5) for one in (cut, whole)]
    xr.testing.assert_equal(*results)


def test_other_reasons_are_events_only_if_named():
    cohort, plans = constant_hazards(30, ("died", "moved")), {"same": Plan()}
    with pytest.warns(UserWarning, match=r"\['died', 'moved'\] is taken as censored"):
        unsure = cdeite.GCDE(linear=False, **QUICK).fit(cohort)
    with pytest.raises(DataError, match="knows no events"):
        unsure.survival(cohort, after=1)
    with pytest.raises(DataError, match="could look best"):
        cdeite.rank(unsure, cohort, plans, aim=Aim.lowest("y"), after=1)
    named = cdeite.GCDE(linear=False, events=["died"], **QUICK).fit(cohort)
    assert named.survival(cohort, at=0, after=1)["event"].values.tolist() == ["died"]
    with pytest.raises(DataError, match="Did you mean 'died'"):
        cdeite.GCDE(events=["dieed"], **QUICK).fit(cohort)
    with pytest.raises(DataError, match="Use GCDE"):
        cdeite.TECDE(events=["died"], **QUICK)


def test_incidence_is_near_the_truth_and_adds_up(answers):
    forecast, survival, truth = answers
    assert abs(survival["incidence"] - truth["incidence"]).sel(after=6).mean() < 0.06
    np.testing.assert_allclose(survival["incidence"].sum("event") + survival["event_free"], 1)
    np.testing.assert_array_equal(forecast["event_free"], survival["event_free"])
    assert (survival["incidence"].diff("after") > 0).all()
    assert (survival["incidence_lower"] >= 0).all()
    assert (survival["event_free_time_upper"] <= survival["after"] + 1e-9).all()
    assert "death and discharge" in forecast.attrs["among"]


def test_a_difference_is_that_of_its_plans(model, answers):
    question = {"at": TEST.at, "after": 6}
    effect = model.survival_effect(TEST.cohort, PLANS["low"], versus=PLANS["none"], **question)
    expected = answers[1]["incidence"].sel(after=[6]).diff("plan")[:, 0]
    np.testing.assert_allclose(effect["incidence"], expected, atol=1e-5)
    assert effect["incidence"].sel(event="death").mean() < 0
    average = model.average_effect(TEST.cohort, PLANS["low"], versus=PLANS["none"], **question)
    np.testing.assert_allclose(average["event_free"], effect["event_free"].mean("subject"))
    nothing = model.survival_effect(TEST.cohort.subset([0]), Plan(), versus=Plan(), at=0, after=6)
    assert abs(nothing["incidence_upper"]).max() < 1e-6


def test_how_a_record_ends_later_changes_nothing(model, answers):
    blind = replace(TEST.cohort, followed=None)
    subject, at = next(iter(TEST.at.items()))
    alone = model.survival(blind, at={subject: at}, after=3, plans=PLANS)
    np.testing.assert_allclose(alone["incidence"], answers[1]["incidence"].sel(subject=[subject], after=[3]), atol=1e-5)


def test_ranking_must_mind_survival(model):
    def rank(aim, **options):
        return cdeite.rank(model, TEST.cohort, PLANS, aim=aim, at=TEST.at, after=6, allow_flagged=True, **options)

    for aim, limits in ((Aim.highest("map"), {}), (Aim.lowest("discharge"), {"discharge": 0.5})):
        with pytest.raises(DataError, match="lethal"):
            rank(aim, limits=limits)
    limited = rank(Aim.lowest("map"), limits={"death": 0.15})
    assert (limited["allowed"] == (limited["incidence"].sel(event="death") <= 0.15)).all()
    assert 0 < limited["allowed"].mean() < 1
    np.testing.assert_allclose(rank(Aim.lowest("death"))["score"], limited["incidence"].sel(event="death"))


def test_a_saved_model_keeps_its_events(model, answers, tmp_path):
    model.save(tmp_path / "model")
    again = cdeite.load(tmp_path / "model").survival(TEST.cohort, at=TEST.at, after=[0, 3, 6], plans=PLANS)
    assert again.identical(answers[1])


def test_a_binary_outcome_gets_a_probability(answers):
    forecast, truth = (one.sel(outcome="oliguria") for one in answers[::2])
    assert ((forecast["mean_lower"] > 0) & (forecast["mean_lower"] < forecast["mean"])).all()
    assert ((forecast["mean"] < forecast["mean_upper"]) & (forecast["mean_upper"] < 1)).all()
    assert set(np.unique(forecast[["lower", "upper"]].to_array())) == {0, 1}
    assert metrics.rmse(forecast, truth) < 0.1


def test_scores_for_classes():
    chance = xr.DataArray([[0.1, 0.4, 0.35, 0.8, 0.9]] * 2, {"after": [1, 2], "subject": range(5)})
    seen = chance.copy(data=[[0, 0, 1, 1, np.nan], [0, 0, 0, 0, 0]])
    np.testing.assert_allclose(metrics.auroc(chance, seen, keep="after"), [0.75, np.nan])
    assert metrics.auprc(chance[0], seen[0]) == pytest.approx(5 / 6)
    assert metrics.calibration_error(chance[0], seen[0]) == pytest.approx((0.1 + 0.4 + 0.65 + 0.2) / 4)
    with pytest.raises(DataError, match="binary outcome"):
        metrics.auroc(chance, chance)


def test_deaths_in_states_that_nobody_else_reached_leave_the_hazard_finite():
    random = np.random.default_rng(0)
    names = ["y", *(f"lab{index}" for index in range(8))]
    rows = [(subject, time, name, random.normal()) for subject in range(30) for time in range(9) for name in names]
    rows += [(subject, 8.999, name, 50.0) for subject in range(12) for name in names]
    reasons = ["death"] * 12 + [None] * 18
    follow_up = pd.DataFrame({"subject": range(30), "start": 0, "stop": 9, "reason": reasons})
    table = pd.DataFrame(rows, columns=["subject", "time", "variable", "value"])
    cohort = cdeite.read_events(table, outcomes=["y"], treatments={}, time_unit="hour", follow_up=follow_up)
    model = cdeite.GCDE(horizon=2, epochs=1, networks=2, linear=False).fit(cohort)
    assert np.isfinite(model.survival(cohort, at=4, after=2)["incidence"]).all()


def test_a_drug_may_help_men_and_harm_women():
    random, ids = np.random.default_rng(0), np.arange(1500)
    male, drug = random.random((2, len(ids))) < 0.5
    ratio = np.where(male, 0.3, 2)
    death = random.exponential(1 / (0.1 * ratio**drug))
    ends = pd.DataFrame({"subject": ids, "stop": death.clip(max=5), "reason": np.where(death < 5, "death", None)})
    rows = pd.DataFrame({"subject": ids, "time": 0, "male": 1.0 * male, "drug": 1.0 * drug})
    options = {"outcomes": [], "treatments": {"drug": "rate"}, "static": ["male"], "time_unit": "year"}
    cohort = cdeite.read_visits(rows, follow_up=ends, **options)
    model = cdeite.GCDE(**QUICK).fit(cohort)
    effect = model.survival_effect(cohort.subset(ids[:6]), Plan().rate("drug", 1), versus=Plan.stop(), at=0, after=5)
    np.testing.assert_allclose(effect["incidence"].squeeze(), np.exp(-0.5) - np.exp(-0.5 * ratio[:6]), atol=0.06)
