"""A SurpriseJump on a tile of subjects, forwards and backwards."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from solvers.fields import STATE_LIMIT, SURPRISE_LIMIT
from solvers.fused.cpu.flow import Adjoints, Stages
from solvers.fused.cpu.layers import (
    Filing,
    Matrix,
    Network,
    Rows,
    Transposed,
    add,
    add_terms,
    add_terms_backward,
    file_term,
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
    source: Int[np.ndarray, " slots"]  # Scratch: the reading that filed each surprise.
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
def jump_step(
    network: Network,
    readout: Matrix,
    readings: Readings,
    filing: Filing,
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
    hidden_layer(network, readings.smooth, filing, lanes, x, features, work.slopes[0])
    for block in range(len(filing.counts)):
        filing.counts[block] = 0
    for row in range(len(lanes)):
        for reading in range(readings.offsets[steps[row]], readings.offsets[steps[row] + 1]):
            block, value = 2 * readings.variable[reading], readings.value[reading]
            for part in range(2):
                direct = _dot(x, row, readout, block + part, np.intp(0))
                learned = _dot(features, row, readout, block + part, hidden)
                expected[reading, part] = readout[block + part, -1] + direct + learned
            surprise = value * np.exp(expected[reading, 1]) if readings.simulate else value - expected[reading, 0]
            if abs(surprise) > SURPRISE_LIMIT:
                surprise = z.dtype.type(SURPRISE_LIMIT if surprise > 0 else -SURPRISE_LIMIT)
            readings.source[file_term(filing, block, row, surprise)] = reading
            file_term(filing, block + 1, row, z.dtype.type(1))
    output_layer(network, filing, features, work.outputs[0])
    add_terms(filing, np.intp(0), len(filing.counts), work.outputs[0], z)
    for row in range(len(lanes)):
        for j in range(0, hidden if _reads(readings, steps[row]) else 0, LANES):
            store(z, row, j, clamp(load(z, row, j), STATE_LIMIT))


@kernel
def jump_step_backward(
    transposed: Transposed,
    gradient: Network,
    readout: Matrix,
    d_readout: Matrix,
    readings: Readings,
    filing: Filing,
    work: Stages,
    d: Adjoints,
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
    add_terms_backward(filing, np.intp(0), len(filing.counts), outputs, d_z, d.terms)
    output_layer_backward(transposed, gradient, filing, features, d.terms, d.features[: len(lanes)])
    for row in range(len(lanes)):
        for j in range(0, hidden, LANES):
            store(d.x, row, j, load(d_z, row, j))
    for block in range(0, len(filing.counts), 2):
        for slot in range(block * filing.tile, block * filing.tile + filing.counts[block]):
            row = filing.row[slot]
            for part in range(2):
                index, change = block + part, d_expected[readings.source[slot], part]
                if part == 0 and abs(filing.amount[slot]) < SURPRISE_LIMIT:
                    change -= _dot(d.x, row, outputs, slot, np.intp(0))
                d_readout[index, -1] += change
                for j in range(0, hidden, LANES):
                    add(d_z, row, j, change * load(readout, index, j))
                    add(d_readout, index, j, change * load(x, row, j))
                for j in range(0, features.shape[1], LANES):
                    add(d.features, row, j, change * load(readout, index, hidden + j))
                    add(d_readout, index, hidden + j, change * load(features, row, j))
    hidden_layer_backward(transposed, gradient, filing, lanes, x, work.slopes[0], d.features, d_z)
