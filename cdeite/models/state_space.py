"""A linear state space model: a Kalman filter whose drug responses are nonlinear in dose and each patient's own.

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

from cdeite.likelihoods.gaussian import expectation
from cdeite.models.base import Emission, SequenceModel
from cdeite.models.forecast import Forecast, Future
from cdeite.models.kinetics import CHAINS, Kinetics, Levels, Sources
from cdeite.models.state import State, map_state, take
from irregular_data.layout import Layout
from solvers.control import Control, offsets_of
from solvers.linear import STATES, kalman
from solvers.schedule import Kind

TRAITS = 5  # The most states that start out as a source's own sensitivity.
MOST_GAIN = 4.0  # By which static features scale a response. An exponential would run away at an unusual age.
POSTERIOR_DRAWS = 24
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


class KalmanState(NamedTuple):
    """Between calls, each tensor has an axis after its lanes for the fitted parameters and their posterior draws."""

    levels: Levels
    mean: Float[Tensor, "lanes *points states"]
    covariance: Float[Tensor, "lanes *points states states"]


class Parameters:
    """A set of parameters for each lane, so that one backward pass gives every subject's own score."""

    def __init__(self, shapes: dict[str, torch.Size], points: Float[Tensor, "points size"], static: Tensor) -> None:
        """Each point serves an equal run of the lanes."""
        self.run = len(static) // len(points)
        flat = self._for_each_lane(points)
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
        rate = self.rate[:: self.run]
        root, (rows, columns) = torch.eye(STATES).repeat(len(rate), 1, 1), torch.tril_indices(STATES, STATES, -1)
        root[:, rows, columns] = self.raw["coupling"][:: self.run]
        root = root * (rate / root.square().sum(2)).sqrt()[..., None]
        return self._for_each_lane(2 * root @ root.mT / (rate[:, :, None] + rate[:, None]))

    def observe(self, levels: Levels, lane: Int[Tensor, " rows"], variable: Int[Tensor, " rows"]) -> tuple[Tensor, ...]:
        """The offset, the loading on the states, and the noise variance of these readings."""
        row = lane * self.noise.shape[1] + variable
        parts = (self.response, self.baseline, self.raw["loading"], self.noise)
        response, baseline, loading, noise = (part.flatten(0, 1).index_select(0, row) for part in parts)
        effects = (levels.exposures(take(self.kinetics, lane)) * response).sum(2)
        modified = (effects[..., None] * self.raw["modifier"].index_select(0, lane)).sum(1)
        return baseline + effects.sum(1), loading + modified, noise

    def _for_each_lane(self, by_point: Tensor) -> Tensor:
        return by_point[:, None].expand(-1, self.run, *by_point.shape[1:]).flatten(0, 1)


