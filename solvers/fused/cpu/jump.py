"""A SurpriseJump on a tile of subjects, forwards and backwards."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from solvers import truncated
from solvers.fields import STATE_LIMIT, SURPRISE_LIMIT
from solvers.fused.cpu.flow import StageGradients, Stages
from solvers.fused.cpu.layers import (
    Matrix,
    Rows,
    TermSlots,
    Transposed,
    WeightArrays,
    add,
    add_term,
    add_terms,
    add_terms_backward,
    hidden_layer,
    hidden_layer_backward,
    output_layer,
    output_layer_backward,
)
from solvers.vectors import LANES, clamp, if_less, inline, kernel, load, store, total


class Readings(NamedTuple):
    offsets: Int[np.ndarray, " steps+1"]
    variable: Int[np.ndarray, " readings"]
    value: Float[np.ndarray, " readings"]
    side: Int[np.ndarray, " readings"]
    source: Int[np.ndarray, " slots"]  # Scratch: the reading that each innovation came from.
    slopes: Float[np.ndarray, "readings 2"]  # Scratch: a censored one's innovation's, in the mean and the log scale.
    simulate: bool
    smooth: bool


@inline
def _dot(left: Matrix, left_row: int, right: Matrix, right_row: int, shift: int) -> float:
    products = load(left, left_row, 0) * load(right, right_row, shift)
    for j in range(LANES, left.shape[1], LANES):
        products += load(left, left_row, j) * load(right, right_row, shift + j)
    return total(products)


@inline
def _reads(readings: Readings, step: int) -> bool:
    return readings.offsets[step + 1] > readings.offsets[step]


@kernel
def _censored(readings: Readings, reading: int, expected: Matrix) -> float:
    """The innovation that is expected beyond the limit."""
    miss, side = readings.value[reading] - expected[reading, 0], readings.side[reading]
    variance = np.exp(2.0 * expected[reading, 1])
    d_miss, d_variance = truncated.moments_adjoint(miss, variance, side, (1.0, 0.0, 0.0))
    readings.slopes[reading, 0], readings.slopes[reading, 1] = -d_miss, 2 * variance * d_variance
    return truncated.moments(miss, variance, side)[0]


@kernel
def jump_step(
    network: WeightArrays,
    readout: Matrix,
    readings: Readings,
    slots: TermSlots,
    work: Stages,
    lanes: Rows,
    steps: Rows,
    expected: Matrix,
    z: Matrix,
) -> None:
    """Jump z in place on the readings of `steps`, and write what was expected."""
    x, features, hidden = work.x[0], work.features[0], z.shape[1]
    for row in range(len(lanes)):
        for j in range(0, hidden, LANES):
            store(x, row, j, load(z, row, j))
    hidden_layer(network, readings.smooth, slots, lanes, x, features, work.slopes[0])
    for block in range(len(slots.counts)):
        slots.counts[block] = 0
    for row in range(len(lanes)):
        for reading in range(readings.offsets[steps[row]], readings.offsets[steps[row] + 1]):
            block, value = 2 * readings.variable[reading], readings.value[reading]
            for part in range(2):
                direct = _dot(x, row, readout, block + part, np.intp(0))
                learned = _dot(features, row, readout, block + part, hidden)
                expected[reading, part] = readout[block + part, -1] + direct + learned
            innovation = value * np.exp(expected[reading, 1]) if readings.simulate else value - expected[reading, 0]
            if readings.side[reading]:
                innovation = z.dtype.type(_censored(readings, reading, expected))
            if abs(innovation) > SURPRISE_LIMIT:
                innovation = z.dtype.type(SURPRISE_LIMIT if innovation > 0 else -SURPRISE_LIMIT)
            readings.source[add_term(slots, block, row, innovation)] = reading
            add_term(slots, block + 1, row, z.dtype.type(1))
    output_layer(network, slots, features, work.outputs[0])
    add_terms(slots, np.intp(0), len(slots.counts), work.outputs[0], z)
    for row in range(len(lanes)):
        for j in range(0, hidden if _reads(readings, steps[row]) else 0, LANES):
            store(z, row, j, clamp(load(z, row, j), STATE_LIMIT))


@kernel
def jump_step_backward(
    transposed: Transposed,
    gradient: WeightArrays,
    readout: Matrix,
    d_readout: Matrix,
    readings: Readings,
    slots: TermSlots,
    work: Stages,
    d: StageGradients,
    lanes: Rows,
    steps: Rows,
    d_expected: Matrix,
    after: Matrix,
    d_z: Matrix,
) -> None:
    """Turn d_z, the gradient after the jump, into that before it. `jump_step` must just have run."""
    x, features, outputs, hidden = work.x[0], work.features[0], work.outputs[0], d_z.shape[1]
    for row in range(len(lanes)):
        for j in range(0, hidden if _reads(readings, steps[row]) else 0, LANES):
            state = load(after, row, j)
            store(d_z, row, j, if_less(state * state, STATE_LIMIT**2, load(d_z, row, j), 0.0))
    add_terms_backward(slots, np.intp(0), len(slots.counts), outputs, d_z, d.terms)
    output_layer_backward(transposed, gradient, slots, features, d.terms, d.features[: len(lanes)])
    for row in range(len(lanes)):
        for j in range(0, hidden, LANES):
            store(d.x, row, j, load(d_z, row, j))
    for block in range(0, len(slots.counts), 2):
        for slot in range(block * slots.tile, block * slots.tile + slots.counts[block]):
            row, reading = slots.row[slot], readings.source[slot]
            side = readings.side[reading]
            for part in range(2):
                index, change = block + part, d_expected[reading, part]
                if (side or part == 0) and abs(slots.amount[slot]) < SURPRISE_LIMIT:
                    d_innovation = _dot(d.x, row, outputs, slot, np.intp(0))
                    change += d_innovation * readings.slopes[reading, part] if side else -d_innovation
                d_readout[index, -1] += change
                for j in range(0, hidden, LANES):
                    add(d_z, row, j, change * load(readout, index, j))
                    add(d_readout, index, j, change * load(x, row, j))
                for j in range(0, features.shape[1], LANES):
                    add(d.features, row, j, change * load(readout, index, hidden + j))
                    add(d_readout, index, hidden + j, change * load(features, row, j))
    hidden_layer_backward(transposed, gradient, slots, lanes, x, work.slopes[0], d.features, d_z)
