"""One batch as the heads see it: whole records through the encoder, and windows of them through the decoder."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cdeite.models.network import Network
from cdeite.training.data import Positions, TrainingData
from solvers.control import Control, Sparse

ORIGINS = 4  # The fewest windows drawn from each record in a batch.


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
    outcome: Int[Tensor, " targets"]
    value: Float[Tensor, " targets"]
    expected: Float[Tensor, "targets 2"]  # Mean and log scale.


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
    def before(self) -> Float[Tensor, "steps hidden"]:
        """The state before each step, which knows nothing of what that step gives."""
        assert self.states is not None
        return torch.cat([self.initial, self.states])[self.control.previous]


def run_batch(
    network: Network,
    data: TrainingData,
    subjects: Positions,
    random: np.random.Generator,
    progress: float,
    keep_states: bool,
) -> Batch:
    records = data.select(subjects)
    control, seed = records.to(network.device), int(random.integers(1 << 62))
    initial, origins = network.start(control.static), None
    if network.decoder:
        ends = records.knots[records.knot(torch.arange(len(records)), records.lengths)]
        count = int(np.clip(ends.mean().item() / data.horizon, ORIGINS, 8 * ORIGINS))
        # Some decisions fall on a knot, as one made at a visit does, and the rest anywhere.
        origins = ends[:, None] * torch.from_numpy(random.random((len(records), count)))
        knots = (records.lengths[:, None] * torch.from_numpy(random.random((len(records), count // 2)))).long()
        origins[:, : count // 2] = records.knots[
            records.knot(torch.arange(len(records))[:, None], knots + (records.lengths[:, None] > 0))
        ]
    options = {"jump": network.jump, "keep_states": keep_states or origins is not None}
    solution = network.run(network.field, initial, control, seed, **options)
    batch = Batch(subjects, control, initial, solution.states, solution.expected, None, progress)
    return batch if origins is None else replace(batch, windows=_windows(network, data, batch, records, origins, seed))


def _windows(
    network: Network, data: TrainingData, batch: Batch, records: Control, origins: Tensor, seed: int
) -> Windows:
    assert network.decoder is not None
    assert batch.states is not None
    lane, origin = torch.arange(len(records)).repeat_interleave(origins.shape[1]), origins.flatten()
    # The history has the measurements at the decision time, and the window has its doses.
    taken = records.taken(lane, origin, before=True)
    is_visit = torch.cat([(records.durations > 0) | (records.readings.offsets.diff() > 0), torch.tensor([False])])
    following = (records.offsets[lane] + taken).clamp(max=records.steps - 1)
    taken += (taken < records.lengths[lane]) & is_visit[following] & (records.clock[following] == origin)
    lead_in = records.branch(lane, taken, origin)
    knots = torch.cat([batch.initial, batch.states])[records.knot(lane, taken)]
    initial = network.run(network.field, knots, lead_in, seed).final

    stretch, _ = records.cut(lane, taken, records.taken(lane, origin + data.horizon * (1 + 1e-9)) - taken)
    late = replace(stretch, start=origin)  # Its first step is what the lead-in left over.
    share = torch.where(stretch.durations > 0, late.durations / stretch.durations, 1.0).float()
    moves = replace(stretch.moves, value=stretch.moves.value * share[stretch.moves.step])
    control = replace(late, moves=moves, readings=Sparse.empty(late.steps, share), subjects=np.arange(len(lane)))
    readings = stretch.readings
    is_target = (readings.channel < data.layout.outcomes) & (
        stretch.clock[readings.step] > origin[stretch.lane[readings.step]]
    )
    step, outcome, value = (
        part[is_target].to(network.device) for part in (readings.step, readings.channel.long(), readings.value)
    )

    control = control.to(network.device)
    states = network.run(network.decoder.field, initial, control, seed + 1, keep_states=True).states
    assert states is not None
    window = control.lane[step]
    expected = network.decoder.expect(states[step], control.static[window])[torch.arange(len(step)), outcome]
    return Windows(lane.to(network.device), control, initial, states, window, step, outcome, value, expected)
