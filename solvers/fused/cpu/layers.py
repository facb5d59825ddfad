"""A block network on a tile of subjects, forwards and backwards.

A term is one block's output for one subject. Terms are grouped by block, so that each block's
weights are read once per tile, and not at all if no subject needs them.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from solvers.vectors import LANES, Vector, exp, if_less, inline, kernel, load, store, tanh

Matrix = Float[np.ndarray, "rows columns"]
Rows = Int[np.ndarray, " rows"]


class WeightArrays(NamedTuple):
    """A block network's weights, or their gradients. Widths are padded to whole vectors."""

    first: Float[np.ndarray, "hidden+inputs width"]
    context: Float[np.ndarray, "batch width"]
    blocks: Float[np.ndarray, "blocks width hidden"]
    bias: Float[np.ndarray, "blocks hidden"]


class Transposed(NamedTuple):
    first: Float[np.ndarray, "width hidden"]
    blocks: Float[np.ndarray, "blocks hidden width"]


class TermSlots(NamedTuple):
    """The terms of one step. Block b fills the slots from b * tile."""

    counts: Int[np.ndarray, " blocks"]
    row: Int[np.ndarray, " slots"]  # The term's subject, as a row of the tile.
    amount: Float[np.ndarray, " slots"]
    identity: Int[np.ndarray, " slots"]
    tile: int


@inline
def add_term(slots: TermSlots, block: int, row: int, amount: float) -> int:
    slot = block * slots.tile + slots.counts[block]
    slots.counts[block] += 1
    slots.row[slot], slots.amount[slot] = row, amount
    return int(slot)


@inline
def add(array: Matrix, row: int, column: int, value: Vector) -> None:
    store(array, row, column, load(array, row, column) + value)


@kernel
def multiply(out: Matrix, out_rows: Rows, left: Matrix, left_rows: Rows, right: Matrix, begin: int, end: int) -> None:
    """out[out_rows[i]] += left[left_rows[i]] @ right, for i in [begin, end)."""
    for j in range(0, right.shape[1], LANES):
        for i in range(begin, end, 4):
            # A short last group repeats its last row, which then stores the same sum again.
            i1, i2, i3 = min(i + 1, end - 1), min(i + 2, end - 1), min(i + 3, end - 1)
            o0, o1, o2, o3 = out_rows[i], out_rows[i1], out_rows[i2], out_rows[i3]
            l0, l1, l2, l3 = left_rows[i], left_rows[i1], left_rows[i2], left_rows[i3]
            a, b, c, d = load(out, o0, j), load(out, o1, j), load(out, o2, j), load(out, o3, j)
            for k in range(right.shape[0]):
                weights = load(right, k, j)
                a += left[l0, k] * weights
                b += left[l1, k] * weights
                c += left[l2, k] * weights
                d += left[l3, k] * weights
            store(out, o0, j, a)
            store(out, o1, j, b)
            store(out, o2, j, c)
            store(out, o3, j, d)


@kernel
def add_outer(out: Matrix, left: Matrix, left_rows: Rows, right: Matrix, begin: int, end: int) -> None:
    """out += the outer product of left[left_rows[i]] and right[i], for i in [begin, end)."""
    for j in range(0, out.shape[1], LANES):
        for k in range(0, out.shape[0], 4):
            a, b, c, d = load(out, k, j), load(out, k + 1, j), load(out, k + 2, j), load(out, k + 3, j)
            for i in range(begin, end):
                row, gradient = np.uintp(left_rows[np.uintp(i)]), load(right, i, j)
                a += left[row, np.uintp(k)] * gradient
                b += left[row, np.uintp(k + 1)] * gradient
                c += left[row, np.uintp(k + 2)] * gradient
                d += left[row, np.uintp(k + 3)] * gradient
            store(out, k, j, a)
            store(out, k + 1, j, b)
            store(out, k + 2, j, c)
            store(out, k + 3, j, d)


