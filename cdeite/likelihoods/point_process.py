"""A marked point process read off a latent state: when events happen, and with what marks.

Events come at an intensity, which is constant over each step, and at atoms of probability such as visits.
If they keep to a grid, each of its points is one trial, which makes the likelihood the exact discrete one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, one_hot, silu

from cdeite.grid import Grid
from cdeite.likelihoods.instants import Instants, Occurrences
from irregular_data.layout import Layout
from solvers.control import Control

Reader = Callable[[Layout, Instants], Occurrences]

BINS = 12  # A continuous dose has a density that is constant within each of this many quantile bins.
WIDTH = 32
MOST_LOG_RATE = 12.0


@dataclass(frozen=True, eq=False)
class Process:
    """What a cohort's events are like on average, which is where a model of them starts."""

    read: Reader
    layout: Layout
    grid: Grid
    edges: Float[Tensor, "kinds bins"]  # Each bin's largest mark, padded with infinity.
    average: Float[Tensor, "kinds 2+bins"]  # The log rate, the log odds at an atom, and each bin's log share.

    @classmethod
    def of(cls, read: Reader, layout: Layout, records: Control) -> Process:
        instants = Instants(records)
        happened, mark, triggers, is_trial = read(layout, instants)
        grid = Grid.of(instants.lane[happened.any(1)], instants.time[happened.any(1)])
        most = max(BINS, *(len(variable.categories) for variable in layout.scaling.variables))
        edges = torch.full((happened.shape[1], most + 1), torch.inf)
        for kind, row in enumerate(edges):
            own = _edges(mark[happened[:, kind], kind].numpy(), most)
            row[: len(own)] = torch.from_numpy(own)
        counts = (one_hot(_bin(edges, mark), most + 1) * happened[..., None]).sum(0) + 0.5
        counts[:, 1:] *= edges[:, :-1].isfinite()
        is_atom = (triggers.cumsum(1) > 0) & (is_trial & grid.holds(instants.time))[:, None]
        rate = ((happened & ~is_atom).sum(0) + 0.5) / (instants.time[instants.is_last].sum().float() + 1)
        odds = ((happened & is_atom).sum(0) + 0.5) / ((~happened & is_atom).sum(0) + 0.5)
        average = torch.column_stack([rate, odds, counts / counts.sum(1, keepdim=True)]).log()
        return cls(read, layout, grid, edges, average)


def _edges(marks: np.ndarray, most: int) -> np.ndarray:
    """A bin for each value if there are few. Otherwise one for zero, which is an order to stop, and quantiles."""
    values = np.unique(marks)
    if len(values) > most:
        quantiles = np.quantile(marks[marks != 0], np.arange(1, BINS + 1) / BINS, method="inverted_cdf")
        values = np.unique(np.append(values[values == 0], quantiles))
    return values[:-1]


def _bin(edges: Float[Tensor, "kinds bins"], mark: Float[Tensor, "rows kinds"]) -> Int[Tensor, "rows kinds"]:
    return (mark[..., None] > edges).sum(-1)


class ProcessFit(NamedTuple):
    """The terms of the log likelihood at each instant."""

    rate: Float[Tensor, " instants"]  # Of any event, on the way to each instant.
    exposure: Float[Tensor, " instants"]
    log_density: Float[Tensor, " instants"]  # Of what happened at the instant itself.
    log_intensity: Float[Tensor, "instants kinds"]

    @property
    def loss(self) -> Float[Tensor, " instants"]:
        return self.rate * self.exposure - self.log_density


