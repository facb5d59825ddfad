"""Pieces of the Triton kernels. One program takes a tile of subjects through their whole records.

A tile of 16 shares each block's weights through the tensor cores. Its per-subject numbers are columns,
and its vectors are rows of a matrix. A tile of 1 wastes nothing on channels that others moved. Its numbers
are scalars and its vectors are flat, so that broadcasting lets one kernel serve both.

Every matrix is laid out (width, hidden), so that flat vectors pass between layers without reshuffling.
"""

import triton
import triton.language as tl

DONE = tl.constexpr(1 << 30)  # The channel of a subject with no entry left.


@triton.jit
def subjects(order: tl.tensor, offsets: tl.tensor, batch: tl.tensor, tile: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's subjects, which of them exist, their first steps, their lengths, and the longest."""
    rank = tl.program_id(0) * tile
    if tile > 1:
        rank += tl.arange(0, tile)[:, None]
    real = rank < batch
    lane = tl.load(order + rank, real, 0)
    begin = tl.load(offsets + lane)
    length = tl.where(real, tl.load(offsets + lane + 1) - begin, 0)
    return lane, real, begin, length, -least(-length)


@triton.jit
def least(numbers: tl.tensor) -> tl.tensor:
    if len(numbers.shape) > 0:
        numbers = tl.min(numbers)
    return numbers


@triton.jit
def entries(offsets: tl.tensor, step: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(offsets + step, live, 0), tl.load(offsets + step + 1, live, 0)


@triton.jit
def upcoming(channels: tl.tensor, entry: tl.tensor, last: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The lowest channel that any subject's next entry has, and which subjects have it."""
    channel = tl.load(channels + entry, entry < last, DONE)
    lowest = least(channel)
    return lowest, channel == lowest


@triton.jit
def zeros(lane: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return (0 * lane + 0 * tl.arange(0, size)).to(tl.float32)


@triton.jit
def _spread(mask: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Triton's interpreter cannot broadcast a scalar mask itself."""
    return mask.to(tl.int32) + tl.zeros((size,), tl.int32) > 0


@triton.jit
def get(pointer: tl.tensor, row: tl.tensor, mask: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + row * size + tl.arange(0, size), _spread(mask, size), 0.0)


@triton.jit
def put(pointer: tl.tensor, row: tl.tensor, mask: tl.tensor, vectors: tl.tensor) -> None:
    size: tl.constexpr = vectors.shape[len(vectors.shape) - 1]
    tl.store(pointer + row * size + tl.arange(0, size), vectors, _spread(mask, size))


@triton.jit
def shared(pointer: tl.tensor, row: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + row * size + tl.arange(0, size))


@triton.jit
def total(vectors: tl.tensor) -> tl.tensor:
    return tl.sum(vectors, len(vectors.shape) - 1, keep_dims=len(vectors.shape) > 1)


@triton.jit
def matrix(pointer: tl.tensor, index: tl.tensor, width: tl.constexpr, hidden: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + (index * width + tl.arange(0, width)[:, None]) * hidden + tl.arange(0, hidden)[None, :])


@triton.jit
def narrow(vectors: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """From width to hidden."""
    if len(vectors.shape) > 1:
        product = tl.dot(vectors, weights, input_precision="tf32x3")
    else:
        product = tl.sum(weights * vectors[:, None], 0)
    return product


@triton.jit
def widen(vectors: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """From hidden to width, once `sum_products` has been applied to this or to a sum of these."""
    if len(vectors.shape) > 1:
        product = tl.dot(vectors, tl.trans(weights), input_precision="tf32x3")
    else:
        product = weights * vectors[None, :]
    return product


@triton.jit
def zero_products(lane: tl.tensor, width: tl.constexpr, hidden: tl.constexpr) -> tl.tensor:
    return zeros(lane, width) if len(lane.shape) > 0 else tl.zeros((width, hidden), tl.float32)


@triton.jit
def sum_products(products: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """A flat vector's sums cross threads, so they are put off until the end."""
    if len(lane.shape) == 0:
        products = tl.sum(products, 1)
    return products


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
    weights = matrix(blocks, block, features.shape[len(features.shape) - 1], hidden)
    return 1 - 2 / (tl.exp(2 * (narrow(features, weights) + shared(bias, block, hidden))) + 1)


@triton.jit
def output_backward(
    weights: tl.tensor, value: tl.tensor, d_value: tl.tensor, d_terms: tl.tensor, row: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Tape the term's gradient before its tanh, and return its unsummed part of the features' gradient."""
    d_term = tl.where(mask, d_value * (1 - value * value), 0.0)
    put(d_terms, row, mask, d_term)
    return widen(d_term, weights)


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
    tl.store(base + width * columns + tl.arange(0, columns), tl.sum(bias, 0))
