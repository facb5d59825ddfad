"""When and what gets measured, learned from a cohort, and futures drawn from that."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from cdeite.likelihoods.random_numbers import CHOICES, VisitDraws, orthogonal_design
from irregular_data.cohort import offsets_of, spans
from irregular_data.errors import DataError
from solvers.control import Control
from solvers.schedule import Events, Kind

BURST = 0.05  # Of the usual gap.
DIGITS = 9  # Times that agree this far are one time, so that round-off never reorders a visit and a dose.


class Schedule(NamedTuple):
    """Each draw's visits, in the model's time: which variables they read, and with what standard noise."""

    time: Float[np.ndarray, "draws visits"]
    seen: Bool[np.ndarray, "draws visits readings"]
    noise: Float[np.ndarray, "draws visits readings"]

    def among(self, treatments: Events, end: Float[np.ndarray, " lanes"]) -> Events:
        """Each lane's treatments with the visits among them, one draw after another. Readings hold the noise."""
        parts = []
        for time, seen, noise in zip(*self, strict=True):
            visit, variable = seen.nonzero()
            parts.append(_merge(treatments, end, time[visit].round(DIGITS), variable, noise[seen]))
        offsets, *columns = zip(*parts, strict=True)
        return Events(offsets_of(np.concatenate([np.diff(one) for one in offsets])), *map(np.concatenate, columns))


class Visits(nn.Module):
    """A renewal process of visits, at each of which some variables are read with correlated noise.

    It ignores the state. If measuring does not itself change the outcome, every schedule of visits
    gives a fixed plan the same expected outcome, so the schedule only has to be a familiar one.
    Rules and hazards do read the measurements, so rollouts take their visits from `Monitoring`.
    """

    gaps: Tensor
    patterns: Tensor
    mixing: Tensor

    def __init__(self, variables: int) -> None:
        super().__init__()
        self.register_buffer("gaps", torch.full((CHOICES,), torch.nan, dtype=torch.float64))
        self.register_buffer("patterns", torch.ones(CHOICES, variables, dtype=torch.bool))
        self.register_buffer("mixing", torch.eye(variables, dtype=torch.float64))

    def learn(self, control: Control, innovations: Float[Tensor, " readings"]) -> None:
        """`innovations` are the control's readings, standardised by what a model expected of them."""
        if not len(control.readings):  # A cohort may have only treatments and events.
            self.gaps.fill_(1)
            self.patterns.fill_(False)
            return
        steps, visit = control.readings.step.unique_consecutive(return_inverse=True)
        table = torch.full((len(steps), control.variables), torch.nan, dtype=torch.float64)
        table[visit, control.readings.channel.long()] = innovations.cpu().double().nan_to_num().clamp(-4, 4)
        seen, table = ~table.isnan(), table.nan_to_num()
        gaps = control.clock[steps].diff()[control.lane[steps].diff() == 0]
        if has_bursts(gaps):  # A burst is simulated as one visit.
            gaps = gaps[gaps >= BURST]
        gaps = gaps[gaps > 0] if (gaps > 0).any() else torch.ones(1)
        self.gaps.copy_(torch.from_numpy(evenly(gaps.sort().values.numpy(), CHOICES)))
        patterns, counts = np.unique(seen.numpy(), axis=0, return_counts=True)
        self.patterns.copy_(torch.from_numpy(patterns[evenly(np.arange(len(counts)).repeat(counts), CHOICES)]))
        # Shrink towards independence for pairs seldom read together.
        power = table.square().T @ seen.double() + 20
        self.mixing.copy_(correlation_root(table.T @ table / (power * power.T).sqrt()))

    def pick(self, numbers: VisitDraws) -> Schedule:
        """The visits that these random numbers stand for, each timed from the one before."""
        gaps, patterns, mixing = (buffer.numpy() for buffer in (self.gaps, self.patterns, self.mixing))
        if np.isnan(gaps).any():
            raise DataError("This file holds no model of visits, which rules need. Fit the estimator again.")
        return Schedule(gaps[numbers.gap], patterns[numbers.pattern], numbers.noise @ mixing)

    def draw(self, end: float, draws: int, seed: int) -> Schedule:
        """Visits until past `end`."""
        count = int(np.nan_to_num(1.5 * end / self.gaps.mean().item())) + 8
        while True:
            gaps, seen, noise = self.pick(orthogonal_design(seed, draws, count, len(self.mixing)))
            if (time := gaps.cumsum(1))[:, -1].min() > end * 1.001:
                return Schedule(time, seen, noise)
            count *= 2


def has_bursts(gaps: Float[Tensor, " gaps"]) -> bool:
    return bool((gaps < BURST).double().mean() > 0.25)


def correlation_root(correlation: Float[Tensor, "size size"]) -> Float[Tensor, "size size"]:
    """What turns independent standard normal rows into ones with about these correlations, off the diagonal."""
    values, vectors = torch.linalg.eigh(correlation.fill_diagonal_(1))
    root = vectors * values.clamp(min=0).sqrt() @ vectors.T
    return root / root.norm(dim=0)


def evenly(ranked: np.ndarray, count: int) -> np.ndarray:
    return ranked[((np.arange(count) + 0.5) / count * len(ranked)).astype(int)]


def _merge(doses: Events, end: np.ndarray, time: np.ndarray, variable: np.ndarray, value: np.ndarray) -> Events:
    """Readings go before the treatments of their own time."""
    visits, lane = np.searchsorted(time, end), np.repeat(np.arange(len(end)), np.diff(doses.offsets))
    earlier = offsets_of(visits)
    places = np.arange(len(lane)) + earlier[lane] + np.minimum(np.searchsorted(time, doses.time, "right"), visits[lane])
    is_reading = np.ones(len(lane) + earlier[-1], bool)
    is_reading[places] = False
    source = np.empty(len(is_reading), np.int64)
    source[is_reading], source[places] = spans(np.zeros_like(visits), visits), len(time) + np.arange(len(lane))
    readings = (time, np.full(len(time), Kind.READING), variable, value)
    return Events(
        doses.offsets + earlier, *(np.append(*pair)[source] for pair in zip(readings, doses[1:], strict=True))
    )
