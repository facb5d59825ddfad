"""The equations as a forecaster: refine each on a subject's past, then integrate them together under a plan."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.models.base import Member
from cdeite.models.forecast import Forecast, Future, State
from cdeite.models.insite.basis import Basis, Record, Term
from cdeite.models.insite.trajectory import Rollout, trace
from irregular_data.layout import Layout
from solvers.control import Control
from solvers.fields import Terms
from solvers.solve import solve


class Equation(nn.Module):
    coefficients: Float[Tensor, " terms"]
    penalty: Float[Tensor, "terms terms"]  # All zero if subjects keep the cohort's coefficients.
    scatter: Float[Tensor, " 2"]  # As `Discovery.scatter` gives it.

    def __init__(self, terms: Sequence[Sequence[int]], gain: float) -> None:
        super().__init__()
        self.terms, self.gain = [Term(*term) for term in terms], gain
        for name, size in (("coefficients", (len(terms),)), ("penalty", (len(terms),) * 2), ("scatter", (2,))):
            self.register_buffer(name, torch.zeros(size, dtype=torch.float64))

    def follow(
        self, record: Record, state: int, is_covariate: bool
    ) -> tuple[Float[Tensor, " batch"], Float[Tensor, "batch terms"]]:
        """The state at the end of each record, and that subject's coefficients."""
        rollout, coefficients = Rollout(record, state, self.terms), self.coefficients.cpu()
        if self.penalty.any():
            coefficients = rollout.refine(coefficients, self.penalty.cpu(), self.gain)
        run = rollout.run(coefficients, self.gain)
        if is_covariate:
            trace(record, state, run)
        return torch.where(run.final.isnan(), record.start[:, state], run.final), coefficients.expand(
            len(run.final), -1
        )


class System(Member):
    """Its state holds the equations' states and the exposures, and then each equation's coefficients.

    It computes on the CPU, where the scan runs, whichever device holds it.
    """

    bounds: Float[Tensor, "2 states"]

    def __init__(self, layout: Layout, seed: int, **shape: Any) -> None:
        super().__init__(layout, seed, **shape)
        self.basis = Basis(layout, tuple(shape["variables"]), tuple(shape["half_lives"]))
        self.equations = [Equation(*parts) for parts in zip(shape["terms"], shape["gains"], strict=True)]
        self.registered = nn.ModuleList(self.equations)
        self.register_buffer("bounds", torch.zeros(2, len(self.equations), dtype=torch.float64))

    def advance(self, state: State | None, control: Control) -> State:
        assert state is None, "Refinement reads a record from its start."
        record = self.basis.read(control, bounds := self.bounds.cpu())
        order = reversed(range(len(self.equations)))  # That of the fit: the covariates come first.
        followed = [self.equations[n].follow(record, n, n >= self.layout.outcomes) for n in order]
        finals, coefficients = zip(*reversed(followed), strict=True)
        return torch.cat([torch.stack(finals, 1).clamp(*bounds), record.exposures], 1), *coefficients

    def latent(self, state: State) -> Float[Tensor, "subjects units"]:
        return state[0]

    def forecast(self, state: State, future: Future) -> Forecast:
        start, *coefficients = (part[future.owner] for part in state)
        # The solver hands a lane's static features to the field, so its coefficients travel among them.
        control = future.control.to("cpu", torch.float64)
        control = replace(control, static=torch.cat([control.static, *coefficients], 1))
        path = solve(Field(self), start, control, method="rk4", at=future.after, before=True, throw=False).at
        assert path is not None
        outcomes = self.layout.outcomes
        level = path[..., :outcomes].clamp(*self.bounds.cpu()[:, :outcomes])
        constant, relative = torch.stack([one.scatter.cpu() for one in self.equations[:outcomes]], 1)
        # Errors add up as in a random walk. Calibration then sets the widths at each horizon.
        variance = (constant + relative * level.abs()).square().numpy() * (1 + future.after[..., None])
        return Forecast.of_draws(self.layout, (level - self.basis.origins[:outcomes]).numpy()[None], variance[None])


class Field:
    """The right-hand side of every equation and exposure, by channel: time, then each bolus."""

    def __init__(self, system: System) -> None:
        self.basis, self.bounds, layout = system.basis, system.bounds.cpu(), system.layout
        rows = [(state, *term) for state, one in enumerate(system.equations) for term in one.terms]
        state, own, self.factor, self.drive = torch.tensor(rows).T
        self.given, self.states = [layout.inputs, layout.static, len(rows)], len(system.equations)
        self.boluses = layout.channels - 1
        channel = (self.drive - (len(self.basis.drives) - layout.channels)).clamp(min=0)
        self.places = torch.zeros(len(rows), 2, self.states, layout.channels, dtype=torch.float64)
        self.places[torch.arange(len(rows)), own, state, channel] = 1
        self.filling = torch.eye(layout.channels).double()[1:].repeat_interleave(len(self.basis.half_lives), 0)

    def __call__(self, z: Float[Tensor, "batch states+exposures"], given: Float[Tensor, "batch given"]) -> Terms:
        inputs, static, coefficients = given.split(self.given, 1)
        states, exposures = z[:, : self.states].clamp(*self.bounds), z[:, self.states :]
        drives = torch.cat([z.new_ones(len(z), 1), inputs, exposures, z.new_ones(len(z), self.boluses)], 1)
        values = coefficients * self.basis.factors_of(states, static)[:, self.factor] * drives[:, self.drive]
        push, growth = torch.tensordot(values, self.places, 1).unbind(1)
        # Decay is integrated exponentially. Growth reads the clipped state, so it cannot overflow.
        decay = (-growth[..., 0]).clamp(min=0)
        growth[..., 0] += decay
        matrix = torch.cat([push + growth * states[..., None], self.filling.expand(len(z), -1, -1)], 1)
        return Terms(matrix, torch.cat([decay, self.basis.decays.expand(len(z), -1)], 1))