@kernel
def hidden_layer(
    network: WeightArrays, smooth: bool, slots: TermSlots, lanes: Rows, x: Matrix, features: Matrix, slopes: Matrix
) -> None:
    """Write the features of x, and the activation's slope at each: SiLU if smooth, else ReLU."""
    for row in range(len(lanes)):
        for j in range(0, features.shape[1], LANES):
            store(features, row, j, load(network.context, lanes[row], j))
    multiply(features, slots.identity, x, slots.identity, network.first, np.intp(0), len(lanes))
    for row in range(len(lanes)):
        for j in range(0, features.shape[1], LANES):
            value = load(features, row, j)
            gate = 1.0 / (1.0 + exp(0.0 - value)) if smooth else if_less(0.0, value, 1.0, 0.0)
            store(features, row, j, value * gate)
            store(slopes, row, j, gate + value * gate * (1.0 - gate))


@kernel
def hidden_layer_backward(
    transposed: Transposed,
    gradient: WeightArrays,
    slots: TermSlots,
    lanes: Rows,
    x: Matrix,
    slopes: Matrix,
    d_features: Matrix,
    d_x: Matrix,
) -> None:
    """Add to d_x and to the first layer's gradient. This uses d_features up."""
    for row in range(len(lanes)):
        for j in range(0, slopes.shape[1], LANES):
            value = load(d_features, row, j) * load(slopes, row, j)
            store(d_features, row, j, value)
            add(gradient.context, lanes[row], j, value)
    multiply(d_x, slots.identity, d_features, slots.identity, transposed.first, np.intp(0), len(lanes))
    add_outer(gradient.first, x, slots.identity, d_features, np.intp(0), len(lanes))


@kernel
def output_layer(network: WeightArrays, slots: TermSlots, features: Matrix, outputs: Matrix) -> None:
    """Write each term's output to its slot."""
    for block in range(len(slots.counts)):
        begin = block * slots.tile
        end = begin + slots.counts[block]
        if end == begin:
            continue
        for slot in range(begin, end):
            for j in range(0, outputs.shape[1], LANES):
                store(outputs, slot, j, load(network.bias, block, j))
        multiply(outputs, slots.identity, features, slots.row, network.blocks[block], begin, end)
        for slot in range(begin, end):
            for j in range(0, outputs.shape[1], LANES):
                store(outputs, slot, j, tanh(load(outputs, slot, j)))


@kernel
def output_layer_backward(
    transposed: Transposed,
    gradient: WeightArrays,
    slots: TermSlots,
    features: Matrix,
    d_terms: Matrix,
    d_features: Matrix,
) -> None:
    """Write d_features and add to the blocks' gradient, given the gradient of each term before its tanh."""
    for row in range(len(d_features)):
        for j in range(0, d_features.shape[1], LANES):
            store(d_features, row, j, 0.0)
    for block in range(len(slots.counts)):
        begin = block * slots.tile
        end = begin + slots.counts[block]
        if end == begin:
            continue
        for slot in range(begin, end):
            for j in range(0, d_terms.shape[1], LANES):
                add(gradient.bias, block, j, load(d_terms, slot, j))
        multiply(d_features, slots.row, d_terms, slots.identity, transposed.blocks[block], begin, end)
        add_outer(gradient.blocks[block], features, slots.row, d_terms, begin, end)


@kernel
def add_terms(slots: TermSlots, first: int, last: int, outputs: Matrix, target: Matrix) -> None:
    """Add amount * output to the subject's row of target, for each term of the blocks [first, last)."""
    for block in range(first, last):
        for slot in range(block * slots.tile, block * slots.tile + slots.counts[block]):
            for j in range(0, outputs.shape[1], LANES):
                add(target, slots.row[slot], j, slots.amount[slot] * load(outputs, slot, j))


@kernel
def add_terms_backward(
    slots: TermSlots, first: int, last: int, outputs: Matrix, d_target: Matrix, d_terms: Matrix
) -> None:
    for block in range(first, last):
        for slot in range(block * slots.tile, block * slots.tile + slots.counts[block]):
            for j in range(0, outputs.shape[1], LANES):
                output = load(outputs, slot, j)
                d_output = slots.amount[slot] * load(d_target, slots.row[slot], j)
                store(d_terms, slot, j, d_output * (1.0 - output * output))
