"""What makes one plan better than another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr

from cdeite.diagnostics.calibration import Calibration, gaussian_width
from cdeite.estimators.results import Answer
from cdeite.strategies.auxiliary import RESERVED
from irregular_data.errors import DataError, require_known

RIVALS = 200  # Draws of what the truth may be, given the model's doubts.
CORE = 0.8  # A measurement is taken to be the Gaussian that has the calibrated interval of this level.
Scores = Float[np.ndarray, "1+rivals subjects plans"]


@dataclass(frozen=True)
class Aim:
    """A goal for an outcome, an event's incidence, "event_free" or "event_free_time", averaged over the times asked."""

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

    def require_possible(self, kinds: dict[str, str], events: list[str]) -> None:
        """`kinds` has each outcome's."""
        if self.kind == "within":
            require_known("outcome with a range", self.name, [name for name in kinds if kinds[name] != "binary"])
        require_known("aim", self.name, [*kinds, *events, *(RESERVED if events else ())])

    def score(self, answer: Answer, calibration: Calibration) -> Scores:
        """The best estimate, then rival ones. A rival is the same doubt under every plan."""
        outcomes = answer.decision.cohort.names("outcome")
        if self.name in outcomes:
            index = outcomes.index(self.name)
            mean, centre, variance, deviations = (part[..., index] for part in answer.forecast)
        else:
            mean, *rivals = np.moveaxis(answer.extras["fate"][..., [*answer.events, *RESERVED].index(self.name)], -1, 0)
            deviations = (np.array(rivals) - mean) / np.sqrt(len(rivals))
        noise = np.random.default_rng(0).normal(size=(len(deviations), RIVALS // 2))
        values = mean + np.tensordot(np.column_stack([np.zeros(len(noise)), noise, -noise]), deviations, (0, 0))
        if self.name not in outcomes:
            values = values.clip(0, answer.after if self.name == "event_free_time" else 1)
        if self.kind == "nearest":
            values = abs(values - self.low)
        if self.kind == "within":
            scale = answer.scaling.scales[index]
            width = answer.width(CORE, calibration)[..., index] / gaussian_width(CORE)
            centres, spread = centre + scale.apply(values) - scale.apply(mean), width * np.sqrt(variance)
            low = scale.apply(np.array(self.low)) if scale.shift is None or self.low > 0 else -np.inf
            values = ndtr((scale.apply(np.array(self.high)) - centres) / spread) - ndtr((low - centres) / spread)
        return values.mean(-1)
