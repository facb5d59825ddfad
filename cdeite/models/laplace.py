"""Poisson and logistic regression with a Gaussian prior whose width the data choose."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import softplus

DOUBTS = 16  # Draws from the Laplace posterior.
LEAST_SPREAD = 1.0  # Features are in standard units already. Stretching one that hardly varies would fit its noise.
PRECISIONS = (1.0, 100.0)  # Of the prior. With the upper bound, a cohort with few events still admits effects.
ROUNDS = 30


def regress(
    features: Float[Tensor, "rows features"],
    target: Float[Tensor, " rows"],
    exposure: Float[Tensor, " rows"] | None,
    random: np.random.Generator,
) -> Float[Tensor, "features 1+doubts"]:
    """The weights, then draws of them. It is Poisson if rows have an `exposure`. The first feature is the constant."""
    usable = features.isfinite().all(1)
    features, target = features[usable].double(), target[usable].double()
    exposure = None if exposure is None else exposure[usable]
    standardise = (1 / features.std(0, correction=0).clamp(min=LEAST_SPREAD)).diag()
    standardise[0] = -features.mean(0) * standardise.diag()
    standardise[0, 0] = 1
    design, weights = features @ standardise, features.new_zeros(features.shape[1])
    against = (1 - target).sum() + 0.5 if exposure is None else exposure.sum() + 1e-9
    weights[0] = ((target.sum() + 0.5) / against).log()
    centre, precision = weights.clone(), torch.full_like(weights, PRECISIONS[1])
    precision[0] = 0.01

    def loss(weights: Tensor) -> Tensor:
        score = design @ weights
        partition = softplus(score) if exposure is None else exposure * score.exp()
        return (partition - target * score).sum() + precision @ (weights - centre).square() / 2

    for _ in range(ROUNDS):
        score = design @ weights
        mean = score.sigmoid() if exposure is None else exposure * score.exp()
        curvature = mean * (1 - mean) if exposure is None else mean
        covariance = torch.linalg.inv(design.T @ (curvature[:, None] * design) + precision.diag())
        step, present = covariance @ (design.T @ (mean - target) + precision * (weights - centre)), loss(weights)
        while not loss(weights - step) <= present and step.abs().max() > 1e-9:
            step /= 2
        weights = weights - step
        # MacKay's update, towards the precision under which the data are most likely.
        determined = (1 - precision * covariance.diag())[1:].sum()
        precision[1:] = (determined / (weights[1:].square().sum() + 1e-12)).clamp(*PRECISIONS)
    noise = torch.from_numpy(random.normal(size=(len(weights), DOUBTS // 2)))
    spread = torch.linalg.cholesky(covariance) @ torch.cat([noise, -noise], 1)
    return standardise @ torch.column_stack([weights, weights[:, None] + spread])
