"""A question that makes no sense gets a flag or no number, and an ordinary one gets an answer."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import cdeite
from cdeite import Aim, DataError, Plan
from cdeite.strategies import fixed_plans
from irregular_data.decision import Decision

QUICK = {"epochs": 1, "networks": 2, "linear": False}
ICU = {"outcomes": ["map"], "treatments": {"norepinephrine": "rate", "fluid": "bolus"}, "time_unit": "hour"}
WORLD, TEST = cdeite.datasets.icu(120), cdeite.datasets.icu(12, seed=1)
LOW = Plan().rate("norepinephrine", 0.08)


def table(rows):
    return pd.DataFrame(rows, columns=["subject", "time", "variable", "value"])


def study(opening, treatments, **options):
    """Each subject's first row is `opening`, at time 0, and its levels follow."""
    random, rows = np.random.default_rng(0), []
    for subject in range(40):
        rows += [(subject, *row) for row in opening(random)]
        rows += [(subject, time, "y", random.normal(5)) for time in np.sort(random.uniform(0.5, 48, 6))]
    cohort = cdeite.read_events(table(rows), outcomes=["y"], treatments=treatments, time_unit="hour", **options)
    return cohort, cdeite.GCDE(horizon=48, **QUICK).fit(cohort)


def reasons(result):
    return set(result["reason"].values.ravel())


@pytest.fixture(scope="module")
def model():
    return cdeite.GCDE(horizon=6, epochs=2, networks=2).fit(WORLD.cohort)


@pytest.mark.parametrize("ties", ["measurements_first", "treatments_first", "row_order"])
def test_a_treatment_at_the_decision_and_what_follows_it_are_not_history(ties):
    rows = table([(1, 0, "y", 1), (1, 2, "x", 2), (1, 2, "dose", 100), (1, 2, "y", 3)])
    cohort = cdeite.read_events(rows, outcomes=["y"], treatments={"dose": "bolus"}, time_unit="hour", ties=ties)
    decision = Decision.of(cohort, 2)
    expected = {"measurements_first": [1, 2, 3], "treatments_first": [1], "row_order": [1, 2]}
    assert sorted(decision.history.value) == expected[ties]
    assert decision.treatments(Plan.observed(), 1).value.tolist() == [100]
    assert len(Decision.of(cohort).history.value) == 4


@pytest.mark.parametrize("kind", ["bolus", "rate"])
def test_what_everybody_got_from_the_start_is_supported_and_going_without_is_not(kind):
    def opening(random):
        return [
            (0, "dose", random.uniform(80, 120)),
            (0, "y", 0),
            *[(random.uniform(2, 9), "dose", 0)] * (kind == "rate"),
        ]

    cohort, model = study(opening, {"dose": kind}, ties="row_order")
    give = getattr(Plan(), kind)
    plans = {"none": Plan(), "late": give("dose", 100, 1), "ordered": give("dose", 100), "given": Plan.observed()}
    result = model.predict(cohort, at=0, after=[0.1, 1.5], plans=plans)
    assert result["flagged"].sel(plan=["none", "late"]).all()
    assert model.predict(cohort, at=0, after=0)["flagged"].all()
    assert not any("almost never" in reason or "long" in reason for reason in reasons(result.isel(plan=[2, 3])))


def test_a_trial_has_no_third_arm():
    cohort, model = study(lambda random: [(0, "y", 5), (0, "arm", random.choice(["a", "b"]))], {"arm": "choice"})
    result = model.predict(cohort, at=0, after=[1, 24], plans={"unset": Plan(), "a": Plan().choice("arm", "a")})
    assert all("no arm is set" in reason for reason in reasons(result.sel(plan="unset")))
    assert not any("arm" in reason for reason in reasons(result.sel(plan="a")))
    assert not any("arm" in reason for reason in reasons(model.predict(cohort, at=5, after=24)))


