"""The two steps of the assumed-density filter, each with its adjoint.

A belief is the rows of a covariance and then a mean. States are row vectors. An adjoint takes its step again, and
then turns `d_belief` from the gradient after that step into the gradient before it.

The steps are inlined. Compiled apart, their products would be fused one way in a new process and another in the cache.
"""

import numpy as np

from solvers import truncated
from solvers.density.blocks import Array, add, add_product, put, row, times, transpose
from solvers.linear import STATES
from solvers.vectors import Vector, element, if_less, inline, sqrt, total

MEAN = STATES
SMOOTHING = 2.0  # With it, softening a sigmoid by its input's variance is about its Gaussian expectation.
MOST_INNOVATION, MOST_SQUARE = 4.0, 16.0  # In the readings' units, and as a squared z-score.
LEAST_NOISE, MOST_LOG_NOISE = 1e-4, 6.0  # Of a variance.

INTO, TARGET, VOLATILITY = 0, 2, 4  # The matrices of `drift`. Each is followed by its transpose.
LOADING, LINK, OUTPUT, NOISE, SKEW, SKIP = range(6)  # The rows of a variable's `response`.
SLOPE, BIAS, OFFSET, LOG_NOISE, TERMS = 0, STATES, 2 * STATES, 2 * STATES + 1, 2 * STATES + 2  # A reading's `terms`.
SPREAD, SLOPES, TRANSITION, CARRIED, FIRST, SECOND, THIRD, WEIGHTS, _TRANSPOSED, WORK = range(10)  # Scratch matrices.

Units = tuple[Vector, Vector, Vector]


@inline
def _units(belief: Array, weights: Array, bias: Vector, work: Array) -> Units:
    """For a layer of sigmoids a / sqrt(t + a²): the mean input a, the softness t, and that inverse root."""
    add_product(work[SPREAD], 0, belief, weights)
    variance = row(weights, 0) * row(work[SPREAD], 0)
    for i in range(1, STATES):
        variance += row(weights, i) * row(work[SPREAD], i)
    a, t = bias + times(row(belief, MEAN), weights), 1 + SMOOTHING * if_less(variance, 0.0, 0.0, variance)
    return a, t, 1 / sqrt(t + a * a)


@inline
def _outputs(units: Units) -> tuple[Vector, Vector]:
    """Each unit's expected value and slope."""
    a, t, root = units
    return a * root, t * root * root * root


@inline
def _units_adjoint(
    belief: Array, weights: Array, units: Units, d_outputs: tuple[Vector, Vector], d: tuple[Array, Array], work: Array
) -> Vector:
    """The gradient of the bias. `weights` is a matrix and its transpose, and `d` is (d_belief, d_weights)."""
    (a, t, root), (d_value, d_slope), (d_belief, d_weights) = units, d_outputs, d
    cube = root * root * root
    d_a = cube * t * (d_value - 3 * d_slope * a * root * root)
    d_variance = SMOOTHING * cube * (d_slope * (1 - 1.5 * t * root * root) - 0.5 * d_value * a)
    for i in range(STATES):
        add(d_weights, i, belief[MEAN, i] * d_a + 2 * d_variance * row(work[SPREAD], i))
        put(work[FIRST], i, d_variance * row(weights[0], i))
    add_product(d_belief, 1, work[FIRST], weights[1])
    add(d_belief, MEAN, times(d_a, weights[1]))
    return d_a


@inline
def _linearise(drift: Array, relax: Vector, drive: Vector, belief: Array, work: Array) -> Units:
    """Leaves the step's transition matrix in `work`, and the covariance times that."""
    units = _units(belief, drift[INTO], drive, work)
    slope = _outputs(units)[1]
    for j in range(STATES):
        put(work[SLOPES], j, element(slope, j) * relax * row(drift[TARGET], j))
    add_product(work[TRANSITION], 0, drift[INTO], work[SLOPES])
    for i in range(STATES):
        work[TRANSITION, i, i] += 1 - element(relax, i)
    add_product(work[CARRIED], 0, belief, work[TRANSITION])
    return units


@inline
def flow(drift: Array, relax: Vector, drive: Vector, belief: Array, work: Array) -> None:
    """Each state goes the share `relax` of the way to its target, and takes a shock."""
    value, mean = _outputs(_linearise(drift, relax, drive, belief, work))[0], row(belief, MEAN)
    add_product(belief, 0, work[TRANSITION].T, work[CARRIED])
    volatility = 1 + times(value, drift[VOLATILITY])
    shock = relax * (2 - relax) * volatility * volatility
    for i in range(STATES):
        belief[i, i] += element(shock, i)
    put(belief, MEAN, mean + relax * (times(value, drift[TARGET]) - mean))


