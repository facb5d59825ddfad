"""The width of an interval for a mean, an effect or a risk."""

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit


def half_width(
    deviations: Float[np.ndarray, " draws *cells"], level: float, least_freedom: float, known: np.ndarray | float = 0.0
) -> Float[np.ndarray, "*cells"]:
    """Student's, since a variance that rests on a few models' disagreement is itself unsure.

    The degrees of freedom are Satterthwaite's, with one for each draw. `known` is a variance to add that is sure.
    """
    squares = np.square(deviations)
    variance = squares.sum(0) + known
    with np.errstate(all="ignore"):
        freedom = np.fmax(1 / np.square(squares / variance).sum(0), least_freedom)
    inverse = np.linspace(1e-9, 1, 257)  # The quantile is slow to compute, and smooth in 1 / freedom.
    return np.asarray(np.interp(1 / freedom, inverse, stdtrit(1 / inverse, 0.5 + level / 2)) * np.sqrt(variance))
