"""One batch of training, as the heads see it. Times are the model's, from each record's start."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from cdeite.likelihoods.gaussian import log_spreads, reading_loss
from cdeite.models.data import Positions, TrainingData
from irregular_data.errors import DataError
from solvers.control import Control


@dataclass(frozen=True, eq=False)
class Targets:
    """The outcomes that a head may weight, each with the decision time from which it counts as forecast."""

    source: Int[Tensor, " targets"]  # The step of the batch's control that reads it.
    origin: Float[Tensor, " targets"]
    outcome: Int[Tensor, " targets"]
    value: Float[Tensor, " targets"]
    loss: Float[Tensor, " targets"]  # Its part of its subject's loss.


@dataclass(frozen=True, eq=False)
class Windows(Targets):
    """A decoder's targets: the outcomes within one horizon of random decision times, under the treatments given.

    Args:
        source: The step of the batch's control that reads each target.
        origin: Each target's decision time.
        outcome, value: Which outcome each target is, and its value in standard units, or its limit if it is censored.
        loss: Each target's part of its subject's loss.
        window: The window that each target lies in.
        record: The record that each window lies in, as a position in the batch.
        expected: The mean and log scale that the decoder gave each target.
        control: The windows' treatments, from their decision times on.
        initial, states: The decoder's state as each window starts, and after each of its steps.

    Example:
        >>> class Unbiased(cdeite.heads.Head):
        ...     def loss(self, module, batch):
        ...         return (batch.windows.expected[:, 0] - batch.windows.value).mean().square()
    """

    window: Int[Tensor, " targets"]
    record: Int[Tensor, " windows"]
    expected: Float[Tensor, "targets 2"]
    control: Control
    initial: Float[Tensor, "windows hidden"]
    states: Float[Tensor, "steps hidden"]


@dataclass(frozen=True, eq=False)
class Batch:
    """Some training records, and what a sequence model made of them.

    Args:
        subjects: Their positions in the training cohort.
        control: The records.
        progress: The share of training done.
        losses: Each subject's loss, before any weights.
        targets: The outcomes that heads may weight. Under g-computation these are the next measurements.
        kept: The states that `knots` gives, if the model keeps them.
        windows: The same as `targets` if the model has a continuous-time decoder, and otherwise None.
        divergence: For a model with noise, that of its paths from their prior, per target.
        penalties: What training adds to each subject's loss, and validation does not.

    Example:
        >>> class SmallStates(cdeite.heads.Head):
        ...     def loss(self, module, batch):
        ...         return batch.states.square().mean()
    """

    subjects: Positions
    control: Control
    progress: float
    losses: Float[Tensor, " batch"]
    targets: Targets
    kept: Float[Tensor, "batch+steps hidden"] | None = None
    windows: Windows | None = None
    divergence: Float[Tensor, ""] | float = 0.0
    penalties: Float[Tensor, " batch"] | float = 0.0

    @classmethod
    def of_readings(
        cls,
        data: TrainingData,
        subjects: Positions,
        control: Control,
        expected: Float[Tensor, "readings 2"],
        random: np.random.Generator,
        progress: float,
        whole: bool,
    ) -> "Batch":
        """From what a model expected of each reading just before it. Unless `whole`, there are no targets."""
        readings = control.readings
        spreads = log_spreads(data.layout, readings.channel, data.cohort.censored_shares)
        each = reading_loss(expected, readings.value, spreads, readings.censored) / data.mean_readings
        chosen = (readings.channel < data.layout.outcomes).nonzero()[:, 0] if whole else readings.step[:0]
        origin = rollout_origins(control.clock[readings.step[chosen]], data.horizon, random)
        targets = Targets(
            readings.step[chosen], origin, readings.channel[chosen].long(), readings.value[chosen], each[chosen]
        )
        return cls(subjects, control, progress, totals(each, control.lane[readings.step], len(subjects)), targets)

    @property
    def knots(self) -> Float[Tensor, "batch+steps hidden"]:
        """The state at each of `control.knots`: the records' starts, then the steps' ends."""
        if self.kept is None:
            raise DataError(
                "A head reads the state at each step, which this model's `batch` does not keep. Leave it out."
            )
        return self.kept

    @property
    def initial(self) -> Float[Tensor, "batch hidden"]:
        return self.knots[: len(self.control)]

    @property
    def states(self) -> Float[Tensor, "steps hidden"]:
        return self.knots[len(self.control) :]

    def with_targets(self, targets: Targets) -> "Batch":
        """With a decoder's targets in place of the next measurements, and their losses added."""
        losses = self.losses.index_add(0, self.control.lane[targets.source], targets.loss)
        return replace(self, losses=losses, targets=targets)

    @cached_property
    def spans(self) -> tuple[Int[Tensor, " targets"], Float[Tensor, " targets"], Float[Tensor, " targets"]]:
        """On the CPU, each target's position in the training cohort, its decision time and its own time."""
        subject = torch.from_numpy(self.subjects)[self.control.lane[self.targets.source].cpu()]
        return subject, self.targets.origin.cpu(), self.control.clock[self.targets.source].cpu()


class Adjustment(nn.Module):
    """What the heads do to one model's training. This base does nothing."""

    pace = float("inf")  # The greatest share of the learning rate that they can bear.
    reads_batch = False  # If not, a model may leave the batch's `knots` and `targets` empty.

    def weights(self, batch: Batch) -> Float[Tensor, " targets"]:
        return torch.ones_like(batch.targets.value)

    def loss(self, batch: Batch) -> Float[Tensor, ""] | float:
        return 0.0

    def weighted(self, batch: Batch) -> Float[Tensor, " batch"]:
        """Each subject's loss, with its targets weighted."""
        if not self.reads_batch:
            return batch.losses
        lane = batch.control.lane[batch.targets.source]
        return batch.losses.index_add(0, lane, (self.weights(batch) - 1) * batch.targets.loss)


def totals(losses: Float[Tensor, " rows"], lane: Int[Tensor, " rows"], lanes: int) -> Float[Tensor, " lanes"]:
    return losses.new_zeros(lanes).index_add(0, lane, losses)


def rollout_origins(time: Float[Tensor, " targets"], horizon: float, random: np.random.Generator) -> Tensor:
    """Decision times for next measurements. A rollout may reach one from any time up to a horizon before it."""
    return (time - horizon * time.new_tensor(random.random(len(time)))).clamp(min=0)
