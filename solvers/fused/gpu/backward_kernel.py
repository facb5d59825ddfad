"""The backward Triton kernel. It carries the state's gradient, and tapes what the weights' need."""

import triton
import triton.language as tl

from solvers.fused.gpu.forward_kernel import BOUND, CLOCK, LIMIT, RANGE, clip, read
from solvers.fused.gpu.layers import (
    DONE,
    advance_backward,
    entries,
    get,
    matrix,
    narrow,
    output_backward,
    put,
    subjects,
    sum_products,
    total,
    upcoming,
    zero_products,
    zeros,
)
from solvers.fused.gpu.parts import Adjoints, Drive, Operands, Tape


@triton.jit
def _features_backward(
    part: Operands,
    tape: Tape,
    d: Adjoints,
    row: tl.tensor,
    live: tl.tensor,
    d_features: tl.tensor,
    hidden: tl.constexpr,
    smooth: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of the state and of the context."""
    width: tl.constexpr = d_features.shape[len(d_features.shape) - 1]
    if smooth:
        d_hidden = d_features * get(tape.slopes, row, live, width)
    else:
        d_hidden = tl.where(get(tape.features, row, live, width) > 0, d_features, 0.0)
    put(d.hidden, row, live, d_hidden)
    return narrow(d_hidden, matrix(part.first, 0, width, hidden)), d_hidden


@triton.jit
def _jump_backward(
    drive: Drive,
    jump: Operands,
    tape: Tape,
    d: Adjoints,
    d_expected: tl.tensor,
    states: tl.tensor,
    step: tl.tensor,
    live: tl.tensor,
    d_after: tl.tensor,
    width: tl.constexpr,
    variables: tl.constexpr,
    smooth: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    hidden: tl.constexpr = d_after.shape[len(d_after.shape) - 1]
    reading, last = entries(jump.offsets, step, live)
    d_after = tl.where(tl.abs(get(states, step, last > reading, hidden)) >= BOUND, 0.0, d_after)
    products, d_features, d_z = zero_products(step, width, hidden), zeros(step, width), d_after
    variable, hit = upcoming(jump.channel, reading, last)
    while variable < DONE:
        innovation = tl.load(jump.value + reading, hit, 0.0) - tl.load(drive.expected + 2 * reading, hit, 0.0)
        for part in tl.static_range(2):
            block, term = 2 * variable + part, 2 * reading + part
            value, change, d_value = get(tape.terms, term, hit, hidden), tl.load(d_expected + term, hit, 0.0), d_after
            if part == 0:
                change -= tl.where(tl.abs(innovation) < LIMIT, total(value * d_after), 0.0)
                d_value = clip(innovation, LIMIT) * d_after
            products += output_backward(matrix(jump.blocks, block, width, hidden), value, d_value, d.terms, term, hit)
            tl.store(d.extra + 2 * variables * step + block, change, hit)
            direct, learned, _ = read(jump, block, hidden, width)
            d_z += change * direct
            d_features += change * learned
        reading += hit.to(tl.int64)
        variable, hit = upcoming(jump.channel, reading, last)
    d_x, d_context = _features_backward(
        jump, tape, d, step, live, d_features + sum_products(products, step), hidden, smooth
    )
    return d_z + d_x, d_context


@triton.jit(do_not_specialize=["batch"])
def sweep(
    drive: Drive,
    flow: Operands,
    tape: Tape,
    d: Adjoints,
    jump: Operands,
    jump_tape: Tape,
    d_jump: Adjoints,
    states: tl.tensor,
    d_final: tl.tensor,
    d_states: tl.tensor,
    d_expected: tl.tensor,
    d_z0: tl.tensor,
    batch: int,
    tile: tl.constexpr,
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
    lane, real, begin, length, longest = subjects(drive.order, drive.offsets, batch, tile)
    d_z, zero = get(d_final, lane, real, hidden), zeros(lane, hidden)
    d_context, d_log_rate = zeros(lane, width), zero
    if jump_width:
        d_jump_context = zeros(lane, jump_width)
    for back in range(longest):
        step, live = begin + longest - 1 - back, longest - 1 - back < length
        if uses_states:
            d_z += get(d_states, step, live, hidden)
        if jump_width:
            d_z, more = _jump_backward(
                drive, jump, jump_tape, d_jump, d_expected, states, step, live, d_z, jump_width, variables, smooth_jump
            )
            d_jump_context += more
        first, last = entries(flow.offsets, step, live)
        d_mixed_push, d_mixed_decay, d_x = d_z, zero, zero
        if relaxes:
            z, mix = get(tape.x, step * stages, live, hidden), step * (stages + 1) + stages
            mixed_push, mixed_decay = get(tape.drive, mix, live, hidden), get(tape.decay, mix, live, hidden)
            d_z, d_mixed_push, d_mixed_decay = advance_backward(z, mixed_push, mixed_decay, d_z)
        for undone in range(stages):
            # A stage feeds the mix and the next stage's point, whose gradient is d_x.
            stage = stages - 1 - undone
            row, node = step * stages + stage, tl.load(drive.scheme + (stage + 1) % stages)
            weight, by_push = tl.load(drive.scheme + stages + stage), d_x
            if relaxes:
                push, decay = get(tape.drive, row + step, live, hidden), get(tape.decay, row + step, live, hidden)
                d_x, by_push, by_decay = advance_backward(z, node * push, node * decay, d_x)
                d_decay = weight * d_mixed_decay + node * by_decay
            d_z += d_x
            d_push, products, move = weight * d_mixed_push + node * by_push, zero_products(lane, width, hidden), first
            channel, hit = upcoming(flow.channel, move, last)
            while channel < DONE:
                term, scale = move * stages + stage, zero + tl.load(flow.value + move, hit, 0.0)
                value = get(tape.terms, term, hit, hidden)
                if relaxes:  # noqa: SIM102, since only the outer test is known when compiling.
                    if channel == CLOCK:
                        scale, scaling = tl.where(hit, decay, 0.0), get(tape.rate, row, hit, hidden)
                        by_log_rate, rates = (
                            scale * (d_decay + value * d_push),
                            matrix(flow.blocks, channels, width, hidden),
                        )
                        d_log_rate += by_log_rate
                        products += output_backward(rates, scaling, RANGE * by_log_rate, d.rate, row, hit)
                weights = matrix(flow.blocks, channel, width, hidden)
                products += output_backward(weights, value, scale * d_push, d.terms, term, hit)
                move += hit.to(tl.int64)
                channel, hit = upcoming(flow.channel, move, last)
            if diffuses:
                diffusion, noise = get(tape.diffusion, row, live, hidden), get(drive.noise, step, live, hidden)
                noisy = matrix(flow.blocks, channels + relaxes, width, hidden)
                products += output_backward(noisy, diffusion, d_push * noise, d.diffusion, row, live)
            d_x, d_hidden = _features_backward(flow, tape, d, row, live, sum_products(products, lane), hidden, smooth)
            d_context += d_hidden
        d_z += d_x
    put(d_z0, lane, real, d_z)
    put(d.context, lane, real, d_context)
    if relaxes:
        put(d.extra, lane, real, d_log_rate)
    if jump_width:
        put(d_jump.context, lane, real, d_jump_context)
