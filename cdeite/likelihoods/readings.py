"""Draw readings that a record could hold. A flag of 0.4 or half a category would mislead hazards and rules."""

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr

from irregular_data.layout import Layout
from irregular_data.scaling import Scale
from solvers.schedule import Kind

Readings = Float[np.ndarray, "lanes readings"]  # In standard units, with a column for each level of a category.
Column = Float[np.ndarray, " lanes"]


def draw_readings(layout: Layout, centre: Readings, variance: Readings, noise: Readings) -> Readings:
    """Gaussian, but for categories and for numbers that take few values. `noise` is standard normal."""
    values, slots = centre + np.sqrt(variance) * noise, [slot for slot in layout.slots if slot.kind == Kind.READING]
    for index, _, column, level in slots:
        variable, scale = layout.scaling.variables[index], layout.scaling.scales[index]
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


def as_charted(scale: Scale, scaled: Column) -> Column:
    """In the user's units, and exactly a level if there are levels, so that a rule can compare with `==`."""
    values = scale.invert(scaled)
    if not scale.levels:
        return values
    levels = np.array(scale.levels)
    return np.where(np.isnan(values), np.nan, levels[((levels[1:] + levels[:-1]) / 2).searchsorted(values)])
