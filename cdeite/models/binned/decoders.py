"""RMSN and CRN: an encoder hands over to a decoder that reads the plan and the outcomes, but no covariates."""

from typing import Any

import numpy as np
from torch import Tensor

from cdeite.heads.balancing import ramp
from cdeite.models.binned.adversary import Adversary
from cdeite.models.binned.batches import Batch, Windows
from cdeite.models.binned.bins import Bins, Sights
from cdeite.models.binned.layers import Readout, Recurrent, Sequences
from cdeite.models.binned.neural import ORIGINS, Handover, average, pick
from cdeite.models.binned.propensities import Weights
from cdeite.models.binned.rollout import Recursive
from cdeite.models.forecast import State
from irregular_data.layout import Layout

PROPENSITY_UNITS = 16


class Decoded(Recursive):
    schedules = 4
    epochs = 10

    def __init__(self, layout: Layout, seed: int, **shape: Any) -> None:
        super().__init__(layout, seed, **shape)
        self.handover, self.decoder = Handover(self.hidden), Recurrent(self.size(layout.outcomes), self.hidden)
        self.decoder_head = self.readout(layout.outcomes)

    def begin(self, memory: State, sights: Sights) -> tuple[State, Sights, Readout]:
        return self.handover(memory[0]), sights[..., : self.layout.outcomes], self.decoder_head

    def step(self, memory: State, bins: Bins, static: Tensor) -> State:
        return self.decoder(self.inputs(bins, static), memory)[1]

    def decode(
        self, batch: Batch, states: Sequences, windows: Windows, weight: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        """The decoder's loss and its states, when it is fed the outcomes really read."""
        outcomes, (_, lane, passed, _) = self.layout.outcomes, windows.course
        bins, before = (
            Bins(part.doses, part.sights[..., :outcomes]) for part in (windows.bins, batch.before.at(windows.visit))
        )
        memory = self.handover(pick(states, windows.record, windows.origin))
        decoded = self.decoder.onward(self.inputs(bins, batch.static[windows.record]), memory)
        values = batch.values[windows.visit, :outcomes]
        each = self.surprises(self.expect(self.decoder_head, pick(decoded, lane, passed), before), values).sum(1)
        return average(each, weight * batch.weight[windows.record[lane]], values), decoded


class Weighted(Decoded):
    def weights(self) -> Weights:
        return Weights(self.layout, self.grid, lambda inputs: (Recurrent(inputs, PROPENSITY_UNITS), PROPENSITY_UNITS))

    def loss(self, batch: Batch, random: np.random.Generator, progress: float, weights: Weights | None) -> Tensor:
        assert weights is not None
        states, windows = self.states(batch), batch.windows(ORIGINS * len(batch.edges), self.grid.reach, random)
        return self.next_loss(batch, states) + self.decode(batch, states, windows, weights(batch, windows))[0]


class Balanced(Decoded):
    def __init__(self, layout: Layout, seed: int, *, alpha: float, **shape: Any) -> None:
        super().__init__(layout, seed, **shape)
        self.shape["alpha"] = self.alpha = alpha
        self.adversary, self.decoder_adversary = (Adversary(layout, self.hidden) for _ in range(2))

    def prepare(self, sample: Batch) -> None:
        super().prepare(sample)
        for adversary in (self.adversary, self.decoder_adversary):
            adversary.orders.prepare(sample)

    def loss(self, batch: Batch, random: np.random.Generator, progress: float, weights: Weights | None) -> Tensor:
        states, windows = self.states(batch), batch.windows(ORIGINS * len(batch.edges), self.grid.reach, random)
        loss, decoded = self.decode(batch, states, windows, 1.0)
        if self.alpha:
            strength = self.alpha * ramp(progress)
            loss = loss + self.adversary.reversal(batch, states, strength)
            loss = loss + self.decoder_adversary.reversal(batch, decoded, strength, windows)
        return loss + self.next_loss(batch, states)
