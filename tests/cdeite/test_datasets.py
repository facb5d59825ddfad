"""What every simulator promises."""

from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from cdeite import datasets
from irregular_data.errors import DataError
from irregular_data.plan import Plan

SIMULATORS = {
    "icu": partial(datasets.icu, confounding=0.4),
    "outpatients": partial(datasets.outpatients, confounding=0.5),
    "feedback": datasets.feedback,
    "tumour": datasets.tumour,
    "hawkes": partial(datasets.tumour, sampling="hawkes", kappa=3, recorded_only=True),
    "trial": partial(datasets.tumour, sampling="informative", trial=True, scarcity=2),
    "unrelated": partial(datasets.tumour, sampling="unrelated"),
    "pendulum": partial(datasets.pendulum, confounding=3, irregular=True, noise=0.1),
    "cardiovascular": partial(datasets.cardiovascular, confounding=3),
    "dexamethasone": partial(datasets.dexamethasone, confounding=3, show_sensitivity=True),
    "hidden_confounder": partial(datasets.hidden_confounder, slope=0.3, missing=0.3, hidden=2, noise=0.1),
    "one_compartment": partial(datasets.one_compartment, level="D"),
}
each = pytest.mark.parametrize("name", SIMULATORS)


@cache
def simulated(name, subjects=12):
    return SIMULATORS[name](subjects, seed=3)


@each
def test_the_seed_decides_everything(name):
    first, again, other = simulated(name), SIMULATORS[name](12, seed=3), SIMULATORS[name](12, seed=4)
    pd.testing.assert_frame_equal(first.events, again.events)
    xr.testing.assert_identical(*(run.predict(at=run.at, after=run.horizon) for run in (first, again)))
    assert not first.events.equals(other.events)


@each
def test_an_answer_ignores_what_else_is_asked(name):
    simulation = simulated(name)
    after, subject = np.array([1, 0.4, 0.4]) * simulation.horizon, max(simulation.at)
    together = simulation.predict(at=simulation.at, after=after)
    alone = simulation.predict(at={subject: simulation.at[subject]}, after=after[1])
    assert together["mean"].dims == together["draw"].dims == ("subject", "plan", "after", "outcome")
    np.testing.assert_array_equal(together["after"], after)
    xr.testing.assert_allclose(together.sel(subject=[subject]).isel(after=[2]), alone)


@each
def test_a_plan_against_itself_has_no_effect(name):
    simulation = simulated(name)
    plan = list(simulation.plans.values())[-1]
    effect = partial(simulation.effect, plan, at=simulation.at, after=simulation.horizon)
    assert (effect(versus=plan).to_dataarray() == 0).all()
    assert abs(effect(versus=simulation.plans["none"])["mean"]).max() > 0.01


@each
def test_a_later_dose_changes_nothing_before_it(name):
    simulation = simulated(name)
    half = simulation.horizon / 2
    treatment = simulation.cohort.variables[-1]
    plan = getattr(Plan(), treatment.kind)(treatment.name, 1, half)
    effect = simulation.effect(plan, versus=Plan(), at=simulation.at, after=[half / 2, half, 2 * half])
    np.testing.assert_allclose(effect.isel(after=[0, 1]).to_dataarray(), 0, atol=1e-6)


@each
def test_true_weights_average_one_and_true_intensities_count_the_measurements(name):
    simulation = simulated(name, 600)
    at, cohort = pd.Series(simulation.at), simulation.cohort
    weights = np.exp(simulation.log_weight(at.index, at, at + simulation.horizon))
    assert abs(weights.mean() - 1) <= min(4 * weights.std() / np.sqrt(len(weights)), 0.15)

    end = cohort.follow_up["stop"].to_numpy()[:, None]
    times = end * np.random.default_rng(0).random((len(cohort), 100))
    expected = (simulation.intensity_at(cohort.subjects[:, None], times) * end).mean(axis=1).sum()
    assert ((cohort.variable == 0) & (cohort.time > 0)).sum() == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("name", ["icu", "outpatients", "tumour", "pendulum"])
def test_without_confounding_every_weight_is_one(name):
    np.testing.assert_array_equal(SIMULATORS[name](12, confounding=0).log_weight(np.arange(12), 0, 1000), 0)


@pytest.mark.parametrize("name", ["icu", "outpatients"])
def test_the_likelihood_of_a_window_is_the_sum_over_its_rows(name):
    simulation = simulated(name)
    for subject, start in simulation.at.items():
        rows, stop = simulation.propensity.query("subject == @subject"), start + 3 * simulation.horizon
        exposed = rows["stop"].clip(start, stop) - rows["start"].clip(start, stop)
        density = rows["log_density"][rows["stop"].between(start, stop, "left")]
        assert simulation.log_likelihood(subject, start, stop) == pytest.approx(
            density.sum() - (rows["intensity"] * exposed).sum()
        )


def test_windows_and_times_may_pass_the_ends_of_a_record():
    simulation = simulated("icu")
    assert simulation.log_likelihood(3, -np.inf, np.inf) == pytest.approx(simulation.log_likelihood(3, 0, 30))
    np.testing.assert_array_equal(simulation.intensity_at([[0], [11]], [-1, 30, np.inf]), 0)


def test_a_dose_at_the_last_event_is_history_when_no_time_is_given():
    simulation = simulated("outpatients", 600)
    cohort = simulation.cohort
    at = dict(enumerate(cohort.last))
    whole = simulation.predict(after=20, plans={"plan": Plan()})["mean"]
    xr.testing.assert_allclose(whole, simulation.predict(at=at, after=20, plans={"plan": Plan.observed()})["mean"])
    assert not np.allclose(whole, simulation.predict(at=at, after=20, plans={"plan": Plan()})["mean"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: datasets.icu(0), "subjects=0"),
        (lambda: datasets.icu(5, confounding=np.nan), "confounding=nan"),
        (lambda: datasets.tumour(5, sampling="hawks"), "Did you mean 'hawkes'"),
        (lambda: datasets.tumour(5, scarcity=0.5), "scarcity=0.5"),
        (lambda: datasets.hidden_confounder(5, confounding=2), "confounding=2"),
        (lambda: datasets.hidden_confounder(5, world=-1), "world=-1"),
        (lambda: datasets.one_compartment(5, level="E"), "Unknown level"),
        (lambda: simulated("icu").predict(at=-1, after=1), "before the records start"),
        (lambda: simulated("icu").predict(at=1, after=[-1]), "after=-1"),
        (lambda: simulated("icu").predict(after=1, plans=Plan()), "map names to plans"),
        (lambda: simulated("icu").log_weight(99, 0, 1), "Subject 99"),
        (lambda: simulated("icu").log_weight(0, 2, 1), "stops before it starts"),
        (lambda: simulated("icu").intensity_at(0, np.nan), "time is missing"),
        (lambda: simulated("icu").intensity_at(0, 1, "fluid"), "Unknown measured variable"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(DataError, match=message):
        call()
