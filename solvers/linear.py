"""Linear equations over a ragged batch, in closed form: a scan, and a Kalman filter. Both are differentiable."""

from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from numba import njit
from torch import Tensor
from torch.autograd.function import once_differentiable

STATES = 16  # A constant, so that the filter's loops unroll into vector instructions.
OUTLIER = 4.0  # A reading moves the filter no further than one this many deviations away would.

Array = np.ndarray
compiled = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})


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
) -> Filtered:
    """Filter Ornstein-Uhlenbeck states, seen as value = loading · state + noise of this variance.

    Each state keeps the share `keep` of itself between a reading and the one before.
    """
    return Filtered(*_Kalman.apply(offsets, mean, covariance, stationary, keep, loading, value, noise))


def _arrays(*tensors: Tensor) -> tuple[Array, ...]:
    return tuple(tensor.detach().contiguous().numpy() for tensor in tensors)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, offsets: Tensor, start: Tensor, keep: Tensor, add: Tensor) -> Tensor:
        states = keep.new_empty(keep.shape)
        _scan(*_arrays(offsets, start, keep, add, states))
        context.save_for_backward(offsets, keep, states)
        return states

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_states: Tensor) -> tuple[Tensor | None, ...]:
        offsets, keep, states = context.saved_tensors
        d_start, d_add = keep.new_zeros(len(offsets) - 1, keep.shape[1]), keep.new_empty(keep.shape)
        _scan_backward(*_arrays(offsets, keep, d_states, d_start, d_add))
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
    def forward(context: Any, offsets: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = tuple(like.new_empty(like.shape) for like in (inputs[-1], inputs[-1], inputs[0], inputs[1]))
        _filter(offsets.numpy(), _arrays(*inputs), _arrays(*outputs))
        context.save_for_backward(offsets, *inputs)
        context.mark_non_differentiable(*outputs[2:])
        return outputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_expected: Tensor, d_variance: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        offsets, *inputs = context.saved_tensors
        gradients = [like.new_empty(like.shape) for like in inputs]
        _filter_backward(offsets.numpy(), _arrays(*inputs), *_arrays(d_expected, d_variance), _arrays(*gradients))
        return None, *gradients


@compiled
def absorb(
    mean: Array, cov: Array, stationary: Array, keep: Array, loading: Array, value: float, noise: float, gain: Array
) -> tuple[float, float]:
    """Move one subject's belief, in place, up to a reading and past it. `gain` gets cov · loading."""
    expected, variance = 0.0, noise
    for i in range(STATES):
        mean[i] *= keep[i]
        total = 0.0
        for j in range(STATES):
            cov[i, j] = stationary[i, j] + keep[i] * keep[j] * (cov[i, j] - stationary[i, j])
            total += cov[i, j] * loading[j]
        gain[i] = total
        expected += loading[i] * mean[i]
        variance += loading[i] * total
    limit = OUTLIER * np.sqrt(variance)
    pull = min(max(value - expected, -limit), limit) / variance
    for i in range(STATES):
        mean[i] += gain[i] * pull
        share = gain[i] / variance
        for j in range(STATES):
            cov[i, j] -= share * gain[j]
    return expected, variance


@compiled
def _filter(offsets: Array, inputs: tuple[Array, ...], outputs: tuple[Array, ...]) -> None:
    mean, cov, stationary, keep, loading, value, noise = inputs
    expected, variance, final_mean, final_cov = outputs
    gain = np.empty(STATES)
    for lane in range(len(mean)):
        m, p, s = mean[lane].astype(np.float64), cov[lane].astype(np.float64), stationary[lane]
        for k in range(offsets[lane], offsets[lane + 1]):
            expected[k], variance[k] = absorb(m, p, s, keep[k], loading[k], value[k], noise[k], gain)
        final_mean[lane], final_cov[lane] = m, p


@compiled
def _filter_backward(
    offsets: Array, inputs: tuple[Array, ...], d_expected: Array, d_variance: Array, gradients: tuple[Array, ...]
) -> None:
    mean, cov, stationary, keep, loading, value, noise = inputs
    d_mean, d_cov, d_stationary, d_keep, d_loading, d_value, d_noise = gradients
    longest = np.diff(offsets).max()
    means, covs = np.empty((longest + 1, STATES)), np.empty((longest + 1, STATES, STATES))
    gains, moments, d_gain = np.empty((longest, STATES)), np.empty((longest, 2)), np.empty(STATES)
    for lane in range(len(mean)):
        first, count, s = offsets[lane], offsets[lane + 1] - offsets[lane], stationary[lane]
        means[0], covs[0] = mean[lane], cov[lane]
        for n in range(count):
            k = first + n
            for i in range(STATES):
                means[n + 1, i] = means[n, i]
                for j in range(STATES):
                    covs[n + 1, i, j] = covs[n, i, j]
            moments[n] = absorb(means[n + 1], covs[n + 1], s, keep[k], loading[k], value[k], noise[k], gains[n])

        # The covariance's gradient is kept symmetric, like the covariance.
        d_m, d_p, d_s = np.zeros(STATES), np.zeros((STATES, STATES)), np.zeros((STATES, STATES))
        for n in range(count - 1, -1, -1):
            k, variance, p = first + n, moments[n, 1], covs[n]
            a, h, gain = keep[k], loading[k], gains[n]
            limit = OUTLIER * np.sqrt(variance)
            surprise = min(max(value[k] - moments[n, 0], -limit), limit)
            clipped, along, quadratic = abs(surprise) == limit, 0.0, 0.0
            for i in range(STATES):
                total = 0.0
                for j in range(STATES):
                    total += d_p[i, j] * gain[j]
                d_gain[i] = (d_m[i] * surprise - 2 * total) / variance
                along += d_m[i] * gain[i]
                quadratic += total * gain[i]
            d_value[k] = 0.0 if clipped else along / variance
            by_variance = d_variance[k] + (quadratic - along * surprise * (0.5 if clipped else 1.0)) / variance**2
            by_expected, d_noise[k] = d_expected[k] - d_value[k], by_variance
            for i in range(STATES):
                d_gain[i] += by_variance * h[i]
            for i in range(STATES):
                d_m[i] += by_expected * h[i]
                by_loading, by_keep = 0.0, 0.0
                for j in range(STATES):
                    excess, both = p[i, j] - s[i, j], a[i] * a[j]
                    by_cov = d_p[i, j] + 0.5 * (d_gain[i] * h[j] + h[i] * d_gain[j])
                    by_loading += (s[i, j] + both * excess) * d_gain[j]
                    by_keep += by_cov * excess * a[j]
                    d_s[i, j] += by_cov * (1 - both)
                    d_p[i, j] = by_cov * both
                d_loading[k, i] = by_loading + by_variance * gain[i] + by_expected * a[i] * means[n, i]
                d_keep[k, i] = 2 * by_keep + d_m[i] * means[n, i]
                d_m[i] *= a[i]
        d_mean[lane], d_cov[lane], d_stationary[lane] = d_m, d_p, d_s