def test_an_empty_history_is_flagged_and_chooses_nothing(model):
    rows = TEST.events[(TEST.events.subject != 0) | (TEST.events.variable != "map")]
    cohort = cdeite.read_events(rows, **ICU)
    assert reasons(model.predict(cohort, at=-5, after=1)) == {"the record has not begun by the decision time"}
    assert "map has not been measured" in model.predict(cohort, at={0: 8}, after=1)["reason"].item()
    ranking = cdeite.rank(model, cohort, {"low": LOW}, aim=Aim.highest("map"), at={0: 8, 1: -5, 2: 8}, after=1)
    assert ranking["best"].values.tolist() == ["", "", "low"]


@pytest.mark.parametrize("reason", ["death", "Died in hospital"])
def test_the_dead_get_no_number_on_any_path(model, reason):
    follow_up = pd.DataFrame({"subject": [0, 1], "start": 0, "stop": 8.5, "reason": [reason, "discharge"]})
    cohort = cdeite.read_events(TEST.events[~(TEST.events.time > 8)], **ICU, follow_up=follow_up).subset([0, 1])
    live = model.stream(cohort)
    live.update((0, 8.7, "lactate", 9))
    for at in (None, 9):
        for result in (
            model.predict(cohort, at=at, after=1),
            live.predict(at=at, after=1),
            model.effect(cohort, LOW, versus=Plan(), at=at, after=1),
        ):
            assert np.isnan(result[["mean", "lower", "upper"]].to_array().sel(subject=0)).all()
            assert reasons(result.sel(subject=0)) == {"follow-up had ended in death"}
            assert np.isfinite(result["mean"].sel(subject=1)).all()
    assert np.isfinite(model.predict(cohort, at=8, after=1)["mean"]).all()


def test_an_event_ends_the_time_at_risk():
    cohort = cdeite.datasets.icu(60, seed=1, events=True).cohort
    model, over = cdeite.GCDE(horizon=6, **QUICK).fit(cohort), cohort.follow_up.dropna().query("stop <= 12")
    result = model.survival(cohort, at=12, after=3)
    assert np.flatnonzero(result["event_free"].isnull()).tolist() == over.index.tolist()
    assert reasons(result.isel(subject=over.index)) == {f"follow-up had ended in {one}" for one in over["reason"]}
    average = model.average_effect(cohort, Plan(), versus=Plan(), at=12, after=3)
    assert 0 < average["subjects"] <= len(cohort) - len(over)
    assert average["mean"] == average["event_free"] == 0


def test_a_flagged_effect_never_moves_an_unflagged_average(model):
    def average(rows):
        return model.average_effect(cdeite.read_events(rows, **ICU), Plan(), versus=Plan.stop(), at=8, after=2)

    rows = WORLD.events[WORLD.events.subject < 40]
    clean = average(rows[rows.subject != 0])
    spoilt = average(pd.concat([rows, table([(0, 7.999, "norepinephrine", 900)])]))
    assert not spoilt["flagged"].item()
    names = ["mean", "lower", "upper", "subjects"]
    xr.testing.assert_allclose(spoilt[names], clean[names], atol=1e-4)


def test_a_rule_on_what_was_never_measured_is_flagged(model):
    cohort = cdeite.read_events(TEST.events[(TEST.events.subject != 0) | (TEST.events.variable != "lactate")], **ICU)
    result = model.predict(cohort, at={0: 12, 1: 12}, after=2, plans=Plan().rule("norepinephrine", "lactate > 2", 0.1))
    assert [text.startswith("a rule reads lactate") for text in result["reason"].values.ravel()] == [True, False]


def test_an_order_that_acts_at_no_time_asked_is_flagged(model):
    def flags(plan, after):
        result = model.effect(TEST.cohort, plan, versus=Plan(), at=12, after=after)
        return any("too late" in reason for reason in reasons(result)), bool(result["flagged"].all())

    assert flags(Plan().bolus("fluid", 500, at=13), [1, 6]) == flags(LOW.bolus("fluid", 500, at=3), 2) == (True, True)
    assert not flags(Plan().bolus("fluid", 500, at=3), [1, 6])[0]
    once = Plan().bolus("fluid", 500)
    assert model.effect(TEST.cohort, once.bolus("fluid", 500, at=14), versus=once, at=12, after=6)["flagged"].all()
    assert not flags(Plan().bolus("fluid", 500).bolus("fluid", 500, at=8), 2)[0]


