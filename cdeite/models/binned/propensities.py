"""Each bin's treatment as a class, models of its chance, and stabilised weights."""

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import pad

from cdeite.models.binned.batches import Batch, Grid, Windows
from cdeite.models.binned.bins import dose_columns, parts
from cdeite.models.binned.layers import Backbone, with_static
from cdeite.models.data import Positions, TrainingData
from cdeite.training.jobs import Job
from cdeite.training.loop import train
from irregular_data.layout import Layout
from solvers.schedule import Kind

SIZES = 3  # An amount is small, middling or large.
CLIPPED = 0.01  # The share of weights at each end.
UPDATES, SURVEYED = 200, 4000

Labels = Int[Tensor, "records bins treatments"]
Chances = Float[Tensor, "*rows treatments classes"]  # In logs.
Summary = Callable[[int], tuple[Backbone, int]]  # From a number of inputs to a sequence model and its outputs.


class Orders(nn.Module):
    """Class 0 is no new order. The others are a stop, an amount by its tercile, or a choice's new category."""

    bounds: Tensor
    occurs: Tensor

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.columns: dict[int, list[int]] = {}
        for slot in layout.slots:
            if slot.kind != Kind.READING:
                column = slot.column - 1 + (layout.channels if slot.kind == Kind.INPUT else 0)
                self.columns.setdefault(slot.variable, []).append(column)
        self.kinds = [layout.scaling.variables[variable].kind for variable in self.columns]
        classes = 1 + max([SIZES + 1, *map(len, self.columns.values())])
        self.register_buffer("bounds", torch.zeros(len(self.kinds), SIZES))
        self.register_buffer("occurs", torch.ones(len(self.kinds), classes, dtype=torch.bool))

    def prepare(self, batch: Batch) -> None:
        for index, (ordered, size) in enumerate(self._orders(batch)):
            if len(given := size[ordered & batch.is_real[:, 1:] & (size > 0)].float()):
                self.bounds[index, 1:] = given.quantile(torch.arange(1, SIZES).to(given) / SIZES, interpolation="lower")
        labels = self(batch)[batch.is_real[:, 1:]]
        self.occurs.zero_().scatter_(1, labels.T, True)
        self.occurs[:, 0] = True

    def forward(self, batch: Batch) -> Labels:
        """For the bin that begins at each edge but the last."""
        labels = batch.edges.new_zeros(len(batch.edges), batch.rows - 1, len(self.kinds))
        for index, (ordered, size) in enumerate(self._orders(batch)):
            is_choice = self.kinds[index] == "choice"
            labels[..., index] = ordered * (1 + (size if is_choice else (size[..., None] > self.bounds[index]).sum(-1)))
        return labels

    def chances(self, scores: Float[Tensor, "*rows scores"]) -> Chances:
        return scores.unflatten(-1, self.occurs.shape).masked_fill(~self.occurs, -20.0).log_softmax(-1)

    def log_chance(self, scores: Float[Tensor, "*rows scores"], labels: Labels) -> Float[Tensor, "*rows"]:
        """Of what was really ordered, no treatment included."""
        return self.chances(scores).gather(-1, labels[..., None]).sum((-1, -2))

    def _orders(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        amount, _, level, _ = parts(batch.bins.doses)
        changed = (level[:, 1:] != level[:, :-1]) | ((amount[:, 1:] - level[:, :-1]).abs() > 1e-4)
        sizes = {"bolus": lambda own: amount[:, 1:, own[0]], "rate": lambda own: level[:, 1:, own[0]]}
        sizes["choice"] = lambda own: level[:, 1:, own].argmax(-1)
        pairs = zip(self.kinds, self.columns.values(), strict=True)
        return [(changed[..., own].any(-1), sizes[kind](own)) for kind, own in pairs]


class Weights(nn.Module):
    """Products of P(order | past treatments) / P(order | whole history), clipped and scaled for each horizon."""

    def __init__(self, layout: Layout, grid: Grid, summary: Summary) -> None:
        super().__init__()
        self.grid, self.orders, doses = grid, Orders(layout), 3 * dose_columns(layout) + 1
        made = [summary(inputs) for inputs in (doses, doses + 4 * layout.readings + layout.static)]
        self.summaries = nn.ModuleList(backbone for backbone, _ in made)
        self.heads = nn.ModuleList(nn.Linear(size, self.orders.occurs.numel()) for _, size in made)

    def log_chances(self, batch: Batch) -> Float[Tensor, "2 records bins"]:
        """The numerator and the denominator, for the bin that begins at each edge. They are 0 past the end."""
        doses, sights = batch.bins
        if not self.grid.regular:  # An order answers the readings in its own bin, so it is put at the next edge.
            sights = sights.roll(-1, 1)
        labels = self.orders(batch)
        inputs = doses, with_static(torch.cat([doses, sights.asinh().flatten(-2)], -1), batch.static)
        models = zip(self.summaries, self.heads, inputs, strict=True)
        chances = [self.orders.log_chance(head(summary(rows)[0][:, :-1]), labels) for summary, head, rows in models]
        return pad(torch.stack(chances) * batch.is_real[:, 1:], (0, 1))

    def raw(self, batch: Batch, windows: Windows) -> Float[Tensor, " queries"]:
        """In logs. Between edges, a visit's own bin is left out, since its order may answer that visit."""
        numerator, denominator = self.log_chances(batch)
        total, (_, lane, passed, _) = pad((numerator - denominator).cumsum(1), (1, 0)), windows.course
        record, origin = windows.record[lane], windows.origin[lane]
        return total[record, origin + passed + self.grid.regular] - total[record, origin]

    @torch.no_grad()
    def forward(self, batch: Batch, windows: Windows) -> Float[Tensor, " queries"]:
        low, high, mean = self.limits[windows.course.passed].T
        return (self.raw(batch, windows).clamp(low, high) - mean).exp()

    def learn(self, data: TrainingData) -> Job:
        random, sample = np.random.default_rng(data.seed), self.grid.batch(data, data.sample)
        held_out = self.grid.batch(data, data.validation)
        self.orders.prepare(sample)

        def objective(subjects: Positions, progress: float) -> Tensor:
            return -self.log_chances(self.grid.batch(data, subjects, random)).sum(0).mean()

        def validate() -> np.ndarray:
            return -self.log_chances(held_out).sum((0, 2)).cpu().numpy()

        yield from train(self, objective, validate, data, random, most_updates=UPDATES)
        with torch.no_grad():
            windows = sample.windows(SURVEYED, self.grid.reach, random)
            logs, self.limits = self.raw(sample, windows), sample.weight.new_zeros(self.grid.reach, 3)
            for passed in windows.course.passed.unique():
                own = logs[windows.course.passed == passed]
                low, high = own.quantile(own.new_tensor([CLIPPED, 1 - CLIPPED]))
                self.limits[passed] = torch.stack([low, high, own.clamp(low, high).logsumexp(0) - np.log(len(own))])
