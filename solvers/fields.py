"""What a field may return, and the one family of fields and jumps that the kernels fuse."""

from __future__ import annotations

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import relu, silu

from solvers.control import TIME

RATE_RANGE = 3.0  # The state can scale a relaxation rate by up to e to this power, either way.
SURPRISE_LIMIT = 4.0  # The largest innovation that counts, in standard units, so that an artefact does little.
STATE_LIMIT = 10.0  # A jump leaves the state within this, so that no run of readings can drive it away.
ACTIVATIONS = {"relu": relu, "silu": silu}


class Terms(NamedTuple):
    """What a field may return: the right-hand side of dz = matrix · dX - rate * z dt + diffusion * dW.

    Args:
        matrix: The response to each channel. It needs no axis of channels if time is the only one.
        rate: Each unit's decay. It is integrated exponentially, so it may be far faster than the step.
        diffusion: The scale of each unit's noise.

    Example:
        >>> import torch
        >>> def relaxing(z):
        ...     return cdeite.Terms(torch.full_like(z, 2000), rate=torch.full_like(z, 1000))
        >>> round(cdeite.solve(relaxing, torch.zeros(1, 1), cdeite.schedule(1, step=0.5)).final.item(), 3)
        2.0
    """

    matrix: Float[Tensor, "batch hidden channels"] | Float[Tensor, "batch hidden"]
    rate: Float[Tensor, "batch hidden"] | None = None
    diffusion: Float[Tensor, "batch hidden"] | None = None


class BlockNetwork(nn.Module):
    """One hidden layer under a tanh output that is stored in blocks, so that a block can be skipped."""

    def __init__(self, hidden: int, width: int, blocks: int, inputs: int, static: int, activation: str) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ValueError(f"Unknown activation {activation!r}. Choose from {list(ACTIVATIONS)}.")
        if min(hidden, width, blocks) < 1:
            raise ValueError(f"Sizes must be at least 1; got hidden={hidden}, width={width}, channels={blocks}.")
        self.hidden, self.width, self.inputs, self.static, self.activation = hidden, width, inputs, static, activation
        fan_in = hidden + inputs + static
        self.first = _uniform(fan_in, hidden + inputs, width)
        self.first_bias = _uniform(fan_in, width)
        self.first_static = _uniform(fan_in, static, width) if static else None
        self.blocks = _uniform(width, blocks, width, hidden)
        self.block_bias = _uniform(width, blocks, hidden)

    def context(self, static: Float[Tensor, "batch static"]) -> Float[Tensor, "batch width"]:
        """The part of the hidden layer that never changes for a subject."""
        if self.first_static is None:
            return self.first_bias.expand(len(static), -1)
        return torch.addmm(self.first_bias, static, self.first_static)

    def features(
        self, z: Float[Tensor, "batch hidden"], given: Float[Tensor, "batch inputs+static"] | None
    ) -> Float[Tensor, "batch width"]:
        given = z[:, :0] if given is None else given
        moving = torch.cat([z, given[:, : self.inputs]], 1) if self.inputs else z
        return ACTIVATIONS[self.activation](torch.addmm(self.context(given[:, self.inputs :]), moving, self.first))

    def outputs(self, features: Float[Tensor, "batch width"]) -> Float[Tensor, "batch hidden blocks"]:
        return torch.tanh(features @ self.blocks + self.block_bias[:, None]).permute(1, 2, 0)


