"""The likelihoods of outcomes that no Gaussian describes, and of event times."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from jaxtyping import Float
from scipy import stats
from scipy.special import expit, gammaincinv, logit
from torch import Tensor
from torch.nn.functional import logsigmoid, pad, softplus

from cdeite.likelihoods.base import Likelihood, Parameters, Values
from irregular_data.errors import DataError

MOST_LOG_HAZARD = 8.0
MOST_LOG_COUNT = 20.0
MOST_LOG_SHAPE = 12.0  # By then a negative binomial is a Poisson, and a gamma a constant.
SUMMED = 64  # A count's quantiles up to here come from summing its probabilities, which is quicker than SciPy.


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


class NegativeBinomial(Likelihood):
    """A count, which may vary more than a Poisson's. Its parameters are the logs of the mean and of the shape.

    The variance is mean + mean² / shape.

    Example:
        >>> import numpy as np
        >>> cdeite.likelihoods.NegativeBinomial().quantile(np.log([3, 2]), np.array([0.05, 0.95]))
        array([0., 8.])
    """

    size, shared, bounds = 2, 1, (0, math.inf)

    def log_prob(self, parameters: Float[Tensor, "*rows 2"], value: Tensor) -> Float[Tensor, "*rows"]:
        log_shape = parameters[..., 1].clamp(max=MOST_LOG_SHAPE)
        shape, log_odds = log_shape.exp(), parameters[..., 0] - log_shape
        ways = (value + shape).lgamma() - shape.lgamma() - (value + 1).lgamma()
        return ways + value * logsigmoid(log_odds) + shape * logsigmoid(-log_odds)

    def admits(self, value: Float[Tensor, " rows"]) -> bool:
        return super().admits(value) and bool((value % 1 == 0).all())

    def mean(self, parameters: Parameters) -> Values:
        return np.exp(np.minimum(parameters[..., 0], MOST_LOG_COUNT))

    def quantile(self, parameters: Parameters, level: Values) -> Values:
        mean, shape = self.mean(parameters), _shape(parameters)
        share = mean / (mean + shape)
        below = chance = np.exp(shape * np.log1p(-share))
        found = 0 * (below + level)
        for count in range(SUMMED):
            if not (short := below < level).any():
                return found
            chance = chance * share * (count + shape) / (count + 1)
            found, below = found + short, below + chance
        far = stats.nbinom.ppf(*(np.broadcast_to(part, short.shape)[short] for part in (level, shape, 1 - share)))
        np.place(found := np.asarray(found), short, far)
        return found


class Hurdle(Likelihood):
    """Zero, or else a gamma. Its parameters are the log odds of not being zero, and the gamma's log mean and log shape.

    The gamma's mean is estimated consistently whatever the positive values' true distribution.

    Example:
        >>> import numpy as np
        >>> cdeite.likelihoods.Hurdle().mean(np.log([[1 / 3, 8, 2]]))
        array([2.])
    """

    size, shared, bounds = 3, 1, (0, math.inf)

    def log_prob(self, parameters: Float[Tensor, "*rows 3"], value: Tensor) -> Float[Tensor, "*rows"]:
        positive, log_shape = value > 0, parameters[..., 2].clamp(max=MOST_LOG_SHAPE)
        shape, log_value = log_shape.exp(), value.where(positive, 1).log()
        log_ratio = (log_value - parameters[..., 1]) * positive
        gamma = shape * (log_shape + log_ratio - log_ratio.exp()) - shape.lgamma() - log_value
        return positive * (parameters[..., 0] + gamma) - softplus(parameters[..., 0])

    def mean(self, parameters: Parameters) -> Values:
        return expit(parameters[..., 0]) * np.exp(parameters[..., 1])

    def quantile(self, parameters: Parameters, level: Values) -> Values:
        among_positive, shape = 1 - (1 - level) / expit(parameters[..., 0]), _shape(parameters)
        return gammaincinv(shape, np.maximum(among_positive, 0)) / shape * np.exp(parameters[..., 1])


def _shape(parameters: Parameters) -> Values:
    return np.exp(np.minimum(parameters[..., -1], MOST_LOG_SHAPE))


@dataclass
class Ordinal(Likelihood):
    """A score, by proportional odds: a logistic variable that is cut into the levels.

    Its parameters are the log odds of passing the middle cut, and the logs of the gaps between the cuts.

    Args:
        levels: The values that it takes, in rising order.

    Example:
        >>> import numpy as np
        >>> cdeite.likelihoods.Ordinal([1, 2, 5]).quantile(np.zeros(2), np.array([0.1, 0.6, 0.9]))
        array([1., 2., 5.])
    """

    levels: Sequence[float]

    def __post_init__(self) -> None:
        levels = list(self.levels) if np.iterable(self.levels) else []
        are_numbers = all(isinstance(level, Real) and math.isfinite(level) for level in levels)
        if len(levels) < 2 or not are_numbers or (np.diff(levels) <= 0).any():
            raise DataError(f"levels={self.levels!r} must be two or more rising numbers, as in Ordinal([0, 1, 2]).")
        self.levels = tuple(map(float, levels))
        self.size, self.shared, self.bounds = len(levels) - 1, len(levels) - 2, (self.levels[0], self.levels[-1])

    def log_prob(self, parameters: Float[Tensor, "*rows size"], value: Tensor) -> Float[Tensor, "*rows"]:
        """A value that is no level counts as the nearest one."""
        levels, cuts = value.new_tensor(self.levels), self._cuts(parameters)
        rank = torch.bucketize(value.contiguous(), (levels[1:] + levels[:-1]) / 2)[..., None]
        # The difference of two logistic functions, as a product, which keeps its precision in the tails.
        above, below = cuts.gather(-1, (rank - 1).clamp(min=0)), cuts.gather(-1, rank.clamp(max=self.size - 1))
        is_inner = (rank > 0) & (rank < self.size)
        between = (-torch.expm1((above - below).where(is_inner, -1))).log() * is_inner
        return (logsigmoid(-above) * (rank > 0) + logsigmoid(below) * (rank < self.size) + between)[..., 0]

    def admits(self, value: Float[Tensor, " rows"]) -> bool:
        return bool(torch.isin(value, value.new_tensor(self.levels)).all())

    def mean(self, parameters: Parameters) -> Values:
        return self.levels[0] + expit(-self._cuts(torch.tensor(parameters)).numpy()) @ np.diff(self.levels)

    def quantile(self, parameters: Parameters, level: Values) -> Values:
        cuts = self._cuts(torch.tensor(parameters)).numpy()
        return np.take(self.levels, (cuts < logit(level)[..., None]).sum(-1)) + 0 * cuts[..., 0]  # NaN stays NaN.

    def _cuts(self, parameters: Float[Tensor, "*rows size"]) -> Float[Tensor, "*rows size"]:
        """The log odds of each level or a lower one."""
        cuts = pad(parameters[..., 1:].exp().cumsum(-1), (1, 0))
        return cuts - cuts[..., [self.shared // 2]] - parameters[..., :1]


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
