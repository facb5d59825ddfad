"""The neural forecaster: an encoder, which either rolls itself forward or hands over to a decoder."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.encoders import Encoder
from cdeite.likelihoods.visits import Visits
from cdeite.models.forecast import LOG_SCALES, Forecast, Future, State
from irregular_data.layout import Layout
from solvers.brownian import Brownian
from solvers.choice import Solver
from solvers.control import Control
from solvers.fields import MLPField
from solvers.solve import Solution, solve

DRAWS = 8  # Futures that one network simulates for each subject and plan.
PRIOR_RATE, PRIOR_NOISE = 0.1, 0.03  # Of an SDE decoder's prior, in the model's time. The posterior has the same noise.


class RowByRow(nn.Linear):
    """BLAS rounds a narrow product by each row's alignment, which would give a plan an effect against itself."""

    def forward(self, rows: Float[Tensor, "batch features"]) -> Float[Tensor, "batch outputs"]:
        return super().forward(rows) if torch.is_grad_enabled() else (rows[:, None] * self.weight).sum(2) + self.bias


class Decoder(nn.Module):
    """A flow driven by the plan alone, and a readout of each outcome's mean and log scale."""

    def __init__(self, layout: Layout, encoder: Encoder, diffusion: bool) -> None:
        super().__init__()
        self.field = encoder.field(layout, diffusion)
        self.weights: pd.DataFrame | None = None  # Those it was trained with. They name subjects, and are not saved.
        self.direct = RowByRow(encoder.hidden + layout.static, 2 * layout.outcomes)
        self.learned = nn.Sequential(
            nn.Linear(encoder.hidden + layout.static, encoder.width),
            nn.SiLU(),
            nn.Linear(encoder.width, 2 * layout.outcomes, bias=False),
        )
        with torch.no_grad():  # A noise scale that starts at random would give a skewed outcome a wild mean.
            for layer in (self.direct, self.learned[-1]):
                layer.get_parameter("weight")[1::2] = 0

    @torch.no_grad()
    def fix_noise(self) -> None:
        """Undo what training did to the diffusion. A learned one would cross zero, where the divergence is infinite."""
        self.field.blocks[-1], self.field.block_bias[-1] = 0, np.arctanh(PRIOR_NOISE)

    def prior(self, z: Float[Tensor, "batch hidden"]) -> Float[Tensor, "batch hidden"]:
        return -PRIOR_RATE * z

    def expect(
        self, z: Float[Tensor, "batch hidden"], static: Float[Tensor, "batch static"]
    ) -> Float[Tensor, "batch outcomes 2"]:
        both = torch.cat([z, static], 1)
        return (self.direct(both) + self.learned(both)).unflatten(1, (-1, 2))


class Network(nn.Module):
    """Without a decoder, a forecast is the g-formula: simulate measurements under the plan, and feed them back."""

    def __init__(self, layout: Layout, encoder: Encoder, solver: Solver, decoder: Decoder | None, seed: int) -> None:
        super().__init__()
        self.layout, self.solver, self.seed, self.hidden = layout, solver, seed, encoder.hidden
        self.initial = nn.Parameter(torch.zeros(1 + layout.static, encoder.hidden))
        self.field, self.jump = encoder.field(layout, encoder.diffusion), encoder.jump(layout)
        self.decoder, self.visits = decoder, Visits(layout.readings)

    @property
    def device(self) -> torch.device:
        return self.initial.device

    def start(self, static: Float[Tensor, "batch static"]) -> Float[Tensor, "batch hidden"]:
        return torch.addmm(self.initial[0], static.to(self.device), self.initial[1:])

    def run(self, field: MLPField, z0: Tensor, control: Control, seed: int, **options: Any) -> Solution:
        """Solve one path per lane. The control's subjects and the seed key its noise, if the field has any."""
        noise = Brownian(seed) if field.diffusion else None
        solution = solve(field, z0, control, method=self.solver, noise=noise, throw=False, **options)
        if noise is None:
            return solution
        return replace(solution, **{name: part[0] for name, part in vars(solution).items() if part is not None})

    def advance(self, state: State | None, control: Control) -> State:
        copies = DRAWS if self.field.diffusion else 1
        z = self.start(control.static).repeat(copies, 1) if state is None else state[0].transpose(0, 1).flatten(0, 1)
        if copies > 1:
            control = _keyed_by_draw(control.repeat(copies), copies, 0)
        final = self.run(self.field, z, control, self.seed, jump=self.jump).final
        return (final.unflatten(0, (copies, -1)).transpose(0, 1),)

    def latent(self, state: State) -> Float[Tensor, "subjects units"]:
        return state[0].mean(1)

    def forecast(self, state: State, future: Future) -> Forecast:
        reader = self.decoder or self.jump
        field = self.decoder.field if self.decoder else self.field
        draws = state[0].shape[1] if self.decoder and not field.diffusion else DRAWS
        if self.decoder:
            control = future.control.repeat(draws)
        else:
            events = self.visits.simulate(future, draws, self.seed)
            control = self.layout.control(events, np.tile(future.end, draws), np.tile(future.static, (draws, 1)))
        if field.diffusion:
            control = _keyed_by_draw(control, draws, 1)
        z0 = state[0][future.owner].expand(-1, draws, -1).transpose(0, 1).flatten(0, 1)
        options = {"at": np.tile(future.after, (draws, 1)), "before": True, "jump": self.jump, "simulate": True}
        z = self.run(field, z0, control, self.seed, **options).at
        assert z is not None
        static = control.static.to(z.device).repeat_interleave(z.shape[1], 0)
        expected = reader.expect(z.flatten(0, 1), static)[:, : self.layout.outcomes].cpu().double().numpy()
        centre, log_scale = np.moveaxis(expected.reshape(draws, *future.after.shape, -1, 2), -1, 0)
        epistemic = self.decoder is not None and field.diffusion
        return Forecast.of_draws(self.layout, centre, np.exp(2 * log_scale.clip(*LOG_SCALES)), epistemic)


def _keyed_by_draw(control: Control, draws: int, stream: int) -> Control:
    """Every subject meets the same noise, so that a forecast rests on the record, and not on its id or its place."""
    return replace(control, subjects=(stream * DRAWS + np.arange(draws)).repeat(len(control) // draws))
