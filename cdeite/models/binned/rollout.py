"""Forecast by simulating a bin at a time, and feeding its readings back."""

from typing import Any, ClassVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from cdeite.models.binned.batches import Batch, Course
from cdeite.models.binned.bins import FRESH, SEEN, Bins, Sights, measured, unmeasured
from cdeite.models.binned.layers import Readout
from cdeite.models.binned.member import PlannedDoses
from cdeite.models.binned.neural import Neural
from cdeite.models.forecast import State
from irregular_data.layout import Layout

PATTERNS = 128


class Recursive(Neural):
    """As it stands this is G-Net: one network simulates every variable.

    A `noisy` rollout follows each schedule of visits twice, with opposite noise. Any other feeds back the mean.
    """

    schedules: ClassVar[int] = 8  # The same for every subject and plan.
    ages: Tensor

    def __init__(self, layout: Layout, seed: int, *, noisy: bool = True, **shape: Any) -> None:
        super().__init__(layout, seed, noisy=noisy, **shape)
        self.noisy = noisy
        # Bins of the cohort, as how long before the edge each variable was read, or NaN. They hold no values.
        self.register_buffer("ages", torch.zeros(PATTERNS, layout.readings))

    def prepare(self, sample: Batch) -> None:
        super().prepare(sample)
        if len(sights := sample.bins.sights[:, 1:][sample.is_real[:, 1:]]):
            sights = sights[np.random.default_rng(self.seed).integers(len(sights), size=PATTERNS)]
            self.ages.copy_(torch.where(sights[:, SEEN] > 0, 1 / sights[:, FRESH] - 1, torch.nan))

    def begin(self, memory: State, sights: Sights) -> tuple[State, Sights, Readout]:
        """The memory to simulate from, the variables to simulate, and the readout that gives them."""
        return memory, sights, self.head

    def step(self, memory: State, bins: Bins, static: Tensor) -> State:
        return self.encoder(self.inputs(bins, static), memory)[1]

    def project(
        self, memory: State, sights: Tensor, static: Tensor, course: Course, plans: PlannedDoses
    ) -> Float[Tensor, "draws queries outcomes 2"]:
        memory, sights, head = self.begin(memory, sights)
        lanes, draws = len(static), self.schedules * (1 + self.noisy)
        memory, static = tuple(part.repeat_interleave(draws, 0) for part in memory), static.repeat_interleave(draws, 0)
        sights = sights[:, None].expand(-1, draws, -1, -1)

        def expect(state: Tensor, known: Sights, doses: Tensor) -> Tensor:
            return self.expect(head, state, Bins(doses.expand(-1, draws, -1), unmeasured(known, doses[..., -1:])))

        answers = sights.new_empty(len(course.lane), draws, sights.shape[-1], 2)
        for passed in range((last := int(course.passed.max())) + 1):
            state, asked = memory[0].unflatten(0, (lanes, draws)), course.passed == passed
            lane = course.lane[asked]
            answers[asked] = expect(state[lane], sights[lane], course.rest[asked, None])
            if passed < last:
                seen, when, noise = self.visit(passed, sights.shape[-1])
                doses = plans(np.array([passed]), passed + when.double().cpu().numpy())
                mean, log_scale = expect(state, sights, doses).unbind(-1)
                sights = measured(sights, mean + log_scale.exp() * noise, seen, when[:, None])
                whole = course.doses[:, passed, None].repeat_interleave(draws, 0)
                memory = self.step(memory, Bins(whole, sights.flatten(0, 1)[:, None]), static)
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
