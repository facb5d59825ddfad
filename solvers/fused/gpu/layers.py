"""Pieces of the Triton kernels. One program takes one subject through its whole record.

Every matrix is laid out (width, hidden), so that vectors pass between layers without reshuffling.
"""

import triton
import triton.language as tl


@triton.jit
def get(pointer: tl.tensor, row: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + row * size + tl.arange(0, size))


@triton.jit
def put(pointer: tl.tensor, row: tl.tensor, vector: tl.tensor) -> None:
    tl.store(pointer + row * vector.shape[0] + tl.arange(0, vector.shape[0]), vector)


@triton.jit
def matrix(pointer: tl.tensor, index: tl.tensor, width: tl.constexpr, hidden: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + (index * width + tl.arange(0, width)[:, None]) * hidden + tl.arange(0, hidden)[None, :])


@triton.jit
def activate(value: tl.tensor, smooth: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """SiLU or ReLU, and its slope."""
    if smooth:
        gate = tl.sigmoid(value)
        slope = gate + value * gate * (1 - gate)
    else:
        gate = tl.where(value > 0, 1.0, 0.0)
        slope = gate
    return value * gate, slope


@triton.jit
def output(
    blocks: tl.tensor, bias: tl.tensor, block: tl.tensor, features: tl.tensor, hidden: tl.constexpr
) -> tl.tensor:
    weights = matrix(blocks, block, features.shape[0], hidden)
    value = tl.sum(weights * features[:, None], 0) + get(bias, block, hidden)
    return 1 - 2 / (tl.exp(2 * value) + 1)


@triton.jit
def output_backward(
    blocks: tl.tensor,
    block: tl.tensor,
    value: tl.tensor,
    d_value: tl.tensor,
    d_terms: tl.tensor,
    row: tl.tensor,
    width: tl.constexpr,
) -> tl.tensor:
    """Tape the term's gradient before its tanh, and return the products whose row sums are d_features."""
    d_term = d_value * (1 - value * value)
    put(d_terms, row, d_term)
    return matrix(blocks, block, width, value.shape[0]) * d_term[None, :]


@triton.jit
def shares(decay: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """How much of the state survives this decay, how much of the drive arrives, and the latter's slope."""
    kept, small = tl.exp(-decay), tl.abs(decay) < 0.1
    safe = tl.where(small, 1.0, decay)
    share = tl.where(small, 1 + decay * (-1 / 2 + decay * (1 / 6 + decay * (-1 / 24 + decay / 120))), (1 - kept) / safe)
    slope = tl.where(small, -1 / 2 + decay * (1 / 3 + decay * (-1 / 8 + decay / 30)), (kept - share) / safe)
    return kept, share, slope


@triton.jit
def advance(z: tl.tensor, drive: tl.tensor, decay: tl.tensor, relaxes: tl.constexpr) -> tl.tensor:
    if relaxes:
        _, share, _ = shares(decay)
        drive = share * (drive - decay * z)
    return z + drive


@triton.jit
def advance_backward(
    z: tl.tensor, drive: tl.tensor, decay: tl.tensor, d_out: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    kept, share, slope = shares(decay)
    return d_out * kept, d_out * share, d_out * (drive * slope - z * kept)


@triton.jit
def outer_sums(
    left: tl.tensor,
    right: tl.tensor,
    left_rows: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    columns: tl.constexpr,
    stages: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """One share of a channel's weight gradient, with its bias's as a last row. Shares are summed later."""
    channel, share, sharers = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    weight, bias = tl.zeros((width, columns), tl.float32), tl.zeros((tile, columns), tl.float32)
    end = tl.load(bounds + channel + 1) * stages
    for first in range(tl.load(bounds + channel) * stages + share * tile, end, sharers * tile):
        index = first + tl.arange(0, tile)
        present = index < end
        entry = tl.load(order + index // stages, present, 0)
        row = tl.load(left_rows + entry, present, 0) * stages + index % stages
        features = tl.load(left + row[:, None] * width + tl.arange(0, width)[None, :], present[:, None], 0.0)
        term = entry * stages + index % stages
        d_terms = tl.load(right + term[:, None] * columns + tl.arange(0, columns)[None, :], present[:, None], 0.0)
        weight = tl.dot(tl.trans(features), d_terms, weight, input_precision="tf32x3")
        bias += d_terms
    base = out + (channel * sharers + share) * (width + 1) * columns
    tl.store(base + tl.arange(0, width)[:, None] * columns + tl.arange(0, columns)[None, :], weight)
    put(base, width, tl.sum(bias, 0))