class PointProcess(nn.Module):
    """Reads the state and the running treatments. With `reads_chart`, also the clock and the latest readings."""

    edges: Tensor
    average: Tensor

    def __init__(self, process: Process, hidden: int, reads_chart: bool) -> None:
        super().__init__()
        self.process, self.reads_chart = process, reads_chart
        layout, kinds = process.layout, len(process.edges)
        features = hidden + layout.inputs + reads_chart * (layout.static + layout.readings + 1)
        self.first = nn.Linear(features, WIDTH)
        self.last = nn.Parameter(torch.zeros(features + WIDTH, *process.average.shape))
        self.bias = nn.Parameter(torch.zeros(process.average.numel()))
        self.triggered = nn.Parameter(torch.zeros(kinds, kinds))
        self.register_buffer("edges", process.edges.clone())
        self.register_buffer("average", process.average.clone())

    def forward(self, instants: Instants, states: Float[Tensor, "knots hidden"]) -> ProcessFit:
        grid, everywhere = self.process.grid, torch.arange(len(instants), device=states.device)
        happened, mark, triggers, is_trial = self.process.read(self.process.layout, instants)
        log_rate = self._read(instants, states, instants.departure, everywhere, slice(1))[..., 0]
        log_rate = log_rate.clamp(-2 * MOST_LOG_RATE, MOST_LOG_RATE)
        rate, log_intensity = log_rate.exp(), grid.log_intensity(log_rate)
        log_density = torch.where(happened, log_intensity + np.log(grid.spacing or 1), -rate * grid.spacing)
        if triggers.any():
            log_odds = self._read(instants, states, instants.decision, everywhere, slice(1, 2))[..., 0]
            log_odds = log_odds + triggers.to(states.dtype) @ self.triggered.triu()
            at_atom = logsigmoid(torch.where(happened, log_odds, -log_odds))
            log_density = torch.where(triggers.cumsum(1) > 0, at_atom, log_density)
            rows = happened.any(1).nonzero()[:, 0]
            log_shares = self._read(instants, states, instants.decision, rows, slice(2, None)).log_softmax(-1)
            log_mark = log_shares.gather(-1, _bin(self.edges, mark[rows])[..., None])[..., 0]
            log_density = log_density.index_add(0, rows, happened[rows] * log_mark)
        counts = happened | (is_trial & grid.holds(instants.time))[:, None]
        exposure = grid.exposure(instants.control.knots[instants.departure], instants.time).to(states.dtype)
        return ProcessFit(rate.sum(1), exposure, (log_density * counts).sum(1), log_intensity)

    def propensities(
        self, instants: Instants, states: Float[Tensor, "knots hidden"]
    ) -> tuple[Float[Tensor, "instants outputs"], Float[Tensor, " outputs"]]:
        """Every kind's `outputs` at each decision, and the share of these records' events that each one describes."""
        happened, _, triggers, _ = self.process.read(self.process.layout, instants)
        events, at_atoms = happened.sum(0), (happened & (triggers.cumsum(1) > 0)).sum(0)
        counts = torch.column_stack([events - at_atoms, at_atoms, events[:, None] * self.average[:, 2:].exp()])
        everywhere = torch.arange(len(instants), device=states.device)
        outputs = self._read(instants, states, instants.decision, everywhere, slice(None))
        return outputs[:, counts > 0], counts[counts > 0] / events.sum()

    def _read(
        self, instants: Instants, states: Tensor, knots: Int[Tensor, " instants"], rows: Tensor, outputs: slice
    ) -> Float[Tensor, "rows kinds outputs"]:
        knots = knots.index_select(0, rows)
        parts = [states.index_select(0, knots), instants.inputs.index_select(0, rows)]
        if self.reads_chart:
            clock = instants.control.knots[knots, None].to(states.dtype).log1p()
            parts += [instants.control.static[instants.lane[rows]], instants.latest.index_select(0, knots), clock]
        return self.outputs(torch.cat(parts, 1), outputs)

    def outputs(self, features: Float[Tensor, "rows features"], outputs: slice) -> Float[Tensor, "rows kinds outputs"]:
        """A part of the log rate, the log odds at an atom, and the bins' logits."""
        direct, learned = self.last[..., outputs].split([features.shape[1], WIDTH])
        offset = (self.average + self.bias.view_as(self.average))[:, outputs]
        return torch.tensordot(features, direct, 1) + torch.tensordot(silu(self.first(features)), learned, 1) + offset
