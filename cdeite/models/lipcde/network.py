"""An encoder and a decoder with Lipschitz fields, which both read the substitute confounder."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from cdeite.encoders import CDE, SDE
from cdeite.models.base import Member
from cdeite.models.filter import Decoder, Network
from cdeite.models.forecast import Forecast, Future, State
from cdeite.models.lipcde.lipschitz import bound_blocks
from cdeite.models.lipcde.substitute import Branch
from irregular_data.layout import Layout
from solvers.choice import Solver
from solvers.control import Control
from solvers.fields import MLPField
from solvers.solve import Solution

HIDDEN = 16


@dataclass(frozen=True)
class Widened(Layout):
    """The sizes to build a field with, so that it has room for the substitute."""

    more_inputs: int = 0
    more_static: int = 0

    @property
    def inputs(self) -> int:
        return super().inputs + self.more_inputs

    @property
    def static(self) -> int:
        return super().static + self.more_static


class LipschitzNetwork(Network):
    """Its state is the CDE's, followed by the substitute.

    The fused kernels give no gradient for a held input, which is how the encoder reads the substitute. They give
    one for a static feature, which is how the decoder reads it, so the branch learns from the decoder's loss.
    """

    decoder: Decoder

    def __init__(self, layout: Layout, seed: int, substitute: int, lipschitz: float, diffusion: bool) -> None:
        encoder, solver = (SDE(HIDDEN), Solver("euler")) if diffusion else (CDE(HIDDEN), Solver("midpoint"))
        decoder = Decoder(Widened(layout.scaling, more_static=substitute), encoder, False)
        super().__init__(Widened(layout.scaling, more_inputs=substitute), encoder, solver, decoder, seed)
        self.layout, self.substitute, self.lipschitz = layout, substitute, lipschitz
        self.branch = Branch(layout, substitute, lipschitz) if substitute else None

    def start(self, static: Float[Tensor, "batch static"]) -> Float[Tensor, "batch hidden+substitute"]:
        if self.training:  # Every batch starts here, as does the held-out check before any weights are kept.
            for part in (self.field, self.jump, self.decoder.field):
                bound_blocks(part, self.lipschitz)
            if self.branch:
                self.branch.bound()
        return pad(super().start(static), (0, self.substitute))

    def run(self, field: MLPField, z0: Tensor, control: Control, seed: int, **options: Any) -> Solution:
        if self.branch is None:
            return super().run(field, z0, control, seed, **options)
        (z, held), control = z0.split([self.hidden, self.substitute], 1), control.to(z0.device)
        path = self.branch(control) if len(control.readings) else torch.cat([held, held.index_select(0, control.lane)])
        if field is self.field:
            reading = replace(control, inputs=torch.cat([control.inputs, path.detach()[control.previous]], 1))
        else:
            reading = replace(control, static=torch.cat([control.static, held], 1))
        solution = super().run(field, z, reading, seed, **options)
        final, at, states = solution.final, solution.at, solution.states
        return replace(
            solution,
            final=torch.cat([final, path.index_select(0, control.last_knot)], 1),
            at=None if at is None else torch.cat([at, held[:, None].expand(-1, at.shape[1], -1)], 2),
            states=None if states is None else torch.cat([states, path[len(control) :]], 1),
        )


class LipschitzMember(Member):
    def __init__(self, layout: Layout, seed: int, **shape: Any) -> None:
        super().__init__(layout, seed, **shape)
        self.network = LipschitzNetwork(layout, seed, **shape).float()

    def advance(self, state: State | None, control: Control) -> State:
        assert state is None, "The branch's filters are not part of the state, so it reads a record from its start."
        return self.network.advance(None, control)

    def latent(self, state: State) -> Float[Tensor, "subjects units"]:
        return self.network.latent(state)

    def forecast(self, state: State, future: Future) -> Forecast:
        return self.network.forecast(state, future)
