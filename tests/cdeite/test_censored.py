"""Fits on values that are partly under a limit of detection find the true ones."""

import numpy as np
import pandas as pd
import pytest
import torch

import cdeite
from cdeite import DataError, Plan
from cdeite.likelihoods.choice import likelihoods_for
from cdeite.likelihoods.gaussian import reading_loss, residual
from cdeite.reporting.accuracy import errors
from cdeite.reporting.backtest import Backtest


def test_the_loss_is_least_at_the_truth_and_residuals_average_zero():
    truth = 1 + 2 * torch.special.ndtri((torch.arange(4000) + 0.5) / 4000)
    value, point = truth.clamp(0.5, 4), torch.tensor([1, np.log(2)], requires_grad=True)
    censored = (truth - value).sign().to(torch.int8)
    reading_loss(point.expand(len(value), 2), value, censored=censored).mean().backward()
    assert point.grad.abs().max() < 1e-3
    assert residual(value, 1, 2, censored).mean().abs() < 1e-3


@pytest.fixture(scope="module")
def cohort():
    """The drug takes the median load from 55 to 7, and the limit is 12."""
    random = np.random.default_rng(0)
    visits = pd.DataFrame({"subject": np.arange(150).repeat(6), "time": np.tile(np.arange(6), 150)})
    visits["drug"] = random.integers(2, size=150).repeat(6) * (visits["time"] >= 1)
    treated = visits.groupby("subject")["drug"].shift(fill_value=0)
    load = np.exp(random.normal(4 - 2 * treated + random.normal(0, 0.6, 150).repeat(6), 0.5))
    visits["load"] = ["<12" if value < 12 else value for value in load]
    return cdeite.read_visits(visits, outcomes="load", treatments={"drug": "rate"}, time_unit="week")


@pytest.fixture(scope="module")
def model(cohort):
    return cdeite.GCDE(horizon=3, epochs=4, networks=2).fit(cohort)


def test_an_effect_that_goes_under_the_limit_is_found(model, cohort):
    means = model.predict(cohort, at=1, after=3, plans={"on": Plan().rate("drug", 1), "off": Plan.stop()})["mean"]
    assert np.log(means.sel(plan="off") / means.sel(plan="on")).mean() == pytest.approx(2, abs=0.25)  # Limits give 1.5.


def test_the_report_scores_a_bound_as_one_and_says_so(model, cohort):
    backtest = Backtest(model, cohort, np.array([[0.0, 3.0]]), 1)
    scored = backtest.forecast(Plan.observed()).join(backtest.references(cohort))
    assert (scored["mean"] == 12)[scored["side"] < 0].mean() > 0.5
    assert "are censored" in errors(scored, "load", "Weeks").text


def test_a_censored_outcome_is_gaussian():
    rows = pd.DataFrame({"subject": np.arange(60) // 3, "time": np.arange(60), "score": ["<1", 1, 2] * 20})
    cohort = cdeite.read_visits(rows, outcomes="score", time_unit="day")
    assert not likelihoods_for(cohort, {})
    with pytest.raises(DataError, match="censored='limit'"):
        likelihoods_for(cohort, {"score": cdeite.likelihoods.Hurdle()})


def test_a_rule_reads_a_bound_as_past_its_limit(model):
    rows = pd.DataFrame({"subject": [0, 1], "time": 0, "load": ["<12", 12], "drug": 0})
    patients = cdeite.read_visits(rows, outcomes="load", treatments={"drug": "rate"}, time_unit="week")
    forecast = model.predict(patients, at=0, after=1, plans=Plan.stop().rule("drug", "load < 12", 1))
    assert forecast["dose"].values.ravel().tolist() == [1, 0]


def test_what_would_take_a_limit_for_a_value_refuses_it(cohort):
    with pytest.raises(DataError, match="of 'load' is censored"):
        cdeite.baselines.GNet(3).fit(cohort)
