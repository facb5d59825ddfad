"""The compiled loops: one thread takes its subjects through all their steps, a tile at a time.

The backward sweep recomputes each step from the state before it, so only states are kept. A part
that is None, such as the jump, is pruned when Numba compiles.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from solvers.fused.cpu.flow import Flow, StageGradients, Stages, flow_step, flow_step_backward
from solvers.fused.cpu.jump import Readings, jump_step, jump_step_backward
from solvers.fused.cpu.layers import Matrix, Rows, TermSlots, Transposed, WeightArrays
from solvers.vectors import LANES, entry, kernel, load, store


class FlowPart(NamedTuple):
    network: WeightArrays
    flow: Flow
    slots: TermSlots
    work: Stages


class JumpPart(NamedTuple):
    network: WeightArrays
    readout: Float[np.ndarray, "2*variables hidden+width+1"]
    readings: Readings
    slots: TermSlots
    work: Stages
    expected: Float[np.ndarray, "readings 2"]


class FlowGradient(NamedTuple):
    transposed: Transposed
    network: WeightArrays
    log_rate: Float[np.ndarray, "1 hidden"]
    scratch: StageGradients


class JumpGradient(NamedTuple):
    transposed: Transposed
    network: WeightArrays
    readout: Float[np.ndarray, "2*variables hidden+width+1"]
    scratch: StageGradients
    expected: Float[np.ndarray, "readings 2"]


class Share(NamedTuple):
    """One thread's subjects, longest record first, and its scratch."""

    lanes: Int[np.ndarray, " mine"]
    offsets: Int[np.ndarray, " batch+1"]
    steps: Int[np.ndarray, " tile"]
    z: Float[np.ndarray, "3 tile hidden"]


@kernel
def _running(share: Share, lanes: Rows, position: int) -> int:
    """Note the step at this position for each subject that has one, and count those subjects."""
    for row in range(len(lanes)):
        share.steps[row] = share.offsets[lanes[row]] + position
        if share.steps[row] >= share.offsets[lanes[row] + 1]:
            return row
    return len(lanes)


@kernel
def _copy(out: Matrix, out_row: int, source: Matrix, row: int) -> None:
    for j in range(0, out.shape[1], LANES):
        store(out, out_row, j, load(source, row, j))


@entry
def forward(share: Share, flow: FlowPart, jump: JumpPart | None, z0: Matrix, states: Matrix, final: Matrix) -> None:
    z, tile = share.z[0], len(share.steps)
    for first in range(0, len(share.lanes), tile):
        lanes = share.lanes[first : first + tile]
        for row in range(len(lanes)):
            _copy(z, row, z0, lanes[row])
        for position in range(share.offsets[lanes[0] + 1] - share.offsets[lanes[0]]):
            live = lanes[: _running(share, lanes, position)]
            flow_step(flow.network, flow.flow, flow.slots, flow.work, live, share.steps, z, z)
            if jump is not None:
                jump_step(
                    jump.network,
                    jump.readout,
                    jump.readings,
                    jump.slots,
                    jump.work,
                    live,
                    share.steps,
                    jump.expected,
                    z,
                )
            for row in range(len(live)):
                _copy(states, share.steps[row], z, row)
        for row in range(len(lanes)):
            _copy(final, lanes[row], z, row)


@entry
def backward(
    share: Share,
    flow: FlowPart,
    d_flow: FlowGradient,
    jump: JumpPart | None,
    d_jump: JumpGradient | None,
    z0: Matrix,
    states: Matrix,
    d_states: Matrix,
    d_ends: Matrix,
) -> None:
    """d_ends holds the gradient at the final states on entry, and at the initial ones on return."""
    z, arrival, d_z, tile, steps = share.z[0], share.z[1], share.z[2], len(share.steps), share.steps
    for first in range(0, len(share.lanes), tile):
        lanes = share.lanes[first : first + tile]
        for row in range(len(lanes)):
            _copy(d_z, row, d_ends, lanes[row])
        for position in range(share.offsets[lanes[0] + 1] - share.offsets[lanes[0]] - 1, -1, -1):
            live = lanes[: _running(share, lanes, position)]
            for row in range(len(live)):
                _copy(z, row, states if position else z0, steps[row] - 1 if position else lanes[row])
                for j in range(0, z.shape[1] if len(d_states) else 0, LANES):
                    store(d_z, row, j, load(d_z, row, j) + load(d_states, steps[row], j))
            flow_step(flow.network, flow.flow, flow.slots, flow.work, live, steps, z, arrival)
            if jump is not None and d_jump is not None:
                jump_step(
                    jump.network,
                    jump.readout,
                    jump.readings,
                    jump.slots,
                    jump.work,
                    live,
                    steps,
                    jump.expected,
                    arrival,
                )
                jump_step_backward(
                    d_jump.transposed,
                    d_jump.network,
                    jump.readout,
                    d_jump.readout,
                    jump.readings,
                    jump.slots,
                    jump.work,
                    d_jump.scratch,
                    live,
                    steps,
                    d_jump.expected,
                    arrival,
                    d_z,
                )
            flow_step_backward(
                d_flow.transposed,
                d_flow.network,
                d_flow.log_rate,
                flow.flow,
                flow.slots,
                flow.work,
                d_flow.scratch,
                live,
                steps,
                z,
                d_z,
            )
        for row in range(len(lanes)):
            _copy(d_ends, lanes[row], d_z, row)
