"""Binned models that forecast a bin at a time, and feed its readings back."""

from typing import Any, ClassVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from cdeite.models.base import Emission
from cdeite.models.binned.batches import BinnedPlan, BinnedRecords
from cdeite.models.binned.bins import (
    FRESH,
    SEEN,
    Bins,
    Observed,
    aged,
    joined,
    measured,
    parts,
    steady,
    unmeasured,
)
from cdeite.models.binned.layers import Memory, Readout
from cdeite.models.binned.member import BinnedState, PlannedDoses
from cdeite.models.binned.neural import Neural
from cdeite.models.state import State, map_state
from irregular_data.layout import Layout
from solvers.control import Control

PATTERNS = 128
NEAR = 1e-4  # In bins. A time this close to an edge is on it, since steps' lengths are added up in float32.


class Autoregressive(Neural):
    """If `noisy`, it follows each schedule of visits twice, with opposite noise. Otherwise it feeds back the mean."""

    schedules: ClassVar[int] = 8  # The same for every subject and plan.
    ages: Tensor

    def __init__(self, layout: Layout, seed: int, *, noisy: bool = True, **shape: Any) -> None:
        super().__init__(layout, seed, noisy=noisy, **shape)
        self.noisy = noisy
        # Bins of the cohort, as how long before the edge each variable was read, or NaN. They hold no values.
        self.register_buffer("ages", torch.zeros(PATTERNS, layout.readings))

    def prepare(self, sample: BinnedRecords) -> None:
        super().prepare(sample)
        if len(observed := sample.bins.observed[:, 1:][sample.is_real[:, 1:]]):
            observed = observed[np.random.default_rng(self.seed).integers(len(observed), size=PATTERNS)]
            self.ages.copy_(torch.where(observed[:, SEEN] > 0, 1 / observed[:, FRESH] - 1, torch.nan))

    def begin(self, memory: Memory, observed: Observed) -> tuple[Memory, Observed, Readout]:
        """The memory to simulate from, the variables to simulate, and the readout that gives them."""
        return memory, observed, self.head

    def step(self, memory: Memory, bins: Bins, static: Tensor) -> Memory:
        return self.encoder(self.inputs(bins, static), memory)[1]

    def project(
        self, memory: Memory, observed: Tensor, static: Tensor, course: BinnedPlan, plans: PlannedDoses
    ) -> Float[Tensor, "draws queries outcomes 2"]:
        memory, observed, head = self.begin(memory, observed)
        lanes, draws = len(static), self.schedules * (1 + self.noisy)
        memory, static = tuple(part.repeat_interleave(draws, 0) for part in memory), static.repeat_interleave(draws, 0)
        observed = observed[:, None].expand(-1, draws, -1, -1)

        def expect(state: Tensor, known: Observed, doses: Tensor) -> Tensor:
            return self.expect(head, state, Bins(doses.expand(-1, draws, -1), unmeasured(known, doses[..., -1:])))

        answers = observed.new_empty(len(course.lane), draws, observed.shape[-1], 2)
        for passed in range((last := int(course.passed.max())) + 1):
            state, asked = memory[0].unflatten(0, (lanes, draws)), course.passed == passed
            lane = course.lane[asked]
            answers[asked] = expect(state[lane], observed[lane], course.rest[asked, None])
            if passed < last:
                seen, when, noise = self.visit(passed, observed.shape[-1])
                doses = plans(np.array([passed]), passed + when.double().cpu().numpy())
                mean, log_scale = expect(state, observed, doses).unbind(-1)
                observed = measured(observed, mean + log_scale.exp() * noise, seen, when[:, None])
                whole = course.doses[:, passed, None].repeat_interleave(draws, 0)
                memory = self.step(memory, Bins(whole, observed.flatten(0, 1)[:, None]), static)
        return answers[:, :, : self.layout.outcomes].transpose(0, 1)

    def visit(self, passed: int, readings: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each draw: which variables this bin reads, how far into it, and with what noise."""
        random = np.random.default_rng([self.seed, passed])
        ages = self.ages[random.integers(PATTERNS, size=self.schedules), :readings]
        noise = torch.zeros_like(ages)
        if self.noisy:
            noise = ages.new_tensor(random.normal(size=ages.shape))
            ages, noise = ages.repeat(2, 1), torch.cat([noise, -noise]) / noise.square().mean(0).sqrt()
        return ages.isfinite(), 1 - ages.nanmean(1).nan_to_num(), noise


class Generative(Autoregressive):
    """G-Net: one network predicts every variable. So a rollout can step it on from a decision, by any events."""

    def emit(self, state: State, static: Float[Tensor, "lanes static"]) -> Emission:
        return self.expect(self.head, state.memory[0], state.since)

    def advance(self, state: State | None, control: Control) -> State:
        if state is None:
            return super().advance(state, control)
        control, sizes = control.to(self.device), (self.layout.channels - 1, self.layout.inputs)
        boluses, levels = (
            pad(control.moves.dense(control.channels)[:, 1:], (0, sizes[1])),
            pad(control.inputs, (sizes[0], 0)),
        )
        readings, durations = control.readings.dense(control.variables, torch.nan), control.durations.float()
        for rank in range(control.longest):
            going, step = (control.lengths > rank)[:, None], (control.offsets[:-1] + rank).clamp(max=control.steps - 1)
            bolus, left = boluses[step] * going, durations[step, None] / self.binning.width * going
            while left.any() or bolus.any():
                state = self._close_full_bins(state, (left > NEAR) | (bolus != 0).any(1, keepdim=True), control.static)
                doses, observed = state.since
                room = (1 - doses[:, -1:]).clamp(min=0)
                length = torch.where(left <= room + NEAR, left, room)
                since = Bins(joined(doses, steady(levels[step], length, bolus)), aged(observed, length))
                state, bolus, left = state._replace(since=since), 0 * bolus, left - length
            doses, observed = state.since
            seen = readings[step].isfinite() & going
            read = measured(observed, readings[step], seen, torch.ones_like(left))
            state = state._replace(since=Bins(doses, torch.where(seen[:, None], read, observed)))
        return state._replace(lead=state.since.doses[:, -1].cpu().double())

    def _close_full_bins(self, state: BinnedState, moving: Tensor, static: Tensor) -> BinnedState:
        """A bin closes only when something follows its edge, since it holds the readings on that edge."""
        doses, observed = state.since
        if not (full := moving[:, 0] & (doses[:, -1] > 1 - NEAR)).any():
            return state
        memory, nothing = self.step(state.memory, state.since.at(slice(None), None), static), 0 * doses[:, -1:]
        closed = (memory, observed, Bins(steady(parts(doses)[2], nothing), unmeasured(observed, nothing)))
        memory, observed, since = map_state(
            lambda new, old: torch.where(full, new.movedim(0, -1), old.movedim(0, -1)).movedim(-1, 0),
            closed,
            (state.memory, state.observed, state.since),
        )
        return BinnedState(memory, observed, state.lead, since)
