"""The fields, jumps and readouts that the neural models are made of, and the prior of those with noise."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import normalize

from solvers.brownian import Brownian
from solvers.choice import Solver
from solvers.control import Control
from solvers.fields import MLPField, SurpriseJump
from solvers.problem import Field
from solvers.solve import Solution, solve

RATES = (0.01, 2.0)  # Starting relaxation rates, per usual gap between outcomes.
PRIOR_RATE, PRIOR_NOISE = 0.1, 0.03  # Of the Ornstein-Uhlenbeck prior, in the model's time.


def one_path(field: Field, z: Tensor, control: Control, solver: Solver, seed: int | None, **options: Any) -> Solution:
    """Solve one path per lane. A field with noise needs a seed, which keys that noise with the control's subjects."""
    solution = solve(
        field, z, control, method=solver, noise=None if seed is None else Brownian(seed), throw=False, **options
    )
    if seed is None:
        return solution
    return replace(solution, **{name: part[0] for name, part in vars(solution).items() if part is not None})


def relaxing_field(hidden: int, width: int, channels: int, inputs: int, static: int, noisy: bool = False) -> MLPField:
    sizes = {"inputs": inputs, "static": static}
    field = MLPField(hidden, width, channels, **sizes, activation="silu", relax=RATES, diffusion=noisy)
    with torch.no_grad():
        field.blocks.mul_(0.3)
        field.block_bias.mul_(0.3)
    return field


def with_diffusion(field: MLPField) -> MLPField:
    """A new field of the same sizes."""
    return relaxing_field(field.hidden, field.width, field.channels, field.inputs, field.static, noisy=True)


@torch.no_grad()
def smoothing_jump(hidden: int, width: int, readings: int, static: int) -> SurpriseJump:
    """It starts as exponential smoothing. Random gains would feed an innovation back with either sign, and explode."""
    jump = SurpriseJump(hidden, width, readings, static=static, activation="silu")
    jump.blocks.mul_(0.05)
    jump.block_bias.zero_()
    jump.readout[1::2], jump.readout[:, hidden:] = 0, 0
    jump.readout[::2, :hidden] = direction = normalize(jump.readout[::2, :hidden])
    jump.block_bias[::2] = direction * 0.5 / (1 + readings / hidden)
    return jump


class RowByRow(nn.Linear):
    """BLAS rounds a narrow product by each row's alignment, which would give a plan an effect against itself."""

    def forward(self, rows: Float[Tensor, "batch features"]) -> Float[Tensor, "batch outputs"]:
        return super().forward(rows) if torch.is_grad_enabled() else (rows[:, None] * self.weight).sum(2) + self.bias


class MeanAndScale(nn.Module):
    """A linear map plus a perceptron, which gives each variable's mean and log scale."""

    def __init__(self, features: int, width: int, variables: int) -> None:
        super().__init__()
        self.direct = RowByRow(features, 2 * variables)
        self.learned = nn.Sequential(nn.Linear(features, width), nn.SiLU(), nn.Linear(width, 2 * variables, bias=False))
        with torch.no_grad():  # A noise scale that starts at random would give a skewed outcome a wild mean.
            for layer in (self.direct, self.learned[-1]):
                layer.get_parameter("weight")[1::2] = 0

    def forward(self, features: Float[Tensor, "rows features"]) -> Float[Tensor, "rows variables 2"]:
        return (self.direct(features) + self.learned(features)).unflatten(1, (-1, 2))


@torch.no_grad()
def hold_noise(field: MLPField, most: float = PRIOR_NOISE) -> None:
    """Keep the diffusion a constant for each unit, from the prior's to `most`. At zero the divergence is infinite."""
    field.blocks[-1] = 0
    field.block_bias[-1].clamp_(np.arctanh(PRIOR_NOISE), np.arctanh(most))


def prior_drift(z: Float[Tensor, "batch hidden"]) -> Float[Tensor, "batch hidden"]:
    return -PRIOR_RATE * z


def annealing(progress: float) -> float:
    """The share of a divergence that counts. It is phased in, so that a model first learns what it would cost."""
    return min(max(4 * progress - 1, 0), 1)
