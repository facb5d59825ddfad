"""Adversarial balancing: a state from which the next treatment is hard to predict."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.heads.base import Head
from cdeite.likelihoods.instants import Instants, treatments
from cdeite.likelihoods.point_process import PointProcess, Process
from cdeite.models.base import SequenceModel
from cdeite.models.batch import Batch
from cdeite.models.data import TrainingData
from cdeite.parts import require_between

WEIGHT = 3.0  # Of the penalty at a strength of 1. A forecast gains several nats from what a state is to give up.
RIDGE = 1e-4  # As a share of a unit's variance, so that the adversary also reads directions that hardly vary.
# A penalty weaker than this is worked out on only some batches, and counts for more on those. That saves time.
WEAK, LONGEST_CYCLE = 0.02, 8
LEAST_UNEXPLAINED = 1e-3  # Bounds the penalty where the adversary is exact.


def standardise(columns: Float[Tensor, "rows columns"]) -> Float[Tensor, "rows columns"]:
    """Otherwise the encoder could hide what it knows from the adversary just by making it small."""
    centred = columns - columns.mean(0)
    return centred * ((centred * centred).mean(0) + 1e-8).rsqrt()


def information(
    states: Float[Tensor, "rows hidden"], targets: Float[Tensor, "rows targets"]
) -> Float[Tensor, " targets"]:
    """-log(1 - R²) of each target's regression on the states: twice their mutual information, were they Gaussian.

    The regression is solved exactly. An encoder outruns an adversary that learns by gradient steps, and hides nothing.
    """
    # It also reads each unit squashed, or a few extreme states could mask what the bulk of them show.
    centred = states - states.median(0).values
    squashed = (centred / (centred.abs().mean(0) + 1e-6)).tanh()
    features, targets = standardise(torch.cat([states, squashed], 1).double()), standardise(targets.double())
    covariance, cross = (features.T @ other / len(features) for other in (features, targets))
    ridge = RIDGE * torch.eye(len(covariance), device=states.device)
    explained = (cross * torch.linalg.solve(covariance + ridge, cross)).sum(0)
    return -(1 + LEAST_UNEXPLAINED - explained).log().to(states.dtype)


@dataclass
class Balancing(Head):
    """Penalises the state for what it tells of when and what treatment is given.

    A point process learns the propensities. In each batch an adversary regresses them on the state, and the encoder
    learns to thwart it. The aim is that of TE-CDE (Seedat and others, 2022). It does not remove time-varying
    confounding, and where treatment answers the outcome it costs much accuracy.

    Args:
        strength: The penalty's weight. At 1 balance comes before the forecast. More does not balance better.

    Example:
        >>> estimator = cdeite.Estimator(heads=[cdeite.heads.Balancing(strength=0.5)], horizon=6)
    """

    strength: float = 1.0
    process: Process = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_between(0, math.inf, strength=self.strength)

    def prepare(self, data: TrainingData) -> None:
        self.process = Process.of(treatments, data.layout, data.select(data.sample))

    def build(self, network: SequenceModel) -> nn.Module:
        return PointProcess(self.process, network.hidden, reads_chart=True)

    def loss(self, module: Any, batch: Batch) -> Float[Tensor, ""] | float:
        every = int(np.clip(WEAK / (self.strength + 1e-12), 1, LONGEST_CYCLE))
        if batch.subjects[0] % every:  # Batches are shuffled, so this picks them at random.
            return 0.0
        instants, states = Instants(batch.control), standardise(batch.knots.detach())
        with torch.no_grad():
            logits, shares = module.propensities(instants, states)
        # A propensity that hardly varies is mostly the noise of its fit, and there is little to balance.
        weights = shares * (logits - logits.mean(0)).square().mean(0).sqrt().clamp(max=1)
        penalty = weights @ information(batch.knots[instants.decision], logits)
        return module(instants, states).loss.mean() + every * self.strength * WEIGHT * penalty
