"""The marginal structural model: a weighted linear regression for each bin of the horizon."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from cdeite.models.batch import Adjustment, Batch
from cdeite.models.binned.batches import BinnedPlan, BinnedRecords, BinnedWindows, pick
from cdeite.models.binned.bins import CARRIED, Bins, averaged, dose_columns, parts
from cdeite.models.binned.layers import Memory, Sequences, with_static
from cdeite.models.binned.member import Binned, PlannedDoses
from cdeite.models.data import Job, Positions, TrainingData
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
        self.terms = 2 * (3 * columns + 1 + 4 * layout.readings + layout.static) + 3 * columns + 2
        self.register_buffer("coefficients", torch.zeros(self.binning.reach, layout.outcomes, self.terms))
        self.register_buffer("log_scales", torch.zeros(self.binning.reach, layout.outcomes))

    def histories(self, bins: Bins, static: Float[Tensor, "records static"]) -> Sequences:
        """The last two rows, and the log of one plus each treatment's total so far."""
        rows = with_static(
            torch.cat([averaged(bins.doses), bins.observed.flatten(-2).clamp(-LIMIT, LIMIT)], -1), static
        )
        return torch.cat([rows, pad(rows, (0, 0, 1, -1)), parts(bins.doses)[0].abs().cumsum(1).log1p()], -1)

    def encode(self, bins: Bins, edges: Int[Tensor, " records"], static: Float[Tensor, "records static"]) -> Memory:
        return (pick(self.histories(bins, static), torch.arange(len(edges), device=edges.device), edges - 1),)

    def design(self, histories: Float[Tensor, "lanes features"], course: BinnedPlan) -> Float[Tensor, "queries terms"]:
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
        self, memory: Memory, observed: Tensor, static: Tensor, course: BinnedPlan, plans: PlannedDoses
    ) -> Float[Tensor, "draws queries outcomes 2"]:
        passed = course.passed.clamp(max=self.binning.reach - 1)
        change = (self.coefficients[passed] * self.design(memory[0], course)[:, None]).sum(-1)
        carried = observed[course.lane, CARRIED, : self.layout.outcomes]
        return torch.stack([carried + change, self.log_scales[passed]], -1)[None]

    def batch(
        self, data: TrainingData, subjects: Positions, random: np.random.Generator, progress: float, whole: bool
    ) -> Batch:
        return self._draw(data, subjects, random)[0]

    def _draw(
        self, data: TrainingData, subjects: Positions, random: np.random.Generator
    ) -> tuple[Batch, BinnedRecords, BinnedWindows]:
        """The batch has targets to weight, but no state and no losses, since the fit is in closed form."""
        records = self.binning.cut(data, subjects, random)
        windows = records.windows(ORIGINS * len(subjects), self.binning.reach, random)
        zeros = records.static.new_zeros
        targets = records.targets(windows.visit, windows.decided, zeros(len(windows.visit), self.layout.outcomes))
        return Batch(subjects, records.control, 1.0, zeros(len(subjects)), targets), records, windows

    def learn(self, data: TrainingData, adjustment: Adjustment, most_updates: int | None = None) -> Job:
        random, (reach, outcomes, terms) = np.random.default_rng(self.seed), self.coefficients.shape
        resampled = data.bootstrap(random)
        # Weighted sums of products of the terms and, last, the change that they predict.
        sums = self.coefficients.new_zeros(reach, outcomes, terms + 1, terms + 1, dtype=torch.float64)
        for first in range(0, len(data.train), RECORDS):
            subjects = data.train[first : first + RECORDS]
            batch, records, (record, origin, _, visit, _, course) = self._draw(data, subjects, random)
            design = self.design(pick(self.histories(records.bins, records.static), record, origin), course)
            is_read = records.values[visit, :outcomes].isfinite()
            weight = design.new_zeros(is_read.shape).masked_scatter(is_read, adjustment.weights(batch))
            weight *= resampled[subjects][record[course.lane], None]
            change = records.values[visit] - records.bins.observed[record, origin, CARRIED][course.lane]
            for passed, outcome in np.ndindex(reach, outcomes):
                own = (course.passed == passed) & is_read[:, outcome]
                rows = torch.cat([design[own], change[own, outcome, None].clamp(-LIMIT, LIMIT)], 1).double()
                sums[passed, outcome] += rows.T @ (rows * weight[own, outcome, None])
            yield first / len(data.train)
        for passed in range(1, reach):  # A bin that no reading reached answers as the one before it.
            sums[passed] = torch.where(sums[passed, :, -2:-1, -2:-1] > 0, sums[passed], sums[passed - 1])
        gram, cross = sums[..., :-1, :-1], sums[..., :-1, -1]
        best = torch.linalg.solve(gram + RIDGE * torch.eye(terms).to(gram), cross)
        self.coefficients.copy_(best)
        unexplained = (sums[..., -1, -1] - (best * cross).sum(-1)).clamp(min=0)
        self.log_scales.copy_(((unexplained + 1e-6) / gram[..., -1, -1].clamp(min=1e-6)).log() / 2)