@inline
def flow_adjoint(
    drift: Array, relax: Vector, drive: Vector, belief: Array, d_drift: Array, d_belief: Array, work: Array
) -> tuple[Vector, Vector]:
    """Returns the gradients of `relax` and `drive`."""
    units, d_mean, d_transition = _linearise(drift, relax, drive, belief, work), row(d_belief, MEAN), work[THIRD]
    (value, slope), diagonals = _outputs(units), work[WEIGHTS]
    add_product(d_transition, 0, work[CARRIED], d_belief)
    for i in range(STATES):
        put(d_transition, i, 2 * row(d_transition, i))
        diagonals[0, i], diagonals[1, i] = d_belief[i, i], d_transition[i, i]
    add_product(work[FIRST], 0, work[TRANSITION], d_belief)
    transpose(work[SECOND], work[TRANSITION])
    add_product(d_belief, 0, work[FIRST], work[SECOND])
    put(d_belief, MEAN, d_mean * (1 - relax))

    transpose(work[SECOND], work[SLOPES])
    add_product(d_drift[INTO], 1, d_transition, work[SECOND])
    add_product(work[FIRST], 0, drift[INTO + 1], d_transition)
    volatility, d_target = 1 + times(value, drift[VOLATILITY]), d_mean * relax
    d_shock = 2 * volatility * row(diagonals, 0)
    d_volatility, d_relax = d_shock * relax * (2 - relax), d_shock * volatility * (1 - relax) - row(diagonals, 1)
    d_relax += d_mean * (times(value, drift[TARGET]) - row(belief, MEAN))
    for j in range(STATES):
        d_slopes, targets = row(work[FIRST], j), row(drift[TARGET], j)
        d_relax += element(slope, j) * d_slopes * targets
        add(d_drift[TARGET], j, element(value, j) * d_target + element(slope, j) * d_slopes * relax)
        add(d_drift[VOLATILITY], j, element(value, j) * d_volatility)
        diagonals[2, j] = total(d_slopes * targets * relax)
    d_outputs = times(d_target, drift[TARGET + 1]) + times(d_volatility, drift[VOLATILITY + 1]), row(diagonals, 2)
    return d_relax, _units_adjoint(belief, drift, units, d_outputs, (d_belief, d_drift[INTO]), work)


@inline
def _expect(
    readout: Array, response: Array, terms: Array, belief: Array, work: Array
) -> tuple[float, float, float, Vector, Vector, Units]:
    """A reading's mean, variance and noise; its slope in the state and its covariance with it; and its units."""
    weights, inner, link = work[WEIGHTS:], row(terms, 0), row(response, LINK)
    for i in range(STATES):
        put(weights[0], i, row(readout[0], i) + terms[0, SLOPE + i] * link)
        put(weights[1], i, row(readout[1], i) + response[LINK, i] * inner)
    units = _units(belief, weights[0], row(terms[:, BIAS:], 0) + terms[0, OFFSET] * link, work)
    (value, steepness), output = _outputs(units), row(response, OUTPUT)
    loading = row(response, LOADING) + response[SKIP, 0] * inner
    mean = total(loading * row(belief, MEAN) + output * value) + response[SKIP, 0] * terms[0, OFFSET]
    noise = np.exp(min(terms[0, LOG_NOISE] + total(value * row(response, NOISE)), MOST_LOG_NOISE))
    slope = loading + times(output * steepness, weights[1])
    cross = times(slope, belief)
    return mean, max(total(slope * cross), 0) + noise + LEAST_NOISE, noise, slope, cross, units


@inline
def _innovation(miss: float, variance: float, side: int) -> tuple[float, float, float]:
    """The innovation, the share of information and the squared z-score, bounded so that an artefact does little."""
    if side:
        return truncated.moments(miss, variance, side)
    innovation = min(max(miss, -MOST_INNOVATION), MOST_INNOVATION)
    return innovation, 1.0, min(innovation * innovation / variance, MOST_SQUARE)


