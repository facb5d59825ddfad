"""What makes one plan better than another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr

from cdeite.diagnostics.calibration import gaussian_width
from cdeite.estimators.endpoints import RESERVED
from cdeite.estimators.results import Answer
from cdeite.likelihoods.gaussian import LinearProbability
from cdeite.models.ensemble import Ensemble
from irregular_data.errors import DataError, require_known

SCORE_DRAWS = 200  # Draws from the model's posterior.
CORE = 0.8  # A measurement is taken to be the Gaussian that has the calibrated interval of this level.
Scores = Float[np.ndarray, "1+draws subjects plans"]
Draws = Float[np.ndarray, "1+draws subjects plans after"]


@dataclass(frozen=True)
class Aim:
    """A goal for an outcome, an event's incidence, "event_free" or "event_free_time", averaged over the times asked.

    Args:
        kind: Which of the four constructors made it.
        name: What it is about.
        low, high: The target, or the range.

    Example:
        >>> print(cdeite.Aim.within("map", 65, 85))
        share of time with map from 65 to 85
    """

    kind: Literal["lowest", "highest", "nearest", "within"]
    name: str
    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def lowest(cls, name: str) -> Aim:
        return cls("lowest", name)

    @classmethod
    def highest(cls, name: str) -> Aim:
        return cls("highest", name)

    @classmethod
    def nearest(cls, name: str, target: float) -> Aim:
        """The least distance between the expected value and the target."""
        if not isinstance(target, Real) or not math.isfinite(target):
            raise DataError(f"The target for {name!r} is {target!r}. Give a finite number.")
        return cls("nearest", name, target, target)

    @classmethod
    def within(cls, name: str, low: float = -math.inf, high: float = math.inf) -> Aim:
        """The greatest share of the times at which a measurement would lie in this range."""
        if not (isinstance(low, Real) and isinstance(high, Real) and low < high) or -low == high == math.inf:
            raise DataError(f"The range for {name!r} is {low!r} to {high!r}. Give low, high or both, with low < high.")
        return cls("within", name, low, high)

    def __str__(self) -> str:
        if self.kind == "within":
            return f"share of time with {self.name} from {self.low:g} to {self.high:g}"
        return f"distance of {self.name} from {self.low:g}" if self.kind == "nearest" else self.name

    @property
    def sign(self) -> int:
        """What turns a score into a cost."""
        return 1 if self.kind in ("lowest", "nearest") else -1

    def require_possible(self, ensemble: Ensemble) -> None:
        likelihoods = dict(zip(ensemble.layout.scaling.positions, ensemble.likelihoods, strict=False))
        if self.kind == "within":
            described = [name for name, one in likelihoods.items() if not isinstance(one, LinearProbability)]
            require_known("outcome with a distribution", self.name, described)
        events = ensemble.regression.events
        require_known("aim", self.name, [*likelihoods, *events, *(RESERVED if events else ())])

    def score(self, answer: Answer) -> Scores:
        """The best estimate, then posterior draws. Each draw is the same one under every plan."""
        outcomes = answer.decision.cohort.names("outcome")
        if self.name in outcomes:
            index = outcomes.index(self.name)
            mean, deviations = answer.forecast.mean[..., index], answer.deviations[..., index]
        else:
            is_event = self.name in answer.events
            own = (
                answer.extras["incidence"][..., answer.events.index(self.name)]
                if is_event
                else answer.extras[self.name]
            )
            mean, deviations = own[..., 0], np.moveaxis(own[..., 1:], -1, 0)
        noise = np.random.default_rng(0).normal(size=(len(deviations), SCORE_DRAWS // 2))
        values = mean + np.tensordot(np.column_stack([np.zeros(len(noise)), noise, -noise]), deviations, (0, 0))
        if self.kind == "within":
            share = self._share_of_quantiles if index in answer.ensemble.regression.outcomes else self._gaussian_share
            return share(answer, index, values).mean(-1)
        if self.name in outcomes:
            values = values.clip(*answer.ensemble.layout.scaling.limits[:, index])
        else:
            values = values.clip(0, answer.after if self.name == "event_free_time" else 1)
        return (abs(values - self.low) if self.kind == "nearest" else values).mean(-1)

    def _gaussian_share(self, answer: Answer, index: int, means: Draws) -> Draws:
        scaling, (mean, centre, variance, _) = answer.ensemble.layout.scaling, (p[..., index] for p in answer.forecast)
        scale, (least, most) = scaling.scales[index], scaling.limits[:, index]
        width = answer.width(CORE)[..., index] / gaussian_width(CORE)
        centres, spread = centre + scale.apply(means) - scale.apply(mean), width * np.sqrt(variance)
        # What the Gaussian puts past a bound is measured at that bound.
        least = least if scale.shift is None else max(least, 0)
        low = -np.inf if self.low <= least else scale.apply(np.array(self.low))
        high = np.inf if self.high >= most else scale.apply(np.array(self.high))
        is_possible = self.low <= most and self.high >= least
        return is_possible * (ndtr((high - centres) / spread) - ndtr((low - centres) / spread))

    def _share_of_quantiles(self, answer: Answer, index: int, means: Draws) -> Draws:
        """A draw tilts the distribution towards its own mean, which to first order is a regression on the value."""
        quantiles = answer.extras["quantiles"][..., list(answer.ensemble.regression.outcomes).index(index), :]
        quantiles = quantiles.clip(*answer.ensemble.layout.scaling.limits[:, index])
        inside, centred = (self.low <= quantiles) & (quantiles <= self.high), quantiles - quantiles.mean(-1)[..., None]
        slope = (inside * centred).mean(-1) / np.maximum(quantiles.var(-1), 1e-300)
        return (inside.mean(-1) + slope * (means - means[0])).clip(0, 1)
