"""The backward Triton kernel. It carries the state's gradient, and tapes what the weights' need."""

import triton
import triton.language as tl

from solvers.fused.gpu.forward_kernel import BOUND, CLOCK, LIMIT, RANGE, clip, read
from solvers.fused.gpu.layers import advance_backward, get, matrix, output_backward, put
from solvers.fused.gpu.parts import Adjoints, Drive, Part, Tape


@triton.jit
def _features_backward(
    part: Part,
    tape: Tape,
    d: Adjoints,
    row: tl.tensor,
    d_features: tl.tensor,
    hidden: tl.constexpr,
    smooth: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of the state and of the context."""
    if smooth:
        d_hidden = d_features * get(tape.slopes, row, d_features.shape[0])
    else:
        d_hidden = tl.where(get(tape.features, row, d_features.shape[0]) > 0, d_features, 0.0)
    put(d.hidden, row, d_hidden)
    return tl.sum(matrix(part.first, 0, d_features.shape[0], hidden) * d_hidden[:, None], 0), d_hidden


@triton.jit
def _jump_backward(
    drive: Drive,
    jump: Part,
    tape: Tape,
    d: Adjoints,
    d_expected: tl.tensor,
    states: tl.tensor,
    step: tl.tensor,
    d_after: tl.tensor,
    width: tl.constexpr,
    variables: tl.constexpr,
    smooth: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    hidden: tl.constexpr = d_after.shape[0]
    first, last = tl.load(jump.offsets + step), tl.load(jump.offsets + step + 1)
    d_after = tl.where((last > first) & (tl.abs(get(states, step, hidden)) >= BOUND), 0.0, d_after)
    products, d_features, d_z = tl.zeros((width, hidden), tl.float32), tl.zeros((width,), tl.float32), d_after
    for reading in range(first, last):
        block = 2 * tl.load(jump.channel + reading)
        surprise = tl.load(jump.value + reading) - tl.load(drive.expected + 2 * reading)
        gain, fact = get(tape.terms, 2 * reading, hidden), get(tape.terms, 2 * reading + 1, hidden)
        products += output_backward(
            jump.blocks, block, gain, clip(surprise, LIMIT) * d_after, d.terms, 2 * reading, width
        )
        products += output_backward(jump.blocks, block + 1, fact, d_after, d.terms, 2 * reading + 1, width)
        for part in tl.static_range(2):
            change = tl.load(d_expected + 2 * reading + part)
            if part == 0:
                change -= tl.where(tl.abs(surprise) < LIMIT, tl.sum(gain * d_after), 0.0)
            tl.store(d.extra + 2 * variables * step + block + part, change)
            direct, learned, _ = read(jump, block + part, hidden, width)
            d_z += change * direct
            d_features += change * learned
    d_x, d_context = _features_backward(jump, tape, d, step, d_features + tl.sum(products, 1), hidden, smooth)
    return d_z + d_x, d_context


@triton.jit
def sweep(
    drive: Drive,
    flow: Part,
    tape: Tape,
    d: Adjoints,
    jump: Part,
    jump_tape: Tape,
    d_jump: Adjoints,
    states: tl.tensor,
    d_final: tl.tensor,
    d_states: tl.tensor,
    d_expected: tl.tensor,
    d_z0: tl.tensor,
    channels: tl.constexpr,
    variables: tl.constexpr,
    hidden: tl.constexpr,
    width: tl.constexpr,
    jump_width: tl.constexpr,
    stages: tl.constexpr,
    smooth: tl.constexpr,
    smooth_jump: tl.constexpr,
    relaxes: tl.constexpr,
    diffuses: tl.constexpr,
    uses_states: tl.constexpr,
) -> None:
    lane = tl.load(drive.order + tl.program_id(0))
    begin, end = tl.load(drive.offsets + lane), tl.load(drive.offsets + lane + 1)
    d_z, zero = get(d_final, lane, hidden), tl.zeros((hidden,), tl.float32)
    d_context, d_log_rate = tl.zeros((width,), tl.float32), zero
    if jump_width:
        d_jump_context = tl.zeros((jump_width,), tl.float32)
    for back in range(end - begin):
        step = end - 1 - back
        if uses_states:
            d_z += get(d_states, step, hidden)
        if jump_width:
            d_z, more = _jump_backward(
                drive, jump, jump_tape, d_jump, d_expected, states, step, d_z, jump_width, variables, smooth_jump
            )
            d_jump_context += more
        first, last = tl.load(flow.offsets + step), tl.load(flow.offsets + step + 1)
        d_mixed_push, d_mixed_decay, d_x = d_z, zero, zero
        if relaxes:
            z, mix = get(tape.x, step * stages, hidden), step * (stages + 1) + stages
            d_z, d_mixed_push, d_mixed_decay = advance_backward(
                z, get(tape.drive, mix, hidden), get(tape.decay, mix, hidden), d_z
            )
        for undone in range(stages):
            # A stage feeds the mix and the next stage's point, whose gradient is d_x.
            stage = stages - 1 - undone
            row, node = step * stages + stage, tl.load(drive.scheme + (stage + 1) % stages)
            weight, by_push = tl.load(drive.scheme + stages + stage), d_x
            if relaxes:
                decay = get(tape.decay, row + step, hidden)
                d_x, by_push, by_decay = advance_backward(
                    z, node * get(tape.drive, row + step, hidden), node * decay, d_x
                )
                d_decay = weight * d_mixed_decay + node * by_decay
            d_z += d_x
            d_push = weight * d_mixed_push + node * by_push
            products = tl.zeros((width, hidden), tl.float32)
            for move in range(first, last):
                channel, scale = tl.load(flow.channel + move), zero + tl.load(flow.value + move)
                value = get(tape.terms, move * stages + stage, hidden)
                if relaxes:  # noqa: SIM102, since only the outer test is known when compiling.
                    if channel == CLOCK:
                        scale, scaling = decay, get(tape.rate, row, hidden)
                        by_log_rate = decay * (d_decay + value * d_push)
                        d_log_rate += by_log_rate
                        products += output_backward(
                            flow.blocks, channels, scaling, RANGE * by_log_rate, d.rate, row, width
                        )
                products += output_backward(
                    flow.blocks, channel, value, scale * d_push, d.terms, move * stages + stage, width
                )
            if diffuses:
                diffusion, d_diffusion = get(tape.diffusion, row, hidden), d_push * get(drive.noise, step, hidden)
                products += output_backward(
                    flow.blocks, channels + relaxes, diffusion, d_diffusion, d.diffusion, row, width
                )
            d_x, d_hidden = _features_backward(flow, tape, d, row, tl.sum(products, 1), hidden, smooth)
            d_context += d_hidden
        d_z += d_x
    put(d_z0, lane, d_z)
    put(d.context, lane, d_context)
    if relaxes:
        put(d.extra, lane, d_log_rate)
    if jump_width:
        put(d_jump.context, lane, d_jump_context)
