"""A generalised linear model of any likelihood, with a Gaussian prior whose width the data choose."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from cdeite.likelihoods import Likelihood
from cdeite.models.state_regression import POSTERIOR_DRAWS, Features

LEAST_SPREAD = 1.0  # Features are in standard units already. Stretching one that hardly varies would fit its noise.
PRECISIONS = (1.0, 100.0)  # Of the prior. With the upper bound, a cohort with few events still admits effects.
FLAT = 0.01  # The precision of an intercept's prior.
ROUNDS = 30

Weights = Float[Tensor, "size features"]


def regress(
    features: Features, values: Tensor, likelihood: Likelihood, random: np.random.Generator
) -> Float[Tensor, "features 1+draws size"]:
    """The posterior mode, then draws from Laplace's approximation. The first feature is the constant."""
    usable = features.isfinite().all(1)
    features, values = features[usable].double(), values[usable].double()
    standardise = (1 / features.std(0, correction=0).clamp(min=LEAST_SPREAD)).diag()
    standardise[0] = -features.mean(0) * standardise.diag()
    standardise[0, 0] = 1
    design, centre = features @ standardise, features.new_zeros(likelihood.size, features.shape[1])
    # A parameter may be in the values' own units, as a location is, so the prior can widen to their spread.
    loosest = PRECISIONS[0] / values.var(0, correction=0).min().clamp(min=1).item()
    precision = torch.full_like(centre, PRECISIONS[1] * loosest)
    precision[:, 0] = FLAT * loosest
    for _ in range(ROUNDS):  # The prior is centred on the fit with no features.
        centre[:, :1], _ = _newton(design[:, :1], values, likelihood, centre[:, :1], 0, precision[:, :1])
    weights = centre
    for _ in range(ROUNDS):
        weights, covariance = _newton(design, values, likelihood, weights, centre, precision)
        # MacKay's update, towards the precision under which the data are most likely.
        determined = (1 - precision * covariance.diag().view_as(weights))[:, 1:].sum(1, keepdim=True)
        power = weights[:, 1:].square().sum(1, keepdim=True) + 1e-12
        precision[:, 1:] = (determined / power).clamp(loosest, PRECISIONS[1])
    noise = torch.from_numpy(random.normal(size=(weights.numel(), POSTERIOR_DRAWS // 2)))
    spread = torch.linalg.cholesky(covariance) @ torch.cat([torch.zeros_like(noise[:, :1]), noise, -noise], 1)
    return (standardise @ (weights[..., None] + spread.view(*weights.shape, -1))).permute(1, 2, 0)


def _newton(
    design: Features,
    values: Tensor,
    likelihood: Likelihood,
    weights: Weights,
    centre: Weights | float,
    precision: Weights,
) -> tuple[Weights, Float[Tensor, "size*features size*features"]]:
    """One step, halved until it lowers the loss, and the inverse of the curvature."""

    def loss(weights: Weights) -> Tensor:
        return (precision * (weights - centre).square()).sum() / 2 - likelihood.log_prob(
            design @ weights.T, values
        ).sum()

    with torch.enable_grad():
        scores = (design @ weights.T).requires_grad_()
        (slopes,) = torch.autograd.grad(-likelihood.log_prob(scores, values).sum(), scores, create_graph=True)
        bends = torch.stack([torch.autograd.grad(one.sum(), scores, retain_graph=True)[0] for one in slopes.T], 1)
    # A log density need not be concave. Rows that bend the wrong way are trusted no further than it says.
    roots, axes = torch.linalg.eigh(bends) if likelihood.size > 1 else (bends[..., 0], torch.ones_like(bends))
    bends = axes * roots.abs()[:, None] @ axes.mT
    blocks = [torch.cat([design.T @ (one[:, None] * design) for one in row], 1) for row in bends.permute(1, 2, 0)]
    covariance = torch.linalg.inv(torch.cat(blocks) + precision.flatten().diag())
    gradient = slopes.detach().T @ design + precision * (weights - centre)
    step, present = (covariance @ gradient.flatten()).view_as(weights), loss(weights)
    while not loss(weights - step) <= present and step.abs().max() > 1e-9:
        step /= 2
    return weights - step, covariance
