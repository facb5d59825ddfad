"""One step of an MLPField's flow on a tile of subjects, forwards and backwards."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from solvers.control import TIME
from solvers.fields import RATE_RANGE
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
from solvers.vectors import LANES, Vector, exp, expm1, if_less, inline, kernel, load, store


class Flow(NamedTuple):
    """The field's settings, its scheme, and what drives it. An absent part has no rows."""

    log_rate: Float[np.ndarray, "1 hidden"]
    noise: Float[np.ndarray, "steps hidden"]
    inputs: Float[np.ndarray, "steps inputs"]
    offsets: Int[np.ndarray, " steps+1"]
    channel: Int[np.ndarray, " moves"]
    value: Float[np.ndarray, " moves"]
    scheme: Float[np.ndarray, "2 stages"]  # Nodes, then weights.
    channels: int
    smooth: bool


class Stages(NamedTuple):
    """What each stage leaves for the backward pass. The extra drive and decay are the stages' mix."""

    x: Float[np.ndarray, "stages tile hidden+inputs"]
    features: Float[np.ndarray, "stages tile width"]
    slopes: Float[np.ndarray, "stages tile width"]
    outputs: Float[np.ndarray, "stages slots hidden"]
    drive: Float[np.ndarray, "stages+1 tile hidden"]
    decay: Float[np.ndarray, "stages+1 tile hidden"]


@inline
def _shares(decay: Vector) -> tuple[Vector, Vector]:
    """How much of the state survives a step with this decay, and how much of the drive arrives."""
    lost = 0.0 - expm1(0.0 - decay)
    return 1.0 - lost, if_less(decay * decay, 1e-36, 1.0, lost / decay)


@kernel
def _advance(relaxes: bool, rows: int, z: Matrix, node: float, drive: Matrix, decay: Matrix, out: Matrix) -> None:
    for row in range(rows):
        for j in range(0, z.shape[1], LANES):
            state, change = load(z, row, j), node * load(drive, row, j)
            if relaxes:
                pull = node * load(decay, row, j)
                change = _shares(pull)[1] * (change - pull * state)
            store(out, row, j, state + change)


@inline
def _advance_backward(z: Vector, drive: Vector, decay: Vector, d_out: Vector) -> tuple[Vector, Vector, Vector]:
    kept, share = _shares(decay)
    series = decay * (1 / 3 - decay * (1 / 8)) - 1 / 2
    d_share = if_less(decay * decay, 1e-6, series, (kept - share) / decay)
    return d_out * kept, d_out * share, d_out * (drive * d_share - z * kept)


@kernel
def flow_step(
    network: WeightArrays, flow: Flow, slots: TermSlots, work: Stages, lanes: Rows, steps: Rows, z: Matrix, out: Matrix
) -> None:
    """Write to `out` where the subjects `lanes` arrive from z after their `steps`."""
    rows, hidden, stages = len(lanes), z.shape[1], flow.scheme.shape[1]
    relaxes, diffuses = len(flow.log_rate) > 0, len(flow.noise) > 0
    rate_block, noise_block = flow.channels, len(slots.counts) - 1
    for block in range(len(slots.counts)):
        slots.counts[block] = 0
    for row in range(rows):
        for move in range(flow.offsets[steps[row]], flow.offsets[steps[row] + 1]):
            add_term(slots, np.intp(flow.channel[move]), row, flow.value[move])
            if relaxes and flow.channel[move] == TIME:
                add_term(slots, rate_block, row, flow.value[move])
        if diffuses:
            add_term(slots, noise_block, row, z.dtype.type(1))

    for stage in range(stages):
        x, outputs, drive, decay = work.x[stage], work.outputs[stage], work.drive[stage], work.decay[stage]
        if stage:
            _advance(relaxes, rows, z, flow.scheme[0, stage], work.drive[stage - 1], work.decay[stage - 1], x)
        for row in range(rows):
            for j in range(0, hidden, LANES):
                store(drive, row, j, 0.0)
                store(decay, row, j, 0.0)
                if stage == 0:
                    store(x, row, j, load(z, row, j))
            for column in range(flow.inputs.shape[1]):
                x[row, hidden + column] = flow.inputs[steps[row], column]
        hidden_layer(network, flow.smooth, slots, lanes, x, work.features[stage], work.slopes[stage])
        output_layer(network, slots, work.features[stage], outputs)
        add_terms(slots, np.intp(relaxes), flow.channels, outputs, drive)
        for slot in range(slots.counts[TIME] if relaxes else 0):
            for j in range(0, hidden, LANES):
                log_rate = load(flow.log_rate, 0, j) + RATE_RANGE * load(outputs, rate_block * slots.tile + slot, j)
                pull = slots.amount[slot] * exp(log_rate)
                store(decay, slots.row[slot], j, pull)
                add(drive, slots.row[slot], j, pull * load(outputs, slot, j))
        for row in range(rows if diffuses else 0):
            for j in range(0, hidden, LANES):
                add(drive, row, j, load(outputs, noise_block * slots.tile + row, j) * load(flow.noise, steps[row], j))
        mixed_drive, mixed_decay, weight = work.drive[stages], work.decay[stages], flow.scheme[1, stage]
        for row in range(rows):
            for j in range(0, hidden, LANES):
                more_drive, more_decay = weight * load(drive, row, j), weight * load(decay, row, j)
                store(mixed_drive, row, j, more_drive + load(mixed_drive, row, j) if stage else more_drive)
                store(mixed_decay, row, j, more_decay + load(mixed_decay, row, j) if stage else more_decay)
    _advance(relaxes, rows, z, z.dtype.type(1), work.drive[stages], work.decay[stages], out)


