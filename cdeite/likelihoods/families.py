"""The likelihoods of binary outcomes and of event times."""

import math

import numpy as np
from jaxtyping import Float
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import softplus

from cdeite.likelihoods.base import Likelihood, Parameters, Values

MOST_LOG_HAZARD = 8.0


class Bernoulli(Likelihood):
    """An outcome of 0 or 1. Its parameter is the log odds.

    Example:
        >>> import numpy as np
        >>> cdeite.likelihoods.Bernoulli().mean(np.zeros((1, 1)))
        array([0.5])
    """

    bounds = (0, 1)

    def log_prob(self, parameters: Float[Tensor, "*rows 1"], value: Tensor) -> Float[Tensor, "*rows"]:
        return value * parameters[..., 0] - softplus(parameters[..., 0])

    def mean(self, parameters: Parameters) -> Values:
        return expit(parameters[..., 0])

    def quantile(self, parameters: Parameters, level: Values) -> Values:
        return 1.0 * (level > 1 - self.mean(parameters))


class Hazard(Likelihood):
    """The time to an event whose hazard holds still. Its parameter is the log hazard.

    A value is a pair: the time at risk, and 1 if the event ended it or 0 if it was censored. A hazard that
    changes is the product of many such stretches.

    Example:
        >>> import numpy as np
        >>> cdeite.likelihoods.Hazard().rate(np.log([[0.25]]))
        array([0.25])
    """

    bounds = (0, math.inf)

    def log_prob(self, parameters: Float[Tensor, "*rows 1"], value: Float[Tensor, "*rows 2"]) -> Float[Tensor, "*rows"]:
        exposure, happened = value.unbind(-1)
        return happened * parameters[..., 0] - exposure * parameters[..., 0].exp()

    def rate(self, parameters: Parameters) -> Values:
        return np.exp(np.minimum(parameters[..., 0], MOST_LOG_HAZARD))

    def mean(self, parameters: Parameters) -> Values:
        return 1 / self.rate(parameters)

    def quantile(self, parameters: Parameters, level: Values) -> Values:
        return -np.log1p(-level) / self.rate(parameters)
