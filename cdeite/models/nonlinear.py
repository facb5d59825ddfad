"""A nonlinear state space model: a small latent SDE under an assumed-density filter, driven by drug exposures.

It need not learn how to filter, so it needs far less data than a network. Its slowest states are a patient's traits.
The exposures set an index's slope in the state, and a learned curve takes the index to a reading. That is the form
of a dose-response whose potency is each patient's own.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import silu

from cdeite.models.base import Emission, SequenceModel
from cdeite.models.batch import Batch, totals
from cdeite.models.data import Positions, TrainingData
from cdeite.models.forecast import Forecast, Future
from cdeite.models.kinetics import CHAINS, Kinetics, Levels, Sources
from cdeite.models.state import State, take
from cdeite.recurrences import signed_log1p
from irregular_data.clock import SECONDS
from irregular_data.layout import Layout
from solvers.control import Control, Sparse, offsets_of
from solvers.density import Beliefs, Dynamics, filter_readings
from solvers.density.steps import LINK, LOG_NOISE, OUTPUT, SKIP, TERMS
from solvers.linear import STATES

TRAITS = 4  # States that start out all but constant.
WIDTH = 32  # Of the layer that mixes the exposures.
OUTCOME_WEIGHT = 1.5  # Of an outcome's loss, beside a covariate's.
DAY = (3, 500)  # A daily rhythm is modelled if a day is within this many usual gaps between outcomes.
GROWTH = 0.05  # Of a forecast's steps. They stay short, as those between real readings are.
# Factors on the weights for a reading's terms, and on the rows of a variable's response, which scale how fast each is
# learned. The slow ones could mimic the curve from the index to the reading, which would then never be learned.
TERM_PACES = torch.tensor([0.3] * (2 * STATES) + [1.0, 1.0])
RESPONSE_PACES = torch.tensor([1, 1, 1, 1, 2, 0.25])[:, None]
KINETIC_PACE = 2.0


class Belief(NamedTuple):
    levels: Levels
    moments: Beliefs
    age: Float[Tensor, " lanes"]  # Of the record, in the model's time.


class NonlinearStateSpace(SequenceModel):
    """It runs on the CPU, whatever the networks' device."""

    label, epochs, resampling = "state space", 12, 0.5
    pace, decay = 1.5, 0.0  # It has few weights, and a slow or decayed fit shrinks the drugs' effects.

    def __init__(self, layout: Layout, seed: int, columns: list[int]) -> None:
        """`columns` are the readings that it uses, in rising order."""
        super().__init__(layout, STATES, seed)
        self.columns, self.sources, variables = columns, Sources(layout), len(columns)
        self.variable_of = torch.full((layout.readings,), -1, dtype=torch.int32)
        self.variable_of[columns] = torch.arange(variables, dtype=torch.int32)
        day = SECONDS["day"] / SECONDS[layout.scaling.time_unit] / layout.scaling.time_scale
        self.frequencies = torch.tensor([2 * math.pi / day] * (DAY[0] <= day <= DAY[1]), dtype=torch.float64)
        known = 2 * CHAINS * len(self.sources) + 2 * len(self.frequencies) + layout.static

        # Whatever is flat escapes the penalties on matrices. Rates and kinetics are in logs.
        speeds = torch.linspace(math.log(2), math.log(0.05), CHAINS) + 0.3 * torch.randn(len(self.sources), CHAINS)
        flat = torch.zeros_like(speeds)
        self.kinetics = nn.Parameter(
            torch.stack([speeds, speeds - 0.7, flat - 1.5, flat - 2, flat]).flatten() / KINETIC_PACE
        )
        self.rate = nn.Parameter(torch.cat([torch.linspace(0, -4.6, STATES - TRAITS), torch.zeros(TRAITS) - 8]))
        self.first_mean = nn.Parameter(torch.zeros(1 + layout.static, STATES))
        self.first_spread = nn.Parameter(torch.zeros(STATES))
        self.mixing, self.drive = nn.Linear(known, WIDTH), nn.Linear(known + WIDTH, STATES)
        self.drift = nn.Parameter(torch.randn(3, STATES, STATES) * torch.tensor([0.3, 0.15, 0])[:, None, None])
        self.readout = nn.Parameter(0.2 * torch.randn(variables, STATES, STATES))
        spreads = torch.tensor([[0.02, 0.15]] * STATES + [[0.1, 0.5]] * STATES + [[0, 0]] * 2)
        self.terms = nn.Parameter(torch.randn(variables, known + WIDTH, TERMS) * spreads[:, 0])
        usual, response = torch.randn(variables, TERMS) * spreads[:, 1], 0.02 * torch.randn(variables, SKIP + 1, STATES)
        usual[:, LOG_NOISE], response[:, LINK] = -1.5, 1
        response[:, OUTPUT] = 0.1 + 0.1 * torch.randn(variables, STATES)
        self.usual_terms, self.response = nn.Parameter(usual.flatten()), nn.Parameter(response.flatten())
        self.float()

    def advance(self, state: State | None, control: Control) -> State:
        return self._filter(state, self._own(control), control.last_knot)[1]

    def emit(self, state: State, static: Float[Tensor, "lanes static"]) -> Emission:
        """A reading that is not among its columns gets zeros."""
        expected = torch.zeros(len(static), self.layout.readings, 2)
        expected[:, self.columns] = self._expect(state, static, len(self.columns))
        return expected

    def predictions(self, control: Control) -> Float[Tensor, "readings 2"]:
        """Each step's readings are asked about, as NaN, before any of them is shown."""
        own, expected = self._own(control), torch.zeros(len(control.readings), 2)
        step = own.readings.step
        order = torch.cat([2 * step, 2 * step + 1]).argsort(stable=True)
        twice = own.readings.repeat(2).take(2 * own.readings.offsets, order)
        twice.value[order < len(step)] = torch.nan
        moments = self._filter(None, replace(own, readings=twice))[0]
        expected[self.variable_of[control.readings.channel] >= 0] = moments[order < len(step)]
        return expected

    def batch(
        self, data: TrainingData, subjects: Positions, random: np.random.Generator, progress: float, whole: bool
    ) -> Batch:
        """The loss is that of the joint density, since each reading is expected in the light of those before it."""
        control = self._own(data.select(subjects))
        batch = Batch.of_readings(data, subjects, control, self._filter(None, control)[0], random, progress, True)
        outcomes = totals(batch.targets.loss, control.lane[batch.targets.source], len(subjects))
        return replace(batch, losses=batch.losses + (OUTCOME_WEIGHT - 1) * outcomes)

    def forecast(self, state: State, future: Future) -> Forecast:
        """The belief's own course with no readings, which is what simulated ones would average to."""
        control = self.layout.control(future.treatments, future.end, future.static, growth=GROWTH)
        lane = torch.arange(len(future)).repeat_interleave(future.after.shape[1])
        after = torch.from_numpy(future.after).flatten()
        taken = control.taken(lane, after, before=True)
        before = self._filter(take(state, future.owner), control, control.knot(lane, taken))[1]
        there = self.advance(before, control.branch(lane, taken, after))
        expected = self._expect(there, control.static[lane], self.layout.outcomes)
        return Forecast.of_draws(self.layout, *future.moments(expected))

    def _own(self, control: Control) -> Control:
        """With only its own readings, numbered as it does. The outcomes keep their numbers."""
        offsets, variable = control.readings.offsets, self.variable_of[control.readings.channel]
        kept = variable >= 0
        readings = replace(control.readings, channel=variable)
        return replace(control, readings=readings.take(offsets_of(kept.long())[offsets], kept.nonzero()[:, 0]))

    def _expect(self, state: Belief, static: Tensor, variables: int) -> Float[Tensor, "lanes variables 2"]:
        """Of a reading now of each of its first so many variables."""
        lanes, offsets, now = len(static), torch.arange(len(static) + 1), torch.zeros_like(state.age)
        channel = torch.arange(variables, dtype=torch.int32).repeat(lanes)
        asked, inputs = (
            Sparse(offsets * variables, channel, channel * torch.nan),
            torch.zeros(lanes, self.layout.inputs),
        )
        control = Control(offsets, now, now, Sparse.empty(lanes, static), asked, inputs, static, offsets[1:].numpy(), 1)
        features = self._features(state.levels, state.age, static)
        moments = self._absorb(state.moments, features.repeat(2, 1), control, offsets[:0])[0]
        return moments.view(lanes, variables, 2)

    def _filter(
        self, state: Belief | None, control: Control, knots: Int[Tensor, " kept"] | None = None
    ) -> tuple[Float[Tensor, "readings 2"], Belief]:
        """The mean and log scale expected of each reading, and the state at these knots."""
        state, knots = state or self._start(control.static), control.offsets[:0] if knots is None else knots
        lane = control.knot_lane
        levels = self.sources.follow(self._kinetics, state.levels, control)
        age = control.knots + (state.age - control.start)[lane]
        expected, moments = self._absorb(
            state.moments, self._features(levels, age, control.static[lane]), control, knots
        )
        return expected, Belief(take(levels, knots), moments, age[knots])

    def _start(self, static: Float[Tensor, "lanes static"]) -> Belief:
        empty = torch.zeros(len(static), len(self.sources), CHAINS)
        covariance = (2 * self.first_spread).exp().diag().expand(len(static), -1, -1)
        mean = torch.addmm(self.first_mean[0], static, self.first_mean[1:])
        return Belief(
            Levels(empty, empty), torch.cat([covariance, mean[:, None]], 1), static.new_zeros(len(static)).double()
        )

    @property
    def _kinetics(self) -> Kinetics:
        return Kinetics(*(KINETIC_PACE * self.kinetics).view(len(Kinetics._fields), 1, -1, CHAINS).exp())

    def _features(self, levels: Levels, age: Tensor, static: Tensor) -> Float[Tensor, "rows features"]:
        """Exposures enter as about their logs, in which a patient's sensitivity adds."""
        phase, exposures = age[:, None] * self.frequencies, levels.exposures(self._kinetics).flatten(1)
        known = torch.cat([signed_log1p(3 * exposures), phase.sin().float(), phase.cos().float(), static], 1)
        return torch.cat([known, silu(self.mixing(known))], 1)

    def _absorb(
        self, start: Beliefs, features: Float[Tensor, "knots features"], control: Control, knots: Tensor
    ) -> tuple[Float[Tensor, "readings 2"], Beliefs]:
        drive, (variable, order) = self.drive(features), control.readings.by_channel
        rows = features.index_select(0, len(control) + control.readings.step[order])
        by_variable = rows.split(variable.bincount(minlength=len(self.columns)).tolist())
        dynamics = Dynamics(
            relax=-torch.expm1(-self.rate.exp() * control.durations.float()[:, None]),
            drive=(drive.index_select(0, control.previous) + drive[len(control) :]) / 2,
            drift=self.drift,
            readout=self.readout,
            response=self.response.view(-1, SKIP + 1, STATES) * RESPONSE_PACES,
            terms=torch.cat(
                [*map(torch.addmm, self.usual_terms.view(-1, TERMS), by_variable, self.terms * TERM_PACES)]
            ),
        )
        moments, beliefs = filter_readings(dynamics, start, control, knots)
        return torch.stack([moments[:, 0], moments[:, 1].log() / 2], 1), beliefs
