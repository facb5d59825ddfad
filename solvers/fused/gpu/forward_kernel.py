"""The forward Triton kernel."""

import triton
import triton.language as tl

from solvers.control import TIME
from solvers.fields import RATE_RANGE, STATE_LIMIT, SURPRISE_LIMIT
from solvers.fused.gpu.layers import activate, advance, get, matrix, output, put
from solvers.fused.gpu.parts import Drive, Part, Tape

CLOCK, RANGE, LIMIT = tl.constexpr(TIME), tl.constexpr(RATE_RANGE), tl.constexpr(SURPRISE_LIMIT)
BOUND = tl.constexpr(STATE_LIMIT)


@triton.jit
def _features(
    part: Part, tape: Tape, row: tl.tensor, x: tl.tensor, bias: tl.tensor, smooth: tl.constexpr, taped: tl.constexpr
) -> tl.tensor:
    weights = matrix(part.first, 0, bias.shape[0], x.shape[0])
    features, slopes = activate(tl.sum(weights * x[None, :], 1) + bias, smooth)
    if taped:
        put(tape.x, row, x)
        put(tape.features, row, features)
        if smooth:
            put(tape.slopes, row, slopes)
    return features


@triton.jit
def read(jump: Part, row: tl.tensor, hidden: tl.constexpr, width: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A row of the readout: its weights on the state and on the features, and its bias."""
    base = jump.extra + row * (hidden + width + 1)
    return get(base, 0, hidden), get(base + hidden, 0, width), tl.load(base + hidden + width)


@triton.jit
def _expect(jump: Part, row: tl.tensor, z: tl.tensor, features: tl.tensor) -> tl.tensor:
    direct, learned, bias = read(jump, row, z.shape[0], features.shape[0])
    return tl.sum(direct * z) + tl.sum(learned * features) + bias


@triton.jit
def clip(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def sweep(
    drive: Drive,
    flow: Part,
    flow_tape: Tape,
    jump: Part,
    jump_tape: Tape,
    z0: tl.tensor,
    states: tl.tensor,
    final: tl.tensor,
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
    lane = tl.load(drive.order + tl.program_id(0))
    z, zero = get(z0, lane, hidden), tl.zeros((hidden,), tl.float32)
    for step in range(tl.load(drive.offsets + lane), tl.load(drive.offsets + lane + 1)):
        first, last = tl.load(flow.offsets + step), tl.load(flow.offsets + step + 1)
        bias = get(flow.context, lane, width)
        for column in range(inputs):
            bias += tl.load(drive.inputs + step * inputs + column) * get(flow.held, hidden + column, width)
        push, decay, mixed_push, mixed_decay = zero, zero, zero, zero
        for stage in range(stages):
            row, node = step * stages + stage, tl.load(drive.scheme + stage)
            x = advance(z, node * push, node * decay, relaxes)
            features = _features(flow, flow_tape, row, x, bias, smooth, taped)
            push, decay = zero, zero
            for move in range(first, last):
                channel, amount = tl.load(flow.channel + move), tl.load(flow.value + move)
                value = output(flow.blocks, flow.bias, channel, features, hidden)
                if taped:
                    put(flow_tape.terms, move * stages + stage, value)
                scale = zero + amount
                if relaxes:  # noqa: SIM102, since only the outer test is known when compiling.
                    if channel == CLOCK:
                        scaling = output(flow.blocks, flow.bias, channels, features, hidden)
                        decay = amount * tl.exp(get(flow.extra, 0, hidden) + RANGE * scaling)
                        scale = decay
                        if taped:
                            put(flow_tape.rate, row, scaling)
                push += scale * value
            if diffuses:
                diffusion = output(flow.blocks, flow.bias, channels + relaxes, features, hidden)
                push += diffusion * get(drive.noise, step, hidden)
                if taped:
                    put(flow_tape.diffusion, row, diffusion)
            if taped and relaxes:
                put(flow_tape.drive, row + step, push)
                put(flow_tape.decay, row + step, decay)
            weight = tl.load(drive.scheme + stages + stage)
            mixed_push, mixed_decay = mixed_push + weight * push, mixed_decay + weight * decay
        if taped and relaxes:
            put(flow_tape.drive, step * (stages + 1) + stages, mixed_push)
            put(flow_tape.decay, step * (stages + 1) + stages, mixed_decay)
        z = advance(z, mixed_push, mixed_decay, relaxes)
        if jump_width:
            z = _jump(
                drive, jump, jump_tape, step, z, get(jump.context, lane, jump_width), smooth_jump, simulate, taped
            )
        put(states, step, z)
    put(final, lane, z)


@triton.jit
def _jump(
    drive: Drive,
    jump: Part,
    tape: Tape,
    step: tl.tensor,
    z: tl.tensor,
    bias: tl.tensor,
    smooth: tl.constexpr,
    simulate: tl.constexpr,
    taped: tl.constexpr,
) -> tl.tensor:
    features, after = _features(jump, tape, step, z, bias, smooth, taped), z
    first, last = tl.load(jump.offsets + step), tl.load(jump.offsets + step + 1)
    for reading in range(first, last):
        block, value = 2 * tl.load(jump.channel + reading), tl.load(jump.value + reading)
        mean, log_scale = _expect(jump, block, z, features), _expect(jump, block + 1, z, features)
        tl.store(drive.expected + 2 * reading, mean)
        tl.store(drive.expected + 2 * reading + 1, log_scale)
        gain = output(jump.blocks, jump.bias, block, features, z.shape[0])
        fact = output(jump.blocks, jump.bias, block + 1, features, z.shape[0])
        after += clip(value * tl.exp(log_scale) if simulate else value - mean, LIMIT) * gain + fact
        if taped:
            put(tape.terms, 2 * reading, gain)
            put(tape.terms, 2 * reading + 1, fact)
    return tl.where(last > first, clip(after, BOUND), z)
