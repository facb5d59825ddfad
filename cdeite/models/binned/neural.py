"""The core of the neural baselines: a backbone over bins, trained to predict each next reading."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from cdeite.likelihoods.gaussian import LOG_SCALES, log_spreads, reading_loss
from cdeite.models.base import Emission
from cdeite.models.batch import Batch, Targets, rollout_origins, totals
from cdeite.models.binned.batches import BinnedRecords, BinnedWindows, pick
from cdeite.models.binned.bins import CARRIED, FRESH, Bins, averaged, dose_columns, parts
from cdeite.models.binned.layers import Backbone, Memory, Readout, Recurrent, Sequences, Totalled, with_static
from cdeite.models.binned.member import Binned
from cdeite.models.data import Positions, TrainingData
from irregular_data.layout import Layout

ORIGINS = 4  # Decisions that a decoder is trained from, for each record of a batch.
USUAL_ROWS = 100  # Records with more than this get fewer epochs by default.
WIDTH = 64  # Of a readout.


class Neural(Binned):
    """What is observed may be cut down to the outcomes, which come first, for a part that sees no covariates."""

    epochs, pace = 14, 0.75
    usual_change: Tensor

    def __init__(self, layout: Layout, seed: int, *, hidden: int, **shape: Any) -> None:
        super().__init__(layout, seed, hidden=hidden, **shape)
        self.totals = dose_columns(layout) if shape.get("totals") else 0  # How many running totals it reads.
        self.encoder, self.head = self.totalled(hidden), self.readout(layout.readings)
        self.register_buffer("usual_change", torch.ones(layout.readings))  # The usual change between two readings.
        # However many covariates there are, together they count for no more than the outcomes.
        share = min(1, layout.outcomes / max(layout.readings - layout.outcomes, 1))
        self.shares = [1.0 if index < layout.outcomes else share for index in range(layout.readings)]

    def size(self, readings: int) -> int:
        """How many inputs a bin gives, with so many variables in sight."""
        return 2 * dose_columns(self.layout) + 1 + 4 * readings + self.layout.static + self.totals

    def backbone(self, hidden: int) -> Backbone:
        return Recurrent(self.size(self.layout.readings), hidden)

    def totalled(self, hidden: int) -> Backbone:
        return Totalled(self.backbone(hidden), self.totals) if self.totals else self.backbone(hidden)

    def readout(self, readings: int) -> Readout:
        return Readout(self.hidden + self.size(readings) - self.layout.static - self.totals, WIDTH, 2 * readings)

    def features(self, bins: Bins) -> Float[Tensor, "*rows features"]:
        # No level: a drug acts through what has been given, and a network would credit a new level with that at once.
        amount, aged, _, length = parts(averaged(bins.doses))
        carried, change, *marks = bins.observed.unbind(-2)
        change = (change / self.usual_change[: change.shape[-1]]).asinh()
        return torch.cat([amount, aged, length, carried.clamp(-10, 10), change, *marks], -1)

    def inputs(self, bins: Bins, static: Float[Tensor, "lanes static"]) -> Sequences:
        return torch.cat([with_static(self.features(bins), static), bins.doses[..., : self.totals]], -1)

    def encode(self, bins: Bins, edges: Int[Tensor, " records"], static: Float[Tensor, "records static"]) -> Memory:
        return self.encoder.remember(self.inputs(bins, static), edges)

    def expect(self, head: Readout, state: Float[Tensor, "*rows hidden"], since: Bins) -> Emission:
        """Each reading, from the state at an edge and the part of a bin since, as a change from its last value."""
        change, log_scale = head(torch.cat([state, self.features(since)], -1)).chunk(2, -1)
        unit = torch.where(since.observed[..., FRESH, :] > 0, self.usual_change[: change.shape[-1]], 1.0)
        log_scale = log_scale + (log_scale.clamp(*LOG_SCALES) - log_scale).detach()
        return torch.stack([since.observed[..., CARRIED, :] + unit * change, log_scale + unit.log()], -1)

    def reading_losses(
        self, expected: Emission, values: Float[Tensor, "rows readings"]
    ) -> Float[Tensor, "rows readings"]:
        """Each reading's loss, and 0 where there is none. In usual changes, so that no bound on the noise is met."""
        usual_change, (mean, log_scale) = self.usual_change[: expected.shape[1]], expected.unbind(-1)
        values, spreads = (
            values[:, : len(usual_change)],
            log_spreads(self.layout, torch.arange(len(usual_change)).to(usual_change.device)),
        )
        scaled = torch.stack([mean / usual_change, log_scale - usual_change.log()], -1)
        losses = reading_loss(
            scaled, values.nan_to_num() / usual_change, None if spreads is None else spreads * usual_change
        )
        return losses * values.isfinite()

    def states(self, records: BinnedRecords) -> Sequences:
        return self.encoder(self.inputs(records.bins, records.static))[0]

    def next_losses(self, records: BinnedRecords, states: Sequences) -> Float[Tensor, "visits readings"]:
        expected = self.expect(self.head, pick(states, records.record, records.edge), records.before)
        return self.reading_losses(expected, records.values)

    def batch(
        self, data: TrainingData, subjects: Positions, random: np.random.Generator, progress: float, whole: bool
    ) -> Batch:
        records, outcomes = self.augment(self.binning.cut(data, subjects, random), random), self.layout.outcomes
        states, penalties = self.unroll(records, random, progress)
        each = self.next_losses(records, states) * states.new_tensor(self.shares)
        each = each * per_value(len(subjects), records.values[:, :outcomes])
        origin = rollout_origins(records.control.clock[records.step], data.horizon, random)
        targets = records.targets(torch.arange(len(each), device=self.device), origin, each[:, :outcomes])
        losses, knots = totals(each.sum(1), records.record, len(subjects)), records.at_knots(states) if whole else None
        batch = Batch(subjects, records.control, progress, losses, targets, knots, penalties=penalties)
        return batch if (decoded := self.decode(records, states, random)) is None else batch.with_targets(decoded)

    def augment(self, records: BinnedRecords, random: np.random.Generator) -> BinnedRecords:
        return records

    def unroll(
        self, records: BinnedRecords, random: np.random.Generator, progress: float
    ) -> tuple[Sequences, Float[Tensor, " records"] | float]:
        """The state at each edge, and any loss that training adds and validation does not."""
        return self.states(records), 0.0

    def decode(self, records: BinnedRecords, states: Sequences, random: np.random.Generator) -> Targets | None:
        """The targets of its decoder, if it learns one from real outcomes."""
        return None

    def window_targets(self, records: BinnedRecords, windows: BinnedWindows, expected: Emission) -> Targets:
        values = records.values[windows.visit, : self.layout.outcomes]
        losses = self.reading_losses(expected, values) * per_value(len(records.edges), values)
        return records.targets(windows.visit, windows.decided, losses)

    def prepare(self, sample: BinnedRecords) -> None:
        self.epochs *= min(1, USUAL_ROWS / sample.edges.float().mean().item()) ** 0.5
        known = sample.before.observed
        for index, change in enumerate((sample.values - known[:, CARRIED]).abs().T):
            if len(change := change[(change > 0) & (known[:, FRESH, index] > 0)]):
                self.usual_change[index] = change.clamp(max=change.quantile(0.99)).square().mean().sqrt()


class Handover(nn.Linear):
    """From an encoder's output to a decoder's first memory, which begins with that same output."""

    def __init__(self, hidden: int) -> None:
        super().__init__(hidden, hidden)

    def forward(self, state: Float[Tensor, "lanes hidden"]) -> Memory:  # type: ignore[override]
        return state, state + super().forward(state)


def per_value(records: int, values: Tensor) -> Float[Tensor, ""]:
    """The factor by which the mean of the records' total losses becomes a mean over the values that were read."""
    return records / values.isfinite().sum().clamp(min=1)
