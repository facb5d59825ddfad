"""The forward Triton kernel."""

import triton
import triton.language as tl

from solvers.control import TIME
from solvers.fields import RATE_RANGE, STATE_LIMIT, SURPRISE_LIMIT
from solvers.fused.gpu.layers import (
    DONE,
    activate,
    advance,
    entries,
    get,
    matrix,
    output,
    put,
    shared,
    subjects,
    sum_products,
    total,
    upcoming,
    widen,
    zeros,
)
from solvers.fused.gpu.parts import Drive, Operands, Tape

CLOCK, RANGE, LIMIT = tl.constexpr(TIME), tl.constexpr(RATE_RANGE), tl.constexpr(SURPRISE_LIMIT)
BOUND = tl.constexpr(STATE_LIMIT)


@triton.jit
def _features(
    part: Operands,
    tape: Tape,
    row: tl.tensor,
    live: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    smooth: tl.constexpr,
    taped: tl.constexpr,
) -> tl.tensor:
    weights = matrix(part.first, 0, bias.shape[len(x.shape) - 1], x.shape[len(x.shape) - 1])
    features, slopes = activate(sum_products(widen(x, weights), row) + bias, smooth)
    if taped:
        put(tape.x, row, live, x)
        put(tape.features, row, live, features)
        if smooth:
            put(tape.slopes, row, live, slopes)
    return features


@triton.jit
def read(jump: Operands, row: tl.tensor, hidden: tl.constexpr, width: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A row of the readout: its weights on the state and on the features, and its bias."""
    base = jump.extra + row * (hidden + width + 1)
    return shared(base, 0, hidden), shared(base + hidden, 0, width), tl.load(base + hidden + width)


@triton.jit
def _expect(jump: Operands, row: tl.tensor, z: tl.tensor, features: tl.tensor) -> tl.tensor:
    direct, learned, bias = read(jump, row, z.shape[len(z.shape) - 1], features.shape[len(z.shape) - 1])
    return total(z * direct) + total(features * learned) + bias


@triton.jit
def clip(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def _jump(
    drive: Drive,
    jump: Operands,
    tape: Tape,
    step: tl.tensor,
    live: tl.tensor,
    z: tl.tensor,
    bias: tl.tensor,
    smooth: tl.constexpr,
    simulate: tl.constexpr,
    taped: tl.constexpr,
) -> tl.tensor:
    hidden: tl.constexpr = z.shape[len(z.shape) - 1]
    features, after = _features(jump, tape, step, live, z, bias, smooth, taped), z
    first, last = entries(jump.offsets, step, live)
    reading = first
    variable, hit = upcoming(jump.channel, reading, last)
    while variable < DONE:
        block, value = 2 * variable, tl.load(jump.value + reading, hit, 0.0)
        mean, log_scale = _expect(jump, block, z, features), _expect(jump, block + 1, z, features)
        tl.store(drive.expected + 2 * reading, mean, hit)
        tl.store(drive.expected + 2 * reading + 1, log_scale, hit)
        gain = output(jump.blocks, jump.bias, block, features, hidden)
        fact = output(jump.blocks, jump.bias, block + 1, features, hidden)
        after += tl.where(hit, clip(value * tl.exp(log_scale) if simulate else value - mean, LIMIT) * gain + fact, 0.0)
        if taped:
            put(tape.terms, 2 * reading, hit, gain)
            put(tape.terms, 2 * reading + 1, hit, fact)
        reading += hit.to(tl.int64)
        variable, hit = upcoming(jump.channel, reading, last)
    return tl.where(last > first, clip(after, BOUND), z)


@triton.jit(do_not_specialize=["batch"])
def sweep(
    drive: Drive,
    flow: Operands,
    flow_tape: Tape,
    jump: Operands,
    jump_tape: Tape,
    z0: tl.tensor,
    states: tl.tensor,
    final: tl.tensor,
    batch: int,
    tile: tl.constexpr,
    channels: tl.constexpr,
    inputs: tl.constexpr,
    hidden: tl.constexpr,
    width: tl.constexpr,
    jump_width: tl.constexpr,
    stages: tl.constexpr,
    smooth: tl.constexpr,
    smooth_jump: tl.constexpr,
    relaxes: tl.constexpr,
    diffuses: tl.constexpr,
    simulate: tl.constexpr,
    taped: tl.constexpr,
) -> None:
    lane, real, begin, length, longest = subjects(drive.order, drive.offsets, batch, tile)
    z, zero, context = get(z0, lane, real, hidden), zeros(lane, hidden), get(flow.context, lane, real, width)
    for position in range(longest):
        step, live, bias = begin + position, position < length, context
        first, last = entries(flow.offsets, step, live)
        for column in range(inputs):
            bias += tl.load(drive.inputs + step * inputs + column, live, 0.0) * shared(
                flow.held, hidden + column, width
            )
        push, decay, mixed_push, mixed_decay = zero, zero, zero, zero
        for stage in range(stages):
            row, node = step * stages + stage, tl.load(drive.scheme + stage)
            x = advance(z, node * push, node * decay, relaxes)
            features = _features(flow, flow_tape, row, live, x, bias, smooth, taped)
            push, decay, move = zero, zero, first
            channel, hit = upcoming(flow.channel, move, last)
            while channel < DONE:
                scale = zero + tl.load(flow.value + move, hit, 0.0)
                value = output(flow.blocks, flow.bias, channel, features, hidden)
                if taped:
                    put(flow_tape.terms, move * stages + stage, hit, value)
                if relaxes:  # noqa: SIM102, since only the outer test is known when compiling.
                    if channel == CLOCK:
                        scaling = output(flow.blocks, flow.bias, channels, features, hidden)
                        scale *= tl.exp(shared(flow.extra, 0, hidden) + RANGE * scaling)
                        decay += scale
                        if taped:
                            put(flow_tape.rate, row, hit, scaling)
                push += scale * value
                move += hit.to(tl.int64)
                channel, hit = upcoming(flow.channel, move, last)
            if diffuses:
                diffusion = output(flow.blocks, flow.bias, channels + relaxes, features, hidden)
                push += diffusion * get(drive.noise, step, live, hidden)
                if taped:
                    put(flow_tape.diffusion, row, live, diffusion)
            if taped and relaxes:
                put(flow_tape.drive, row + step, live, push)
                put(flow_tape.decay, row + step, live, decay)
            weight = tl.load(drive.scheme + stages + stage)
            mixed_push, mixed_decay = mixed_push + weight * push, mixed_decay + weight * decay
        if taped and relaxes:
            put(flow_tape.drive, step * (stages + 1) + stages, live, mixed_push)
            put(flow_tape.decay, step * (stages + 1) + stages, live, mixed_decay)
        z = advance(z, mixed_push, mixed_decay, relaxes)
        if jump_width:
            z = _jump(
                drive,
                jump,
                jump_tape,
                step,
                live,
                z,
                get(jump.context, lane, real, jump_width),
                smooth_jump,
                simulate,
                taped,
            )
        put(states, step, live, z)
    put(final, lane, real, z)