@inline
def absorb(
    readout: Array, response: Array, terms: Array, value: float, side: int, belief: Array, work: Array
) -> tuple[float, float]:
    """Kalman's update, unless the value is NaN. Returns the mean and variance that were expected.

    A reading that is censored on this `side` gives the update's moments over the values that it may have had.
    Each state's gain also answers the squared z-score, which lets it follow a sudden jump. That term shrinks with the
    share of the variance that is signal, or a run of readings that were smoother than expected would push it away.
    """
    mean, variance, noise, _, cross, _ = _expect(readout, response, terms, belief, work)
    if not np.isnan(value):
        (innovation, information, square), gain = _innovation(value - mean, variance, side), cross * (1 / variance)
        for i in range(STATES):
            add(belief, i, -information * element(cross, i) * gain)
        add(
            belief,
            MEAN,
            gain * (innovation + (square - 1) * (variance - noise) / np.sqrt(variance) * row(response, SKEW)),
        )
    return mean, variance


@inline
def absorb_adjoint(
    inputs: tuple[Array, Array, Array], value: float, side: int, belief: Array, d: tuple[Array, ...], work: Array
) -> None:
    """`inputs` are (readout, response, terms), and `d` is their gradients, then d_moments and d_belief."""
    (readout, response, terms), (d_readout, d_response, d_terms, d_moments, d_belief) = inputs, d
    mean, variance, noise, slope, cross, units = _expect(readout, response, terms, belief, work)
    (innovation, information, square), (values, steepness) = _innovation(value - mean, variance, side), _outputs(units)
    d_mean, pulled, skew = row(d_belief, MEAN), times(cross, d_belief), row(response, SKEW)
    along, skewed = total(d_mean * cross), total(d_mean * cross * skew)
    per_signal = (square - 1) / (variance * np.sqrt(variance))
    add(d_response, SKEW, per_signal * (variance - noise) * d_mean * cross)
    d_square = skewed * (variance - noise) / (variance * np.sqrt(variance))
    shrunk = total(pulled * cross)
    if side:
        d_own = along / variance, -shrunk / variance, d_square
        d_miss, d_variance = truncated.moments_adjoint(value - mean, variance, side, d_own)
        d_expected = d_moments[0] - d_miss
        d_variance += d_moments[1] + (information * shrunk - innovation * along) / variance**2
    else:
        d_square *= square < MOST_SQUARE
        d_expected = d_moments[0] - (along + 2 * innovation * d_square) / variance * (abs(innovation) < MOST_INNOVATION)
        d_variance = d_moments[1] + (shrunk - innovation * (along + innovation * d_square)) / variance**2
    d_variance += skewed * per_signal * (1.5 * noise / variance - 0.5)
    d_cross = (innovation * d_mean - 2 * information * pulled) * (1 / variance) + d_variance * slope
    d_cross += per_signal * (variance - noise) * d_mean * skew
    d_slope = d_variance * cross + times(d_cross, belief)

    weights, d_weights, output = work[WEIGHTS:], work[THIRD], row(response, OUTPUT)
    inner, link, skip = row(terms, 0), row(response, LINK), response[SKIP, 0]
    for i in range(STATES):
        add(d_belief, i, 0.5 * (element(slope, i) * d_cross + element(d_cross, i) * slope))
        put(d_weights, i, element(d_slope, i) * (output * steepness))
    add(d_belief, MEAN, d_expected * (row(response, LOADING) + skip * inner))
    d_noise = (d_variance - skewed * per_signal) * noise * (noise < np.exp(MOST_LOG_NOISE))
    d_loading, through = d_slope + d_expected * row(belief, MEAN), times(d_slope, weights[0])
    d_outputs = d_expected * output + d_noise * row(response, NOISE), through * output
    d_bias = _units_adjoint(belief, weights, units, d_outputs, (d_belief, d_weights), work)
    add(d_response, LOADING, d_loading)
    add(d_response, LINK, times(inner, d_weights) + terms[0, OFFSET] * d_bias)
    add(d_response, OUTPUT, d_expected * values + through * steepness)
    add(d_response, NOISE, d_noise * values)
    d_response[SKIP, 0] += total(d_loading * inner) + d_expected * terms[0, OFFSET]
    for i in range(STATES):
        add(d_readout[0], i, row(d_weights, i))
        d_terms[0, SLOPE + i] = total(row(d_weights, i) * link) + skip * element(d_loading, i)
    put(d_terms[:, BIAS:], 0, d_bias)
    d_terms[0, OFFSET], d_terms[0, LOG_NOISE] = total(d_bias * link) + skip * d_expected, d_noise
