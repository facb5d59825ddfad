"""The sequence models, and their quick ways to an answer against the slow definitions."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import cdeite
from cdeite import Plan, Solver, encoders, heads
from cdeite.models import SequenceModel
from cdeite.models.fields import PRIOR_NOISE
from cdeite.models.path_cde import rectilinear
from cdeite.models.state import beginning
from cdeite.strategies.rollout import Rollout, Start
from irregular_data.layout import until
from irregular_data.policy import Policy
from solvers.seeding import Seeded

COHORT = cdeite.datasets.icu(30).cohort
TINY = {"horizon": 4, "epochs": 3, "networks": 2}


def untrained(encoder, data, solver="midpoint"):
    with Seeded(0):
        return encoder.build(data.layout, Solver(solver) if isinstance(solver, str) else solver, 0)


@pytest.fixture(scope="module")
def data(training_data):
    return training_data(COHORT)


def test_the_control_path_holds_time_doses_last_values_and_counts(data):
    records = data.select(np.arange(1))
    path, arrival, last = rectilinear(records, None)
    position, readings = path.moves.dense(path.channels).cumsum(0), records.readings.dense(records.variables, np.nan)
    given, values, counts = position[:, : records.channels], *(position[:, records.channels + n :: 2] for n in (0, 1))
    torch.testing.assert_close(given[last], records.moves.dense(records.channels).cumsum(0))
    seen = readings.isfinite()
    torch.testing.assert_close(values[last][seen], readings[seen])
    torch.testing.assert_close(counts[last], seen.cumsum(0).float())
    # On arriving at a reading's time, the path has yet to show it.
    torch.testing.assert_close(values[arrival[1:]], values[last[:-1]])


@pytest.mark.parametrize("solver", [Solver("euler", backend="torch"), Solver("euler", backend="torchcde")])
@torch.no_grad()
def test_the_path_cde_is_the_same_on_the_kernels_and_on_other_engines(data, solver):
    records = data.select(np.arange(2))
    fused, other = (untrained(encoders.PathCDE(), data, one) for one in (Solver("euler", backend="fused"), solver))
    torch.testing.assert_close(other.predictions(records), fused.predictions(records), atol=1e-4, rtol=0)


@pytest.mark.parametrize("encoder", [encoders.CDE(), encoders.PathCDE()])
@torch.no_grad()
def test_one_solve_predicts_what_stepping_through_advance_and_emit_does(data, encoder):
    model, records = untrained(encoder, data), data.select(np.arange(3))
    torch.testing.assert_close(model.predictions(records), SequenceModel.predictions(model, records), atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_kernel_simulates_what_stepping_through_advance_and_emit_does(data):
    model, records = untrained(encoders.CDE(), data), replace(data.select(np.arange(3)), subjects=np.arange(3))
    state, after = model.advance(None, beginning(records)), np.array([[4.0, 0.0, 2.5]] * 3)
    stepped = SequenceModel.simulate(model, state, records, after)
    torch.testing.assert_close(model.simulate(state, records, after), stepped, atol=1e-4, rtol=0)


@pytest.mark.parametrize("estimator", [cdeite.GCDE, cdeite.INSITE])
def test_a_models_own_forecast_of_a_fixed_plan_is_what_its_rollout_gives(estimator):
    train = cdeite.datasets.feedback(150).cohort
    fitted = estimator(horizon=4, epochs=6, networks=2).fit(train).fitted
    ensemble, after, decision = fitted.ensemble, np.array([1.0, 4.0]), fitted.decide(train.subset(range(8)), 8)
    plan = Plan().bolus(train.names("treatment")[0], 1, at=0.3, every=1.5)
    start = Start.of(ensemble, decision, fitted.states(decision))
    rollout = Rollout(ensemble, start, decision.treatments(plan, 4), Policy(), fitted.scaling.time_scale)
    own, idle = fitted.respond(decision, after, {"plan": plan, "none": Plan()}).forecast.centre[..., 0].swapaxes(0, 1)
    gap = rollout.run(after).expected.centre[..., 0].mean(0) - own
    assert abs(gap).mean() < 0.1 * abs(own - idle).mean()


@torch.no_grad()
def test_g_net_steps_on_from_a_decision_to_the_state_that_the_whole_record_gives():
    model = cdeite.baselines.GNet(4, bin_width=1, epochs=1).fit(COHORT).fitted.ensemble.members[0]
    layout, lanes, early = model.layout, torch.arange(4), np.full(4, 3.0)

    def record(at):
        return layout.record(until(COHORT.subset(range(4)), at), at)

    whole, start = record(early + 3), record(early).knots[record(early).last_knot]
    taken = whole.taken(lanes, start)
    rest = replace(whole.cut(lanes, taken, whole.lengths - taken)[0], start=start)
    stepped, direct = model.advance(model.advance(None, record(early)), rest), model.advance(None, whole)
    closed = model.step(stepped.memory, stepped.since.at(slice(None), None), whole.static)
    torch.testing.assert_close(closed, direct.memory, atol=1e-4, rtol=0)


def test_an_sdes_divergence_is_in_its_loss_and_raises_its_noise():
    def noise(divergence):
        encoder = encoders.SDE(8, 8, divergence)
        member = cdeite.GCDE(encoder=encoder, linear=False, **TINY).fit(COHORT).fitted.ensemble.members[0]
        return member.field.block_bias[-1].tanh()

    weak, strong = noise(1e-9), noise(1.0)
    assert weak.min() >= PRIOR_NOISE - 1e-6
    assert strong.mean() > 1.5 * weak.mean()


def test_epistemic_noise_adds_uncertainty_to_g_computation():
    fitted = cdeite.GCDE(heads=[heads.Epistemic()], linear=False, **TINY).fit(COHORT).fitted
    deviations = fitted.answer(COHORT.subset([0]), 6, [0, 4], {"plan": Plan()}).forecast.deviations[2:]
    assert not deviations[..., 0, :].any()
    assert deviations[..., 1, :].all()


@pytest.mark.parametrize("estimator", [cdeite.baselines.GNet, cdeite.INSITE])
def test_every_g_computation_finds_the_cohorts_risk(estimator):
    stays = cdeite.datasets.icu(120, events=True, confounding=0).cohort
    model = estimator(horizon=6, epochs=3, usual_care=True).fit(stays)
    risk = 1 - model.survival(stays.subset(range(12)), at=0, after=6, plans=Plan.usual())["event_free"].mean()
    observed = (np.isin(stays.reasons, ["death", "discharge"]) & (stays.ends <= 6)).mean()
    assert risk.item() == pytest.approx(observed, abs=0.06)


def test_a_rule_cannot_read_a_variable_that_has_no_equation():
    model = cdeite.INSITE(4, covariates=[]).fit(COHORT)
    with pytest.raises(cdeite.DataError, match="'lactate', which this model does not forecast"):
        model.predict(COHORT, at=6, after=2, plans=Plan().rule("fluid", when="lactate > 2", value=500))
