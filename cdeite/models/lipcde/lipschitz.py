"""Lipschitz bounds, kept by scaling back any layer whose spectral norm has outgrown its share."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from solvers.fields import BlockNetwork, MLPField

SILU_SLOPE = 1.1  # Its steepest.


@torch.no_grad()
def cap_norm(matrices: Float[Tensor, "count rows columns"], limit: float) -> None:
    """In place, so that the fused kernels and saved files see plain weights."""
    # The Frobenius norm is never the smaller, and spares most matrices a decomposition.
    suspects = (torch.linalg.matrix_norm(matrices) > limit).nonzero()[:, 0]
    if len(suspects):
        chosen = matrices[suspects]
        matrices[suspects] = chosen * (limit / torch.linalg.matrix_norm(chosen, 2, keepdim=True)).clamp(max=1)


@torch.no_grad()
def bound_blocks(network: BlockNetwork, lipschitz: float) -> None:
    """Make each block's output `lipschitz`-Lipschitz in the state and the held inputs."""
    if isinstance(network, MLPField):  # A rate that read the state would multiply it, and have no bound.
        network.blocks[network.channels], network.block_bias[network.channels] = 0, 0
    share = math.sqrt(lipschitz / SILU_SLOPE)
    cap_norm(network.first[None], share)
    cap_norm(network.blocks, share)
