"""Coupling over a graph, and a state from which the neighbours' treatment is hard to predict."""

import math
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.heads.balancing import WEIGHT, information
from cdeite.heads.base import Head
from cdeite.likelihoods.instants import Instants, treatments
from cdeite.models.batch import Batch
from cdeite.models.data import TrainingData
from cdeite.parts import require_between, require_whole
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError
from irregular_data.graph import Graph
from irregular_data.layout import Layout


@dataclass
class GraphCoupling(Head):
    """Drive each subject's field by its neighbours' mean treatments and outcomes, and forecast them all together.

    Args:
        sweeps: How often a forecast is solved, each time under the neighbours' outcomes from the time before.
            A treatment's effect travels at most this many edges.
        evolving: Whether the edges may change in time.

    Example:
        >>> estimator = cdeite.SCIPNet(horizon=6, heads=[cdeite.heads.GraphCoupling()])
    """

    strategy = "graph"
    sweeps: int = 4
    evolving: bool = True

    def __post_init__(self) -> None:
        require_whole(1, sweeps=self.sweeps)

    def graph_of(self, cohort: Cohort) -> Graph:
        if cohort.graph is None:
            raise DataError("This model couples subjects, but the cohort has no graph. Use cohort.with_graph(edges).")
        if cohort.graph.evolves and not self.evolving:
            raise DataError("This model is for a fixed graph, but the edges have times. Use CAGODE, or drop the times.")
        return cohort.graph


@dataclass
class InterferenceBalancing(Head):
    """An adversary predicts the neighbours' mean treatment from the state and the subject's own treatment.

    This is CF-GODE's (Jiang and others, 2023). Like `Balancing`, it does not remove time-varying confounding.

    Args:
        strength: The penalty's weight, as in `Balancing`.

    Example:
        >>> estimator = cdeite.CFGODE(horizon=6, heads=[cdeite.heads.InterferenceBalancing()])
    """

    strength: float = 1.0
    layout: Layout = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_between(0, math.inf, strength=self.strength)

    def prepare(self, data: TrainingData) -> None:
        if not any(variable.aggregates == "treatment" for variable in data.cohort.variables):
            raise DataError("InterferenceBalancing needs neighbours with a treatment. Add heads.GraphCoupling().")
        self.layout = data.layout

    def loss(self, module: nn.Module, batch: Batch) -> Float[Tensor, ""]:
        instants = Instants(batch.control)
        own, theirs = treatments(self.layout, instants), treatments(self.layout, instants, "treatment")
        known = torch.cat([batch.knots[instants.decision], own.mark], 1)
        # A record's end decides nothing. With no other instant, there is nothing to regress.
        rows = own.is_trial | ~own.is_trial.any()
        return self.strength * WEIGHT * information(known[rows], theirs.mark[rows]).mean()
