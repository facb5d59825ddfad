"""The Numba kernel: lay out each thread's arrays, and run the sweeps on them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from solvers.control import Control
from solvers.fused.cpu import sweeps
from solvers.fused.cpu.flow import Flow, StageGradients, Stages
from solvers.fused.cpu.jump import Readings
from solvers.fused.cpu.layers import TermSlots, Transposed, WeightArrays
from solvers.fused.weights import Call, PaddedWeights
from solvers.problem import Trajectory
from solvers.threads import in_parallel, thread_count
from solvers.vectors import LANES

TILE = 32  # Subjects stepped together: enough to share each weight, few enough to stay in cache.


def rounding(size: int) -> int:
    return -(-size // LANES) * LANES


def forward(call: Call, z0: Tensor) -> tuple[Trajectory, list[Tensor]]:
    """The trajectory, and the tape for the backward pass: only the states."""
    control = call.control
    result = Trajectory(
        torch.empty_like(z0), z0.new_empty(control.steps, z0.shape[1]), z0.new_empty(len(control.readings), 2)
    )

    def work(lanes: NDArray[np.int64]) -> None:
        share, flow, jump = _parts(call, lanes, result.expected)
        sweeps.forward(share, flow, jump, _array(z0), _array(result.states), _array(result.final))

    _share_out(control, work)
    return result, [result.states]


def backward(call: Call, z0: Tensor, tape: list[Tensor], d: Trajectory) -> tuple[Tensor, list[Tensor]]:
    """The gradients of z0 and of each weight. `d.states` has no rows if the loss ignores the states."""
    hidden, d_ends, expected = z0.shape[1], d.final.clone(), torch.empty_like(d.expected)
    networks = [call.flow, call.jump] if call.jump else [call.flow]
    transposes = [
        Transposed(
            _aligned_copy(_array(weights.first)[:hidden].T), _aligned_copy(_array(weights.blocks).swapaxes(1, 2))
        )
        for weights in networks
    ]
    # A subject has one thread, so the threads can share the gradient of the context.
    d_contexts = [_zeros(weights.context) for weights in networks]

    def work(lanes: NDArray[np.int64]) -> list[NDArray[Any]]:
        share, flow, jump = _parts(call, lanes, expected)
        gradients = [
            (
                WeightArrays(_zeros(weights.first), d_context, _zeros(weights.blocks), _zeros(weights.bias)),
                _zeros(weights.extra),
            )
            for weights, d_context in zip(networks, d_contexts, strict=True)
        ]
        d_flow = sweeps.FlowGradient(transposes[0], *gradients[0], _stage_gradients(flow.work))
        d_jump = jump and sweeps.JumpGradient(
            transposes[1], *gradients[1], _stage_gradients(jump.work), _array(d.expected)
        )
        sweeps.backward(
            share, flow, d_flow, jump, d_jump, _array(z0), _array(tape[0]), _array(d.states), _array(d_ends)
        )
        return [part for network, extra in gradients for part in (*network, extra)]

    totals, *others = _share_out(call.control, work)
    for other in others:
        for total, part in zip(totals, other, strict=True):
            if part is not total:
                total += part
    return d_ends, [torch.from_numpy(total) for total in totals]


def _share_out(control: Control, work: Callable[[NDArray[np.int64]], Any]) -> list[Any]:
    """Deal the subjects out in turn, so that every thread gets long records and short ones."""
    threads = min(thread_count(control.steps, least=500), -(-len(control) // 4))
    return in_parallel(work, [control.order.numpy()[first::threads].copy() for first in range(threads)])


def _parts(
    call: Call, lanes: NDArray[np.int64], expected: Tensor
) -> tuple[sweeps.Share, sweeps.FlowPart, sweeps.JumpPart | None]:
    control, tile, like = call.control, min(TILE, len(lanes)), _array(call.flow.bias)
    share = sweeps.Share(lanes, _array(control.offsets), np.empty(tile, np.int64), _empty(like, 3, tile, like.shape[1]))
    flow = Flow(
        _array(call.flow.extra),
        _array(call.noise),
        _array(control.inputs),
        *control.moves.arrays,
        np.array(call.scheme, like.dtype),
        control.channels,
        call.smooth_flow,
    )
    flow_part = sweeps.FlowPart(_network(call.flow), flow, *_scratch(call.flow, tile, len(call.scheme.nodes)))
    if call.jump is None:
        return share, flow_part, None
    slots, work = _scratch(call.jump, tile, 1)
    scratch = np.empty_like(slots.row), _empty(like, len(control.readings), 2)
    readings = Readings(
        *control.readings.arrays, control.readings.sides.numpy(), *scratch, call.simulate, call.smooth_jump
    )
    jump = sweeps.JumpPart(_network(call.jump), _array(call.jump.extra), readings, slots, work, _array(expected))
    return share, flow_part, jump


def _network(weights: PaddedWeights) -> WeightArrays:
    return WeightArrays(_array(weights.first), _array(weights.context), _array(weights.blocks), _array(weights.bias))


def _scratch(weights: PaddedWeights, tile: int, stages: int) -> tuple[TermSlots, Stages]:
    blocks, width, hidden = weights.blocks.shape
    spacing = tile | 1  # An odd spacing keeps the blocks' first slots in different cache sets.
    like, size = _array(weights.bias), blocks * spacing
    x = _empty(like, stages, tile, rounding(len(weights.first)))
    x[..., hidden:] = 0
    features, slopes = _empty(like, 2, stages, tile, width)
    drive, decay = _empty(like, 2, stages + 1, tile, hidden)
    slots = TermSlots(
        np.empty(blocks, np.int64), np.empty(size, np.int64), _empty(like, size), np.arange(size), spacing
    )
    return slots, Stages(x, features, slopes, _empty(like, stages, size, hidden), drive, decay)


def _stage_gradients(work: Stages) -> StageGradients:
    like, (_, tile, hidden) = work.x, work.drive.shape
    return StageGradients(
        _empty(like, tile, hidden),
        _empty(like, *work.features.shape[1:]),
        _empty(like, *work.outputs.shape[1:]),
        *_empty(like, 2, 2, tile, hidden),
    )


def _array(tensor: Tensor) -> NDArray[Any]:
    return tensor.detach().numpy()


def _empty(like: NDArray[Any], *shape: int) -> NDArray[Any]:
    """Torch aligns memory to cache lines, as wide loads need, and NumPy does not."""
    return torch.empty(shape, dtype=torch.float32 if like.itemsize == 4 else torch.float64).numpy()


def _zeros(like: Tensor) -> NDArray[Any]:
    array = torch.empty_like(like).numpy()
    array.fill(0)
    return array


def _aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    copy = _empty(array, *array.shape)
    copy[...] = array
    return copy
