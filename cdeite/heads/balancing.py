"""Adversarial balancing: a state from which the next treatment is hard to predict."""

import math
from dataclasses import dataclass, field

from jaxtyping import Float
from torch import Tensor, nn

from cdeite.heads.base import Head
from cdeite.likelihoods.instants import Instants, treatments
from cdeite.likelihoods.point_process import PointProcess, Process
from cdeite.models.base import SequenceModel
from cdeite.models.batch import Batch
from cdeite.models.data import TrainingData
from cdeite.parts import require_between


def reverse_gradient(tensor: Tensor, strength: float) -> Tensor:
    """The identity, whose gradient is multiplied by minus `strength`."""
    return tensor.detach() - strength * (tensor - tensor.detach())


def ramp(progress: float) -> float:
    """The reversal's schedule, from 0 at the start of training to nearly 1 at its end."""
    return math.tanh(5 * progress)


def standardise(states: Float[Tensor, "rows hidden"]) -> Float[Tensor, "rows hidden"]:
    """Otherwise the encoder could hide what it knows from the adversary just by making it small."""
    centred = states - states.mean(0)
    return centred * ((centred * centred).mean(0) + 1e-8).rsqrt()


@dataclass
class Balancing(Head):
    """An adversary predicts when and what treatment is given from the state, and the encoder learns to thwart it.

    This is TE-CDE (Seedat and others, 2022). It is a regulariser, and does not remove time-varying confounding.

    Args:
        strength: What the reversed gradient's factor rises to, from 0 at the start of training.

    Example:
        >>> estimator = cdeite.Estimator(heads=[cdeite.heads.Balancing(strength=0.5)], horizon=6)
    """

    pace = 0.5  # At the full rate the encoder and its adversary can run away together.
    strength: float = 1.0
    process: Process = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_between(0, math.inf, strength=self.strength)

    def prepare(self, data: TrainingData) -> None:
        self.process = Process.of(treatments, data.layout, data.select(data.sample))

    def build(self, network: SequenceModel) -> nn.Module:
        return PointProcess(self.process, network.hidden, reads_chart=False)

    def loss(self, module: nn.Module, batch: Batch) -> Float[Tensor, ""]:
        states = reverse_gradient(batch.knots, self.strength * ramp(batch.progress))
        return module(Instants(batch.control), standardise(states)).loss.mean()
