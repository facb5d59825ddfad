"""Linear equations over a ragged batch, in closed form: a scan, and a Kalman filter. Both are differentiable."""

from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from numba import types
from torch import Tensor
from torch.autograd.function import once_differentiable

from solvers import truncated
from solvers.compiling import compiler
from solvers.vectors import kernel, loader, store, total

STATES = 16  # A constant, so that a row of the covariance is one vector.
MEAN, GAIN = STATES, STATES + 1
OUTLIER = 4.0  # A reading moves the filter no further than one this many deviations away would.

Array = np.ndarray
compiled = compiler(error_model="numpy")
row = loader(STATES, types.float64)  # The covariance shrinks by subtraction, which float32 would not survive.


def scan(
    offsets: Int[Tensor, " batch+1"],
    start: Float[Tensor, "batch size"],
    keep: Float[Tensor, "steps size"],
    add: Float[Tensor, "steps size"],
) -> Float[Tensor, "steps size"]:
    """The state before each step of z <- keep * z + add."""
    return _Scan.apply(offsets, start, keep, add)


class Filtered(NamedTuple):
    expected: Float[Tensor, " readings"]  # Given every reading listed before it.
    variance: Float[Tensor, " readings"]
    mean: Float[Tensor, "batch states"]  # After the last reading. This and the covariance have no gradient.
    covariance: Float[Tensor, "batch states states"]


def kalman(
    offsets: Int[Tensor, " batch+1"],
    mean: Float[Tensor, "batch states"],
    covariance: Float[Tensor, "batch states states"],
    stationary: Float[Tensor, "batch states states"],
    keep: Float[Tensor, "readings states"],
    loading: Float[Tensor, "readings states"],
    value: Float[Tensor, " readings"],
    noise: Float[Tensor, " readings"],
    censored: Int[Tensor, " readings"] | None = None,
) -> Filtered:
    """Filter Ornstein-Uhlenbeck states, seen as value = loading · state + noise of this variance.

    Each state keeps the share `keep` of itself between a reading and the one before. After a `censored` reading,
    marked as in `Sparse`, the belief is the Gaussian with the posterior's mean and covariance.
    """
    sides = torch.zeros(len(value), dtype=torch.int8) if censored is None else censored
    return Filtered(*_Kalman.apply(offsets, sides, mean, covariance, stationary, keep, loading, value, noise))


def arrays(*tensors: Tensor) -> tuple[Array, ...]:
    return tuple(tensor.detach().contiguous().numpy() for tensor in tensors)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, offsets: Tensor, start: Tensor, keep: Tensor, add: Tensor) -> Tensor:
        states = keep.new_empty(keep.shape)
        _scan(*arrays(offsets, start, keep, add, states))
        context.save_for_backward(offsets, keep, states)
        return states

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_states: Tensor) -> tuple[Tensor | None, ...]:
        offsets, keep, states = context.saved_tensors
        d_start, d_add = keep.new_zeros(len(offsets) - 1, keep.shape[1]), keep.new_empty(keep.shape)
        _scan_backward(*arrays(offsets, keep, d_states, d_start, d_add))
        return None, d_start, d_add * states, d_add


@compiled
def _scan(offsets: Array, start: Array, keep: Array, add: Array, states: Array) -> None:
    for lane in range(len(start)):
        z = start[lane].copy()
        for step in range(offsets[lane], offsets[lane + 1]):
            for i in range(len(z)):
                states[step, i] = z[i]
                z[i] = keep[step, i] * z[i] + add[step, i]


@compiled
def _scan_backward(offsets: Array, keep: Array, d_states: Array, d_start: Array, d_add: Array) -> None:
    for lane in range(len(d_start)):
        for step in range(offsets[lane + 1] - 1, offsets[lane] - 1, -1):
            for i in range(keep.shape[1]):
                d_add[step, i] = d_start[lane, i]
                d_start[lane, i] = keep[step, i] * d_start[lane, i] + d_states[step, i]


