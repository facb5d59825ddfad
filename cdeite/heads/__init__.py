"""Heads: each adds a loss term, a weight or a way of forecasting to an `Estimator`."""

from cdeite.heads.base import Head
from cdeite.heads.gcomputation import GComputation
from cdeite.training.batch import Batch, Windows

__all__ = ["Batch", "GComputation", "Head", "Windows"]
