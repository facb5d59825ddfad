"""RMSN and CRN: an encoder hands over to a decoder that reads the plan and the outcomes, but no covariates."""

from typing import Any

import numpy as np
from torch import Tensor

from cdeite.models.batch import Targets
from cdeite.models.binned.autoregression import Autoregressive
from cdeite.models.binned.batches import BinnedRecords, pick
from cdeite.models.binned.bins import Bins, Observed
from cdeite.models.binned.layers import Memory, Readout, Recurrent, Sequences
from cdeite.models.binned.neural import ORIGINS, Handover
from irregular_data.layout import Layout


class Decoded(Autoregressive):
    schedules, epochs = 4, 10

    def __init__(self, layout: Layout, seed: int, **shape: Any) -> None:
        super().__init__(layout, seed, **shape)
        self.handover, self.decoder = Handover(self.hidden), Recurrent(self.size(layout.outcomes), self.hidden)
        self.decoder_head = self.readout(layout.outcomes)

    def begin(self, memory: Memory, observed: Observed) -> tuple[Memory, Observed, Readout]:
        return self.handover(memory[0]), observed[..., : self.layout.outcomes], self.decoder_head

    def step(self, memory: Memory, bins: Bins, static: Tensor) -> Memory:
        return self.decoder(self.inputs(bins, static), memory)[1]

    def decode(self, records: BinnedRecords, states: Sequences, random: np.random.Generator) -> Targets:
        """The decoder is fed the outcomes really read."""
        windows = records.windows(ORIGINS * len(states), self.binning.reach, random)
        bins, before = (
            Bins(part.doses, part.observed[..., : self.layout.outcomes])
            for part in (windows.bins, records.before.at(windows.visit))
        )
        memory = self.handover(pick(states, windows.record, windows.origin))
        decoded = self.decoder.onward(self.inputs(bins, records.static[windows.record]), memory)
        expected = self.expect(self.decoder_head, pick(decoded, windows.course.lane, windows.course.passed), before)
        return self.window_targets(records, windows, expected)
