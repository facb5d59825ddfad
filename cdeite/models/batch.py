"""One batch as the heads see it: whole records through the encoder, and windows of them through the decoder."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from cdeite.models.data import Positions, TrainingData
from cdeite.models.filter import Network
from solvers.control import Control, Sparse

ORIGINS = 8  # The fewest windows that a batch draws for each of its records, on average.


@dataclass(frozen=True, eq=False)
class Windows:
    """Stretches of one horizon from random decision times, under the treatments really given.

    Their targets are the outcomes measured in them. Times are the model's, from each record's start.
    """

    lane: Int[Tensor, " windows"]  # The record, as a position in the batch.
    control: Control  # It starts at the decision times, and has no readings.
    initial: Float[Tensor, "windows hidden"]
    states: Float[Tensor, "steps hidden"]
    window: Int[Tensor, " targets"]
    step: Int[Tensor, " targets"]  # The step of `control` that ends at each target.
    source: Int[Tensor, " targets"]  # The same step in the batch's control.
    outcome: Int[Tensor, " targets"]
    value: Float[Tensor, " targets"]
    expected: Float[Tensor, "targets 2"]  # Mean and log scale.
    divergence: Float[Tensor, " windows"] | None  # Of an SDE decoder's paths from its prior.


@dataclass(frozen=True, eq=False)
class Batch:
    subjects: Positions  # In the training cohort.
    control: Control
    initial: Float[Tensor, "batch hidden"]
    states: Float[Tensor, "steps hidden"] | None  # After each step. Kept only if a head may want them.
    expected: Float[Tensor, "readings 2"]
    windows: Windows | None  # None under g-computation.
    progress: float  # The share of training done.

    @property
    def knots(self) -> Float[Tensor, "batch+steps hidden"]:
        """The state at each of `control.knots`: the records' starts, then the steps' ends."""
        assert self.states is not None
        return torch.cat([self.initial, self.states])

    @cached_property
    def spans(self) -> tuple[Int[Tensor, " targets"], Float[Tensor, " targets"], Float[Tensor, " targets"]]:
        """On the CPU, each target's position in the training cohort, its decision time and its own time."""
        assert self.windows is not None
        window, control = self.windows.window, self.windows.control
        subject = torch.from_numpy(self.subjects)[self.windows.lane[window].cpu()]
        return subject, control.start[window].cpu(), control.clock[self.windows.step].cpu()


def run_batch(
    network: Network,
    data: TrainingData,
    subjects: Positions,
    random: np.random.Generator,
    progress: float,
    keep_states: bool,
) -> Batch:
    records = replace(data.select(subjects), subjects=subjects)  # Positions key the noise, so that ids do not.
    control, seed = records.to(network.device), int(random.integers(1 << 62))
    initial = network.start(control.static)
    options = {"jump": network.jump, "keep_states": keep_states or network.decoder is not None}
    solution = network.run(network.field, initial, control, seed, **options)
    batch = Batch(subjects, control, initial, solution.states, solution.expected, None, progress)
    if network.decoder is None:
        return batch
    return replace(batch, windows=_windows(network, data, batch, records, *_origins(records, data, random), seed))


def _origins(
    records: Control, data: TrainingData, random: np.random.Generator
) -> tuple[Int[Tensor, " windows"], Float[Tensor, " windows"]]:
    """Half of the decisions fall on a knot, as one made at a visit does, and the rest anywhere.

    They are drawn from the whole batch. A quota for each record would favour those that are about to end.
    """
    if not records.steps:
        return torch.arange(len(records)), records.start
    elapsed = records.durations.cumsum(0)
    half = int(len(records) * np.clip(elapsed[-1].item() / len(records) / data.horizon, ORIGINS, 4 * ORIGINS) / 2)
    at_knot, anywhere = (torch.from_numpy((np.arange(half) + random.random(half)) / half) for _ in range(2))
    knot, step = (at_knot * records.steps).long(), torch.searchsorted(elapsed, anywhere * elapsed[-1])
    inside = records.clock[step] - records.durations[step] * torch.from_numpy(random.random(half))
    return records.lane[torch.cat([knot, step])], torch.cat([records.clock[knot], inside])


def _windows(
    network: Network, data: TrainingData, batch: Batch, records: Control, lane: Tensor, origin: Tensor, seed: int
) -> Windows:
    assert network.decoder is not None
    # The history has the measurements at the decision time, and the window has its doses.
    taken = records.taken(lane, origin, before=True)
    is_visit = (records.durations > 0) | (records.readings.offsets.diff() > 0)
    visit_time = pad(torch.where(is_visit, records.clock, torch.nan), (0, 1))
    taken += (taken < records.lengths[lane]) & (visit_time[records.offsets[lane] + taken] == origin)
    knots = batch.knots.index_select(0, records.knot(lane, taken).to(network.device))
    initial = network.run(network.field, knots, records.branch(lane, taken, origin), seed).final

    stretch, sources = records.cut(lane, taken, records.taken(lane, origin + data.horizon * (1 + 1e-9)) - taken)
    late = replace(stretch, start=origin)  # Its first step is what the lead-in left over.
    share = torch.where(stretch.durations > 0, late.durations / stretch.durations, 1.0).float()
    moves = replace(stretch.moves, value=stretch.moves.value * share[stretch.moves.step])
    control = replace(late, moves=moves, readings=Sparse.empty(late.steps, share), subjects=np.arange(len(lane)))
    readings = stretch.readings
    is_target = (readings.channel < data.layout.outcomes) & (
        stretch.clock[readings.step] > origin[stretch.lane[readings.step]]
    )
    targets = (readings.step, sources[readings.step], readings.channel.long(), readings.value)
    step, source, outcome, value = (part[is_target].to(network.device) for part in targets)

    control, decoder = control.to(network.device), network.decoder
    prior = None
    if decoder.field.diffusion:
        decoder.fix_noise()
        prior = decoder.prior
    solution = network.run(decoder.field, initial, control, seed + 1, keep_states=True, prior=prior)
    states, window = solution.states, control.lane[step]
    assert states is not None
    expected = decoder.expect(states.index_select(0, step), control.static[window])
    expected = expected.take_along_dim(outcome[:, None, None], 1)[:, 0]
    lane = lane.to(network.device)
    return Windows(lane, control, initial, states, window, step, source, outcome, value, expected, solution.kl)
