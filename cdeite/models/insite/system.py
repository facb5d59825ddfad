"""The equations as a sequence model: refine each on a subject's past, then integrate them together under a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.likelihoods.gaussian import LOG_SCALES
from cdeite.models.base import Emission, SequenceModel
from cdeite.models.batch import Adjustment
from cdeite.models.data import Job, TrainingData
from cdeite.models.forecast import Forecast, Future
from cdeite.models.insite.basis import Basis, Design, Term
from cdeite.models.insite.trajectory import Recursion, trace
from cdeite.models.state import State, take
from cdeite.recurrences import latest_readings
from irregular_data.layout import Layout
from solvers.control import Control
from solvers.fields import Terms
from solvers.solve import Solution, solve


class SystemState(NamedTuple):
    z: Float[Tensor, "lanes states+exposures"]
    coefficients: Float[Tensor, "lanes terms"]  # Of every equation, refined on that subject's record.
    latest: Float[Tensor, "lanes readings"]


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
        self, record: Design, state: int, is_covariate: bool
    ) -> tuple[Float[Tensor, " batch"], Float[Tensor, "batch terms"]]:
        """The state at the end of each record, and that subject's coefficients."""
        recursion, coefficients = Recursion(record, state, self.terms), self.coefficients.cpu()
        if self.penalty.any():
            coefficients = recursion.refine(coefficients, self.penalty.cpu(), self.gain)
        run = recursion.run(coefficients, self.gain)
        if is_covariate:
            trace(record, state, run)
        return torch.where(run.final.isnan(), record.start[:, state], run.final), coefficients.expand(
            len(run.final), -1
        )


class System(SequenceModel):
    """It computes on the CPU, where the scan runs, whichever device holds it."""

    resumable = False  # Refinement reads a record from its start. Advancing a state keeps its coefficients.
    bounds: Float[Tensor, "2 states"]

    def __init__(self, layout: Layout, seed: int, shape: Mapping[str, Any]) -> None:
        super().__init__(layout, len(shape["variables"]), seed)
        self.shape, self.basis = dict(shape), Basis(layout, tuple(shape["variables"]), tuple(shape["half_lives"]))
        self.equations = [Equation(*parts) for parts in zip(shape["terms"], shape["gains"], strict=True)]
        self.registered, self.modelled = nn.ModuleList(self.equations), [state.name for state in self.basis.states]
        self.register_buffer("bounds", torch.zeros(2, len(self.equations), dtype=torch.float64))

    @property
    def coefficients(self) -> Float[Tensor, " terms"]:
        """The cohort's."""
        return torch.cat([one.coefficients for one in self.equations]).cpu()

    def labelled(self, coefficients: Float[Tensor, "rows terms"]) -> pd.DataFrame:
        """In the user's units, with a column for each variable and term."""
        terms = [(state, term) for state, one in enumerate(self.equations) for term in one.terms]
        *labels, units = zip(
            *((self.modelled[own], *self.basis.describe(own, term)) for own, term in terms), strict=True
        )
        return pd.DataFrame(
            coefficients.numpy() * units, columns=pd.MultiIndex.from_arrays(labels, names=["variable", "term"])
        )

    def learn(self, data: TrainingData, adjustment: Adjustment, most_updates: int | None = None) -> Job:
        """The search for its terms has fitted their coefficients too."""
        return iter(())

    def advance(self, state: State | None, control: Control) -> State:
        latest = latest_readings(control, state and state.latest)[control.last_knot]
        if state:
            return SystemState(self._solve(state, control, jump=self._pull).final, state.coefficients, latest)
        record = self.basis.read(control, bounds := self.bounds.cpu())
        order = reversed(range(len(self.equations)))  # That of the fit: the covariates come first.
        followed = [self.equations[n].follow(record, n, n >= self.layout.outcomes) for n in order]
        finals, coefficients = zip(*reversed(followed), strict=True)
        z = torch.cat([torch.stack(finals, 1).clamp(*bounds), record.exposures], 1)
        return SystemState(z, torch.cat(coefficients, 1), latest)

    def emit(self, state: State, static: Float[Tensor, "lanes static"]) -> Emission:
        """A variable with no equation keeps its last value."""
        centre, scale = self._observe(state.z)
        expected = torch.stack([state.latest, torch.full_like(state.latest, LOG_SCALES[0])], 2)
        expected[:, self.basis.columns] = torch.stack([centre, scale.log()], 2).float()
        return expected

    def predictions(self, control: Control) -> Float[Tensor, "readings 2"]:
        """Each reading itself, so that simulated noise is independent between variables."""
        return nn.functional.pad(control.readings.value[:, None], (0, 1))

    def forecast(self, state: State, future: Future) -> Forecast:
        """The equations' own solution, with no simulated readings."""
        path = self._solve(take(state, future.owner), future.control, at=future.after, before=True).at
        assert path is not None
        centre, scale = (part[None, ..., : self.layout.outcomes].numpy() for part in self._observe(path))
        # Errors add up as in a random walk. Calibration then sets the widths at each horizon.
        return Forecast.of_draws(self.layout, centre, scale**2 * (1 + future.after[..., None]))

    def _observe(self, z: Float[Tensor, "*rows states+exposures"]) -> tuple[Float[Tensor, "*rows states"], ...]:
        """The mean and standard deviation of a reading of each state, in standard units."""
        level = z[..., : len(self.equations)].clamp(*self.bounds.cpu())
        constant, relative = torch.stack([one.scatter.cpu() for one in self.equations], 1)
        return level - self.basis.origins, constant + relative * level.abs()

    def _solve(self, state: State, control: Control, **options: Any) -> Solution:
        # The solver hands a lane's static features to the field, so its coefficients travel among them.
        control = control.to("cpu", torch.float64)
        control = replace(control, static=torch.cat([control.static, state.coefficients], 1))
        return solve(EquationField(self), state.z, control, method="rk4", throw=False, **options)

    def _pull(self, z: Tensor, readings: Tensor, static: Tensor, simulate: bool) -> tuple[Tensor, Tensor]:
        """Each reading draws its state the equation's `gain` of the way over."""
        count, gains = len(self.equations), z.new_tensor([one.gain for one in self.equations])
        values = (readings[:, self.basis.columns] + self.basis.origins).clamp(*self.bounds.cpu())
        pulled = z[:, :count] + gains * (values - z[:, :count]).nan_to_num()
        return torch.cat([pulled, z[:, count:]], 1), z.new_zeros(*readings.shape, 2)


class EquationField:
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
