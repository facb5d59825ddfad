"""The likelihood that every sequence model emits: a Gaussian in standard units, which may be those of the log."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.special import ndtri
from torch import Tensor

from cdeite.likelihoods.base import Likelihood, Parameters, Values
from irregular_data.layout import Layout
from irregular_data.scaling import Scale
from solvers.truncated import hazard

LOG_SCALES = (-6.0, 3.0)  # Bounds on a reading's noise, in standard units.
TAIL = 4.0  # In standard deviations. A reading further off is taken for an artefact.
SELDOM = 0.01  # A share of censored readings that is too small to bias the deviance.
NEARLY_ZERO = -3.0  # In logs, from the mean. A lower reading counts as this, so that a cure is not an artefact.


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """Its parameters are the mean and the log standard deviation, in the units of `scale`."""

    size = 2
    scale: Scale

    def log_prob(self, parameters: Float[Tensor, "*rows 2"], value: Tensor) -> Float[Tensor, "*rows"]:
        centre, log_scale = parameters.unbind(-1)
        innovation = (torch.from_numpy(self.scale.apply(value.numpy())) - centre) / log_scale.exp()
        return -innovation.square() / 2 - log_scale - math.log(self.scale.spread * math.sqrt(2 * math.pi))

    def mean(self, parameters: Parameters) -> Values:
        return self.scale.invert(parameters[..., 0])

    def quantile(self, parameters: Parameters, level: Values) -> Values:
        return self.scale.invert(parameters[..., 0] + np.exp(parameters[..., 1]) * ndtri(level))

    def shifted(self, mean: Values, before: Values, after: Values) -> tuple[Values, Values | float]:
        """The mean, changed as `before` changes to `after`, and the factor by which that changes its error."""
        return mean + after - before, 1.0


class LogNormal(Gaussian):
    bounds = (0, math.inf)

    def log_prob(self, parameters: Float[Tensor, "*rows 2"], value: Tensor) -> Float[Tensor, "*rows"]:
        return super().log_prob(parameters, value) - (value + (self.scale.shift or 0)).clamp(min=self.scale.floor).log()

    def mean(self, parameters: Parameters) -> Values:
        # Past a variance of 1 in logs, the mean would rest on a tail that no data have checked.
        skew = np.minimum(self.scale.spread * np.exp(2 * parameters[..., 1]), 1 / self.scale.spread) / 2
        return self.scale.invert(parameters[..., 0] + skew)

    def shifted(self, mean: Values, before: Values, after: Values) -> tuple[Values, Values | float]:
        ratio = np.where(before > 0, after / before, 1)
        return mean * ratio, ratio


class LinearProbability(Gaussian):
    """A binary outcome, as a regression whose answers are clipped. It serves where nothing is rolled out."""

    bounds = (0, 1)

    def around(self, mean: Values, reach: Values) -> tuple[Values, Values]:
        return mean - reach, mean + reach


def gaussians(layout: Layout) -> list[Gaussian]:
    """One for each outcome."""
    outcomes = zip(layout.scaling.variables[: layout.outcomes], layout.scaling.scales, strict=False)
    return [
        (LinearProbability if variable.kind == "binary" else Gaussian if scale.shift is None else LogNormal)(scale)
        for variable, scale in outcomes
    ]


def as_parameters(centre: Values, variance: Values) -> Parameters:
    return np.stack(np.broadcast_arrays(centre, np.log(np.maximum(variance, 1e-300)) / 2), -1)


def expectation(
    layout: Layout, centre: Float[np.ndarray, "*rows outcomes"], variance: Float[np.ndarray, "*#rows outcomes"]
) -> Float[np.ndarray, "*rows outcomes"]:
    """Each outcome's mean in the user's units, from its mean and variance in standard units."""
    parameters = as_parameters(centre, variance)
    return np.stack([one.mean(parameters[..., index, :]) for index, one in enumerate(gaussians(layout))], -1)


def reading_loss(
    expected: Float[Tensor, "*readings 2"],
    value: Float[Tensor, "*readings"],
    log_spread: Float[Tensor, "*readings"] | None = None,
    censored: Int[Tensor, "*readings"] | None = None,
) -> Float[Tensor, "*readings"]:
    """What training minimises, in standard units: minus the log density, with tails that artefacts cannot pull on.

    A reading in logs has a `log_spread` above 0, and gets the gamma deviance in place of the squared error.
    The two agree on a log-normal reading. On any other, only the deviance fits the mean in the user's units.
    A `censored` reading, marked as in `Sparse`, gets minus the log of the chance to lie beyond its limit: Tobit's.
    """
    mean, log_scale = expected.unbind(-1)
    bounded = log_scale.clamp(*LOG_SCALES)
    innovation = (value - mean) * torch.exp(-bounded)
    squared = innovation.square() if log_spread is None else _deviance(innovation, log_spread * bounded.exp())
    loss = robust(squared) / 2 + bounded
    if censored is not None:
        beyond = torch.special.log_ndtr(-censored * innovation.double()).to(loss.dtype)
        loss = torch.where(censored == 0, loss, robust(-2 * beyond) / 2)
    return loss + (log_scale - bounded).abs()


def residual(value: Tensor, mean: Tensor, deviation: Tensor, censored: Tensor | None) -> Tensor:
    """Each reading's z-score or, if it is censored, what that is expected to be. Under a right model they average 0."""
    z = (value - mean) / deviation
    return z if censored is None else torch.where(censored == 0, z, censored * hazard(censored * z))


def robust(squared: Tensor) -> Tensor:
    """A squared error up to TAIL deviations, which grows only as its log beyond."""
    return squared.clamp(max=TAIL**2) + TAIL**2 * torch.log(squared.clamp(min=TAIL**2) / TAIL**2)


def _deviance(innovation: Float[Tensor, "*readings"], noise: Float[Tensor, "*readings"]) -> Float[Tensor, "*readings"]:
    """`noise` is the deviation in logs. Past 1 a lower moment is fitted, since the mean then rests on rare readings."""
    noise = noise.double().clamp(1e-7, 1)
    log_ratio = (noise * innovation - noise.square() / 2).clamp(max=30)  # Of the reading to its mean.
    log_ratio = log_ratio + (NEARLY_ZERO - log_ratio).clamp(min=0).detach()
    return (2 * (torch.expm1(log_ratio) - log_ratio) / noise.square()).to(innovation.dtype)


def log_spreads(
    layout: Layout, column: Int[Tensor, "*readings"], censored_shares: Values | float = 0.0
) -> Float[Tensor, "*readings"] | None:
    """The standard unit of each of these readings that is an outcome in logs, and 0 for the others.

    It is 0 too for an outcome that is often censored, since the deviance of only the exact readings would be biased.
    """
    spreads = [0.0 if scale.shift is None else scale.spread for scale in layout.scaling.scales[: layout.outcomes]]
    spreads = np.where(np.resize(censored_shares, len(spreads)) > SELDOM, 0.0, spreads).tolist()
    return torch.tensor([*spreads, 0.0], device=column.device)[column.clamp(max=len(spreads))] if any(spreads) else None
