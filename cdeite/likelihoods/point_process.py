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
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, one_hot, silu

from cdeite.likelihoods.instants import Instants, Occurrences
from cdeite.models.data import TrainingData
from irregular_data.layout import Layout

Reader = Callable[[Layout, Instants], Occurrences]
Times = Float[Tensor, " rows"]

BINS = 12  # A continuous dose has a density that is constant within each of this many quantile bins.
WIDTH = 32
MOST_LOG_RATE = 12.0
ON_GRID, TOLERANCE = 0.99, 1e-4  # The share of events that must keep to a grid, and how closely, in its spacings.


@dataclass(frozen=True)
class Grid:
    """The multiples of `spacing` from each record's start. A spacing of 0 is continuous time."""

    spacing: float = 0.0

    @classmethod
    def of(cls, lane: Int[Tensor, " rows"], time: Times) -> Grid:
        """The grid that these events keep to, if there is one."""
        gaps = torch.cat([time[:1], torch.where(lane.diff() == 0, time.diff(), time[1:])])
        if not (gaps > 0).any():
            return cls()
        grid = cls(float(np.quantile(gaps[gaps > 0].numpy(), 1 - ON_GRID, method="inverted_cdf")))
        return grid if grid.holds(time).double().mean() >= ON_GRID else cls()

    def holds(self, time: Times) -> Bool[Tensor, " rows"]:
        if not self.spacing:
            return torch.ones_like(time, dtype=torch.bool)
        return (time / self.spacing - (time / self.spacing).round()).abs() < TOLERANCE

    def exposure(self, start: Times, stop: Times) -> Times:
        """The time at risk strictly between these times."""
        if not self.spacing:
            return stop - start
        points = (stop / self.spacing - TOLERANCE).floor() - (start / self.spacing + TOLERANCE).floor()
        return self.spacing * points.clamp(min=0)

    def log_intensity(self, log_rate: Tensor) -> Tensor:
        """Events per unit time. On a grid that is the chance of one, over the spacing."""
        if not self.spacing:
            return log_rate
        return (-torch.expm1(-log_rate.exp() * self.spacing) / self.spacing).log()


@dataclass(frozen=True, eq=False)
class Process:
    """What a cohort's events are like on average, which is where a model of them starts."""

    read: Reader
    layout: Layout
    grid: Grid
    edges: Float[Tensor, "kinds bins"]  # Each bin's largest mark, padded with infinity.
    average: Float[Tensor, "kinds 2+bins"]  # The log rate, the log odds at an atom, and each bin's log share.

    @classmethod
    def of(cls, read: Reader, data: TrainingData) -> Process:
        instants = Instants(data.select(data.sample))
        happened, mark, triggers, is_trial = read(data.layout, instants)
        grid = Grid.of(instants.lane[happened.any(1)], instants.time[happened.any(1)])
        most = max(BINS, *(len(variable.categories) for variable in data.layout.scaling.variables))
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
        return cls(read, data.layout, grid, edges, average)


def _edges(marks: np.ndarray, most: int) -> np.ndarray:
    """A bin for each value if there are few. Otherwise one for zero, which is an order to stop, and quantiles."""
    values = np.unique(marks)
    if len(values) > most:
        quantiles = np.quantile(marks[marks > 0], np.arange(1, BINS + 1) / BINS, method="inverted_cdf")
        values = np.unique(np.append(values[values == 0], quantiles))
    return values[:-1]


def _bin(edges: Float[Tensor, "kinds bins"], mark: Float[Tensor, "rows kinds"]) -> Int[Tensor, "rows kinds"]:
    return (mark[..., None] > edges).sum(-1)


class Likelihood(NamedTuple):
    rate: Float[Tensor, " instants"]  # Of any event, on the way to each instant.
    exposure: Float[Tensor, " instants"]
    log_density: Float[Tensor, " instants"]  # Of what happened at the instant itself.
    log_intensity: Float[Tensor, "instants kinds"]

    @property
    def loss(self) -> Float[Tensor, " instants"]:
        return self.rate * self.exposure - self.log_density


class PointProcess(nn.Module):
    """Reads the state and the running treatments. With `charted`, also the clock and the latest readings."""

    edges: Tensor
    average: Tensor

    def __init__(self, process: Process, hidden: int, charted: bool) -> None:
        super().__init__()
        self.process, self.charted = process, charted
        layout, kinds = process.layout, len(process.edges)
        features = hidden + layout.inputs + charted * (layout.static + layout.readings + 1)
        self.first = nn.Linear(features, WIDTH)
        self.last = nn.Parameter(torch.zeros(features + WIDTH, *process.average.shape))
        self.bias = nn.Parameter(torch.zeros(process.average.numel()))
        self.triggered = nn.Parameter(torch.zeros(kinds, kinds))
        self.register_buffer("edges", process.edges.clone())
        self.register_buffer("average", process.average.clone())

    def forward(self, instants: Instants, states: Float[Tensor, "knots hidden"]) -> Likelihood:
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
        return Likelihood(rate.sum(1), exposure, (log_density * counts).sum(1), log_intensity)

    def _read(
        self, instants: Instants, states: Tensor, knots: Int[Tensor, " instants"], rows: Tensor, outputs: slice
    ) -> Float[Tensor, "rows kinds outputs"]:
        knots = knots.index_select(0, rows)
        parts = [states.index_select(0, knots), instants.inputs.index_select(0, rows)]
        if self.charted:
            clock = instants.control.knots[knots, None].to(states.dtype).log1p()
            parts += [instants.control.static[instants.lane[rows]], instants.latest.index_select(0, knots), clock]
        return self.outputs(torch.cat(parts, 1), outputs)

    def outputs(self, features: Float[Tensor, "rows features"], outputs: slice) -> Float[Tensor, "rows kinds outputs"]:
        """A part of the log rate, the log odds at an atom, and the bins' logits."""
        direct, learned = self.last[..., outputs].split([features.shape[1], WIDTH])
        offset = (self.average + self.bias.view_as(self.average))[:, outputs]
        return torch.tensordot(features, direct, 1) + torch.tensordot(silu(self.first(features)), learned, 1) + offset
