"""What makes one plan better than another."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr

from cdeite.diagnostics.calibration import gaussian_width
from cdeite.estimators.endpoints import RESERVED
from cdeite.estimators.results import Answer
from cdeite.likelihoods import Likelihood
from cdeite.likelihoods.gaussian import Gaussian, LogNormal
from irregular_data.errors import DataError, require_known

SCORE_DRAWS = 200  # Draws from the model's posterior.
CORE = 0.8  # A measurement is taken to be the Gaussian that has the calibrated interval of this level.
Scores = Float[np.ndarray, "1+draws subjects plans"]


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

    def require_possible(self, likelihoods: Mapping[str, Likelihood], events: list[str]) -> None:
        """`likelihoods` has each outcome's."""
        if self.kind == "within":
            continuous = [name for name, one in likelihoods.items() if type(one) in (Gaussian, LogNormal)]
            require_known("continuous outcome", self.name, continuous)
        require_known("aim", self.name, [*likelihoods, *events, *(RESERVED if events else ())])

    def score(self, answer: Answer) -> Scores:
        """The best estimate, then posterior draws. Each draw is the same one under every plan."""
        outcomes = answer.decision.cohort.names("outcome")
        if self.name in outcomes:
            index = outcomes.index(self.name)
            mean, centre, variance, deviations = (part[..., index] for part in answer.forecast)
        else:
            is_event = self.name in answer.events
            own = (
                answer.extras["incidence"][..., answer.events.index(self.name)]
                if is_event
                else answer.extras[self.name]
            )
            mean, *draws = np.moveaxis(own, -1, 0)
            deviations = (np.array(draws) - mean) / np.sqrt(len(draws))
        noise = np.random.default_rng(0).normal(size=(len(deviations), SCORE_DRAWS // 2))
        values = mean + np.tensordot(np.column_stack([np.zeros(len(noise)), noise, -noise]), deviations, (0, 0))
        if self.name not in outcomes:
            values = values.clip(0, answer.after if self.name == "event_free_time" else 1)
        if self.kind == "nearest":
            values = abs(values - self.low)
        if self.kind == "within":
            scale = answer.ensemble.layout.scaling.scales[index]
            width = answer.width(CORE)[..., index] / gaussian_width(CORE)
            centres, spread = centre + scale.apply(values) - scale.apply(mean), width * np.sqrt(variance)
            low = scale.apply(np.array(self.low)) if scale.shift is None or self.low > 0 else -np.inf
            values = ndtr((scale.apply(np.array(self.high)) - centres) / spread) - ndtr((low - centres) / spread)
        return values.mean(-1)
