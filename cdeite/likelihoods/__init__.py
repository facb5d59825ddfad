"""How something recorded is distributed, given a state."""

from cdeite.likelihoods.base import Likelihood
from cdeite.likelihoods.families import Bernoulli, Hazard

__all__ = ["Bernoulli", "Hazard", "Likelihood"]
