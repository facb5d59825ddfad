"""Binned models that go from a history and a plan straight to the outcome, with nothing simulated between."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.likelihoods.gaussian import robust
from cdeite.models.base import Emission
from cdeite.models.batch import Targets, totals
from cdeite.models.binned.batches import BinnedPlan, BinnedRecords, pick
from cdeite.models.binned.bins import (
    Bins,
    Doses,
    Observed,
    averaged,
    completed,
    joined,
    measured,
    parts,
    steady,
    unmeasured,
)
from cdeite.models.binned.layers import Backbone, Memory, Recurrent, Sequences
from cdeite.models.binned.member import PlannedDoses
from cdeite.models.binned.neural import ORIGINS, Neural, per_value
from irregular_data.layout import Layout

WARM_UP = 0.5  # The share of training for which the iterated decoder is a copy of the encoder.


class Direct(Neural):
    """A decoder reads the plan alone."""

    def __init__(self, layout: Layout, seed: int, **shape: Any) -> None:
        super().__init__(layout, seed, **shape)
        self.decoder, self.decoder_head = self.totalled(self.hidden), self.readout(layout.readings)

    def ahead(self, memory: Memory, observed: Observed, static: Tensor, course: BinnedPlan) -> Emission:
        """The outcomes at the course's queries, after bins that hold doses and no readings."""
        doses, lane, passed, rest = course
        elapsed = torch.arange(1, doses.shape[1] + 1, device=doses.device)[:, None]
        states = self.decoder.onward(self.inputs(Bins(doses, unmeasured(observed[:, None], elapsed)), static), memory)
        since = Bins(rest, unmeasured(observed[lane], passed[:, None] + rest[:, -1:]))
        return self.expect(self.decoder_head, pick(states, lane, passed), since)[:, : self.layout.outcomes]

    def project(
        self, memory: Memory, observed: Tensor, static: Tensor, course: BinnedPlan, plans: PlannedDoses
    ) -> Float[Tensor, "draws queries outcomes 2"]:
        return self.ahead(memory, observed, static, course)[None]


class Unadjusted(Direct):
    """Regresses later outcomes on the doses really given meanwhile."""

    context = 96  # Torch has no fused GRU for the CPU, so each row costs several times an LSTM's.
    epochs = 8

    def backbone(self, hidden: int) -> Backbone:
        return Recurrent(self.size(self.layout.readings), hidden, nn.GRU)

    def decode(self, records: BinnedRecords, states: Sequences, random: np.random.Generator) -> Targets:
        windows = records.windows(ORIGINS * len(states), self.binning.reach, random)
        record, origin = windows.record, windows.origin
        totals = records.bins.doses[..., : self.totals].cumsum(1)[record, origin]
        known = (pick(states, record, origin), totals), records.bins.observed[record, origin], records.static[record]
        return self.window_targets(records, windows, self.ahead(*known, windows.course))