def test_a_cohort_must_hold_its_rates_as_training_did(tmp_path):
    cdeite.GCDE(horizon=6, **QUICK).fit(cdeite.read_events(TEST.events, **ICU, max_hold=2)).save(tmp_path / "model")
    model, minutes = cdeite.load(tmp_path / "model"), TEST.events.assign(time=TEST.events.time * 60)
    for ask in (model.stream, lambda cohort: model.predict(cohort, after=1)):
        with pytest.raises(DataError, match=r"max_hold=\{'norepinephrine': 120\}"):
            ask(cdeite.read_events(minutes, **ICU | {"time_unit": "minute"}))
        ask(cdeite.read_events(minutes, **ICU | {"time_unit": "minute"}, max_hold={"norepinephrine": 120}))


def test_names_may_be_spelt_otherwise_than_in_training(model):
    rows = TEST.events.assign(variable=TEST.events.variable.replace({"lactate": "Lactate", "age": "AGE"}))
    rows["value"] = rows["value"].replace("sepsis", "Sepsis")
    answers = [model.predict(cdeite.read_events(one, **ICU), at=12, after=2) for one in (rows, TEST.events)]
    xr.testing.assert_identical(*answers)


@pytest.mark.parametrize("year", [2026, 2150])
def test_a_timedelta_counts_from_each_records_start(model, year):
    starts = pd.Timestamp(year, 3, 4) + pd.to_timedelta(TEST.events.subject * 100_003, "s")
    rows = TEST.events.assign(time=(starts + pd.to_timedelta(TEST.events.time, "h")).dt.round("s"))
    at = rows.groupby("subject")["time"].min() + pd.Timedelta("7h 13min")
    cohort = cdeite.read_events([rows, at.reset_index().assign(variable="map", value=55)], **ICU)
    expected = model.predict(cohort, at=at, after=1)
    xr.testing.assert_identical(model.predict(cohort, at=pd.Timedelta("7h 13min"), after=1), expected)
    live = model.stream(cohort).predict(at=pd.Timedelta("7h 13min"), after=1)
    np.testing.assert_allclose(live["mean"], expected["mean"], atol=1e-3)


@pytest.mark.parametrize("plans", [LOW, Plan().rule("fluid", "map < 70", 500)])
def test_each_subject_may_have_its_own_times(model, plans, monkeypatch):
    monkeypatch.setattr("cdeite.estimators.fitted.POOLED", 7)
    after = {5: [3, 0.5], 1: 2.25, 2: [6, 1, 1]}
    for result in (
        model.predict(TEST.cohort, at=9, after=after, plans=plans),
        model.stream(TEST.cohort).predict(at=9, after=after, plans=plans),
    ):
        assert result["subject"].values.tolist() == [1, 2, 5]
        for subject, times in after.items():
            alone = model.predict(TEST.cohort, at={subject: 9}, after=times, plans=plans).sel(subject=subject)
            own = result.sel(subject=subject).dropna("after", subset=["mean"])
            for name in ("after", "mean", "upper", "support"):
                np.testing.assert_allclose(own[name], alone[name], atol=1e-3)
    line = cdeite.plot(TEST.cohort, result, subject=5).axes[0].get_lines()
    assert [0.5, 3] in [list(one.get_xdata()) for one in line]
    with pytest.raises(DataError, match="same times"):
        model.average_effect(TEST.cohort, LOW, versus=Plan(), at=9, after=after)


def test_a_mask_picks_subjects():
    cohort = replace(TEST.cohort, subjects=TEST.cohort.subjects + 1)
    old = cohort.static["age"] > 60
    labelled = old.set_axis(cohort.subjects)[::-1]
    for mask in (old, old.to_numpy(), old.tolist(), old.astype(int), labelled, xr.DataArray(labelled)):
        assert cohort.subset(mask).subjects.tolist() == cohort.subjects[old].tolist()
    with pytest.raises(DataError, match="2 values"):
        cohort.subset([True, False])


