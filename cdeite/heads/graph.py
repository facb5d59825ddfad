"""Coupling over a graph, and a state from which the neighbours' treatment is hard to predict."""

import math
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.heads.balancing import Balancing, ramp, reverse_gradient
from cdeite.heads.base import Head
from cdeite.likelihoods.instants import Instants, treatments
from cdeite.models.base import SequenceModel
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
        strength: What the reversed gradient's factor rises to, from 0 at the start of training.

    Example:
        >>> estimator = cdeite.CFGODE(horizon=6, heads=[cdeite.heads.InterferenceBalancing()])
    """

    pace = Balancing.pace
    strength: float = 1.0
    layout: Layout = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_between(0, math.inf, strength=self.strength)

    def prepare(self, data: TrainingData) -> None:
        if not any(variable.aggregates == "treatment" for variable in data.cohort.variables):
            raise DataError("InterferenceBalancing needs neighbours with a treatment. Add heads.GraphCoupling().")
        self.layout = data.layout

    def build(self, network: SequenceModel) -> nn.Module:
        kinds = [variable.aggregates for variable in self.layout.scaling.variables if variable.role == "treatment"]
        first = nn.Linear(network.hidden + kinds.count(None), network.hidden)
        return nn.Sequential(first, nn.SiLU(), nn.Linear(network.hidden, kinds.count("treatment")))

    def loss(self, module: nn.Module, batch: Batch) -> Float[Tensor, ""]:
        instants = Instants(batch.control)
        own, theirs = treatments(self.layout, instants), treatments(self.layout, instants, "treatment")
        states = reverse_gradient(batch.knots[instants.decision], self.strength * ramp(batch.progress))
        errors = (module(torch.cat([states, own.mark], 1)) - theirs.mark).square().mean(1)
        return (errors * own.is_trial).sum() / own.is_trial.sum().clamp(min=1)
