"""Inverse weights for the treatments given in a window, and for the measurement that ends it."""

import math
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.heads.base import Head, require_between
from cdeite.likelihoods.instants import Instants, measurements, treatments
from cdeite.likelihoods.point_process import Likelihood, PointProcess, Process
from cdeite.models.batch import Batch
from cdeite.models.data import TrainingData
from cdeite.models.filter import Network
from cdeite.models.treatment import Nuisance, Timeline, fit_timelines


@dataclass
class TreatmentWeights(Head):
    """Weight each target by the inverse likelihood of the treatments between its decision time and itself.

    This is SCIP-Net (Hess and Feuerriegel, 2025). It removes confounding by anything in the record.

    Args:
        stabilised: Multiply by the likelihood given past treatments and static features alone.
        truncate: The share of the weights that is clipped at each end.
        floor: The least propensity, so that no weight exceeds its inverse.
    """

    stabilised: bool = True
    truncate: float = 0.01
    floor: float = 0.0
    timelines: list[Timeline] = field(init=False, repr=False, compare=False)  # The denominator, then any numerator.

    def __post_init__(self) -> None:
        require_between(0, 0.5, truncate=self.truncate)
        require_between(0, 1, floor=self.floor)

    def prepare(self, data: TrainingData) -> None:
        process = Process.of(treatments, data)
        models = [Nuisance(process, data, blind) for blind in ([False, True] if self.stabilised else [False])]
        self.timelines = fit_timelines(models, "Modelling treatment")

    def log_weight(self, module: nn.Module, batch: Batch) -> Float[Tensor, " targets"]:
        spans = batch.spans
        denominator, *numerator = (timeline.log_likelihood(*spans) for timeline in self.timelines)
        return (sum(numerator) - denominator).to(batch.initial)

    def log_bounds(self, sample: Float[np.ndarray, " targets"]) -> tuple[float, float]:
        lowest, highest = -math.inf, math.inf
        if self.truncate and len(sample):
            lowest, highest = np.nanquantile(sample, [self.truncate, 1 - self.truncate])
        return lowest, min(highest, _log_inverse(self.floor))


@dataclass
class IntensityWeights(Head):
    """Weight each target by its outcome's mean rate of measurement, over the intensity just before it.

    This is TESAR-CDE (Vanderschueren and others, 2023). Closely watched stretches then count no more than others.

    Args:
        multitask: Read the intensity off the outcome model's own state as it trains, not off a model fitted first.
        floor: The least intensity, as a share of the mean rate.
    """

    multitask: bool = False
    floor: float = 0.01
    process: Process = field(init=False, repr=False, compare=False)
    timeline: Timeline = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_between(0, 1, floor=self.floor)

    def prepare(self, data: TrainingData) -> None:
        self.process = Process.of(measurements, data)
        if not self.multitask:
            (self.timeline,) = fit_timelines([Nuisance(self.process, data)], "Modelling measurement")

    def build(self, network: Network) -> nn.Module:
        return PointProcess(self.process, network.hidden, charted=True) if self.multitask else nn.Identity()

    def loss(self, module: nn.Module, batch: Batch) -> Float[Tensor, ""] | float:
        return _read_off(module, batch)[1].loss.mean() if self.multitask else 0.0

    def log_weight(self, module: nn.Module, batch: Batch) -> Float[Tensor, " targets"]:
        assert batch.windows is not None
        outcome = batch.windows.outcome
        if self.multitask:
            instants, likelihood = _read_off(module, batch)
            log_intensity = likelihood.log_intensity[instants.of_step[batch.windows.source], outcome]
        else:
            subject, _, time = batch.spans
            log_intensity = self.timeline.likelihood.log_intensity[self.timeline.find(subject, time), outcome.cpu()]
        return self.process.average[:, 0].to(batch.initial)[outcome] - log_intensity.to(batch.initial)

    def log_bounds(self, sample: Float[np.ndarray, " targets"]) -> tuple[float, float]:
        return -math.inf, _log_inverse(self.floor)


def _read_off(module: nn.Module, batch: Batch) -> tuple[Instants, Likelihood]:
    """The state is detached, so that it is shaped by the outcome alone."""
    instants = Instants(batch.control)
    return instants, module(instants, batch.knots.detach())


def _log_inverse(floor: float) -> float:
    return -math.log(floor) if floor else math.inf
