"""The interface of a likelihood."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from jaxtyping import Float
from scipy.special import expit, logit
from torch import Tensor

from cdeite.parts import Part

Parameters = Float[np.ndarray, "*rows size"]
Values = Float[np.ndarray, "*rows"]


class Likelihood(Part, ABC):
    """A family of distributions, whose parameters a model predicts from its state. Values are in the user's units.

    A subclass is a dataclass of its settings. `log_prob` is in torch, since it is differentiated; the rest is NumPy.

    Attributes:
        size: The number of parameters. Each may be any real number.
        bounds: The least and the greatest possible value.

    Example:
        >>> chosen = cdeite.GCDE(horizon=6, likelihoods={"oliguria": cdeite.likelihoods.Bernoulli()})
    """

    size: ClassVar[int] = 1
    bounds: ClassVar[tuple[float, float]] = (-math.inf, math.inf)

    @abstractmethod
    def log_prob(self, parameters: Float[Tensor, "*rows size"], value: Tensor) -> Float[Tensor, "*rows"]:
        """The log density or probability of each value."""

    @abstractmethod
    def mean(self, parameters: Parameters) -> Values:
        """The expected value."""

    @abstractmethod
    def quantile(self, parameters: Parameters, level: Values) -> Values:
        """The least value that has this much probability at or below it. `level` broadcasts with the rows."""

    def sample(self, parameters: Parameters, uniform: Values) -> Values:
        """A draw for each uniform number. Every plan gets the same numbers, so that sampling error cancels."""
        return self.quantile(parameters, uniform)

    def admits(self, value: Float[Tensor, " rows"]) -> bool:
        """Whether these values are all possible."""
        try:
            is_finite = self.log_prob(value.new_zeros(len(value), self.size), value).isfinite()
        except ValueError:  # How torch's distributions refuse a value.
            return False
        return is_finite.shape == value.shape and bool((is_finite & (value == value.clamp(*self.bounds))).all())

    def around(self, mean: Values, reach: Values) -> tuple[Values, Values]:
        """An interval of about `mean` ± `reach`. It is even in logs or in log odds, so as to stay within bounds."""
        low, high = self.bounds
        if math.isfinite(low) and math.isfinite(high):
            lower, upper = around_probability((mean - low) / (high - low), reach / (high - low))
            return low + (high - low) * lower, low + (high - low) * upper
        if math.isfinite(low):
            ratio = np.exp(np.minimum(reach / np.maximum(mean - low, 1e-100), 20))
            return low + (mean - low) / ratio, low + (mean - low) * ratio
        return mean - reach, np.minimum(mean + reach, high)


def around_probability(probability: Values, reach: Values) -> tuple[Values, Values]:
    inside = probability.clip(1e-12, 1 - 1e-12)
    lower, upper = (expit(logit(inside) + side * reach / (inside * (1 - inside))) for side in (-1, 1))
    return np.minimum(lower, probability), np.maximum(upper, probability)
