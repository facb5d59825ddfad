"""The interface of a likelihood."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import expit, logit
from torch import Tensor

from cdeite.parts import Part
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, require_known

MOST_SKEW = 3  # By Cantelli's inequality, no distribution's 90% interval reaches this many times a Gaussian's.

Parameters = Float[np.ndarray, "*rows size"]
Values = Float[np.ndarray, "*rows"]


class Likelihood(Part, ABC):
    """A family of distributions, whose parameters a model predicts from its state. Values are in the user's units.

    A subclass is a dataclass of its settings. `log_prob` is in torch, since it is differentiated; the rest is NumPy.

    Attributes:
        size: The number of parameters. Each may be any real number.
        shared: How many of the last parameters are the same in every state, as a dispersion may be.
        bounds: The least and the greatest possible value.

    Example:
        >>> chosen = cdeite.GCDE(horizon=6, likelihoods={"oliguria": cdeite.likelihoods.Bernoulli()})
    """

    size: int = 1
    shared: int = 0
    bounds: tuple[float, float] = (-math.inf, math.inf)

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
        if (value != value.clamp(*self.bounds)).any():
            return False
        try:
            log_prob = self.log_prob(value.new_zeros(len(value), self.size), value)
        except ValueError as error:
            if "support" not in str(error):  # How torch's distributions refuse a value.
                raise
            return False
        if log_prob.shape != value.shape:
            raise DataError(
                f"{type(self).__name__}.log_prob gave the shape {tuple(log_prob.shape)} for {len(value)} values. "
                "Give one number for each. The parameters have a last axis of length `size`, which the values lack."
            )
        return bool(log_prob.isfinite().all())

    def around(self, mean: Values, reach: Values) -> tuple[Values, Values]:
        """An interval of about `mean` ± `reach`. It is even in logs or in log odds, so as to stay within bounds."""
        (low, high), lower, upper = self.bounds, mean - reach, mean + reach
        if math.isfinite(low) and math.isfinite(high):
            shares = around_probability((mean - low) / (high - low), reach / (high - low))
            lower, upper = (low + (high - low) * share for share in shares)
        elif math.isfinite(low):
            ratio = np.exp(np.minimum(reach / np.maximum(mean - low, 1e-100), 20))
            lower, upper = low + (mean - low) / ratio, low + (mean - low) * ratio
        return np.maximum(lower, mean - MOST_SKEW * reach), np.minimum(upper, mean + MOST_SKEW * reach)


def around_probability(probability: Values, reach: Values) -> tuple[Values, Values]:
    inside = probability.clip(1e-12, 1 - 1e-12)
    lower, upper = (expit(logit(inside) + side * reach / (inside * (1 - inside))) for side in (-1, 1))
    return np.minimum(lower, probability), np.maximum(upper, probability)


def require_admissible(cohort: Cohort, likelihoods: Mapping[str, Likelihood]) -> None:
    for name, likelihood in likelihoods.items():
        require_known("outcome in likelihoods", name, cohort.names("outcome"))
        rows = np.flatnonzero(cohort.variable == cohort.names("outcome").index(name))
        values = torch.from_numpy(cohort.value[rows])
        if len(rows) and not likelihood.admits(values):
            row = rows[bisect_left(range(len(rows)), True, key=lambda last: not likelihood.admits(values[: last + 1]))]
            raise DataError(
                f"{name!r} is {cohort.value[row]:g} for subject {cohort.subjects.tolist()[cohort.owner[row]]!r}, which "
                f"{type(likelihood).__name__} cannot take. Correct the value, or choose another likelihood."
            )