def test_a_burst_of_readings_does_not_set_the_usual_gap():
    times = np.append(np.arange(0, 3650, 90), 1000 + np.arange(600) / 1440)
    rows = table([(subject, time, "y", np.sin(time + subject)) for subject in range(8) for time in times])
    cohort = cdeite.read_events(rows, outcomes=["y"], time_unit="day")
    fitted = (model := cdeite.GCDE(horizon=90, **QUICK).fit(cohort)).fitted
    assert fitted.scaling.time_scale == 90
    assert fitted.ensemble.visits.gaps.min() > 0.1
    assert np.isfinite(model.predict(cohort, after=90)["mean"]).all()


@pytest.mark.parametrize("rule", [False, True])
def test_a_solve_stays_small_however_many_doses_a_plan_has(model, rule, monkeypatch):
    steps, solve = [], fixed_plans._solve
    plan = Plan().bolus("fluid", 5, every=0.05)
    plan = plan.rule("norepinephrine", "map < 60", 0.1, every=3) if rule else plan
    monkeypatch.setitem(fixed_plans.CHUNK_STEPS, "cpu", 200)
    monkeypatch.setattr(fixed_plans, "_solve", lambda *given: steps.append(len(given[4][0].time)) or solve(*given))
    model.predict(TEST.cohort, at=9, after=6, plans=plan)
    assert sum(steps) > 1400
    assert max(steps) < 600


def test_a_peak_is_not_averaged_into_the_trough_before_its_dose():
    rows = table([(1, 2, "y", 1), (1, 2, "dose", 100), (1, 2, "y", 9)])
    cohort = cdeite.read_events(rows, outcomes=["y"], treatments={"dose": "bolus"}, time_unit="hour", ties="row_order")
    assert cohort.value.tolist() == [1, 100, 9]
    assert Decision.of(cohort, 2).history.value.tolist() == [1]


def test_a_level_drawn_as_an_infusion_ends_is_history():
    rows = table([(1, 0, "dose", 100), (1, 2, "y", 9)]).assign(end=[2, None])
    cohort = cdeite.read_events(rows, outcomes=["y"], treatments={"dose": "rate"}, time_unit="hour", ties="row_order")
    assert Decision.of(cohort, 2).history.value.tolist() == [100, 9]


@pytest.mark.parametrize("ties", ["measurements_first", "treatments_first", "row_order"])
@pytest.mark.parametrize("seed", range(3))
def test_each_dose_reaches_the_solver_once_wherever_the_decision_falls(model, ties, seed):
    random, layout = np.random.default_rng(seed), model.fitted.ensemble.layout
    rows = pd.DataFrame({"subject": 1, "time": random.integers(0, 6, 30), "value": random.uniform(0.1, 1, 30)})
    rows["variable"] = random.choice(["map", "norepinephrine", "fluid"], 30)
    rows["end"] = (rows["time"] + random.integers(1, 3, 30)).where(rows["variable"] == "norepinephrine")
    given = (rows["value"] * (rows["end"] - rows["time"]).fillna(1)).groupby(rows["variable"]).sum()
    units = np.array([layout.scaling.time_scale, 1]) * [scale.spread for scale in layout.scaling.scales[-2:]]
    for at in range(7):
        decision = model.fitted.decide(cdeite.read_events(rows, **ICU, ties=ties), at)
        course, unit = decision.treatments(Plan.observed(), 8), layout.scaling.time_scale
        future = layout.control(layout.events(course, course.time / unit), np.array([8 / unit]), np.zeros((1, 0)))
        controls = (layout.record(decision.history, decision.at), future)
        moved = sum(control.moves.dense(layout.channels).sum(0)[1:].numpy() for control in controls)
        np.testing.assert_allclose(moved * units, given[["norepinephrine", "fluid"]], rtol=1e-5)
