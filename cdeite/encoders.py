"""Encoders: how a record becomes a latent state. Each flows between events and jumps at measurements."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.nn.functional import normalize

from irregular_data.layout import Layout
from solvers.fields import MLPField, SurpriseJump

RATES = (0.01, 2.0)  # Starting relaxation rates, per usual gap between outcomes.


@dataclass(frozen=True)
class Encoder:
    hidden: int = 32
    width: int = 32
    infused: ClassVar[bool] = True
    diffusion: ClassVar[bool] = False

    def field(self, layout: Layout, diffusion: bool = False) -> MLPField:
        sizes = {"inputs": layout.inputs, "static": layout.static}
        field = MLPField(
            self.hidden, self.width, layout.channels, **sizes, activation="silu", relax=RATES, diffusion=diffusion
        )
        with torch.no_grad():
            field.blocks.mul_(0.3)
            field.block_bias.mul_(0.3)
        return field

    def jump(self, layout: Layout) -> SurpriseJump:
        jump = SurpriseJump(self.hidden, self.width, layout.readings, static=layout.static, activation="silu")
        # Start as exponential smoothing. Random gains would feed a surprise back with either sign, and explode.
        with torch.no_grad():
            jump.blocks.mul_(0.05)
            jump.block_bias.zero_()
            jump.readout[1::2], jump.readout[:, self.hidden :] = 0, 0
            direction = normalize(jump.readout[::2, : self.hidden])
            jump.readout[::2, : self.hidden] = direction
            jump.block_bias[::2] = direction * 0.5 / (1 + layout.readings / self.hidden)
        return jump


@dataclass(frozen=True)
class ODE(Encoder):
    """dz = rate(z, u) (target(z, u) - z) dt, where u holds the running treatments. A bolus is a jump."""

    infused: ClassVar[bool] = False


@dataclass(frozen=True)
class CDE(Encoder):
    """The ODE plus f(z, u) dX, where X holds each treatment's running total."""


@dataclass(frozen=True)
class SDE(Encoder):
    """The CDE plus g(z, u) dW. Forecasts average over its paths."""

    diffusion: ClassVar[bool] = True
