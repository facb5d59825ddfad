"""An assumed-density filter over a ragged batch: a Gaussian belief about a state whose drift and readout are neural.

With s a layer of sigmoids, a step of flow and a reading are

    x += relax * (s(x Into + drive) Target - x) + sqrt(relax * (2 - relax)) * (1 + s(x Into + drive) Volatility) * shock
    y = loading · x + skip * index + output · s(x Readout + index * link + bias) + noise,  index = slope · x + offset

Each layer is linearised over the belief's whole spread, and not just at its mean. It runs on the CPU.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.autograd.function import once_differentiable

from solvers.control import Control
from solvers.density.blocks import Array, copy, put, row
from solvers.density.steps import WORK, absorb, absorb_adjoint, flow, flow_adjoint
from solvers.linear import STATES, arrays
from solvers.vectors import entry, inline

Beliefs = Float[Tensor, "rows states+1 states"]  # The rows of a covariance, and then the mean.


class Dynamics(NamedTuple):
    """The terms of the equations. `solvers.density.steps` names their rows and columns."""

    relax: Float[Tensor, "steps states"]
    drive: Float[Tensor, "steps states"]
    drift: Float[Tensor, "3 states states"]
    readout: Float[Tensor, "variables states states"]
    response: Float[Tensor, "variables 6 states"]
    terms: Float[Tensor, "readings terms"]  # In the order of `control.readings.by_channel`.


def filter_readings(
    dynamics: Dynamics, start: Beliefs, control: Control, knots: Int[Tensor, " kept"]
) -> tuple[Float[Tensor, "readings 2"], Beliefs]:
    """Each reading's mean and variance given all listed before it, and the beliefs at these knots.

    A reading of NaN is only forecast. Gradients need every reading to be a number, and do not pass through beliefs.
    """
    (kept, place), readings = knots.unique(return_inverse=True), control.readings
    slot = torch.full((len(control) + control.steps,), -1).index_put((kept,), torch.arange(len(kept)))
    own = torch.empty(len(readings), dtype=torch.int64).index_put(
        (readings.by_channel[1],), torch.arange(len(readings))
    )
    records = arrays(
        control.offsets, readings.offsets, readings.channel.long(), readings.value, readings.sides, own, slot
    )
    relax, drive, drift, readout, *rest = dynamics
    drift, readout = torch.stack([drift, drift.mT], 1).flatten(0, 1), torch.stack([readout, readout.mT], 1)
    taped = torch.is_grad_enabled() * (control.steps + len(readings))
    moments, beliefs = _Filter.apply(records, len(kept), taped, start, relax, drive, drift, readout, *rest)
    return moments, beliefs.index_select(0, place)


class _Filter(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, records: tuple[Array, ...], kept: int, taped: int, start: Tensor, *dynamics: Tensor
    ) -> tuple[Tensor, Tensor]:
        beliefs, tape, work = (start.new_empty(rows, STATES + 1, STATES) for rows in (kept, taped, WORK + 1))
        moments, context.inputs = start.new_empty(len(dynamics[-1]), 2), (records, arrays(*dynamics), tape.numpy())
        _forward(*context.inputs, *arrays(start, moments, beliefs, work))
        context.mark_non_differentiable(beliefs)
        return moments, beliefs

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_moments: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        records, dynamics, _ = context.inputs
        d, d_start = tuple(map(np.zeros_like, dynamics)), d_moments.new_zeros(len(records[0]) - 1, STATES + 1, STATES)
        _backward(*context.inputs, d, *arrays(d_moments, d_start, d_start.new_empty(WORK, STATES + 1, STATES)))
        return None, None, None, d_start, *map(torch.from_numpy, d)


@inline
def _keep(beliefs: Array, place: int, belief: Array) -> None:
    if 0 <= place < len(beliefs):
        copy(beliefs[place], belief)


@entry
def _forward(
    records: Any, dynamics: Any, tape: Array, start: Array, moments: Array, beliefs: Array, work: Array
) -> None:
    """The tape holds the belief before each step and each reading, in the order that they happen."""
    offsets, firsts, variable, value, side, own, slot = records
    (relax, drive, drift, readout, response, terms), belief = dynamics, work[WORK]
    for lane in range(len(start)):
        copy(belief, start[lane])
        _keep(beliefs, slot[lane], belief)
        for step in range(offsets[lane], offsets[lane + 1]):
            if relax[step, 0] > 0:
                _keep(tape, step + firsts[step], belief)
                flow(drift, row(relax, step), row(drive, step), belief, work)
            for k in range(firsts[step], firsts[step + 1]):
                _keep(tape, step + k + 1, belief)
                v = variable[k]
                moments[k, 0], moments[k, 1] = absorb(
                    readout[v], response[v], terms[own[k] :], value[k], side[k], belief, work
                )
            _keep(beliefs, slot[len(start) + step], belief)


@entry
def _backward(records: Any, dynamics: Any, tape: Array, d: Any, d_moments: Array, d_start: Array, work: Array) -> None:
    (offsets, firsts, variable, value, side, own, _), (relax, drive, drift, readout, response, terms) = (
        records,
        dynamics,
    )
    d_relax, d_drive, d_drift, d_readout, d_response, d_terms = d
    for lane in range(len(d_start)):
        for step in range(offsets[lane + 1] - 1, offsets[lane] - 1, -1):
            for k in range(firsts[step + 1] - 1, firsts[step] - 1, -1):
                v = variable[k]
                d_own = d_readout[v], d_response[v], d_terms[own[k] :], d_moments[k], d_start[lane]
                inputs = readout[v], response[v], terms[own[k] :]
                absorb_adjoint(inputs, value[k], side[k], tape[step + k + 1], d_own, work)
            if relax[step, 0] > 0:
                before = row(relax, step), row(drive, step), tape[step + firsts[step]]
                by_relax, by_drive = flow_adjoint(drift, *before, d_drift, d_start[lane], work)
                put(d_relax, step, by_relax)
                put(d_drive, step, by_drive)
