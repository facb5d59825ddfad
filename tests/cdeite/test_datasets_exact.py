"""The simulators whose oracle is exact given the record."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

from cdeite.datasets import feedback, icu, outpatients
from cdeite.datasets.kinetics import DepotKinetics
from cdeite.datasets.policy import LogNormalDose
from irregular_data.decision import Decision
from irregular_data.plan import Plan

SUBJECTS = 3000
each = pytest.mark.parametrize("simulator", [icu, outpatients, feedback])


@cache
def simulated(simulator):
    return simulator(SUBJECTS, seed=1)


def assert_centred(values):
    assert abs(values.mean()) < 4 * values.std() / np.sqrt(len(values))


def next_outcomes(simulation):
    """The positions of each subject's first outcome measurement after its decision time."""
    cohort = simulation.cohort
    at = pd.Series(simulation.at).reindex(cohort.subjects).to_numpy()
    later = np.flatnonzero((cohort.variable == 0) & (cohort.time > at[cohort.owner]))
    return later[np.unique(cohort.owner[later], return_index=True)[1]]


@each
def test_next_measurements_have_standard_normal_residuals(simulator):
    simulation = simulated(simulator)
    cohort, oracle, physiology = simulation.cohort, simulation.oracle, simulation.oracle.physiology
    events = next_outcomes(simulation)
    subjects, values = cohort.owner[events], cohort.value[events]
    just_before = dict(zip(subjects.tolist(), cohort.time[events] - 1e-9, strict=True))
    mean = simulation.predict(at=just_before, after=0)["mean"].values[:, 0, 0, 0]

    _, covariance, drugs = oracle.posterior(Decision.of(cohort, just_before))
    loading = physiology.loading(drugs[..., -1], oracle.traits[subjects])[..., 0]
    variance = np.einsum("ri,rij,rj->r", loading, covariance, loading) + physiology.noise[0] ** 2
    residual = np.log(values / mean) + variance / 2 if physiology.in_logs[0] else values - mean
    assert stats.kstest(residual / np.sqrt(variance), "norm").pvalue > 0.001


@each
def test_the_mean_under_a_plan_is_that_of_the_hidden_patients(simulator):
    simulation = simulated(simulator)
    truth = simulation.predict(at=simulation.at, after=[simulation.horizon / 4, simulation.horizon])
    effect = truth.drop_sel(plan="none") - truth.sel(plan="none")
    for result in (truth, effect.drop_sel(plan="continue", errors="ignore")):
        mean, draw = (result[name].values.reshape(len(simulation.at), -1).T for name in ("mean", "draw"))
        for expected, drawn in zip(mean, draw, strict=True):
            if not np.allclose(expected, drawn):  # In `feedback` everyone responds alike.
                assert_centred(drawn - expected)
                assert_centred((drawn - expected) * (expected - expected.mean()))


def test_kinetics_match_a_numerical_solution():
    cohort = icu(1).cohort
    kinetics = DepotKinetics(cohort.variables, {"norepinephrine": (0.3, 0.7), "fluid": (2, 0.25)})
    plan = Plan().rate("norepinephrine", 0.2, start=0.5, stop=2).bolus("fluid", 3, at=1)
    after = np.array([3, 0.25, 1, 1.5])
    exposure = kinetics.exposure(kinetics.untreated(1), Decision.of(cohort, 0).treatments(plan, 3), after)[0]

    def slope(time, state):
        ordered = np.array([0.2 * (0.5 <= time < 2), 0])
        return np.r_[(ordered - state[:2]) / [0.3, 2], (state[:2] - state[2:]) / [0.7, 0.25]]

    def solve(start, state):
        return integrate.solve_ivp(slope, (start, 3), state, dense_output=True, rtol=1e-9, atol=1e-11, max_step=0.1).sol

    early = solve(0, np.zeros(4))
    late = solve(1, early(1) + np.array([0, 3, 0, 0]))
    np.testing.assert_allclose(exposure, np.where(after > 1, late(after), early(after))[2:].T, atol=1e-6)


def test_an_amount_has_a_log_normal_density_and_an_atom_at_zero():
    density = np.exp(LogNormalDose(2.0, 0.4, 0.25).log_density(np.array([0, 1, 3.0])))
    np.testing.assert_allclose(density, [0.25, *(0.75 * stats.lognorm.pdf([1, 3], 0.4, scale=2))])


def test_a_naive_comparison_gets_the_pressor_wrong():
    simulation = simulated(icu)
    running = Decision.of(simulation.cohort, simulation.at).latest[:, 3] > 0
    events = next_outcomes(simulation)
    pressure, running = simulation.cohort.value[events], running[simulation.cohort.owner[events]]
    assert pressure[running].mean() < pressure[~running].mean() - 2
    assert simulation.effect(simulation.plans["low"], versus=Plan.stop(), at=simulation.at, after=2)["mean"].min() > 0


@each
def test_drugs_can_be_made_to_do_nothing(simulator):
    simulation = simulator(20, effect=0)
    truth = simulation.predict(at=simulation.at, after=simulation.horizon).to_dataarray()
    assert (truth == truth.sel(plan="none")).all()


def test_outpatients_are_treated_at_visits_only():
    simulation = simulated(outpatients)
    cohort, stamps = simulation.cohort, simulation.cohort.owner + 1j * simulation.cohort.time
    assert np.isin(stamps[cohort.is_treatment], stamps[cohort.variable == 0]).all()
    assert np.isin([subject + 1j * time for subject, time in simulation.at.items()], stamps).all()


def test_later_doses_bias_a_regression_and_true_weights_repair_it():
    simulation = feedback(12_000, seed=2)
    subjects = simulation.cohort.subjects
    plans = {"none": Plan(), "given": Plan.observed()}
    untreated, treated = simulation.predict(at=4, after=4, plans=plans)["mean"].values[:, :, 0, 0].T
    outcome = simulation.predict(at=8, after=0)["draw"].values[:, 0, 0, 0]
    weights = np.exp(simulation.log_weight(subjects, 4, 8))
    naive, weighted = (np.polyfit(treated - untreated, outcome - untreated, 1, w=w)[0] for w in (None, weights**0.5))
    assert naive < 0.6
    assert weighted == pytest.approx(1, abs=0.12)
