"""The marginal structural model: a weighted linear regression for each bin of the horizon."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from cdeite.models.binned.batches import Course
from cdeite.models.binned.bins import CARRIED, Bins, dose_columns, parts
from cdeite.models.binned.layers import Lags, Sequences, with_static
from cdeite.models.binned.member import Binned, PlannedDoses
from cdeite.models.binned.neural import pick
from cdeite.models.binned.propensities import Weights
from cdeite.models.data import TrainingData
from cdeite.models.forecast import State
from cdeite.training.jobs import Job
from irregular_data.layout import Layout

ORIGINS, RECORDS = 16, 128  # Decisions for each record, and records at a time.
RIDGE = 1.0  # One target's worth, which settles only what the data leave open.
LIMIT = 10.0  # In standard units. Least squares has no other guard against artefacts.


class Marginal(Binned):
    coefficients: Tensor
    log_scales: Tensor

    def __init__(self, layout: Layout, seed: int, **shape: Any) -> None:
        super().__init__(layout, seed, **shape)
        columns = dose_columns(layout)
        self.lags = Lags(columns)
        self.terms = 2 * (3 * columns + 1 + 4 * layout.readings + layout.static) + 3 * columns + 2
        self.register_buffer("coefficients", torch.zeros(self.grid.reach, layout.outcomes, self.terms))
        self.register_buffer("log_scales", torch.zeros(self.grid.reach, layout.outcomes))

    def weights(self) -> Weights:
        return Weights(self.layout, self.grid, lambda inputs: (self.lags, 2 * inputs + self.lags.totals))

    def histories(self, bins: Bins, static: Float[Tensor, "records static"]) -> Sequences:
        return self.lags(
            with_static(torch.cat([bins.doses, bins.sights.flatten(-2).clamp(-LIMIT, LIMIT)], -1), static)
        )[0]

    def encode(self, bins: Bins, edges: Int[Tensor, " records"], static: Float[Tensor, "records static"]) -> State:
        return (pick(self.histories(bins, static), torch.arange(len(edges), device=edges.device), edges - 1),)

    def design(self, histories: Float[Tensor, "lanes features"], course: Course) -> Float[Tensor, "queries terms"]:
        """The history, each treatment's total in the plan, that total weighted by age, the time, and a constant."""
        doses, lane, passed, rest = course
        (amount, aged, _, _), (last, last_aged, _, length) = parts(doses), parts(rest)
        totals = pad(amount.cumsum(1), (0, 0, 1, 0))
        total, older = (
            pick(totals, lane, passed),
            pick(pad((aged + totals[:, :-1]).cumsum(1), (0, 0, 1, 0)), lane, passed),
        )
        by_age = (older + total * length + last_aged) / (passed[:, None] + 1)
        return torch.cat([histories[lane], total + last, by_age, length, torch.ones_like(length)], 1)

    def project(
        self, memory: State, sights: Tensor, static: Tensor, course: Course, plans: PlannedDoses
    ) -> Float[Tensor, "draws queries outcomes 2"]:
        passed = course.passed.clamp(max=self.grid.reach - 1)
        change = (self.coefficients[passed] * self.design(memory[0], course)[:, None]).sum(-1)
        carried = sights[course.lane, CARRIED, : self.layout.outcomes]
        return torch.stack([carried + change, self.log_scales[passed]], -1)[None]

    def learn(self, data: TrainingData, weights: Weights | None) -> Job:
        assert weights is not None
        random, (reach, outcomes, terms) = np.random.default_rng(self.seed), self.coefficients.shape
        resampled = data.bootstrap(random)
        # Weighted sums of products of the terms and, last, the change that they predict.
        sums = self.coefficients.new_zeros(reach, outcomes, terms + 1, terms + 1, dtype=torch.float64)
        for first in range(0, len(data.train), RECORDS):
            subjects = data.train[first : first + RECORDS]
            batch = self.grid.batch(data, subjects, random)
            record, origin, _, visit, course = windows = batch.windows(ORIGINS * len(subjects), reach, random)
            design = self.design(pick(self.histories(batch.bins, batch.static), record, origin), course)
            weight = weights(batch, windows) * resampled[subjects][record[course.lane]]
            change = batch.values[visit] - batch.bins.sights[record, origin, CARRIED][course.lane]
            for passed, outcome in np.ndindex(reach, outcomes):
                own = (course.passed == passed) & change[:, outcome].isfinite()
                rows = torch.cat([design[own], change[own, outcome, None].clamp(-LIMIT, LIMIT)], 1).double()
                sums[passed, outcome] += rows.T @ (rows * weight[own, None])
            yield first / len(data.train)
        for passed in range(1, reach):  # A bin that no reading reached answers as the one before it.
            sums[passed] = torch.where(sums[passed, :, -2:-1, -2:-1] > 0, sums[passed], sums[passed - 1])
        gram, cross = sums[..., :-1, :-1], sums[..., :-1, -1]
        best = torch.linalg.solve(gram + RIDGE * torch.eye(terms).to(gram), cross)
        self.coefficients.copy_(best)
        unexplained = (sums[..., -1, -1] - (best * cross).sum(-1)).clamp(min=0)
        self.log_scales.copy_(((unexplained + 1e-6) / gram[..., -1, -1].clamp(min=1e-6)).log() / 2)
