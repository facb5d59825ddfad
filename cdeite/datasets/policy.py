"""How likely a treatment is, and how its dose is drawn."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Values = Float[np.ndarray, " rows"]


class FixedDose(NamedTuple):
    """Always the same dose."""

    amount: float

    def draw(self, rng: np.random.Generator, size: int) -> Values:
        return np.full(size, self.amount)

    def log_density(self, value: Values) -> Values:
        return np.zeros(len(value))


class LogNormalDose(NamedTuple):
    """A log-normal dose, or with probability `zero` an order to stop."""

    median: Values | float
    spread: float
    zero: Values | float = 0.0

    def draw(self, rng: np.random.Generator, size: int) -> Values:
        return np.where(rng.random(size) < self.zero, 0, self.median * np.exp(self.spread * rng.normal(size=size)))

    def log_density(self, value: Values) -> Values:
        positive = np.where(value > 0, value, 1)
        scale = np.where(value > 0, (1 - self.zero) / (positive * self.spread * np.sqrt(2 * np.pi)), self.zero)
        return _log(scale) - np.where(value > 0, (np.log(positive / self.median) / self.spread) ** 2 / 2, 0)


class CategoricalDose(NamedTuple):
    """The code of a category, drawn in proportion to `odds`."""

    odds: Float[np.ndarray, "rows categories"]

    def draw(self, rng: np.random.Generator, size: int) -> Values:
        return (self.odds / rng.exponential(size=self.odds.shape)).argmax(axis=1).astype(float)

    def log_density(self, value: Values) -> Values:
        return _log(self.odds[np.arange(len(value)), np.nan_to_num(value).astype(int)] / self.odds.sum(axis=1))


class DosingPolicy(NamedTuple):
    """How usual care gives one treatment."""

    propensity: Values | float  # A probability at a decision point, or else an intensity.
    dose: FixedDose | LogNormalDose | CategoricalDose

    def decide(self, rng: np.random.Generator, size: int) -> Values:
        """The doses at a decision point, NaN where none is given."""
        return np.where(rng.random(size) < self.propensity, self.dose.draw(rng, size), np.nan)

    def log_density(self, value: Values, decision_point: bool) -> Values:
        """The log density of these doses at one instant, where NaN means that none was given."""
        nothing = _log(1 - self.propensity) if decision_point else 0
        return np.where(np.isnan(value), nothing, _log(self.propensity) + self.dose.log_density(value))


def _log(probability: Values | float) -> Values:
    # What cannot happen is computed along with what did, and then discarded.
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(probability))
