"""How something recorded is distributed, given a state."""

from cdeite.likelihoods.base import Likelihood
from cdeite.likelihoods.families import Bernoulli, Hazard, Hurdle, NegativeBinomial, Ordinal

__all__ = ["Bernoulli", "Hazard", "Hurdle", "Likelihood", "NegativeBinomial", "Ordinal"]
