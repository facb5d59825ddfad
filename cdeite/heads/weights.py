"""Inverse weights for the treatments given in a window, and for the measurement that ends it."""

import math
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float
from torch import Tensor, nn

from cdeite.heads.base import Head
from cdeite.heads.timeline import Timeline, fit_timelines
from cdeite.likelihoods.instants import Instants, measurements, treatments
from cdeite.likelihoods.point_process import PointProcess, Process, ProcessFit
from cdeite.models.base import SequenceModel
from cdeite.models.batch import Batch
from cdeite.models.data import TrainingData
from cdeite.parts import require_between, require_whole


@dataclass
class TreatmentWeights(Head):
    """Weight each target by the inverse likelihood of the treatments between its decision time and itself.

    This is SCIP-Net (Hess and Feuerriegel, 2025). It removes confounding by anything in the record.
    G-computation has none to remove. There it moves the fit towards the histories that unconfounded plans lead to.

    Args:
        stabilised: Multiply by the likelihood given past treatments and static features alone.
        truncate: The share of the weights that is clipped at each end.
        floor: The least propensity, so that no weight exceeds its inverse.
        updates: The most updates that train each treatment model. By default, as many as a network gets.

    Example:
        >>> estimator = cdeite.GCDE(horizon=6, heads=[cdeite.heads.TreatmentWeights(truncate=0.05)])
    """

    stabilised: bool = True
    truncate: float = 0.01
    floor: float = 0.0
    updates: int | None = None
    timelines: list[Timeline] = field(init=False, repr=False, compare=False)  # The denominator, then any numerator.

    def __post_init__(self) -> None:
        require_between(0, 0.5, truncate=self.truncate)
        require_between(0, 1, floor=self.floor)
        require_whole(1, updates=1 if self.updates is None else self.updates)

    def prepare(self, data: TrainingData) -> None:
        process = Process.of(treatments, data.layout, data.select(data.sample))
        self.timelines = fit_timelines(process, data, "treatment", self.stabilised, self.updates)

    def log_weight(self, module: nn.Module, batch: Batch) -> Float[Tensor, " targets"]:
        spans = batch.spans
        denominator, *numerator = (timeline.log_likelihood(*spans) for timeline in self.timelines)
        return (sum(numerator) - denominator).to(batch.losses)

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

    Example:
        >>> estimator = cdeite.GCDE(horizon=6, heads=[cdeite.heads.IntensityWeights()])
    """

    multitask: bool = False
    floor: float = 0.01
    process: Process = field(init=False, repr=False, compare=False)
    timeline: Timeline = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_between(0, 1, floor=self.floor)

    def prepare(self, data: TrainingData) -> None:
        self.process = Process.of(measurements, data.layout, data.select(data.sample))
        if not self.multitask:
            (self.timeline,) = fit_timelines(self.process, data, "measurement")

    def build(self, network: SequenceModel) -> nn.Module:
        return PointProcess(self.process, network.hidden, reads_chart=True) if self.multitask else nn.Identity()

    def loss(self, module: nn.Module, batch: Batch) -> Float[Tensor, ""] | float:
        return _read_off(module, batch)[1].loss.mean() if self.multitask else 0.0

    def log_weight(self, module: nn.Module, batch: Batch) -> Float[Tensor, " targets"]:
        outcome = batch.targets.outcome
        if self.multitask:
            instants, likelihood = _read_off(module, batch)
            log_intensity = likelihood.log_intensity[instants.of_step[batch.targets.source], outcome]
        else:
            subject, _, time = batch.spans
            log_intensity = self.timeline.likelihood.log_intensity[self.timeline.find(subject, time), outcome.cpu()]
        return self.process.average[:, 0].to(batch.losses)[outcome] - log_intensity.to(batch.losses)

    def log_bounds(self, sample: Float[np.ndarray, " targets"]) -> tuple[float, float]:
        return -math.inf, _log_inverse(self.floor)


def _read_off(module: nn.Module, batch: Batch) -> tuple[Instants, ProcessFit]:
    """The state is detached, so that it is shaped by the outcome alone."""
    instants = Instants(batch.control)
    return instants, module(instants, batch.knots.detach())


def _log_inverse(floor: float) -> float:
    return -math.log(floor) if floor else math.inf
