"""Choosing variables, blending families and checking a fit, on a chart that hides its confounders among idle rows."""

import numpy as np
import pandas as pd
import pytest
import torch

import cdeite
from cdeite import Plan
from cdeite.training.stacking import posterior_shares

IDLE, EFFECT = 30, 1.0


def chart(subjects, seed=0):
    """Doses answer a seldom-drawn lab and a category. Both foretell the outcome, which each dose raises for a day."""
    random, rows, dose = np.random.default_rng(seed), [], np.zeros(subjects)
    lab, unwell = random.normal(size=subjects), random.random(subjects) < 0.3
    known_lab = lab
    for day in range(12):
        outcome = EFFECT * dose - lab - 1.5 * unwell + 0.5 * random.normal(size=subjects)
        drawn = (random.random(subjects) < 0.2) | (day == 0)
        lab = 0.96 * lab + 0.28 * random.normal(size=subjects)
        known_lab = np.where(drawn, lab, known_lab)
        unwell = unwell ^ (random.random(subjects) < 0.15)
        dose = 1.0 * (known_lab + 1.5 * unwell + random.logistic(size=subjects) > 0.5)
        idle = {f"idle_{index}": random.normal(size=subjects) for index in range(IDLE)}
        known = {"y": outcome, "lab": np.where(drawn, lab, np.nan), "rhythm": np.where(unwell, "af", "sinus")}
        rows.append(pd.DataFrame({"subject": range(subjects), "time": day, **known, "drug": dose, **idle}))
    return cdeite.read_visits(
        pd.concat(rows), outcomes={"y": "continuous"}, treatments={"drug": "rate"}, time_unit="day"
    )


COHORT = chart(500)
QUERY = {"plan": Plan().rate("drug", 1), "versus": Plan.stop(), "at": 6, "after": 1}


@pytest.fixture(scope="module")
def model():
    return cdeite.GCDE(horizon=2, networks=2, epochs=8).fit(COHORT)


def test_the_confounders_are_found_and_nothing_else(model):
    summary = model.summary()
    assert set(summary.index[summary["drives_treatment"]]) == {"y", "lab", "rhythm"}  # y mirrors the lab.
    assert set(summary.index[summary["selected"]]) == {"y", "lab", "rhythm"}
    assert sum(summary.attrs["shares"]["y"].values()) == pytest.approx(1)


def test_their_confounding_is_removed_and_the_checks_pass(model):
    effect = model.average_effect(COHORT.subset(range(60)), **QUERY)
    assert effect["mean"].item() == pytest.approx(EFFECT, abs=0.15)
    assert model.checks_.query("passed")["check"].tolist() == ["record", "doses", "training", "natural course"]


def test_a_rule_can_read_a_variable_that_was_not_selected(model):
    rule = Plan.stop().rule("drug", when="idle_3 > 0", value=1, otherwise=0, every=1)
    given = model.predict(COHORT.subset(range(10)), at=6, after=2, plans=rule)["dose"]
    assert 0.5 < given.mean() < 1.5


def test_a_file_keeps_the_summary_and_the_checks(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = cdeite.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.summary(), model.summary())
    pd.testing.assert_frame_equal(loaded.checks_, model.checks_)


def test_too_little_training_fails_a_check_and_flags_the_answers():
    slow = cdeite.TrainingSettings(learning_rate=1e-4)
    model = cdeite.GCDE(horizon=2, networks=2, epochs=1, linear=False, settings=slow).fit(COHORT)
    failed = model.checks_.query("not passed")
    assert {"record", "training"} <= set(failed["check"])
    assert set(model.effect(COHORT.subset(range(5)), **QUERY)["reason"].values.ravel()) <= set(failed["meaning"])


def test_shares_go_to_the_blend_that_errs_least_and_to_the_prior_where_none_does():
    random, prior = np.random.default_rng(0), np.array([1.0, 2.0, 3.0])
    noise, person = random.normal(size=(20_000, 1)), np.arange(20_000) // 10
    own = random.normal(size=(20_000, 3)) * [0.5, 0.25, 1]
    np.testing.assert_allclose(posterior_shares(noise + own, person, prior), np.array([4, 16, 1]) / 21, atol=0.03)
    np.testing.assert_allclose(posterior_shares(noise.repeat(3, 1), person, prior), prior / 6, atol=0.01)


def test_a_run_of_smooth_readings_does_not_push_the_belief_away(model):
    """As when a monitor repeats one value, far more often than any training record was measured."""
    rows = pd.DataFrame({"subject": 0, "time": np.arange(10_000) / 1000, "y": 0.5, "drug": 0})
    record = cdeite.read_visits(rows, outcomes=["y"], treatments={"drug": "rate"}, time_unit="day")
    belief = model.fitted.states(model.fitted.decide(record, None))["nonlinear 0"].moments[0]
    assert belief[-1].abs().max() < 5
    assert torch.linalg.eigvalsh(belief[:-1]).min() > 0
