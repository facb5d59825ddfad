"""The assumed-density filter's kernel against its equations, written plainly in torch."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from solvers.density import Dynamics, filter_readings, steps as s
from solvers.linear import STATES
from solvers.schedule import Events, Kind, step_through
from solvers.truncated import FURTHEST, hazard

TIMES, VARIABLES = np.array([0, 0, 1, 2.5, 2.5, 0.5, 3]), np.array([0, 1, 1, 0, 1, 0, 0])
VALUES = np.array([0.3, -1, 9, 0.5, 0.2, -0.4, 1.5])  # With an artefact, which is clipped.
EVENTS = Events(np.array([0, 5, 7]), TIMES, np.full(7, Kind.READING), VARIABLES, VALUES)
CONTROL = step_through(EVENTS, np.zeros(2), np.array([3.0, 3.0]), step=1, variables=2)


def problem():
    generator, steps = torch.Generator().manual_seed(0), CONTROL.steps
    shapes = [(steps, STATES)] * 2 + [(3, STATES, STATES), (2, STATES, STATES), (2, 6, STATES), (7, s.TERMS)]
    raw = [(0.2 * torch.randn(shape, generator=generator)).requires_grad_() for shape in [*shapes, (2, 17, STATES)]]
    relax, *rest, start = raw
    covariance = start[:, :STATES] @ start[:, :STATES].mT
    dynamics = Dynamics(relax.sigmoid() * (CONTROL.durations > 0)[:, None], *rest)
    return raw, dynamics, torch.cat([covariance, start[:, STATES:]], 1)


def layer(mean, covariance, weights, bias):
    """The sigmoids' expected values, and their Jacobian."""
    a, t = mean @ weights + bias, 1 + s.SMOOTHING * (covariance @ weights * weights).sum(0)
    return a / (t + a * a).sqrt(), weights * t / (t + a * a) ** 1.5


def plainly(dynamics, start, sides):
    moments, finals, place = [], [], CONTROL.readings.by_channel[1].argsort()
    for lane, belief in enumerate(start):
        covariance, mean = belief[:STATES], belief[STATES]
        for step in range(*CONTROL.offsets[lane : lane + 2]):
            relax, (into, target, volatility) = dynamics.relax[step], dynamics.drift
            units, jacobian = layer(mean, covariance, into, dynamics.drive[step])
            transition, shock = (1 - relax).diag() + jacobian @ target * relax, (1 + units @ volatility) ** 2
            covariance = transition.T @ covariance @ transition + (relax * (2 - relax) * shock).diag()
            mean = mean + relax * (units @ target - mean)
            for k in range(*CONTROL.readings.offsets[step : step + 2]):
                own, terms = dynamics.response[VARIABLES[k]], dynamics.terms[place[k]]
                slope, offset, link, skip = terms[: s.BIAS], terms[s.OFFSET], own[s.LINK], own[s.SKIP, 0]
                weights = dynamics.readout[VARIABLES[k]] + slope[:, None] * link
                units, jacobian = layer(mean, covariance, weights, terms[s.BIAS : s.OFFSET] + offset * link)
                expected = own[s.LOADING] @ mean + skip * (slope @ mean + offset) + own[s.OUTPUT] @ units
                loading = own[s.LOADING] + skip * slope + jacobian @ own[s.OUTPUT]
                cross = covariance @ loading
                noise = (terms[s.LOG_NOISE] + own[s.NOISE] @ units).exp()
                variance = loading @ cross + noise + s.LEAST_NOISE
                innovation = (VALUES[k] - expected).clamp(-s.MOST_INNOVATION, s.MOST_INNOVATION)
                square = (innovation**2 / variance).clamp(max=s.MOST_SQUARE)
                information = 1
                if sides[k]:
                    h = hazard(a := (sides[k] * (VALUES[k] - expected) / variance.sqrt()).clamp(max=FURTHEST))
                    innovation, information, square = sides[k] * variance.sqrt() * h, h * (h - a), 1 + a * h
                skew = (square - 1) * (variance - noise) / variance.sqrt() * own[s.SKEW]
                mean = mean + cross * (innovation + skew) / variance
                covariance = covariance - information * cross.outer(cross) / variance
                moments.append(torch.stack([expected, variance]))
        finals.append(torch.cat([covariance, mean[None]]))
    return torch.stack(moments), torch.stack(finals)


@pytest.mark.parametrize("sides", [[0] * 7, [-1, 1, 1, -1, 0, -1, 0]])
def test_the_kernel_has_the_values_and_gradients_of_its_equations(sides):
    control = replace(CONTROL, readings=replace(CONTROL.readings, censored=torch.tensor(sides, dtype=torch.int8)))
    raw, dynamics, start = problem()
    fused, plain = filter_readings(dynamics, start, control, CONTROL.last_knot), plainly(dynamics, start, sides)
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-4)
    losses = ((moments[:, 0].sin() + moments[:, 1].log()).sum() for moments, _ in (fused, plain))
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, raw, retain_graph=True) for loss in losses), atol=1e-4, rtol=1e-3
    )
