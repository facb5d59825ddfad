"""The loss, the optimiser and the calibration that every estimator shares."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize

import cdeite
from cdeite import Plan
from cdeite.likelihoods.gaussian import reading_loss
from cdeite.models.state_space import LinearStateSpace, Parameters
from cdeite.training import loop
from cdeite.training.soap import Soap
from irregular_data.decision import Decision
from irregular_data.layout import Layout
from irregular_data.scaling import Scaling

RANDOM = np.random.default_rng(0)


def fitted(logs):
    """The centre and deviation that minimise the loss on these logs."""
    value = torch.tensor(logs)

    def loss(point):
        point = torch.tensor(point, requires_grad=True)
        total = reading_loss(point.expand(len(value), 2), value, torch.ones_like(value)).mean()
        return total.item(), torch.autograd.grad(total, point)[0].numpy()

    point = minimize(loss, [np.median(logs), 0], jac=True).x
    for _ in range(100):  # Values near zero pull on the mean without changing the loss, so finish on the gradient.
        point -= 0.2 * loss(point)[1] * [np.exp(2 * point[1]), 1]
    return point[0], np.exp(point[1])


@pytest.mark.parametrize("deviation", [0.05, 0.6, 2.0])
def test_a_log_normal_outcome_is_recovered(deviation):
    centre, found = fitted(RANDOM.normal(1, deviation, 20_000))
    assert centre == pytest.approx(1, abs=0.05 * deviation)
    assert found == pytest.approx(deviation, rel=0.05)


def test_the_mean_is_right_where_a_dose_can_cure():
    volume = np.maximum(1 - abs(RANDOM.normal(0, 0.45, 20_000)), 1e-8)
    centre, deviation = fitted(np.log(volume))
    assert np.exp(centre + deviation**2 / 2) == pytest.approx(volume.mean(), rel=0.01)


def test_an_artefact_in_logs_does_not_move_the_mean():
    logs = np.r_[RANDOM.normal(4.3, 0.1, 5000), np.full(10, np.log(9999)), np.full(10, -20)]
    assert fitted(logs)[0] == pytest.approx(4.3, abs=0.01)


def test_a_plain_reading_beside_one_in_logs_keeps_its_loss():
    expected, value = torch.tensor([[0.3, -1.0], [0.0, 0.5]]), torch.tensor([0.5, -9.0])
    beside = reading_loss(expected, value, torch.zeros(2))
    torch.testing.assert_close(beside, reading_loss(expected, value))


def test_soap_solves_a_problem_whose_curvature_stalls_adam():
    generator = torch.Generator().manual_seed(0)
    turn = torch.linalg.qr(torch.randn(16, 16, generator=generator)).Q
    stretch, target = turn * torch.logspace(-2, 0, 16), torch.randn(16, 16, generator=generator) / 2

    def distance(kind):
        weight = torch.zeros(16, 16, requires_grad=True)
        optimiser = kind([{"params": [weight], "lr": 0.03}])
        for _ in range(300):
            optimiser.zero_grad()
            ((weight - target) @ stretch).square().sum().backward()
            optimiser.step()
        return (weight - target).norm().item()

    assert distance(Soap) < distance(torch.optim.Adam) / 3


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        (Plan(), [np.inf, np.inf]),
        (Plan.stop(), [0, np.inf]),
        (Plan().rate("drip", 2), [np.inf, 0]),
        (Plan().rate("drip", 2, start=1, stop=3), [3, 1]),
        (Plan().bolus("shot", 1, at=2), [2, 2]),
    ],
)
def test_the_first_change_of_treatment(plan, expected):
    rows = [(1, 0, "y", 1), (1, 0, "drip", 2), (1, 0.5, "shot", 1), (2, 0, "y", 1)]
    table = pd.DataFrame(rows, columns=["subject", "time", "variable", "value"])
    cohort = cdeite.read_events(table, outcomes=["y"], treatments={"drip": "rate", "shot": "bolus"}, time_unit="day")
    decision = Decision.of(cohort, 1)
    assert decision.first_change(decision.treatments(plan, 5)).tolist() == expected


def test_intervals_cover_under_a_treatment_given_once():
    train, test = (cdeite.datasets.cardiovascular(600, seed=seed) for seed in (0, 1))
    model = cdeite.GCDE(horizon=train.horizon, linear=False, networks=2, epochs=15).fit(train.cohort)
    times = np.unique(test.cohort.time) - test.at[0]
    question = {"at": test.at, "after": times[(times > 1e-6) & (times <= train.horizon)], "plans": test.plans}
    coverage = cdeite.metrics.coverage(model.predict(test.cohort, **question), test.predict(**question), keep="plan")
    assert (coverage > 0.75).all()


def test_training_recovers_from_a_rate_that_explodes(monkeypatch):
    simulation, settings = cdeite.datasets.icu(60), cdeite.TrainingSettings(learning_rate=0.3)
    question = {"at": simulation.at, "after": [1, 4], "plans": simulation.plans}

    def error():
        model = cdeite.GCDE(horizon=4, linear=False, networks=2, epochs=20, settings=settings).fit(simulation.cohort)
        return cdeite.metrics.rmse(model.predict(simulation.cohort, **question), simulation.predict(**question))

    braked = error()
    monkeypatch.setattr(loop, "STRIKES", np.inf)
    assert braked < error() / 2


def test_an_unusual_static_feature_cannot_multiply_a_response_without_bound():
    cohort = cdeite.datasets.icu(5).cohort
    path = LinearStateSpace(Layout(Scaling.of(cohort)), [0])
    points, static = torch.ones(1, path.points.shape[1]), torch.full((1, path.layout.static), 6.0)
    assert Parameters(path.shapes, points, static).response.max() == pytest.approx(4)
