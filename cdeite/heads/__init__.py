"""Heads: each adds a loss term, a weight or a way of forecasting to an `Estimator`."""

from cdeite.heads.balancing import Balancing
from cdeite.heads.base import Head
from cdeite.heads.epistemic import Epistemic
from cdeite.heads.gcomputation import GComputation
from cdeite.heads.graph import GraphCoupling, InterferenceBalancing
from cdeite.heads.weights import IntensityWeights, TreatmentWeights
from cdeite.models.batch import Batch, Windows

__all__ = [
    "Balancing",
    "Batch",
    "Epistemic",
    "GComputation",
    "GraphCoupling",
    "Head",
    "IntensityWeights",
    "InterferenceBalancing",
    "TreatmentWeights",
    "Windows",
]
