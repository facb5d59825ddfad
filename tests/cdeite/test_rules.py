"""Rules and usual care: what they give, what they equal, and what their forecasts may not depend on."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import cdeite
from cdeite import DataError, Plan
from cdeite.cli.output import writer_for
from cdeite.diagnostics.natural_course import check_natural_course
from irregular_data.conditions import parse

DRUG, AFTER = "norepinephrine", [0, 1.5, 4]
WORLD, TEST = cdeite.datasets.icu(120, seed=0), cdeite.datasets.icu(8, seed=1)
RULE = Plan.stop().rule(DRUG, "map < 75", 0.15).rule("fluid", "map < 70 and lactate > 1", 300, every=2)
PLANS = {"rule": RULE, "usual": Plan.usual()}
QUICK = {"epochs": 1, "networks": 2}


@pytest.fixture(scope="module")
def model():
    return cdeite.GCDE(horizon=4, epochs=3, networks=2, usual_care=True).fit(WORLD.cohort)


@pytest.fixture(scope="module")
def forecast(model):
    return model.predict(TEST.cohort, at=8, after=AFTER, plans=PLANS)


def read(table, time_unit="hour"):
    treatments = {DRUG: "rate", "fluid": "bolus"}
    return cdeite.read_events(table, outcomes=["map"], treatments=treatments, time_unit=time_unit)


def assert_same(left, right):
    for name in ("mean", "lower", "mean_upper", "dose", "support"):
        np.testing.assert_allclose(left[name], right[name], atol=2e-3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a < 2", [1, 0, 0, 0]),
        ("a>=2 and b<=-1e0", [0, 1, 0, 0]),
        ("a == 1 or a > 1 AND b > 0", [1, 0, 1, 0]),
        ("(a == 1 or a > 1) and b > 0", [0, 0, 1, 0]),
        ("oral intake > 0 or `b (mg/L)` > .5", [0, 0, 1, 1]),
    ],
)
def test_conditions_read_as_written(text, expected):
    a, b = np.array([[1, 2, 3, np.nan], [0, -1, 1, 1]])
    assert parse(text).holds({"a": a, "b": b, "b (mg/L)": b, "oral intake": b}).tolist() == expected


@pytest.mark.parametrize("text", ["", "map", "map < low", "map = 6", "60 < map < 70", "(map < 6", "print(1) < 2", 65])
def test_other_conditions_are_refused(text):
    with pytest.raises(DataError, match="cannot be read"):
        Plan().rule(DRUG, text, 0.1)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (Plan().rule("fluids", "map < 65", 1), "Did you mean 'fluid'"),
        (Plan().rule("fluid", "mapp < 65", 1), "Did you mean 'map'"),
        (Plan().rule("fluid", "diagnosis == 'sepsys'", 1), "Did you mean 'sepsis'"),
        (Plan().rule("fluid", "map < 65", 1, every=1e-6), "Review less often"),
    ],
)
def test_a_rule_that_cannot_be_followed_is_refused(model, plan, message):
    with pytest.raises(DataError, match=message):
        model.predict(TEST.cohort, at=8, after=4, plans=plan)


def test_a_constant_rule_is_its_schedule(model):
    extra = Plan.stop().bolus("fluid", 200, at=0.3)
    pairs = {
        "always": (Plan().rule(DRUG, "map < 999", 0.15), Plan().rate(DRUG, 0.15)),
        "never": (Plan().rule(DRUG, "map < 0", 0.15), Plan.stop()),
        "left alone": (Plan().rule(DRUG, "map < 0", 0.15, otherwise=None), Plan()),
        "boluses": (extra.rule("fluid", "map > 0", 300, every=1.5), extra.bolus("fluid", 300, every=1.5)),
    }
    rules, schedules = (
        model.predict(TEST.cohort, at=8, after=AFTER, plans={name: pair[side] for name, pair in pairs.items()})
        for side in range(2)
    )
    for name in ("mean", "lower", "upper", "mean_lower", "support"):
        np.testing.assert_allclose(rules[name], schedules[name], atol=1e-4)
    np.testing.assert_allclose(rules["dose"].sel(plan="always", treatment=DRUG)[0], [0, 0.225, 0.6])
    np.testing.assert_allclose(rules["dose"].sel(plan="boluses", treatment="fluid")[0], [0, 500, 1100])


def test_doses_and_outcomes_follow_the_truth(forecast):
    truth = TEST.predict(at=8, after=AFTER, plans=PLANS)
    ours, true = (one["dose"].sel(after=4, treatment=DRUG) for one in (forecast, truth))
    assert (xr.corr(ours, true, "subject") > 0.8).all()
    np.testing.assert_allclose(ours.mean("subject"), true.mean("subject"), rtol=0.35)
    assert cdeite.metrics.rmse(forecast, truth) < 3


def test_the_simulated_oracle_agrees_with_the_exact_one():
    always = TEST.predict(at=8, after=AFTER, plans={"plan": Plan().rule(DRUG, "map > 0", 0.2)})
    assert cdeite.metrics.rmse(always, TEST.predict(at=8, after=AFTER, plans={"plan": Plan().rate(DRUG, 0.2)})) < 0.4


def test_titrations_shifts_and_grace_periods_follow_the_truth(model):
    plans = {
        "titrate": Plan().titrate(DRUG, "map", low=72, high=80, step=0.03, maximum=0.3),
        "shift": Plan.usual().shift(DRUG, plus=0.05),
        "grace": Plan.stop().rate(DRUG, 0.2, start=1, grace=2),
    }
    cohort, question = (
        TEST.cohort.subset(range(4)),
        {"at": dict.fromkeys(range(4), 8), "after": [1, 3, 4], "plans": plans},
    )
    results = model.predict(cohort, **question), TEST.predict(**question)
    ours, true = (one["dose"].sel(treatment=DRUG) for one in results)
    np.testing.assert_allclose(ours.sel(after=4).mean("subject"), true.sel(after=4).mean("subject"), rtol=0.35)
    for before, by_deadline, later in (one.sel(plan="grace").mean("subject") for one in (ours, true)):
        assert before == 0 < by_deadline < 0.4
        np.testing.assert_allclose(later - by_deadline, 0.2)


def without_changes(monkeypatch, model):
    care = model.fitted.ensemble.care
    monkeypatch.setattr(care, "decide", lambda features, is_visit, is_due, uniforms: np.full(is_due.shape, np.nan))


def test_off_a_grid_a_rate_that_usual_care_leaves_alone_is_shifted_once(model, monkeypatch):
    without_changes(monkeypatch, model)
    plans = {"usual": Plan.usual().shift(DRUG, plus=0.1), "fixed": Plan().shift(DRUG, plus=0.1)}
    forecast = model.predict(TEST.cohort.subset([0, 1]), at=8, after=2, plans=plans)
    assert_same(forecast.sel(plan="usual"), forecast.sel(plan="fixed"))


def test_on_a_grid_each_point_is_shifted_and_rules_see_simulated_categories(monkeypatch):
    random, rows = np.random.default_rng(0), pd.MultiIndex.from_product([range(30), 0.7 * np.arange(8)])
    table = rows.to_frame(index=False, name=["subject", "time"]).assign(
        y=random.normal(size=240), rhythm=random.choice(["af", "sinus"], 240), a=random.integers(1, 4, 240), b=1
    )
    cohort = cdeite.read_visits(table, outcomes=["y"], treatments={"a": "rate", "b": "bolus"}, time_unit="day")
    monkeypatch.setattr("cdeite.training.loop.LEAST_UPDATES", 1)
    model = cdeite.GCDE(horizon=3, usual_care=True, linear=False, **QUICK).fit(cohort)
    without_changes(monkeypatch, model)
    plans = {"shift": Plan.usual().shift("a", plus=1), "rule": Plan().rule("b", "rhythm == 'af'", 1, every=0.7)}
    for at, added in [(1.4, 0.7 * (1 + 2 + 3)), (1.75, 0.7 * (1 + 2) + 0.35 * 3)]:
        dose = model.predict(cohort.subset([0]), at=at, after=2.1, plans=plans)["dose"].sel(subject=0, after=2.1)
        np.testing.assert_allclose(dose.sel(treatment="a") @ xr.DataArray([1, -1], dims="plan"), added, atol=1e-4)
        assert 0 < dose.sel(plan="rule", treatment="b") < 3


def test_later_rows_batch_mates_and_other_queries_change_nothing(model, forecast):
    rows = TEST.events.query("subject == 3 and not time > 8")
    assert_same(model.predict(read(rows), at=8, after=1.5, plans=PLANS), forecast.sel(subject=[3], after=[1.5]))


def test_each_subject_may_have_a_plan_of_its_own(model, forecast):
    mixed = model.predict(TEST.cohort, at=8, after=AFTER, plans={"own": {1: RULE, 2: Plan.usual()}}).sel(plan="own")
    for subject, plan in ((1, "rule"), (2, "usual")):
        assert_same(mixed.sel(subject=subject), forecast.sel(subject=subject, plan=plan))
    np.testing.assert_allclose(mixed["mean"][0], model.predict(TEST.cohort, at=8, after=AFTER)["mean"][0, 0], atol=1e-3)


def test_reviews_are_in_the_unit_of_the_cohort(model):
    rows = TEST.events.query("subject < 3")
    hours, minutes = (
        model.predict(
            read(rows.assign(time=rows["time"] * per), unit),
            at=8 * per,
            after=3 * per,
            plans=Plan().rule("fluid", "map < 78", 300, every=0.7 * per),
        )
        for unit, per in (("hour", 1), ("minute", 60))
    )
    assert_same(hours, minutes)


def test_a_named_treatment_is_taken_out_of_usual_care(model):
    dose = model.predict(TEST.cohort, at=8, after=4, plans=Plan.usual().bolus("fluid", 0))["dose"]
    assert dose.sel(treatment="fluid").max() == 0 < dose.sel(treatment=DRUG).min()


def test_a_rule_is_flagged_only_if_it_gives_its_unsupported_dose(model):
    plans = {limit: Plan.stop().rule("fluid", f"map < {limit}", 50_000) for limit in (0, 999)}
    reasons = model.predict(TEST.cohort, at=8, after=4, plans=plans)["reason"]
    assert reasons.str.contains("fluid").mean(["subject", "after", "outcome"]).values.tolist() == [0, 1]


def test_wrong_doses_under_usual_care_flag_only_the_plans_that_leave_that_drug_to_it(model, training_data):
    cohort, fitted = cdeite.datasets.icu(340).cohort, model.fitted
    is_fluid = cohort.variable == fitted.scaling.positions["fluid"]
    data = training_data(replace(cohort, value=np.where(is_fluid, 8, 1) * cohort.value))
    checks = check_natural_course(fitted.ensemble, replace(data, layout=fitted.ensemble.layout))
    assert [(one.outcome, one.passed) for one in checks] == [(DRUG, True), ("fluid", False)]
    plans = {"usual": Plan.usual(), "no fluid": Plan.usual().bolus("fluid", 0), "none": Plan.stop()}
    reason = replace(fitted, checks=checks).answer(TEST.cohort.subset([0]), 8, 1, plans).prediction(0.9)["reason"]
    assert (reason == checks[1].meaning).values.ravel().tolist() == [True, False, False]


def test_streams_files_and_plots_take_rules(model, forecast, tmp_path):
    assert_same(model.stream(TEST.cohort).predict(at=8, after=AFTER, plans=PLANS), forecast)
    model.save(tmp_path / "model")
    assert cdeite.load(tmp_path / "model").predict(TEST.cohort, at=8, after=AFTER, plans=PLANS).identical(forecast)
    writer_for(tmp_path / "out.csv", [])(forecast)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")["dose_fluid"], forecast["dose"][..., 1].values.ravel())
    assert "rule" in [line.get_label() for line in cdeite.plot(TEST.cohort, forecast).axes[0].lines]


def test_what_cannot_follow_a_rule_says_so():
    world, rule = cdeite.datasets.feedback(6), Plan().rule("dose", "marker > 0", 1)
    with pytest.raises(DataError, match="fixed schedules only"):
        cdeite.Estimator(horizon=2, **QUICK).fit(world.cohort).predict(world.cohort, after=1, plans=rule)
    with pytest.raises(DataError, match="fixed schedules only"):
        world.predict(after=1, plans={"rule": rule})
    with pytest.raises(DataError, match="usual_care=True"):
        cdeite.GCDE(horizon=2, linear=False, **QUICK).fit(world.cohort).predict(
            world.cohort, after=1, plans=Plan.usual()
        )


def test_choices_and_outcomes_in_logs_go_through_rollouts():
    world = cdeite.datasets.outpatients(12)
    model = cdeite.GCDE(horizon=90, usual_care=True, **QUICK).fit(world.cohort)
    plans = {"usual": Plan.usual(), "never": Plan().rule("steroid", "crp < 0", 10, every=30), "same": Plan()}
    forecast = model.predict(world.cohort, at=world.at, after=[30, 90], plans=plans)
    assert (forecast[["lower", "mean", "mean_lower"]].sel(outcome="crp").to_array() > 0).all()
    np.testing.assert_allclose(forecast["mean"].sel(plan="never"), forecast["mean"].sel(plan="same"), rtol=1e-5)
    assert forecast["dose"].sel(plan="usual").mean() > 0


@pytest.mark.gpu
def test_rollouts_agree_between_devices(tmp_path):
    cohort = cdeite.datasets.icu(60, events=True, binary=True).cohort
    model = cdeite.GCDE(horizon=4, device="cuda", usual_care=True, **QUICK).fit(cohort)
    model.save(tmp_path / "model")
    there, here = (
        one.predict(cohort, at=1, after=AFTER, plans=PLANS) for one in (model, cdeite.load(tmp_path / "model"))
    )
    # Round-off can tip a simulated reading over a threshold, so a few lanes may differ.
    for name in ("mean", "event_free"):
        assert np.isclose(there[name], here[name], atol=5e-3).mean() > 0.9
