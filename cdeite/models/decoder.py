"""A regression on the plan: a decoder that starts from a filter's state, and that only time and doses drive."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from cdeite.likelihoods.gaussian import expectation, log_spreads, reading_loss
from cdeite.models.base import SequenceModel
from cdeite.models.batch import Batch, Windows
from cdeite.models.data import Positions, TrainingData
from cdeite.models.fields import MeanAndScale, hold_noise, one_path, prior_drift, relaxing_field, with_diffusion
from cdeite.models.filter import Filter, Hidden
from cdeite.models.forecast import DRAWS, Forecast, Future, keyed_by_draw
from cdeite.models.state import State
from solvers.control import Control, Sparse
from solvers.solve import Solution

ORIGINS = 8  # The fewest windows that a batch draws for each of its records, on average.


class EncoderDecoder(SequenceModel):
    """The last `carried` units of the filter's state do not flow. The decoder reads them as static features."""

    def __init__(self, encoder: Filter) -> None:
        super().__init__(layout := encoder.layout, encoder.hidden, encoder.seed)
        self.encoder, self.resumable, flowing = encoder, encoder.resumable, encoder.hidden - encoder.carried
        sizes = (layout.channels, layout.inputs, layout.static + encoder.carried)
        self.field = relaxing_field(flowing, encoder.width, *sizes)
        self.readout = MeanAndScale(encoder.hidden + layout.static, encoder.width, layout.outcomes)

    def advance(self, state: State | None, control: Control) -> State:
        return self.encoder.advance(state, control)

    def latent(self, state: State) -> Float[Tensor, "subjects units"]:
        return self.encoder.latent(state)

    def predictions(self, control: Control) -> Float[Tensor, "readings 2"]:
        return self.encoder.predictions(control)

    def add_noise(self) -> None:
        self.field = with_diffusion(self.field)

    def constrain(self) -> None:
        self.encoder.constrain()
        self.encoder.constrain_field(self.field)
        if self.field.diffusion:
            hold_noise(self.field)

    def forecast(self, state: State, future: Future) -> Forecast:
        draws = DRAWS if self.field.diffusion else state.paths.shape[1]
        control = keyed_by_draw(future.control.repeat(draws), draws, 1)
        initial = state.paths[future.owner].expand(-1, draws, -1).transpose(0, 1).flatten(0, 1)
        z = self._decode(initial, control, self.seed, at=np.tile(future.after, (draws, 1)), before=True).at
        assert z is not None
        lane = torch.arange(len(z), device=z.device).repeat_interleave(z.shape[1])
        centre, variance = future.moments(self._expect(z.flatten(0, 1), initial, control, lane))
        forecast = Forecast.of_draws(self.layout, centre, variance)
        if not self.field.diffusion:
            return forecast
        means = expectation(self.layout, centre, variance)
        return forecast._replace(deviations=(means - means.mean(0)) / np.sqrt(draws - 1))

    def batch(
        self, data: TrainingData, subjects: Positions, random: np.random.Generator, progress: float, whole: bool
    ) -> Batch:
        batch, seed = self.encoder.batch(data, subjects, random, progress, True), int(random.integers(1 << 62))
        records, device = batch.control.to("cpu"), batch.knots.device
        lane, origin = _origins(records, data, random)
        # The history has the measurements at the decision time, and the window has its doses.
        taken = records.taken(lane, origin, before=True)
        is_visit = (records.durations > 0) | (records.readings.offsets.diff() > 0)
        visit_time = pad(torch.where(is_visit, records.clock, torch.nan), (0, 1))
        taken += (taken < records.lengths[lane]) & (visit_time[records.offsets[lane] + taken] == origin)
        knots = batch.knots.index_select(0, records.knot(lane, taken).to(device))
        initial = self.encoder.integrate(knots, records.branch(lane, taken, origin), seed).final

        stretch, sources = records.cut(lane, taken, records.taken(lane, origin + data.horizon * (1 + 1e-9)) - taken)
        control, readings = _doses_from(stretch, origin).to(device), stretch.readings
        is_later = stretch.clock[readings.step] > origin[stretch.lane[readings.step]]
        is_target = (readings.channel < self.layout.outcomes) & is_later
        targets = (readings.step, sources[readings.step], readings.channel.long(), readings.value)
        step, source, outcome, value = (part[is_target].to(device) for part in targets)

        prior = prior_drift if self.field.diffusion else None
        solution = self._decode(initial, control, seed + 1, keep_states=True, prior=prior)
        states, window, count = solution.states, control.lane[step], max(len(step), 1)
        assert states is not None
        expected = self._expect(states.index_select(0, step), initial, control, window)
        expected = expected.take_along_dim(outcome[:, None, None], 1)[:, 0]
        censored = None if readings.censored is None else readings.censored[is_target].to(device)
        spreads = log_spreads(self.layout, outcome, data.cohort.censored_shares)
        loss = reading_loss(expected, value, spreads, censored) * len(subjects) / count
        parts = (window, lane.to(device), expected, control, initial, states)
        windows = Windows(source, control.start[window], outcome, value, loss, *parts)
        divergence = 0.0 if solution.kl is None else solution.kl.sum() / count
        return replace(batch.with_targets(windows), windows=windows, divergence=divergence)

    def _decode(self, initial: Hidden, control: Control, seed: int, **options: Any) -> Solution:
        z, carried = initial.split([self.field.hidden, self.encoder.carried], 1)
        if self.encoder.carried:
            control = replace(control.to(z.device), static=torch.cat([control.static.to(z.device), carried], 1))
        return one_path(self.field, z, control, self.encoder.solver, seed if self.field.diffusion else None, **options)

    def _expect(self, z: Hidden, initial: Hidden, control: Control, lane: Int[Tensor, " rows"]) -> Tensor:
        fixed = torch.cat([initial[:, self.field.hidden :], control.static.to(z.device)], 1)
        return self.readout(torch.cat([z, fixed.index_select(0, lane)], 1))


def _doses_from(stretch: Control, origin: Float[Tensor, " windows"]) -> Control:
    """The stretches without their readings, and without the part of each first step that precedes its origin."""
    late = replace(stretch, start=origin)
    share = torch.where(stretch.durations > 0, late.durations / stretch.durations, 1.0).float()
    moves = replace(stretch.moves, value=stretch.moves.value * share[stretch.moves.step])
    return replace(late, moves=moves, readings=Sparse.empty(late.steps, share), subjects=np.arange(len(origin)))


def _origins(
    records: Control, data: TrainingData, random: np.random.Generator
) -> tuple[Int[Tensor, " windows"], Float[Tensor, " windows"]]:
    """Half of the decisions fall on a knot, as one made at a visit does, and the rest anywhere.

    They are drawn from the whole batch. A quota for each record would favour those that are about to end.
    """
    if not records.steps:
        return torch.arange(len(records)), records.start
    elapsed = records.durations.cumsum(0)
    half = int(len(records) * np.clip(elapsed[-1].item() / len(records) / data.horizon, ORIGINS, 4 * ORIGINS) / 2)
    at_knot, anywhere = (torch.from_numpy((np.arange(half) + random.random(half)) / half) for _ in range(2))
    knot, step = (at_knot * records.steps).long(), torch.searchsorted(elapsed, anywhere * elapsed[-1])
    inside = records.clock[step] - records.durations[step] * torch.from_numpy(random.random(half))
    return records.lane[torch.cat([knot, step])], torch.cat([records.clock[knot], inside])
