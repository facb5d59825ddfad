"""The core of the neural baselines: a backbone over bins, trained to predict each next reading."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from cdeite.models.binned.batches import Batch
from cdeite.models.binned.bins import CARRIED, FRESH, Bins, dose_columns, parts
from cdeite.models.binned.layers import Backbone, Readout, Recurrent, Sequences, with_static
from cdeite.models.binned.member import Binned, Gaussians
from cdeite.models.binned.propensities import Weights
from cdeite.models.data import Positions, TrainingData
from cdeite.models.forecast import LOG_SCALES, State, log_spreads, surprise_loss
from cdeite.training.jobs import Job
from cdeite.training.loop import train
from irregular_data.layout import Layout

ORIGINS = 4  # Decisions that a decoder is trained from, for each record of a batch.
USUAL_ROWS = 100  # Records with more than this get fewer epochs by default.
WIDTH = 64  # Of a readout.


class Neural(Binned):
    """Sights may be cut down to the outcomes, which come first, for a part that sees no covariates."""

    epochs: ClassVar[float] = 14
    rate: ClassVar[float] = 0.015
    stride: Tensor

    def __init__(self, layout: Layout, seed: int, *, hidden: int, **shape: Any) -> None:
        super().__init__(layout, seed, hidden=hidden, **shape)
        self.hidden, self.encoder = hidden, self.backbone(hidden)
        self.head = self.readout(layout.readings)
        self.register_buffer("stride", torch.ones(layout.readings))  # The usual change between two readings.
        # However many covariates there are, together they count for no more than the outcomes.
        share = min(1, layout.outcomes / max(layout.readings - layout.outcomes, 1))
        self.shares = [1.0 if index < layout.outcomes else share for index in range(layout.readings)]

    def size(self, readings: int) -> int:
        """How many inputs a bin gives, with so many variables in sight."""
        return 2 * dose_columns(self.layout) + 1 + 4 * readings + self.layout.static

    def backbone(self, hidden: int) -> Backbone:
        return Recurrent(self.size(self.layout.readings), hidden)

    def readout(self, readings: int) -> Readout:
        return Readout(self.hidden + self.size(readings) - self.layout.static, WIDTH, 2 * readings)

    def features(self, bins: Bins) -> Float[Tensor, "*rows features"]:
        # No level: a drug acts through what has been given, and a network would credit a new level with that at once.
        amount, aged, _, length = parts(bins.doses)
        carried, change, *marks = bins.sights.unbind(-2)
        change = (change / self.stride[: change.shape[-1]]).asinh()
        return torch.cat([amount, aged, length, carried.clamp(-10, 10), change, *marks], -1)

    def inputs(self, bins: Bins, static: Float[Tensor, "lanes static"]) -> Sequences:
        return with_static(self.features(bins), static)

    def encode(self, bins: Bins, edges: Int[Tensor, " records"], static: Float[Tensor, "records static"]) -> State:
        return self.encoder.remember(self.inputs(bins, static), edges)

    def expect(self, head: Readout, state: Float[Tensor, "*rows hidden"], since: Bins) -> Gaussians:
        """Each reading, from the state at an edge and the part of a bin since, as a change from its last value."""
        change, log_scale = head(torch.cat([state, self.features(since)], -1)).chunk(2, -1)
        unit = torch.where(since.sights[..., FRESH, :] > 0, self.stride[: change.shape[-1]], 1.0)
        log_scale = log_scale + (log_scale.clamp(*LOG_SCALES) - log_scale).detach()
        return torch.stack([since.sights[..., CARRIED, :] + unit * change, log_scale + unit.log()], -1)

    def surprises(self, expected: Gaussians, values: Float[Tensor, "rows readings"]) -> Float[Tensor, "rows readings"]:
        """Each reading's loss, and 0 where there is none. In strides, so that no bound on the noise is met."""
        stride, (mean, log_scale) = self.stride[: expected.shape[1]], expected.unbind(-1)
        values, spreads = (
            values[:, : len(stride)],
            log_spreads(self.layout, torch.arange(len(stride)).to(stride.device)),
        )
        scaled = torch.stack([mean / stride, log_scale - stride.log()], -1)
        losses = surprise_loss(scaled, values.nan_to_num() / stride, None if spreads is None else spreads * stride)
        return losses * values.isfinite()

    def states(self, batch: Batch) -> Sequences:
        return self.encoder(self.inputs(batch.bins, batch.static))[0]

    def next_surprises(self, batch: Batch, states: Sequences) -> Float[Tensor, "visits readings"]:
        return self.surprises(
            self.expect(self.head, pick(states, batch.record, batch.edge), batch.before), batch.values
        )

    def next_loss(self, batch: Batch, states: Sequences) -> Float[Tensor, ""]:
        each = self.next_surprises(batch, states) @ states.new_tensor(self.shares)
        return average(each, batch.weight[batch.record], batch.values[:, : self.layout.outcomes])

    def loss(self, batch: Batch, random: np.random.Generator, progress: float, weights: Weights | None) -> Tensor:
        return self.next_loss(batch, self.states(batch))

    def held_out_losses(self, batch: Batch, until: float = np.inf) -> Float[np.ndarray, " records"]:
        """On each next outcome. Error further ahead, under the doses really given, would reward confounding."""
        each = self.next_surprises(batch, self.states(batch))[:, : self.layout.outcomes].sum(1).cpu().numpy()
        return np.bincount(batch.record.cpu().numpy(), each * (batch.time <= until), len(batch.edges)).astype(float)

    def prepare(self, sample: Batch) -> None:
        """Set what is counted from the cohort, and not trained."""
        known = sample.before.sights
        for index, change in enumerate((sample.values - known[:, CARRIED]).abs().T):
            if len(change := change[(change > 0) & (known[:, FRESH, index] > 0)]):
                self.stride[index] = change.clamp(max=change.quantile(0.99)).square().mean().sqrt()

    def learn(self, data: TrainingData, weights: Weights | None, most_updates: int | None = None) -> Job:
        random = np.random.default_rng(self.seed)
        resampled, held_out = data.bootstrap(random), self.grid.batch(data, data.validation)
        self.prepare(sample := self.grid.batch(data, data.sample))
        epochs = self.epochs * min(1, USUAL_ROWS / sample.edges.float().mean().item()) ** 0.5

        def objective(subjects: Positions, progress: float) -> Tensor:
            batch = replace(self.grid.batch(data, subjects, random), weight=resampled[subjects])
            return self.loss(batch, random, progress, weights)

        pace: dict[str, Any] = {"rate": self.rate, "usual_epochs": epochs, "most_updates": most_updates}
        yield from train(self, objective, lambda: self.held_out_losses(held_out), data, random, **pace)


class Handover(nn.Linear):
    """From an encoder's output to a decoder's first memory, which begins with that same output."""

    def __init__(self, hidden: int) -> None:
        super().__init__(hidden, hidden)

    def forward(self, state: Float[Tensor, "lanes hidden"]) -> State:  # type: ignore[override]
        return state, state + super().forward(state)


def pick(states: Sequences, lane: Int[Tensor, " rows"], position: Int[Tensor, " rows"]) -> Float[Tensor, "rows any"]:
    """states[lane, position], with a gradient that is quicker to add up."""
    return states.flatten(0, 1).index_select(0, lane * states.shape[1] + position)


def average(losses: Float[Tensor, " rows"], weight: Float[Tensor, " rows"], values: Tensor) -> Float[Tensor, ""]:
    """A weighted total, for each of the values that were read."""
    return losses @ weight / values.isfinite().sum().clamp(min=1)