class LinearStateSpace(SequenceModel):
    """It is small and sequential, so it runs on the CPU whatever the networks' device."""

    points: Float[Tensor, "1+draws size"]  # The fitted parameters, then the nudged draws.

    def __init__(self, layout: Layout, columns: list[int]) -> None:
        """`columns` are the readings that it uses, the outcomes first."""
        super().__init__(layout, STATES, 0)
        self.columns, self.priors = columns, priors(layout, len(columns))
        self.shapes = {name: prior.centre.shape for name, prior in self.priors.items()}
        self.register_buffer(
            "points", torch.zeros(1 + POSTERIOR_DRAWS, sum(shape.numel() for shape in self.shapes.values()))
        )
        self.variable_of = torch.full((layout.readings,), -1).index_put(
            (torch.tensor(columns),), torch.arange(len(columns))
        )
        self.sources = Sources(layout)

    def filter(
        self, control: Control, points: Tensor | None = None, state: KalmanState | None = None, lead: int = 0
    ) -> tuple[Int[Tensor, " used"], Float[Tensor, "used 2"], KalmanState]:
        """The readings used, the mean and log scale expected of each, and the final state. By default, at the fit.

        Readings of one step are taken in turn from variable `lead` on, so only that one is a true forecast.
        """
        parameters = Parameters(self.shapes, self.points[:1] if points is None else points, control.static)
        stationary = parameters.stationary()
        if state is None:
            empty, spread = torch.zeros_like(parameters.kinetics.first_rate), parameters.raw["first_spread"].exp()
            covariance = stationary * spread[:, :, None] * spread[:, None]
            state = KalmanState(Levels(empty, empty), parameters.first_mean, covariance)
        levels = self.sources.follow(parameters.kinetics, state.levels, control)
        variables = self.variable_of[control.readings.channel]
        used = (variables >= 0).nonzero()[:, 0]
        if lead:
            used = used[(2 * control.readings.step + (variables != lead))[used].argsort(stable=True)]
        step = control.readings.step[used]
        lane, time = control.lane[step], control.clock[step]
        offsets = offsets_of(lane.bincount(minlength=len(control)))
        gap = time - torch.where(torch.arange(len(used)) == offsets[lane], control.start[lane], time.roll(1))
        offset, loading, noise = parameters.observe(take(levels, len(control) + step), lane, variables[used])
        keep = torch.exp(-parameters.rate.index_select(0, lane) * gap.float()[:, None])
        filtered = kalman(
            offsets,
            state.mean,
            state.covariance,
            stationary,
            keep,
            loading,
            control.readings.value[used] - offset,
            noise,
            control.readings.sides[used],
        )

        ends = control.last_knot
        last_read = control.start.scatter_reduce(0, lane, time, "amax")
        keep = torch.exp(-parameters.rate * (control.knots[ends] - last_read).float()[:, None])
        covariance = torch.lerp(stationary, filtered.covariance, keep[:, :, None] * keep[:, None])
        expected = torch.stack([offset + filtered.expected, filtered.variance.log() / 2], 1)
        return used, expected, KalmanState(take(levels, ends), keep * filtered.mean, covariance)

    def advance(self, state: State | None, control: Control) -> State:
        points = self.points[: state.mean.shape[1]] if state else self.points
        final = self.filter(control.repeat(len(points)), points, state and map_state(_by_point, state))[2]
        return map_state(lambda part: part.unflatten(0, (len(points), -1)).transpose(0, 1), final)

    def predictions(self, control: Control) -> Float[Tensor, "readings 2"]:
        """Of the outcomes alone."""
        predicted = torch.zeros(len(control.readings), 2)
        for outcome in range(self.layout.outcomes):
            used, expected, _ = self.filter(control, lead=outcome)
            own = control.readings.channel[used] == outcome
            predicted[used[own]] = expected[own]
        return predicted

    def without_draws(self, state: State) -> State:
        """The state under the fitted parameters alone, which is much quicker to advance."""
        return map_state(lambda part: part[:, :1], state)

    def emit(self, state: State, static: Float[Tensor, "lanes static"]) -> Emission:
        """Under the fitted parameters. A reading that is not among its columns gets zeros."""
        (levels, mean, covariance), lanes = map_state(lambda part: part[:, 0], state), len(static)
        lane, variable = torch.arange(lanes).repeat_interleave(len(self.columns)), torch.arange(len(self.columns))
        observed = Parameters(self.shapes, self.points[:1], static).observe(
            take(levels, lane), lane, variable.repeat(lanes)
        )
        offset, loading, noise = (part.unflatten(0, (lanes, -1)) for part in observed)
        variance = (loading @ covariance * loading).sum(2).clamp(min=0) + noise
        expected = torch.zeros(lanes, self.layout.readings, 2)
        expected[:, self.columns] = torch.stack([offset + (loading * mean[:, None]).sum(2), variance.log() / 2], 2)
        return expected

    def forecast(self, state: State, future: Future) -> Forecast:
        """The g-formula in closed form."""
        copies, outcomes, (lanes, queries) = len(self.points), self.layout.outcomes, future.after.shape
        start, mean = map_state(_by_point, take((state.levels, state.mean), future.owner))
        control, after = future.control.repeat(copies), torch.from_numpy(future.after).flatten().repeat(copies)
        parameters = Parameters(self.shapes, self.points, control.static)
        lane = torch.arange(len(control)).repeat_interleave(queries)
        taken = control.taken(lane, after, before=True)
        knots = take(self.sources.follow(parameters.kinetics, start, control), control.knot(lane, taken))
        branch = control.branch(lane, taken, after)
        levels = self.sources.follow(take(parameters.kinetics, lane), knots, branch)
        levels = take(levels, branch.last_knot)

        keep = torch.exp(-parameters.rate[lane] * after.float()[:, None])
        stationary = Parameters(self.shapes, self.points[:1], control.static[:1]).stationary()[0]
        excess = state.covariance[future.owner, 0] - stationary
        centres, variances = [], []
        for outcome in range(outcomes):
            offset, loading, noise = parameters.observe(levels, lane, torch.full_like(lane, outcome))
            centres.append(offset + (loading * keep * mean[lane]).sum(1))
            # Uncertainty about the variance is of second order, so only the fitted point's is worked out.
            fitted, kept = (part[: lanes * queries].view(lanes, queries, -1) for part in (loading, loading * keep))
            spread = (fitted @ stationary * fitted + kept @ excess * kept).sum(2)
            variances.append(spread.clamp(min=0) + noise[: lanes * queries].view(lanes, queries))
        centre = torch.stack(centres, -1).view(copies, lanes, queries, outcomes).double().numpy()
        variance = torch.stack(variances, -1).double().numpy()
        means, scale = expectation(self.layout, centre, variance), NUDGE * np.sqrt(POSTERIOR_DRAWS)
        uncertainty = (((centre[1:] - centre[0]) / scale) ** 2).sum(0)
        return Forecast(means[0], centre[0], variance + uncertainty, (means[1:] - means[0]) / scale)


def _by_point(part: Float[Tensor, "lanes points *rest"]) -> Float[Tensor, " points*lanes *rest"]:
    return part.transpose(0, 1).flatten(0, 1)
