"""The fused family's parameters, padded as a kernel wants them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from solvers.control import Control
from solvers.fields import BlockNetwork, MLPField, SurpriseJump
from solvers.schemes import Scheme


class PaddedWeights(NamedTuple):
    """A block network's tensors, or their gradients. A padded unit stays at zero throughout."""

    first: Float[Tensor, "hidden+inputs width"]
    context: Float[Tensor, "batch width"]
    blocks: Float[Tensor, "blocks width hidden"]
    bias: Float[Tensor, "blocks hidden"]
    extra: Float[Tensor, "rows columns"]  # The flow's log rate (no rows if it has none), or the jump's readout.


class Call(NamedTuple):
    """Everything that a kernel needs but the initial state."""

    flow: PaddedWeights
    jump: PaddedWeights | None
    control: Control
    noise: Float[Tensor, "steps hidden"]  # No rows if there is none.
    scheme: Scheme
    smooth_flow: bool
    smooth_jump: bool
    simulate: bool
    training: bool  # Whether a backward pass may follow.


Rounding = Callable[[int], int]


def widen(tensor: Tensor, *shape: int) -> Tensor:
    """Pad the last axes with zeros, up to this shape."""
    margins = [side for axis in range(1, len(shape) + 1) for side in (0, shape[-axis] - tensor.shape[-axis])]
    return (pad(tensor, margins) if any(margins) else tensor).contiguous()


def flow_weights(field: MLPField, static: Float[Tensor, "batch static"], rounding: Rounding) -> PaddedWeights:
    log_rate = static.new_zeros(0, field.hidden) if field.log_rate is None else field.log_rate[None]
    return _weights(field, static, rounding, widen(log_rate, rounding(field.hidden)))


def jump_weights(jump: SurpriseJump, static: Float[Tensor, "batch static"], rounding: Rounding) -> PaddedWeights:
    """The readout's columns are those of the state, those of the features, and the bias."""
    direct, learned = jump.readout.split([jump.hidden, jump.width], 1)
    parts = [widen(direct, rounding(jump.hidden)), widen(learned, rounding(jump.width)), jump.readout_bias[:, None]]
    return _weights(jump, static, rounding, torch.cat(parts, 1))


def _weights(network: BlockNetwork, static: Tensor, rounding: Rounding, extra: Tensor) -> PaddedWeights:
    hidden, width = rounding(network.hidden), rounding(network.width)
    first: Tensor = network.first
    if network.inputs and hidden > network.hidden:
        first = torch.cat([widen(first[: network.hidden], hidden, network.width), first[network.hidden :]])
    inputs = -(-network.inputs // 4) * 4  # The CPU kernel takes rows four at a time.
    return PaddedWeights(
        widen(first, hidden + inputs, width),
        widen(network.context(static), width),
        widen(network.blocks, width, hidden),
        widen(network.block_bias, hidden),
        extra,
    )
