"""The Triton kernel: lay out its tapes, launch it, and gather the weights' gradients. Nothing waits for the GPU."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from solvers.control import Control, Sparse
from solvers.fused.gpu import backward_kernel, forward_kernel
from solvers.fused.gpu.layers import outer_sums
from solvers.fused.gpu.parts import Adjoints, Drive, Operands, Tape
from solvers.fused.weights import Call, PaddedWeights
from solvers.problem import Trajectory
from solvers.schemes import Scheme

TILE = 16  # The fewest rows that tensor cores take.

# Triton cannot run without a folder for its compiled code, and its own is under the home folder.
if not {"TRITON_CACHE_DIR", "TRITON_HOME"} & set(os.environ) and not os.access(os.path.expanduser("~"), os.W_OK):
    _scratch = TemporaryDirectory(prefix="triton-")
    os.environ["TRITON_CACHE_DIR"] = _scratch.name


def rounding(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def forward(call: Call, z0: Tensor) -> tuple[Trajectory, list[Tensor]]:
    """The trajectory, and the tape for the backward pass."""
    control, hidden, stages = call.control, z0.shape[1], len(call.scheme.nodes)
    result = Trajectory(
        torch.empty_like(z0), z0.new_empty(control.steps, hidden), z0.new_empty(len(control.readings), 2)
    )
    sizes = _sizes(call)
    flow_tape = jump_tape = Tape(*[z0] * len(Tape._fields))  # A part that is absent is never touched.
    if call.training:
        rows, mixes = control.steps * stages, control.steps * (stages + 1) * sizes["relaxes"]
        rate, diffusion = rows * sizes["relaxes"], rows * sizes["diffuses"]
        flow_tape = _tape(call.flow, call.smooth_flow, rows, len(control.moves) * stages, rate, diffusion, mixes, mixes)
        jump_tape = (
            _tape(call.jump, call.smooth_jump, control.steps, 2 * len(control.readings), 0, 0, 0, 0)
            if call.jump
            else flow_tape
        )
    flow, jump = _parts(call)
    with on_device(z0):
        forward_kernel.sweep[_grid(sizes)](
            _drive(call, result.expected),
            flow,
            flow_tape,
            jump,
            jump_tape,
            z0,
            result.states,
            result.final,
            inputs=control.inputs.shape[1],
            simulate=call.simulate,
            taped=call.training,
            **sizes,
        )
    return result, [result.states, result.expected, flow.first, jump.first, *flow_tape, *jump_tape]


def backward(call: Call, z0: Tensor, tape: list[Tensor], d: Trajectory) -> tuple[Tensor, list[Tensor]]:
    """The gradients of z0 and of each weight. `d.states` has no rows if the loss ignores the states."""
    control, sizes, d_z0 = call.control, _sizes(call), torch.empty_like(z0)
    states, expected, flow_first, jump_first, *tapes = tape
    flow_tape, jump_tape = Tape(*tapes[: len(Tape._fields)]), Tape(*tapes[len(Tape._fields) :])
    flow, jump = _parts(call, (flow_first, jump_first))
    d_flow = d_jump = _adjoints(call.flow, flow_tape, torch.empty_like(z0) if sizes["relaxes"] else z0)
    if call.jump:
        d_jump = _adjoints(call.jump, jump_tape, z0.new_zeros(control.steps, 2 * control.variables))
    with on_device(z0):
        backward_kernel.sweep[_grid(sizes)](
            _drive(call, expected),
            flow,
            flow_tape,
            d_flow,
            jump,
            jump_tape,
            d_jump,
            states,
            *d,
            d_z0,
            variables=control.variables,
            uses_states=len(d.states) > 0,
            **sizes,
        )
        gradients = list(_flow_gradients(call, flow_tape, d_flow))
        if call.jump:
            gradients += _jump_gradients(call, jump_tape, d_jump)
    return d_z0, gradients


def on_device(tensor: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def _flow_gradients(call: Call, tape: Tape, d: Adjoints) -> PaddedWeights:
    control, stages = call.control, len(call.scheme.nodes)
    first = tape.x.T @ d.hidden
    if inputs := control.inputs.shape[1]:
        held = control.inputs.T @ d.hidden.unflatten(0, (-1, stages)).sum(1)
        first = torch.cat([first, held, held.new_zeros(len(call.flow.first) - len(first) - inputs, held.shape[1])])
    blocks = _by_channel(control.moves, control.channels, tape.features, d.terms, stages)
    dense = [
        torch.cat([tape.features.T @ terms, terms.sum(0)[None]])[None] for terms in (d.rate, d.diffusion) if len(terms)
    ]
    blocks = torch.cat([blocks, *dense]) if dense else blocks
    log_rate = d.extra.sum(0)[None] if len(call.flow.extra) else call.flow.extra
    return PaddedWeights(first, d.context, blocks[:, :-1], blocks[:, -1], log_rate)


def _jump_gradients(call: Call, tape: Tape, d: Adjoints) -> PaddedWeights:
    readings = call.control.readings
    pairs = _by_channel(readings, call.control.variables, tape.features, d.terms.view(len(readings), -1), 1)
    blocks = pairs.unflatten(2, (2, -1)).transpose(1, 2).flatten(0, 1)
    readout = torch.cat([d.extra.T @ tape.x, d.extra.T @ tape.features, d.extra.sum(0)[:, None]], 1)
    return PaddedWeights(tape.x.T @ d.hidden, d.context, blocks[:, :-1], blocks[:, -1], readout)


def _by_channel(
    rows: Sparse, channels: int, features: Tensor, d_terms: Tensor, stages: int
) -> Float[Tensor, "channels width+1 columns"]:
    """Each channel's weight gradient, with its bias's as a last row. There are no atomics, so it is repeatable."""
    width, columns = features.shape[1], d_terms.shape[1]
    ranked, order = rows.by_channel
    bounds = torch.searchsorted(ranked, torch.arange(channels + 1, dtype=torch.int32, device=ranked.device))
    sharers = max(1, min(len(d_terms) // (128 * channels), 256, (1 << 23) // (channels * width * columns)))
    shares = features.new_empty(channels, sharers, width + 1, columns)
    warps = 4 if width * columns <= 4096 else 8
    outer_sums[(channels, sharers)](
        features, d_terms, rows.step, order, bounds, shares, width, columns, stages, 32, num_warps=warps
    )
    return shares.sum(1)


def _sizes(call: Call) -> dict[str, Any]:
    _, width, hidden = call.flow.blocks.shape
    jump_width = call.jump.blocks.shape[1] if call.jump else 0
    weights = hidden * max(width, jump_width)
    tile = TILE if _shares_weights(call.control, weights) else 1
    return {
        "batch": len(call.control),
        "tile": tile,
        # For one subject, as few as can hold a block's weights, since sums within a warp are the cheapest.
        "num_warps": max(4 if tile > 1 else 1, weights // 2048),
        "num_stages": 1,
        "channels": call.control.channels,
        "hidden": hidden,
        "width": width,
        "jump_width": jump_width,
        "stages": len(call.scheme.nodes),
        "smooth": call.smooth_flow,
        "smooth_jump": call.smooth_jump,
        "relaxes": len(call.flow.extra),
        "diffuses": int(len(call.noise) > 0),
    }


def _shares_weights(control: Control, weights: int) -> bool:
    """Tiles pay once single subjects would fill the GPU, and only if a step moves a fair share of the channels."""
    moved = (len(control.moves) + len(control.readings)) / (control.steps * (control.channels + control.variables))
    return len(control) * weights >= 1 << 23 and moved * weights >= 2000


def _grid(sizes: dict[str, Any]) -> tuple[int]:
    return (-(-sizes["batch"] // sizes["tile"]),)


def _parts(call: Call, firsts: tuple[Tensor, Tensor] | None = None) -> tuple[Operands, Operands]:
    def part(index: int, weights: PaddedWeights, rows: Sparse) -> Operands:
        first = firsts[index] if firsts else weights.first[: weights.bias.shape[1]].T.contiguous()
        return Operands(first, *weights, rows.offsets, rows.channel, rows.value)

    flow = part(0, call.flow, call.control.moves)
    return flow, part(1, call.jump, call.control.readings) if call.jump else flow


def _drive(call: Call, expected: Tensor) -> Drive:
    control = call.control
    scheme = _table(call.scheme, expected.device)
    return Drive(control.offsets, control.order, control.inputs.contiguous(), call.noise, scheme, expected)


@cache
def _table(scheme: Scheme, device: torch.device) -> Float[Tensor, "2 stages"]:
    return torch.tensor(scheme, dtype=torch.float32, device=device)


def _tape(weights: PaddedWeights, smooth: bool, rows: int, *others: int) -> Tape:
    _, width, hidden = weights.blocks.shape
    shapes = [(rows, hidden), (rows, width), (rows * smooth, width), *((count, hidden) for count in others)]
    nothing = weights.bias.new_empty(0, hidden)
    return Tape(*(nothing.new_empty(shape) if shape[0] else nothing for shape in shapes))


def _adjoints(weights: PaddedWeights, tape: Tape, extra: Tensor) -> Adjoints:
    # A step of no duration has no rate term, and leaves its rows of the rate's gradient at zero.
    context, hidden, terms, diffusion = map(
        torch.empty_like, (weights.context, tape.features, tape.terms, tape.diffusion)
    )
    return Adjoints(context, hidden, terms, torch.zeros_like(tape.rate), diffusion, extra)