class _Kalman(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, offsets: Tensor, sides: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = tuple(like.new_empty(like.shape) for like in (inputs[-1], inputs[-1], inputs[0], inputs[1]))
        _filter(*arrays(offsets, sides), FilterInputs(*arrays(*inputs)), arrays(*outputs))
        context.save_for_backward(offsets, sides, *inputs)
        context.mark_non_differentiable(*outputs[2:])
        return outputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_expected: Tensor, d_variance: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        offsets, sides, *inputs = context.saved_tensors
        gradients = [like.new_empty(like.shape) for like in inputs]
        _filter_backward(
            *arrays(offsets, sides),
            FilterInputs(*arrays(*inputs)),
            d_expected.contiguous().numpy(),
            d_variance.contiguous().numpy(),
            FilterInputs(*arrays(*gradients)),
        )
        return None, None, *gradients


class FilterInputs(NamedTuple):
    """The filter's inputs, or their gradients."""

    mean: Array
    covariance: Array
    stationary: Array
    keep: Array
    loading: Array
    value: Array
    noise: Array


@kernel
def _update(model: FilterInputs, lane: int, k: int, side: int, before: Array, after: Array) -> tuple[float, float]:
    """Move a belief up to reading k and past it. Its rows are the covariance's, then MEAN, then GAIN."""
    stationary, a, h = model.stationary[lane], row(model.keep, k, 0), row(model.loading, k, 0)
    mean, gain = a * row(before, MEAN, 0), 0.0 * h
    for i in range(STATES):
        limiting = row(stationary, i, 0)
        covariance = limiting + model.keep[k, i] * a * (row(before, i, 0) - limiting)
        store(after, i, 0, covariance)
        gain += model.loading[k, i] * covariance
    expected, variance = total(h * mean), total(h * gain) + model.noise[k]
    innovation, information = _innovation(model.value[k] - expected, variance, side)
    store(after, MEAN, 0, mean + gain * (innovation / variance))
    store(after, GAIN, 0, gain)
    share = gain * (information / variance)
    for i in range(STATES):
        store(after, i, 0, row(after, i, 0) - after[GAIN, i] * share)
    return expected, variance


@kernel
def _innovation(miss: float, variance: float, side: int) -> tuple[float, float]:
    """With the share that the reading gives of an exact one's information."""
    if side:
        return truncated.moments(miss, variance, side)[:2]
    limit = OUTLIER * np.sqrt(variance)
    return min(max(miss, -limit), limit), 1.0


@kernel
def _begin(model: FilterInputs, lane: int, belief: Array) -> None:
    for i in range(STATES):
        store(belief, i, 0, row(model.covariance[lane], i, 0))
    store(belief, MEAN, 0, row(model.mean, lane, 0))


@compiled
def _filter(offsets: Array, sides: Array, model: FilterInputs, outputs: tuple[Array, ...]) -> None:
    expected, variance, final_mean, final_covariance = outputs
    belief = np.empty((STATES + 2, STATES))
    for lane in range(len(model.mean)):
        _begin(model, lane, belief)
        for k in range(offsets[lane], offsets[lane + 1]):
            expected[k], variance[k] = _update(model, lane, k, sides[k], belief, belief)
        store(final_mean, lane, 0, row(belief, MEAN, 0))
        for i in range(STATES):
            store(final_covariance[lane], i, 0, row(belief, i, 0))


@compiled
def _filter_backward(
    offsets: Array, sides: Array, model: FilterInputs, d_expected: Array, d_variance: Array, d: FilterInputs
) -> None:
    longest = np.diff(offsets).max()
    beliefs, moments = np.empty((longest + 1, STATES + 2, STATES)), np.empty((longest, 2))
    d_belief, d_stationary = np.empty((STATES + 2, STATES)), np.empty((STATES, STATES))
    for lane in range(len(model.mean)):
        first, count = offsets[lane], offsets[lane + 1] - offsets[lane]
        _begin(model, lane, beliefs[0])
        for n in range(count):
            moments[n, 0], moments[n, 1] = _update(model, lane, first + n, sides[first + n], beliefs[n], beliefs[n + 1])
        d_belief[:], d_stationary[:] = 0, 0
        for n in range(count - 1, -1, -1):
            k = first + n
            outputs = (moments[n, 0], moments[n, 1], float(d_expected[k]), float(d_variance[k]))
            _absorb_backward(model, d, lane, k, sides[k], beliefs[n], beliefs[n + 1], outputs, d_belief, d_stationary)
        store(d.mean, lane, 0, row(d_belief, MEAN, 0))
        for i in range(STATES):
            store(d.covariance[lane], i, 0, row(d_belief, i, 0))
            store(d.stationary[lane], i, 0, row(d_stationary, i, 0))


@kernel
def _absorb_backward(
    model: FilterInputs,
    d: FilterInputs,
    lane: int,
    k: int,
    side: int,
    before: Array,
    after: Array,
    outputs: tuple[float, float, float, float],
    d_belief: Array,
    d_stationary: Array,
) -> None:
    """Turn d_belief, the gradient after reading k, into that before it. Like the covariance, it stays symmetric."""
    expected, variance, d_expected, d_variance = outputs
    a, h, gain, d_mean = row(model.keep, k, 0), row(model.loading, k, 0), row(after, GAIN, 0), row(d_belief, MEAN, 0)
    miss, stationary = model.value[k] - expected, model.stationary[lane]
    innovation, information = _innovation(miss, variance, side)
    clipped, along, pulled = innovation != miss, total(d_mean * gain), 0.0 * h
    for i in range(STATES):
        pulled += after[GAIN, i] * row(d_belief, i, 0)
    shrunk = total(pulled * gain)
    if side:
        by_value, own = truncated.moments_adjoint(miss, variance, side, (along / variance, -shrunk / variance, 0.0))
        by_variance = d_variance + own + (information * shrunk - along * innovation) / variance**2
    else:
        by_value = 0.0 if clipped else along / variance
        by_variance = d_variance + (shrunk - along * innovation * (0.5 if clipped else 1.0)) / variance**2
    by_gain = (d_mean * innovation - 2.0 * information * pulled) * (1 / variance) + by_variance * h
    d.value[k], d.noise[k] = by_value, by_variance
    d_mean += (d_expected - by_value) * h
    store(d_belief, GAIN, 0, by_gain)
    store(d_belief, MEAN, 0, a * d_mean)
    by_loading = by_variance * gain + (d_expected - by_value) * a * row(before, MEAN, 0)
    by_keep = d_mean * row(before, MEAN, 0)
    for i in range(STATES):
        limiting, both = row(stationary, i, 0), model.keep[k, i] * a
        excess = row(before, i, 0) - limiting
        by_covariance = row(d_belief, i, 0) + 0.5 * (d_belief[GAIN, i] * h + model.loading[k, i] * by_gain)
        by_loading += d_belief[GAIN, i] * (limiting + both * excess)
        by_keep += 2.0 * model.keep[k, i] * by_covariance * excess
        store(d_stationary, i, 0, row(d_stationary, i, 0) + by_covariance * (1.0 - both))
        store(d_belief, i, 0, by_covariance * both)
    store(d.loading, k, 0, by_loading)
    store(d.keep, k, 0, by_keep)
