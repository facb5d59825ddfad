"""Sequence models that follow a differential equation between readings, and jump at each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.likelihoods.gaussian import LOG_SCALES, expectation
from cdeite.models.base import Emission, SequenceModel
from cdeite.models.batch import Batch
from cdeite.models.data import Positions, TrainingData
from cdeite.models.fields import (
    annealing,
    hold_noise,
    one_path,
    prior_drift,
    relaxing_field,
    smoothing_jump,
    with_diffusion,
)
from cdeite.models.forecast import DRAWS, Forecast, Future, keyed_by_draw
from cdeite.models.state import State
from irregular_data.layout import Layout
from solvers.choice import Solver
from solvers.control import Control
from solvers.fields import MLPField
from solvers.solve import Solution

MOST_NOISE = 0.9  # That an SDE may learn.
Hidden = Float[Tensor, "lanes hidden"]
Drift = Callable[[Hidden], Hidden]


class FilterState(NamedTuple):
    paths: Float[Tensor, "lanes paths hidden"]  # An SDE has DRAWS of them, and any other model one.


class Filter(SequenceModel):
    """A state z that flows by `field` between readings, moves by `update` at each, and predicts them by `expect`.

    A subclass sets `self.field` to any field that `cdeite.solve` takes, and gives the other two. It then trains with
    any head and on any solver.

    Args:
        layout: How the cohort's variables appear in a control.
        hidden: The size of z.
        solver: What integrates the field.
        seed: It sets the model's bootstrap of the persons, and its simulated visits.

    Example:
        >>> isinstance(model.fitted.ensemble.members[0], cdeite.models.Filter)
        True
    """

    field: Any
    width = 32  # Of the layers in a decoder for it.
    carried = 0  # How many of z's last units such a decoder holds still.
    noisy = False  # Whether the field has a diffusion,
    divergence = 0.0  # the weight of its paths' divergence from the prior,
    epistemic = False  # and whether their spread counts as uncertainty about the mean.

    def __init__(self, layout: Layout, hidden: int, solver: Solver, seed: int) -> None:
        super().__init__(layout, hidden, seed)
        self.solver, self.initial = solver, nn.Parameter(torch.zeros(1 + layout.static, hidden))
        self.jump: Any = self._jump

    def expect(self, z: Hidden, static: Float[Tensor, "lanes static"]) -> Emission:
        """The mean and log scale of a reading of each variable."""
        raise NotImplementedError(f"{type(self).__name__} needs a method expect(z, static).")

    def update(self, z: Hidden, innovations: Float[Tensor, "lanes readings"], seen: Tensor) -> Hidden:
        """The state after some readings. An innovation is a reading less its mean, and 0 where none is `seen`."""
        raise NotImplementedError(f"{type(self).__name__} needs a method update(z, innovations, seen).")

    def start(self, static: Float[Tensor, "lanes static"]) -> Hidden:
        return torch.addmm(self.initial[0], static.to(self.initial.device), self.initial[1:])

    def integrate(
        self, z: Hidden, control: Control, seed: int, keep_states: bool = False, prior: Drift | None = None
    ) -> Solution:
        """Filter each lane from z. `seed` keys any noise, and the last two arguments are those of `solve`."""
        return self._solve(z, control, seed, keep_states=keep_states, prior=prior)

    def advance(self, state: State | None, control: Control) -> State:
        return FilterState(self._advance_paths(state, control, self.integrate))

    def emit(self, state: State, static: Float[Tensor, "lanes static"]) -> Emission:
        z, paths = state.paths.flatten(0, 1), state.paths.shape[1]
        return self.expect(z, static.to(z.device).repeat_interleave(paths, 0)).unflatten(0, (-1, paths)).mean(1)

    def latent(self, state: State) -> Float[Tensor, "subjects units"]:
        return state.paths.mean(1)

    def simulate(self, state: State, control: Control, after: Float[np.ndarray, "lanes after"]) -> Emission:
        """In one solve, since the jump can draw each reading itself."""
        z = self._solve(own_path(state, control), control, self.seed, at=after, before=True, simulate=True).at
        assert z is not None
        return self.expect(z.flatten(0, 1), control.static.to(z.device).repeat_interleave(z.shape[1], 0))

    def forecast(self, state: State, future: Future) -> Forecast:
        courses = self._courses(state, future, 1)
        forecast = Forecast.of_draws(self.layout, *courses)
        if not self.epistemic:
            return forecast
        # The same visits under other Brownian paths, so that the noise of the readings cancels.
        gaps = expectation(self.layout, *courses) - expectation(self.layout, *self._courses(state, future, 2))
        return forecast._replace(deviations=gaps / np.sqrt(2 * DRAWS))

    def predictions(self, control: Control) -> Float[Tensor, "readings 2"]:
        keyed = replace(control, subjects=np.arange(len(control)))  # So that ids do not key the noise.
        return self.integrate(self.start(control.static), keyed, self.seed).expected.cpu()

    def add_noise(self) -> None:
        if not isinstance(self.field, MLPField):
            return super().add_noise()
        self.field, self.noisy, self.epistemic = with_diffusion(self.field), True, True

    def constrain(self) -> None:
        if self.divergence:
            hold_noise(self.field, MOST_NOISE)
        elif self.epistemic:
            hold_noise(self.field)

    def constrain_field(self, field: MLPField) -> None:
        """Apply any bounds of its own to its decoder's field."""

    def batch(
        self, data: TrainingData, subjects: Positions, random: np.random.Generator, progress: float, whole: bool
    ) -> Batch:
        # Positions key the noise, so that ids do not.
        control = replace(data.select(subjects), subjects=subjects).to(self.initial.device)
        initial, prior = self.start(control.static), prior_drift if self.divergence or self.epistemic else None
        solution = self.integrate(initial, control, int(random.integers(1 << 62)), whole, prior)
        batch = Batch.of_readings(data, subjects, control, solution.expected, random, progress, whole)
        batch = replace(batch, kept=None if solution.states is None else torch.cat([initial, solution.states]))
        if solution.kl is None:
            return batch
        divergence = solution.kl / data.mean_readings
        return replace(
            batch, divergence=divergence.mean(), penalties=self.divergence * annealing(progress) * divergence
        )

    def _solve(self, z: Hidden, control: Control, seed: int, **options: Any) -> Solution:
        return one_path(self.field, z, control, self.solver, seed if self.noisy else None, jump=self.jump, **options)

    def _advance_paths(
        self, state: State | None, control: Control, integrate: Callable[[Hidden, Control, int], Solution]
    ) -> Float[Tensor, "lanes paths hidden"]:
        paths = state.paths if state else self.start(control.static)[:, None].expand(-1, DRAWS if self.noisy else 1, -1)
        if (copies := paths.shape[1]) > 1:
            control = keyed_by_draw(control.repeat(copies), copies, 0)
        final = integrate(paths.transpose(0, 1).flatten(0, 1), control, self.seed).final
        return final.unflatten(0, (copies, -1)).transpose(0, 1)

    def _jump(self, z: Hidden, readings: Tensor, static: Tensor, simulate: bool) -> tuple[Hidden, Emission]:
        expected, seen, values = self.expect(z, static), ~readings.isnan(), readings.nan_to_num()
        innovations = values * expected[..., 1].clamp(*LOG_SCALES).exp() if simulate else values - expected[..., 0]
        return torch.where(seen.any(1, keepdim=True), self.update(z, innovations * seen, seen.to(z)), z), expected


class FusedFilter(Filter):
    """The filter of `encoders.ODE`, `CDE` and `SDE`, whose field and jump run in one kernel."""

    def __init__(
        self, layout: Layout, solver: Solver, seed: int, hidden: int = 32, width: int = 32, noisy: bool = False
    ) -> None:
        super().__init__(layout, hidden, solver, seed)
        self.field = relaxing_field(hidden, width, layout.channels, layout.inputs, layout.static, noisy)
        self.jump = smoothing_jump(hidden, width, layout.readings, layout.static)
        self.width, self.noisy = width, noisy

    def expect(self, z: Hidden, static: Float[Tensor, "lanes static"]) -> Emission:
        return self.jump.expect(z, static)


def own_path(state: State, control: Control) -> Hidden:
    """For each lane of a control that is keyed by draw, the one path of the state that its draw carries on."""
    return state.paths[np.arange(len(control)), control.subjects % state.paths.shape[1]]
