"""The hazard of each event and the chance of each binary outcome, as regressions on what the filter knows."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from cdeite.likelihoods.event_times import event_intervals, expected_share
from cdeite.likelihoods.instants import LATEST_LIMIT
from cdeite.models.base import Committee
from cdeite.models.chart import MEMORIES, Belief, Chart, Readings
from cdeite.models.data import SAMPLE_EVENTS, Positions, TrainingData
from cdeite.models.ensemble import Ensemble
from cdeite.models.laplace import DOUBTS, regress
from irregular_data.cohort import spans
from irregular_data.endings import endings
from irregular_data.layout import Layout
from solvers.control import Control

PROBES, MOST_PROBES = 24, 100_000  # Times at which the state is read: for each subject, and in all.
MOST_LOG_HAZARD = 8.0
EM_ROUNDS = 3
KNOTS = (-1.0, 0.0, 1.0, 2.0)  # Where a risk may bend, in the centred score of a first, straight fit.
Features = Float[Tensor, "rows features"]


def features(belief: Belief, expected: Readings) -> Features:
    """Each reading, expected and latest, enters with a bend at its usual value, since both extremes can be bad."""
    latest, inputs, doses, age = belief.states["chart"]
    readings = torch.cat([expected.clamp(-LATEST_LIMIT, LATEST_LIMIT), latest], 1)
    rising = torch.cat([inputs, doses, age], 1).log1p()
    parts = [torch.ones_like(age), readings, readings.abs(), belief.static, rising, rising.square()]
    return torch.cat(parts, 1)


def _bends(index: Float[Tensor, "*rows"]) -> Float[Tensor, "*rows knots"]:
    return (index[..., None] - torch.tensor(KNOTS)).relu()


def binary_outcomes(layout: Layout) -> list[int]:
    return [index for index, variable in enumerate(layout.scaling.variables) if variable.kind == "binary"]


class Risks(Chart):
    """A chart, with a regression for each event's log hazard and then for each binary outcome's log odds."""

    index: Float[Tensor, "features targets"]
    weights: Float[Tensor, "features+knots 1+doubts targets"]  # The fit, then draws from its posterior.

    def __init__(
        self, layout: Layout, horizon: float, events: Sequence[str], measured_until: float | None = None
    ) -> None:
        """`measured_until` is the age of a record, in the model's time, at which its measurements cease."""
        super().__init__(layout, horizon)
        self.events, self.binary = list(events), binary_outcomes(layout)
        self.measured_until = measured_until
        self.settings |= {"events": self.events, "measured_until": measured_until}
        size = 3 + 4 * layout.readings + layout.static + 2 * (layout.inputs + self.sources * len(MEMORIES))
        self.register_buffer("index", torch.zeros(size, len(self.events) + len(self.binary)))
        self.register_buffer("weights", torch.zeros(size + len(KNOTS), 1 + DOUBTS, self.index.shape[1]))

    def read(self, belief: Belief, expected: Readings) -> tuple[Float[np.ndarray, "lanes 1+doubts _"], ...]:
        """The hazards, per unit of the model's time, and the binary outcomes' probabilities."""
        return self._predict(features(belief, expected))

    def is_measured(self, belief: Belief) -> Bool[np.ndarray, " lanes"]:
        """A visit at an age when real records have none would show the hazards a state that they never saw."""
        *_, age = belief.states["chart"]
        return age[:, 0].numpy() <= (np.inf if self.measured_until is None else self.measured_until + 1e-3)

    @torch.no_grad()
    def fit(self, ensemble: Ensemble, data: TrainingData) -> None:
        """Each target is regressed on the state just before it, which sequential ignorability leaves unconfounded."""
        random, everyone = np.random.default_rng(data.seed), np.arange(len(data.cohort))
        batches = np.array_split(everyone, min(1 + len(data.cohort.time) // SAMPLE_EVENTS, len(everyone)))
        if self.events:
            self._fit_hazards(ensemble, data, batches, random)
        for place, outcome in enumerate(self.binary, len(self.events)):
            share = MOST_PROBES / (data.cohort.variable == outcome).sum()
            rows, values = [], []
            for control in map(data.select, batches):
                readings = control.readings
                chosen = (readings.channel == outcome) & torch.from_numpy(random.random(len(readings)) < share)
                step = readings.step[chosen]
                rows.append(probe(ensemble, control, control.lane[step], control.clock[step]))
                values.append(readings.value[chosen])
            self._regress(place, torch.cat(rows), torch.cat(values), None, random)

    def _predict(self, rows: Features) -> tuple[Float[np.ndarray, "rows 1+doubts _"], ...]:
        straight, bent = self.weights.split([len(self.index), len(KNOTS)])
        scores = torch.tensordot(rows, straight, 1) + torch.einsum("ltk,kdt->ldt", _bends(rows @ self.index), bent)
        log_hazards, log_odds = scores.double().split([len(self.events), len(self.binary)], 2)
        return log_hazards.clamp(max=MOST_LOG_HAZARD).exp().numpy(), log_odds.sigmoid().numpy()

    def _regress(
        self, place: int, table: Features, target: Tensor, exposure: Tensor | None, random: np.random.Generator
    ) -> None:
        index = regress(table, target, exposure, random)[:, 0].float()
        scores = (table @ index)[table.isfinite().all(1)]
        index[0] -= scores.mean()
        self.index[:, place] = index / scores.std(correction=0).clamp(min=1.0)
        table = torch.cat([table, _bends(table @ self.index[:, place])], 1)
        self.weights[..., place] = regress(table, target, exposure, random)

    def _fit_hazards(
        self, ensemble: Ensemble, data: TrainingData, batches: list[Positions], random: np.random.Generator
    ) -> None:
        """The time at risk is sampled at even steps from a random start, and each subject has one row for its end.

        That row lies anywhere in the interval that holds the event. Its exposure is the expected time to the event,
        so that the rounds are EM steps on the interval's likelihood.
        """
        cohort, layout = data.cohort, self.layout
        assert cohort.followed is not None
        entry, stop = (layout.age(cohort, data.ends, cohort.followed[end].to_numpy()) for end in ("start", "stop"))
        entry = np.nan_to_num(entry)
        # An event at the very start of follow-up was never at risk of happening.
        happened = (endings(cohort, self.events)[:, None] == np.arange(len(self.events))) & (stop > entry)[:, None]
        left, right = (stop - lead / layout.scaling.time_scale for lead in event_intervals(cohort, happened))
        spacing = (left - entry).sum() / min(PROBES * len(stop), MOST_PROBES) or 1.0
        first, last = entry + spacing * random.random(len(stop)), right - (right - left) * random.random(len(stop))
        counts = np.ceil((left - first) / spacing).clip(min=0).astype(int)
        rows = []
        for batch in batches:
            lane = np.arange(len(batch)).repeat(counts[batch] + 1)
            rank, subject = spans(np.zeros_like(batch), counts[batch] + 1), batch[lane]
            time = np.where(rank < counts[subject], first[subject] + spacing * rank, last[subject])
            rows.append(probe(ensemble, data.select(batch), torch.from_numpy(lane), torch.from_numpy(time)))
        table, ends = torch.cat(rows), np.cumsum(counts + 1) - 1
        seen, exposure = np.zeros((len(table), len(self.events)), bool), np.full(len(table), spacing)
        seen[ends], share = happened, np.full(len(ends), 0.5)
        for _ in range(EM_ROUNDS if (right > left).any() else 1):
            # With no exposure at all, an event in a state that no probe saw would have an unbounded hazard.
            exposure[ends] = np.maximum(share * (right - left), spacing / 100)
            for place, target in enumerate(torch.from_numpy(seen).T):
                self._regress(place, table, target, torch.from_numpy(exposure), random)
            share = expected_share(np.nan_to_num(self._predict(table[ends])[0][:, 0].sum(1)) * (right - left))


def measured_until(data: TrainingData) -> float | None:
    """The age at which measurements all but cease, if follow-up goes on well past it."""
    cohort = data.cohort.take(data.sample)
    ages = data.layout.age(cohort, cohort.ends, cohort.time, cohort.owner)[~cohort.is_treatment]
    last, lengths = float(np.quantile(ages, 0.995)), data.layout.age(cohort, cohort.ends, cohort.ends)
    return last if (lengths - last - 1).clip(min=0).sum() > lengths.sum() / 10 else None


def risks_of(committee: Committee) -> Risks | None:
    return next((one for one in committee.everyone if isinstance(one, Risks)), None)


def probe(ensemble: Ensemble, control: Control, lane: Int[Tensor, " rows"], time: Float[Tensor, " rows"]) -> Features:
    """The features just before these times, which rise within each lane. Each record is filtered once."""
    time = torch.minimum(time, control.knots[control.last_knot][lane])  # Round-off must not lead into the next lane.
    active, done = torch.arange(len(control)), torch.zeros(len(control), dtype=torch.int64)
    belief = Belief.of(ensemble, ensemble.advance(None, control.cut(active, done, done)[0]), control.static)
    counts, taken = lane.bincount(minlength=len(control)), control.taken(lane, time, before=True)
    first, table = counts.cumsum(0) - counts, features(belief, belief.expect()[0])[:1].repeat(len(lane), 1)
    for rank in range(int(counts.max())):
        kept = (counts[active] > rank).nonzero()[:, 0]
        active, done = active[kept], done[kept]
        rows = first[active] + rank
        belief, done = belief.take(kept).advance(control.cut(active, done, taken[rows] - done)[0]), taken[rows]
        there = belief.advance(control.branch(active, done, time[rows]))
        table[rows] = features(there, there.expect()[0])
    return table
