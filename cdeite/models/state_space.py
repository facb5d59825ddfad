"""The linear path: a Kalman filter whose drug responses are nonlinear in dose and particular to each patient.

A reading is baseline + loading · x + Σ effect_j (1 + modifier_j · x) + noise. The states x are correlated
Ornstein-Uhlenbeck processes, some so slow that they are traits, and effect_j weighs the exposures to source j.
The sources are the treatments and time itself. Given the doses this is linear in x, so the g-formula is exact.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from cdeite.models.forecast import Forecast, Future, State, expectation
from cdeite.models.kinetics import CHAINS, Kinetics, Levels, follow
from irregular_data.layout import Layout
from solvers.control import TIME, Control, offsets_of
from solvers.linear import STATES, kalman
from solvers.schedule import Kind

TRAITS = 5  # The most states that start out as a source's own sensitivity.
MOST_GAIN = 4.0  # By which static features scale a response. An exponential would run away at an unusual age.
DOUBTS = 24  # Draws from the Laplace posterior.
NUDGE = 0.03  # Draws are shrunk by this and their effect scaled back, which is the delta method.


class Prior(NamedTuple):
    centre: Tensor
    scale: Tensor | float


def priors(layout: Layout, variables: int) -> dict[str, Prior]:
    """In standard units and the model's time. Rates, saturations, spreads and noise are in logs."""
    sources, static, zeros = 1 + layout.count(Kind.DOSE, Kind.INPUT), layout.static, torch.zeros
    traits = min(sources, TRAITS)
    own = nn.functional.one_hot(STATES - 1 - torch.arange(sources) % traits, STATES)
    speeds = torch.linspace(math.log(3.3), math.log(0.05), CHAINS).expand(sources, -1)
    flat = zeros(sources, CHAINS)
    return {
        "rate": Prior(torch.cat([torch.linspace(math.log(0.003), 0, STATES - traits), zeros(traits) - 9]), 1.0),
        "coupling": Prior(zeros(STATES * (STATES - 1) // 2), 0.2),
        "first_spread": Prior(zeros(STATES), 0.5),
        "first_mean": Prior(zeros(1 + static, STATES), torch.tensor([0.5] + [0.1] * static)[:, None]),
        "kinetics": Prior(
            torch.stack([speeds, speeds - 0.7, flat - 1.5, flat - 2, flat]),
            torch.tensor([1, 1, 1.5, 1.5, 0.3])[:, None, None],
        ),
        "modifier": Prior(0.3 * own, 0.1 + 0.2 * own),
        "static_modifier": Prior(zeros(static, sources), 0.2),
        "response": Prior(zeros(variables, sources, 2 * CHAINS), 0.5),
        "loading": Prior(zeros(variables, STATES), 0.3),
        "baseline": Prior(zeros(variables, 1 + static), 0.5),
        "noise": Prior(zeros(variables) - 1, 2.0),
    }


class Parameters:
    """A set of parameters for each lane, so that one backward pass gives every subject's own score."""

    def __init__(self, shapes: dict[str, torch.Size], flat: Float[Tensor, "lanes size"], static: Tensor) -> None:
        pieces = flat.split([shape.numel() for shape in shapes.values()], 1)
        raw = {name: piece.view(len(flat), *shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}
        design = nn.functional.pad(static, (1, 0), value=1.0)
        self.raw, self.rate, self.kinetics = raw, raw["rate"].exp(), Kinetics(*raw["kinetics"].exp().unbind(1))
        self.first_mean = (raw["first_mean"] * design[..., None]).sum(1)
        self.baseline = (raw["baseline"] * design[:, None]).sum(2)
        gain = (raw["static_modifier"] * static[..., None]).sum(1).clamp(max=math.log(MOST_GAIN)).exp()
        self.response = raw["response"] * gain[:, None, :, None]
        self.noise = (2 * raw["noise"]).exp() + 1e-4

    def stationary(self) -> Float[Tensor, "lanes states states"]:
        """The covariance that correlated shocks settle to, scaled to a unit diagonal."""
        root = torch.eye(STATES).repeat(len(self.rate), 1, 1)
        rows, columns = torch.tril_indices(STATES, STATES, -1)
        root[:, rows, columns] = self.raw["coupling"]
        root = root * (self.rate / root.square().sum(2)).sqrt()[..., None]
        return 2 * root @ root.mT / (self.rate[:, :, None] + self.rate[:, None])

    def observe(self, levels: Levels, lane: Int[Tensor, " rows"], variable: Int[Tensor, " rows"]) -> tuple[Tensor, ...]:
        """The offset, the loading on the states, and the noise variance of these readings."""
        row = lane * self.noise.shape[1] + variable
        parts = (self.response, self.baseline, self.raw["loading"], self.noise)
        response, baseline, loading, noise = (part.flatten(0, 1).index_select(0, row) for part in parts)
        effects = (levels.exposures(self.kinetics.take(lane)) * response).sum(2)
        modified = (effects[..., None] * self.raw["modifier"].index_select(0, lane)).sum(1)
        return baseline + effects.sum(1), loading + modified, noise


class LinearStateSpace(nn.Module):
    """It is small and sequential, so it runs on the CPU whatever the networks' device."""

    points: Float[Tensor, "1+doubts size"]  # The fitted parameters, then the nudged draws.

    def __init__(self, layout: Layout, columns: list[int]) -> None:
        """`columns` are the readings that it uses, the outcomes first."""
        super().__init__()
        self.layout, self.columns, self.priors = layout, columns, priors(layout, len(columns))
        self.shapes = {name: prior.centre.shape for name, prior in self.priors.items()}
        self.register_buffer("points", torch.zeros(1 + DOUBTS, sum(shape.numel() for shape in self.shapes.values())))
        self.variable_of = torch.full((layout.readings,), -1).index_put(
            (torch.tensor(columns),), torch.arange(len(columns))
        )
        self.pulses = [TIME, *(slot.column for slot in layout.slots if slot.kind == Kind.DOSE)]
        self.bolus = torch.tensor([False] + [True] * (len(self.pulses) - 1) + [False] * layout.inputs)

    def filter(
        self, parameters: Parameters, control: Control, state: State | None = None, lead: int = 0
    ) -> tuple[Int[Tensor, " used"], Float[Tensor, "used 2"], State]:
        """The readings used, the mean and log scale expected of each, and the final state.

        Readings of one step are taken in turn from variable `lead` on, so only that one is a true forecast.
        """
        stationary = parameters.stationary()
        if state is None:
            empty, spread = torch.zeros_like(parameters.kinetics.first_rate), parameters.raw["first_spread"].exp()
            state = (empty, empty, parameters.first_mean, stationary * spread[:, :, None] * spread[:, None])
        levels = self._follow(parameters.kinetics, Levels(*state[:2]), control)
        variables = self.variable_of[control.readings.channel]
        used = (variables >= 0).nonzero()[:, 0]
        if lead:
            used = used[(2 * control.readings.step + (variables != lead))[used].argsort(stable=True)]
        step = control.readings.step[used]
        lane, time = control.lane[step], control.clock[step]
        offsets = offsets_of(lane.bincount(minlength=len(control)))
        gap = time - torch.where(torch.arange(len(used)) == offsets[lane], control.start[lane], time.roll(1))
        offset, loading, noise = parameters.observe(levels.take(len(control) + step), lane, variables[used])
        keep = torch.exp(-parameters.rate.index_select(0, lane) * gap.float()[:, None])
        filtered = kalman(
            offsets, state[2], state[3], stationary, keep, loading, control.readings.value[used] - offset, noise
        )

        ends = control.last_knot
        last_read = control.start.scatter_reduce(0, lane, time, "amax")
        keep = torch.exp(-parameters.rate * (control.knots[ends] - last_read).float()[:, None])
        covariance = torch.lerp(stationary, filtered.covariance, keep[:, :, None] * keep[:, None])
        expected = torch.stack([offset + filtered.expected, filtered.variance.log() / 2], 1)
        return used, expected, (*levels.take(ends), keep * filtered.mean, covariance)

    def advance(self, state: State | None, control: Control) -> State:
        copies = len(self.points)
        control, state = control.repeat(copies), state and tuple(part.transpose(0, 1).flatten(0, 1) for part in state)
        final = self.filter(self._at_every_point(control), control, state)[2]
        return tuple(part.unflatten(0, (copies, -1)).transpose(0, 1) for part in final)

    def forecast(self, state: State, future: Future) -> Forecast:
        copies, outcomes, (lanes, queries) = len(self.points), self.layout.outcomes, future.after.shape
        first, second, mean = (part[future.owner].transpose(0, 1).flatten(0, 1) for part in state[:3])
        control = future.control.repeat(copies)
        parameters, after = self._at_every_point(control), torch.from_numpy(future.after).flatten().repeat(copies)
        lane = torch.arange(len(control)).repeat_interleave(queries)
        taken = control.taken(lane, after, before=True)
        knots = self._follow(parameters.kinetics, Levels(first, second), control).take(control.knot(lane, taken))
        branch = control.branch(lane, taken, after)
        levels = self._follow(parameters.kinetics.take(lane), knots, branch)
        levels = levels.take(branch.last_knot)

        keep = torch.exp(-parameters.rate[lane] * after.float()[:, None])
        stationary = Parameters(self.shapes, self.points[:1], control.static[:1]).stationary()[0]
        excess = state[3][future.owner, 0] - stationary
        centres, variances = [], []
        for outcome in range(outcomes):
            offset, loading, noise = parameters.observe(levels, lane, torch.full_like(lane, outcome))
            centres.append(offset + (loading * keep * mean[lane]).sum(1))
            # Doubt about the variance is of second order, so only the fitted point's is worked out.
            fitted, kept = (part[: lanes * queries].view(lanes, queries, -1) for part in (loading, loading * keep))
            spread = (fitted @ stationary * fitted + kept @ excess * kept).sum(2)
            variances.append(spread.clamp(min=0) + noise[: lanes * queries].view(lanes, queries))
        centre = torch.stack(centres, -1).view(copies, lanes, queries, outcomes).double().numpy()
        variance = torch.stack(variances, -1).double().numpy()
        means, scale = expectation(self.layout, centre, variance), NUDGE * np.sqrt(DOUBTS)
        doubt = (((centre[1:] - centre[0]) / scale) ** 2).sum(0)
        return Forecast(means[0], centre[0], variance + doubt, (means[1:] - means[0]) / scale)

    def _at_every_point(self, control: Control) -> Parameters:
        return Parameters(
            self.shapes, self.points.repeat_interleave(len(control) // len(self.points), 0), control.static
        )

    def _follow(self, kinetics: Kinetics, start: Levels, control: Control) -> Levels:
        pulses = control.moves.dense(control.channels)[:, self.pulses]
        return follow(kinetics, start, control, torch.cat([pulses, control.inputs * pulses[:, :1]], 1), self.bolus)
