"""When and what gets measured, learned from a cohort, and futures drawn from that."""

import numpy as np
import torch
from jaxtyping import Float
from scipy.linalg import hadamard
from torch import Tensor, nn

from cdeite.models.forecast import Future
from irregular_data.cohort import offsets_of, spans
from solvers.control import Control
from solvers.schedule import Events, Kind

GAPS, PATTERNS = 64, 64
BURST = 0.05  # Of the usual gap.
DIGITS = 9  # Times that agree this far are one time, so that round-off never reorders a visit and a dose.


class Visits(nn.Module):
    """A renewal process of visits, at each of which some variables are read with correlated noise.

    It ignores the state. If measuring does not itself change the outcome, every schedule of visits
    gives a fixed plan the same expected outcome, so the schedule only has to be a familiar one.
    """

    gaps: Tensor
    patterns: Tensor
    mixing: Tensor

    def __init__(self, variables: int) -> None:
        super().__init__()
        self.register_buffer("gaps", torch.ones(GAPS, dtype=torch.float64))
        self.register_buffer("patterns", torch.ones(PATTERNS, variables, dtype=torch.bool))
        self.register_buffer("mixing", torch.eye(variables, dtype=torch.float64))

    def learn(self, control: Control, surprises: Float[Tensor, " readings"]) -> None:
        """`surprises` are the control's readings, standardised by what the model expected."""
        steps, visit = control.readings.step.unique_consecutive(return_inverse=True)
        table = torch.full((len(steps), control.variables), torch.nan, dtype=torch.float64)
        table[visit, control.readings.channel.long()] = surprises.cpu().double().nan_to_num().clamp(-4, 4)
        seen, table = ~table.isnan(), table.nan_to_num()
        gaps = control.clock[steps].diff()[control.lane[steps].diff() == 0]
        if (in_burst := gaps < BURST).double().mean() > 0.25:  # A burst is simulated as one visit.
            gaps = gaps[~in_burst]
        if (gaps > 0).any():
            self.gaps.copy_(torch.from_numpy(_evenly(gaps[gaps > 0].sort().values.numpy(), GAPS)))
        patterns, counts = np.unique(seen.numpy(), axis=0, return_counts=True)
        self.patterns.copy_(torch.from_numpy(patterns[_evenly(np.arange(len(counts)).repeat(counts), PATTERNS)]))
        # Shrink towards independence for pairs seldom read together.
        power = table.square().T @ seen.double() + 20
        correlation = (table.T @ table / (power * power.T).sqrt()).fill_diagonal_(1)
        values, vectors = torch.linalg.eigh(correlation)
        root = vectors * values.clamp(min=0).sqrt() @ vectors.T
        self.mixing.copy_(root / root.norm(dim=0))

    def simulate(self, future: Future, draws: int, seed: int) -> Events:
        """Each lane's treatments with simulated visits among them, draw by draw, in antithetic pairs.

        A draw is the same for every subject and plan, and a longer future only extends it. Its noise is plus
        or minus one, orthogonal between nearby visits, so that few draws get the spread right, and a skewed mean too.
        """
        gaps, patterns, mixing = (buffer.cpu().numpy() for buffer in (self.gaps, self.patterns, self.mixing))
        parts, pairs = [], draws // 2
        for pair in range(pairs):
            timing, choosing, noise = (np.random.default_rng([seed, pair, stream]) for stream in range(3))
            times = np.zeros(1)
            while times[-1] < future.end.max():
                times = np.append(times, times[-1] + gaps[timing.integers(GAPS, size=64)].cumsum())
            seen = patterns[(choosing.random(len(times) - 1) * PATTERNS).astype(int)]
            visit, variable = seen.nonzero()
            block, place = np.divmod(np.arange(len(seen)), pairs)
            signs = np.sign(noise.normal(size=seen.shape))[block] * hadamard(pairs)[pair, place, None]
            # Flips that all pairs share keep them orthogonal, and break up the runs that a real record never has.
            signs *= np.sign(np.random.default_rng([seed, pairs]).normal(size=seen.shape))
            merged = _merge(future, times[1:][visit].round(DIGITS), variable, (signs @ mixing)[seen])
            parts += [merged, merged._replace(value=np.where(merged.kind == Kind.READING, -merged.value, merged.value))]
        counts = np.concatenate([np.diff(part.offsets) for part in parts])
        return Events(offsets_of(counts), *(np.concatenate([part[index] for part in parts]) for index in range(1, 5)))


def _evenly(ranked: np.ndarray, count: int) -> np.ndarray:
    return ranked[((np.arange(count) + 0.5) / count * len(ranked)).astype(int)]


def _merge(future: Future, time: np.ndarray, variable: np.ndarray, value: np.ndarray) -> Events:
    """Readings go before the treatments of their own time."""
    doses, visits = future.treatments, np.searchsorted(time, future.end)
    lane = np.repeat(np.arange(len(future)), np.diff(doses.offsets))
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
