"""A generalised linear model of any likelihood, with a Gaussian prior whose width the data choose."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from cdeite.likelihoods import Likelihood
from cdeite.models.state_regression import POSTERIOR_DRAWS, Features

LEAST_SPREAD = 1.0  # Features are in standard units already. Stretching one that hardly varies would fit its noise.
PRECISIONS = (1.0, 100.0)  # Of the prior. With the upper bound, a cohort with few events still admits effects.
FLAT, LOOSE = 0.01, 4.0  # The precisions for an intercept, and the most for a feature that is not to be shrunk.
ROUNDS = 30
SETTLED = 1e-3  # A round that moves no weight by this many of its standard errors is the last.

Weights = Float[Tensor, "size features"]


def regress(
    features: Features,
    values: Tensor,
    likelihood: Likelihood,
    random: np.random.Generator,
    loose: Sequence[int] = (),
    least: float = PRECISIONS[0],
    apart: Iterable[int] = (),
) -> Float[Tensor, "features 1+draws size"]:
    """The posterior mode, then draws from Laplace's approximation. The first feature is the constant.

    The features in `loose` keep a wide prior. Many idle features would narrow it, and so shrink their effects.
    `least` is the lowest precision that the data may choose for the others, and they choose one apart for `apart`.
    """
    usable = features.isfinite().all(1)
    features, values = features[usable].double(), values[usable].double()
    standardise = (1 / features.std(0, correction=0).clamp(min=LEAST_SPREAD)).diag()
    standardise[0] = -features.mean(0) * standardise.diag()
    standardise[0, 0] = 1
    design, centre = features @ standardise, features.new_zeros(likelihood.size, features.shape[1])
    # A parameter may be in the values' own units, as a location is, so the prior can widen to their spread.
    loosest = PRECISIONS[0] / values.var(0, correction=0).min().clamp(min=1).item()
    precision = torch.full_like(centre, PRECISIONS[1] * loosest)
    precision[:, 0], precision[:, list(loose)] = FLAT * loosest, LOOSE * loosest
    # Each group of features, with the least and the most precision that the data may choose for it.
    shrunk, limits = sorted({*range(1, features.shape[1])} - {*loose, *apart}), (loosest * least, PRECISIONS[1])
    groups = [(shrunk, limits), (list(apart), limits), (list(loose), (FLAT * loosest, LOOSE * loosest))]
    for _ in range(ROUNDS):  # The prior is centred on the fit with no features.
        centre[:, :1], _, settled = _newton(design[:, :1], values, likelihood, centre[:, :1], 0, precision[:, :1])
        if settled:
            break
    weights, free = centre, _free(likelihood, centre)
    for _ in range(ROUNDS):
        weights, covariance, settled = _newton(design, values, likelihood, weights, centre, precision)
        if settled:
            break
        # MacKay's update, towards the precision under which the data are most likely.
        variance = torch.zeros_like(weights).masked_scatter(free, covariance.diag())
        for shrunk, limits in groups:
            determined = (1 - precision * variance)[:, shrunk].sum(1, keepdim=True)
            power = weights[:, shrunk].square().sum(1, keepdim=True) + 1e-12
            precision[:, shrunk] = (determined / power).clamp(*limits)
    noise = torch.from_numpy(random.normal(size=(len(covariance), POSTERIOR_DRAWS // 2)))
    draws = weights[..., None].repeat(1, 1, 1 + POSTERIOR_DRAWS)
    draws[free] += torch.linalg.cholesky(covariance) @ torch.cat([torch.zeros_like(noise[:, :1]), noise, -noise], 1)
    return (standardise @ draws).permute(1, 2, 0)


def _free(likelihood: Likelihood, weights: Weights) -> Bool[Tensor, "size features"]:
    """A shared parameter has only its intercept."""
    free = torch.ones_like(weights, dtype=torch.bool)
    free[likelihood.size - likelihood.shared :, 1:] = False
    return free


def _newton(
    design: Features,
    values: Tensor,
    likelihood: Likelihood,
    weights: Weights,
    centre: Weights | float,
    precision: Weights,
) -> tuple[Weights, Float[Tensor, "free free"], bool]:
    """One step, halved until it lowers the loss; the inverse of the curvature; and whether the step was negligible."""

    def loss(weights: Weights) -> Tensor:
        return (precision * (weights - centre).square()).sum() / 2 - likelihood.log_prob(
            design @ weights.T, values
        ).sum()

    free, blocks = _free(likelihood, weights), []
    own = [design[:, :count] for count in free.sum(1)]
    with torch.enable_grad():
        scores = (design @ weights.T).requires_grad_()
        (slopes,) = torch.autograd.grad(-likelihood.log_prob(scores, values).sum(), scores, create_graph=True)
        for slope, left in zip(slopes.T, own, strict=True):
            (bends,) = torch.autograd.grad(slope.sum(), scores, retain_graph=True)
            blocks.append(torch.cat([left.T @ (bends[:, [index]] * right) for index, right in enumerate(own)], 1))
    # A log density need not be concave. Where it bends the wrong way, it is trusted no further than that bend says.
    roots, axes = torch.linalg.eigh(torch.cat(blocks))
    covariance = torch.linalg.inv(axes * roots.abs() @ axes.T + precision[free].diag())
    gradient = slopes.detach().T @ design + precision * (weights - centre)
    step, present = torch.zeros_like(weights).masked_scatter(free, covariance @ gradient[free]), loss(weights)
    settled = bool((step[free].abs() < SETTLED * covariance.diag().sqrt()).all())
    while not settled and not loss(weights - step) <= present and step.abs().max() > 1e-9:
        step /= 2
    return weights - step, covariance, settled