class Iterated(Direct):
    """A forecast made at an edge is regressed on the same forecast made at the next edge, after one more visit.

    The plan from that visit on is borrowed from elsewhere in the batch, so it cannot have answered the visit.
    The recursion ends at the encoder's own readout, which is fitted to real readings.
    """

    epochs, depth = 12, 16

    def ahead(self, memory: Memory, observed: Observed, static: Tensor, course: BinnedPlan) -> Emission:
        expected, near = super().ahead(memory, observed, static, course), (course.passed == 0).nonzero()[:, 0]
        lane, rest = course.lane[near], course.rest[near]
        first = self.expect(self.head, memory[0][lane], Bins(rest, unmeasured(observed[lane], rest[:, -1:])))
        return expected.index_copy(0, near, first[:, : self.layout.outcomes])

    def unroll(
        self, records: BinnedRecords, random: np.random.Generator, progress: float
    ) -> tuple[Sequences, Float[Tensor, " records"] | float]:
        # Off a grid the encoder learns to cross bins with no reading, which the recursion is slow to teach afresh.
        if not self.binning.regular and progress < WARM_UP:
            self.decoder.load_state_dict(self.encoder.state_dict())
            self.decoder_head.load_state_dict(self.head.state_dict())
            return super().unroll(records, random, progress)
        # An LSTM gives its whole memory only where it stops, so the records share their decisions' edges.
        origins = np.unique(((np.arange(ORIGINS) + random.random(ORIGINS)) * records.rows / ORIGINS).astype(int))
        inputs, states = self.inputs(records.bins, records.static), []
        memories: list[Memory] = []
        for start, stop in pairwise(np.unique([0, *(origins + 1), records.rows])):
            outputs, memory = self.encoder(inputs[:, start:stop], memories[-1] if memories else None)
            states.append(outputs)
            memories.append(memory)
        memory = tuple(torch.cat(parts).detach() for parts in zip(*memories[: len(origins)], strict=True))
        return torch.cat(states, 1), self._recursion(records, origins, memory, random)

    def _recursion(
        self, records: BinnedRecords, origins: np.ndarray, memory: Memory, random: np.random.Generator
    ) -> Tensor:
        """`memory` has a row for each origin and record."""
        size = len(records.edges)
        record = torch.arange(size, device=self.device).repeat(len(origins))
        origin = record.new_tensor(origins).repeat_interleave(size)
        visit, count = records.visits(record, origin, 1)
        if not len(visited := count.nonzero()[:, 0]):
            return records.static.new_zeros(size)
        # Always as many, since torch builds its LSTM kernel anew for each shape.
        kept = visited[np.resize(random.permutation(len(visited)), 3 * size)]
        record, origin, visit, memory = record[kept], origin[kept], visit[kept], tuple(part[kept] for part in memory)
        observed, static, values = records.bins.observed[record, origin], records.static[record], records.values[visit]
        real, borrowed = records.before.at(visit), records.windows(len(record), self.binning.reach, random)
        when, whole, later = real.doses[:, -1:], completed(real.doses), borrowed.course
        with torch.no_grad():
            if not self.binning.regular:
                # Here real orders only ever follow a visit, but a plan's come at any time. So the bin takes
                # borrowed orders too, and its readings move by what the readout says those do before the visit.
                orders = records.bins.doses[record, origin], records.bins.doses[borrowed.record, borrowed.origin]
                early, whole = self._switched(*orders, when, random)
                new, old = (self.expect(self.head, memory[0], part) for part in (real._replace(doses=early), real))
                values = values + (new - old)[..., 0]
            known, whole = measured(observed, values, values.isfinite(), when), whole[:, None]
            informed = self.encoder(self.inputs(Bins(whole, known[:, None]), static), memory)[1]
            target, target_log_scale = self.ahead(informed, known, static, later).unbind(-1)
        course = later._replace(doses=torch.cat([whole, later.doses], 1), passed=later.passed + 1)
        mean, log_scale = super().ahead(memory, observed, static, course).unbind(-1)
        # The Gaussian loss, averaged over the target's own noise, so that variances add up along the recursion.
        squared = ((target - mean).square() + (2 * target_log_scale).exp()) * (-2 * log_scale).exp()
        each = (robust(squared) / 2 + log_scale).sum(1) * per_value(size, target)
        return totals(each, record[course.lane], size)

    def _switched(
        self, running: Doses, borrowed: Doses, visit: Float[Tensor, "lanes 1"], random: np.random.Generator
    ) -> tuple[Doses, Doses]:
        """A bin that takes up another's orders at its start or at any time: up to the visit, and whole."""
        level, (amount, _, new_level, _) = parts(running)[2], parts(averaged(borrowed))
        bolus = amount * (torch.arange(amount.shape[1], device=self.device) < self.layout.channels - 1)
        wait = visit.new_tensor(random.uniform(-1, 1, visit.shape).clip(0))

        def until(time: Tensor) -> Doses:
            rest = (time - wait).clamp(min=0)
            return joined(steady(level, time - rest), steady(new_level, rest, bolus * (rest > 0)))

        return until(visit), until(torch.ones_like(visit))