class MLPField(BlockNetwork):
    """A neural vector field, z -> (batch, hidden, channels), that runs on the fused kernels.

    Args:
        hidden: The size of the state.
        width: The size of the one hidden layer.
        channels: How many channels the control has.
        inputs, static: How many held inputs and static features the control carries.
        activation: "relu" or "silu".
        relax: The slowest and fastest starting rates. If given, time pulls the state towards a
            learned target, dz = rate(z) * (target(z) - z) dt, which is stable at any step.
        diffusion: Whether the field has diagonal noise.

    Example:
        >>> import torch
        >>> field = cdeite.MLPField(hidden=8, width=16, channels=3)
        >>> field(torch.zeros(2, 8)).shape
        torch.Size([2, 8, 3])
    """

    def __init__(
        self,
        hidden: int,
        width: int,
        channels: int,
        *,
        inputs: int = 0,
        static: int = 0,
        activation: str = "relu",
        relax: tuple[float, float] | None = None,
        diffusion: bool = False,
    ) -> None:
        # The blocks are the channels, then the rate, then the diffusion.
        super().__init__(hidden, width, channels + (relax is not None) + diffusion, inputs, static, activation)
        self.channels, self.diffusion = channels, diffusion
        self.log_rate = None
        if relax is not None:
            slowest, fastest = torch.tensor(relax, dtype=torch.float64).log().tolist()
            self.log_rate = nn.Parameter(torch.linspace(slowest, fastest, hidden))

    def forward(
        self, z: Float[Tensor, "batch hidden"], given: Float[Tensor, "batch inputs+static"] | None = None
    ) -> Float[Tensor, "batch hidden channels"] | Terms:
        """The matrix at z, or `Terms` if the field relaxes or diffuses. `given` is inputs, then static features."""
        outputs = self.outputs(self.features(z, given))
        if self.log_rate is None and not self.diffusion:
            return outputs
        matrix, rate = outputs[..., : self.channels], None
        if self.log_rate is not None:
            rate = torch.exp(self.log_rate + RATE_RANGE * outputs[..., self.channels])
            matrix = torch.cat([(rate * matrix[..., TIME])[..., None], matrix[..., 1:]], -1)
        return Terms(matrix, rate, outputs[..., -1] if self.diffusion else None)


class SurpriseJump(BlockNetwork):
    """Updates the state at readings, on the fused kernels. Pass it as `jump=` to `solve`.

    It predicts each reading, then moves the state by the innovation (the reading less its prediction) and by the
    reading's presence. Readings of one step are all predicted from the state before any. They should be standardised.

    Args:
        hidden: The size of the state.
        width: The size of the one hidden layer.
        variables: How many variables can be measured.
        static: How many static features the control carries.
        activation: "relu" or "silu".

    Example:
        >>> import torch
        >>> jump = cdeite.SurpriseJump(hidden=8, width=16, variables=3)
        >>> jump.expect(torch.zeros(2, 8), static=torch.zeros(2, 0)).shape
        torch.Size([2, 3, 2])
    """

    def __init__(self, hidden: int, width: int, variables: int, *, static: int = 0, activation: str = "relu") -> None:
        super().__init__(hidden, width, 2 * variables, 0, static, activation)
        self.variables = variables
        # Variable v has blocks 2v (innovation) and 2v + 1 (presence), and rows 2v (mean) and 2v + 1 (log scale).
        self.readout = _uniform(hidden + width, 2 * variables, hidden + width)
        self.readout_bias = nn.Parameter(torch.zeros(2 * variables))

    def expect(
        self, z: Float[Tensor, "batch hidden"], static: Float[Tensor, "batch static"]
    ) -> Float[Tensor, "batch variables 2"]:
        """The mean and log scale of a reading of each variable."""
        return self._read(z, self.features(z, static))

    def forward(
        self,
        z: Float[Tensor, "batch hidden"],
        readings: Float[Tensor, "batch variables"],
        static: Float[Tensor, "batch static"],
        simulate: bool,
    ) -> tuple[Float[Tensor, "batch hidden"], Float[Tensor, "batch variables 2"]]:
        """Jump on the readings that are not NaN. To `simulate`, pass standard noise as readings."""
        features = self.features(z, static)
        expected = self._read(z, features)
        seen, values = ~readings.isnan(), readings.nan_to_num()
        innovation = values * expected[..., 1].exp() if simulate else values - expected[..., 0]
        amounts = torch.stack([innovation.clamp(-SURPRISE_LIMIT, SURPRISE_LIMIT) * seen, seen], -1)
        after = z + (self.outputs(features) * amounts.flatten(1)[:, None]).sum(-1)
        return torch.where(seen.any(1, keepdim=True), after.clamp(-STATE_LIMIT, STATE_LIMIT), z), expected

    def _read(
        self, z: Float[Tensor, "batch hidden"], features: Float[Tensor, "batch width"]
    ) -> Float[Tensor, "batch variables 2"]:
        return torch.addmm(self.readout_bias, torch.cat([z, features], 1), self.readout.T).unflatten(1, (-1, 2))


def _uniform(fan_in: int, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1) / fan_in**0.5)
