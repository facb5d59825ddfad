"""SOAP (Vyas and others, 2024): Adam, in the eigenbasis of each weight matrix's gradients.

Small networks fitted in few updates are held back by curvature, and the rotation costs little at their size.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

MOMENTUM, MEMORY, BASIS_MEMORY = 0.9, 0.99, 0.95
REFRESH = 10  # Updates between eigendecompositions.
# As a share of a matrix's usual gradient. Without it, round-off would choose the basis where gradients are nil, and
# be magnified into a full step there, so that the same records in other units would give another model.
FLOOR = 0.002
WIDEST = 256  # A matrix with a longer side gets plain Adam, since a decomposition costs the cube of it.


class Soap(torch.optim.Optimizer):
    """Each group gives its `lr` and its decoupled `weight_decay`. Leading axes hold separate matrices."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    direction = _direction(parameter.grad, self.state[parameter])
                    parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])


def _direction(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state.update(step=0, mean=torch.zeros_like(gradient), power=torch.zeros_like(gradient), rows=0, columns=0)
    state["step"] += 1
    mean = state["mean"].lerp_(gradient, 1 - MOMENTUM)
    if rotates := gradient.ndim > 1 and min(gradient.shape) > 0 and max(gradient.shape[-2:]) <= WIDEST:
        state["rows"] = (gradient @ gradient.mT).add_(state["rows"], alpha=BASIS_MEMORY)
        state["columns"] = (gradient.mT @ gradient).add_(state["columns"], alpha=BASIS_MEMORY)
        if state["step"] % REFRESH == 1:
            state["left"], state["right"] = _eigenvectors(state["rows"]), _eigenvectors(state["columns"])
        gradient, mean = (state["left"].mT @ part @ state["right"] for part in (gradient, mean))
    power = state["power"].lerp_(gradient.square(), 1 - MEMORY)
    size = (power / (1 - MEMORY ** state["step"])).sqrt_()
    floor = 1e-8 + (FLOOR * size.mean((-2, -1), keepdim=True) if rotates else 0)
    direction = mean / size.add_(floor).mul_(1 - MOMENTUM ** state["step"])
    return state["left"] @ direction @ state["right"].mT if rotates else direction


def _eigenvectors(covariance: Float[Tensor, "*blocks size size"]) -> Float[Tensor, "*blocks size size"]:
    graded = torch.linspace(FLOOR, 0, covariance.shape[-1], dtype=torch.float64, device=covariance.device).diag()
    scale = covariance.diagonal(0, -2, -1).mean(-1)[..., None, None]
    return torch.linalg.eigh(covariance + scale * graded).eigenvectors.to(covariance.dtype)
