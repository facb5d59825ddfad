"""Draw readings that a record could hold. A flag of 0.4 or half a category would mislead hazards and rules."""

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr

from irregular_data.layout import Layout
from irregular_data.scaling import Scale
from solvers.schedule import Kind

FAR = 40.0  # In standard deviations. An open bound is taken to be here.
ROUNDS = 8

Readings = Float[np.ndarray, "lanes readings"]  # In standard units, with a column for each level of a category.
Column = Float[np.ndarray, " lanes"]


def draw_readings(layout: Layout, centre: Readings, variance: Readings, noise: Readings) -> Readings:
    """Gaussian, but for categories and for numbers that have bounds or few values. `noise` is standard normal."""
    values, slots = centre + np.sqrt(variance) * noise, [slot for slot in layout.slots if slot.kind == Kind.READING]
    for index, _, column, level in slots:
        variable, scale = layout.scaling.variables[index], layout.scaling.scales[index]
        if np.isfinite(limits := layout.scaling.limits[:, index]).any():
            moments = centre[:, column], np.sqrt(variance[:, column])
            values[:, column] = _piled_up(*moments, noise[:, column], *scale.apply(limits))
        if level == 0:
            own = slice(column, column + len(variable.categories))
            chances = centre[:, own].clip(min=1e-6)
            below = (chances.cumsum(1) / chances.sum(1, keepdims=True))[:, :-1] < ndtr(noise[:, [column]])
            values[:, own] = np.eye(len(variable.categories))[below.sum(1)]
        elif len(scale.levels) == 2:
            low, high = scale.apply(np.array(scale.levels))
            values[:, column] = np.where(ndtr(-noise[:, column]) * (high - low) < centre[:, column] - low, high, low)
        elif scale.levels:
            values[:, column] = scale.apply(as_charted(scale, values[:, column]))
    return np.where(np.isnan(centre), np.nan, values)


def _piled_up(centre: Column, spread: Column, noise: Column, low: float, high: float) -> Column:
    """A Gaussian clipped to its bounds. It is first moved outwards, since clipping alone would change its mean."""

    def excess(distance: Column) -> Column:
        """The mean of the positive part of a Gaussian that is centred at this distance."""
        score = (distance / spread).clip(min=-FAR)
        return spread * (score * ndtr(score) + np.exp(-(score**2) / 2) / np.sqrt(2 * np.pi))

    moved = centre = centre.clip(low, high)
    for _ in range(ROUNDS):
        moved = centre - excess(low - moved) + excess(moved - high)
    return (moved + spread * noise).clip(low, high)


def as_charted(scale: Scale, scaled: Column) -> Column:
    """In the user's units, and exactly a level if there are levels, so that a rule can compare with `==`."""
    values = scale.invert(scaled)
    if not scale.levels:
        return values
    levels = np.array(scale.levels)
    return np.where(np.isnan(values), np.nan, levels[((levels[1:] + levels[:-1]) / 2).searchsorted(values)])