class StageGradients(NamedTuple):
    """Scratch for the backward pass. Drive and decay hold the mix's gradient, then the current stage's."""

    x: Float[np.ndarray, "tile hidden"]
    features: Float[np.ndarray, "tile width"]
    terms: Float[np.ndarray, "slots hidden"]
    drive: Float[np.ndarray, "2 tile hidden"]
    decay: Float[np.ndarray, "2 tile hidden"]


@kernel
def flow_step_backward(
    transposed: Transposed,
    gradient: WeightArrays,
    d_log_rate: Matrix,
    flow: Flow,
    slots: TermSlots,
    work: Stages,
    d: StageGradients,
    lanes: Rows,
    steps: Rows,
    z: Matrix,
    d_z: Matrix,
) -> None:
    """Turn d_z, the gradient at the arrival, into that at z. `flow_step` must just have run."""
    rows, hidden, stages = len(lanes), z.shape[1], flow.scheme.shape[1]
    relaxes, diffuses = len(flow.log_rate) > 0, len(flow.noise) > 0
    rate_block, noise_block = flow.channels, len(slots.counts) - 1
    d_drive, d_decay = d.drive[1], d.decay[1]
    for row in range(rows):
        for j in range(0, hidden, LANES):
            by_state = by_drive = by_decay = load(d_z, row, j)
            if relaxes:
                mixed_drive, mixed_decay = load(work.drive[stages], row, j), load(work.decay[stages], row, j)
                by_state, by_drive, by_decay = _advance_backward(load(z, row, j), mixed_drive, mixed_decay, by_state)
            store(d_z, row, j, by_state)
            store(d.drive[0], row, j, by_drive)
            store(d.decay[0], row, j, by_decay)
            store(d.x, row, j, 0.0)

    for stage in range(stages - 1, -1, -1):
        outputs, drive, decay = work.outputs[stage], work.drive[stage], work.decay[stage]
        # A stage feeds the mix and the next stage's point, whose gradient is in d.x.
        node, weight = flow.scheme[0, (stage + 1) % stages], flow.scheme[1, stage]
        for row in range(rows):
            for j in range(0, hidden, LANES):
                by_state = by_drive = by_decay = load(d.x, row, j)
                if relaxes and stage + 1 < stages:
                    by_state, by_drive, by_decay = _advance_backward(
                        load(z, row, j), node * load(drive, row, j), node * load(decay, row, j), by_state
                    )
                add(d_z, row, j, by_state)
                store(d_drive, row, j, weight * load(d.drive[0], row, j) + node * by_drive)
                store(d_decay, row, j, weight * load(d.decay[0], row, j) + node * by_decay)
                store(d.x, row, j, 0.0)
        add_terms_backward(slots, np.intp(relaxes), flow.channels, outputs, d_drive, d.terms)
        for slot in range(slots.counts[TIME] if relaxes else 0):
            row, rate_slot = slots.row[slot], rate_block * slots.tile + slot
            for j in range(0, hidden, LANES):
                target, scaling, pull = load(outputs, slot, j), load(outputs, rate_slot, j), load(decay, row, j)
                by_log_rate = pull * (load(d_decay, row, j) + target * load(d_drive, row, j))
                store(d.terms, slot, j, pull * load(d_drive, row, j) * (1.0 - target * target))
                store(d.terms, rate_slot, j, RATE_RANGE * by_log_rate * (1.0 - scaling * scaling))
                add(d_log_rate, np.intp(0), j, by_log_rate)
        for row in range(rows if diffuses else 0):
            slot = noise_block * slots.tile + row
            for j in range(0, hidden, LANES):
                output = load(outputs, slot, j)
                store(
                    d.terms, slot, j, load(d_drive, row, j) * load(flow.noise, steps[row], j) * (1.0 - output * output)
                )
        output_layer_backward(transposed, gradient, slots, work.features[stage], d.terms, d.features[:rows])
        hidden_layer_backward(transposed, gradient, slots, lanes, work.x[stage], work.slopes[stage], d.features, d.x)
    for row in range(rows):
        for j in range(0, hidden, LANES):
            add(d_z, row, j, load(d.x, row, j))
