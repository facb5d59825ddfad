"""Forecasters that go from a history and a plan straight to the outcome, with nothing simulated between."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.baselines.batches import Batch, Course
from cdeite.baselines.bins import SLACK, Bins, Doses, Sights, joined, measured, parts, steady, unmeasured
from cdeite.baselines.layers import Backbone, Readout, Recurrent
from cdeite.baselines.member import Gaussians, PlannedDoses
from cdeite.baselines.neural import ORIGINS, Neural, average, pick
from cdeite.baselines.propensities import Weights
from cdeite.models.forecast import TAIL, State
from irregular_data.layout import Layout

# The weight of the iterated regressions, and the share of training done when they begin. Their targets are the
# network's own forecasts, so an early or heavy recursion holds it near its first guess, that nothing has an effect.
RECURSION, WARM_UP = 0.3, 0.5


class Direct(Neural):
    def decoding(self) -> tuple[Backbone, Readout]:
        return self.encoder, self.head

    def ahead(self, memory: State, sights: Sights, static: Tensor, course: Course) -> Gaussians:
        """The outcomes at the course's queries, after bins that hold doses and no readings."""
        (decoder, head), (doses, lane, passed, rest) = self.decoding(), course
        elapsed = torch.arange(1, doses.shape[1] + 1, device=doses.device)[:, None]
        states = decoder.onward(self.inputs(Bins(doses, unmeasured(sights[:, None], elapsed)), static), memory)
        since = Bins(rest, unmeasured(sights[lane], passed[:, None] + rest[:, -1:]))
        return self.expect(head, pick(states, lane, passed), since)[:, : self.layout.outcomes]

    def project(
        self, memory: State, sights: Tensor, static: Tensor, course: Course, plans: PlannedDoses
    ) -> Float[Tensor, "draws queries outcomes 2"]:
        return self.ahead(memory, sights, static, course)[None]


class Unadjusted(Direct):
    """Regresses later outcomes on the doses really given meanwhile."""

    context = 96  # Torch has no fused GRU for the CPU, so each row costs several times an LSTM's.
    epochs = 10

    def __init__(self, layout: Layout, seed: int, **shape: Any) -> None:
        super().__init__(layout, seed, **shape)
        self.decoder, self.decoder_head = self.backbone(self.hidden), self.readout(layout.readings)

    def backbone(self, hidden: int) -> Backbone:
        return Recurrent(self.size(self.layout.readings), hidden, nn.GRU)

    def decoding(self) -> tuple[Backbone, Readout]:
        return self.decoder, self.decoder_head

    def loss(self, batch: Batch, random: np.random.Generator, progress: float, weights: Weights | None) -> Tensor:
        states = self.states(batch)
        record, origin, _, visit, course = batch.windows(2 * ORIGINS * len(batch.edges), self.grid.reach, random)
        memory, values = (pick(states, record, origin),), batch.values[visit, : self.layout.outcomes]
        expected = self.ahead(memory, batch.bins.sights[record, origin], batch.static[record], course)
        decoded = average(self.surprises(expected, values).sum(1), batch.weight[record[course.lane]], values)
        return self.next_loss(batch, states) + decoded


class Iterated(Direct):
    """A forecast made before a bin's first visit is regressed on the same forecast made after it.

    The plan from then on is borrowed from elsewhere in the batch, so it cannot have answered that visit.
    The recursion ends at the next real reading.
    """

    epochs = 12

    def loss(self, batch: Batch, random: np.random.Generator, progress: float, weights: Weights | None) -> Tensor:
        if progress < WARM_UP:
            return super().loss(batch, random, progress, weights)
        # An LSTM gives its whole memory only where it stops, so the records share their decisions' edges.
        origins = np.unique(((np.arange(ORIGINS) + random.random(ORIGINS)) * batch.rows / ORIGINS).astype(int))
        inputs, states, memories = self.inputs(batch.bins, batch.static), [], []
        for start, stop in pairwise(np.unique([0, *(origins + 1), batch.rows])):
            outputs, memory = self.encoder(inputs[:, start:stop], memories[-1] if memories else None)
            states.append(outputs)
            memories.append(memory)
        loss, records = self.next_loss(batch, torch.cat(states, 1)), len(batch.edges)

        record = torch.arange(records, device=inputs.device).repeat(len(origins))
        origin = record.new_tensor(origins).repeat_interleave(records)
        visit, count = batch.visits(record, origin, 1)
        if not len(visited := count.nonzero()[:, 0]):
            return loss
        # Always as many, since torch builds its LSTM kernel anew for each shape.
        kept = visited[np.resize(random.permutation(len(visited)), 2 * records)]
        memory = tuple(torch.cat(parts)[kept] for parts in zip(*memories[: len(origins)], strict=True))
        record, origin, visit = record[kept], origin[kept], visit[kept]
        sights, static, values = batch.bins.sights[record, origin], batch.static[record], batch.values[visit]
        doses, borrowed = batch.before.doses[visit], batch.windows(len(record), self.grid.reach, random)
        whole = self._switched(doses, batch.bins.doses[borrowed.record, borrowed.origin], random)
        course = borrowed.course

        def after(known: Sights) -> Gaussians:
            inputs = self.inputs(Bins(whole[:, None], known[:, None]), static)
            return self.ahead(self.encoder(inputs, memory)[1], known, static, course)

        with torch.no_grad():
            target, target_log_scale = after(measured(sights, values, values.isfinite(), doses[:, -1:])).unbind(-1)
        mean, log_scale = after(unmeasured(sights, 1.0)).unbind(-1)
        # The Gaussian loss, averaged over the target's own noise, so that variances add up along the recursion.
        squared = ((target - mean).square() + (2 * target_log_scale).exp()) * (-2 * log_scale).exp()
        each = squared.clamp(max=TAIL**2) / 2 + TAIL**2 * (squared.clamp(min=TAIL**2) / TAIL**2).log() / 2 + log_scale
        return loss + RECURSION * average(each.sum(1), batch.weight[record[course.lane]], target)

    def _switched(self, given: Doses, borrowed: Doses, random: np.random.Generator) -> Doses:
        """A whole bin: the real doses up to its first visit and, from some time after that, another bin's orders.

        Without such orders, no step of the recursion would tie a plan's doses to bins like those in the records.
        """
        (*_, level, length), (amount, _, new_level, _) = parts(given), parts(borrowed)
        wait = (1 - length) * length.new_tensor(random.random((len(length), 1)) ** 2)
        rest = 1 - length - wait
        bolus = amount * (torch.arange(amount.shape[1], device=amount.device) < self.layout.channels - 1)
        return joined(joined(given, steady(level, wait)), steady(new_level, rest, bolus * (rest > 100 * SLACK)))
