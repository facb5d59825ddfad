"""LipCDE's filter: Lipschitz fields that read a substitute confounder."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from cdeite.models.base import SequenceModel
from cdeite.models.data import TrainingData
from cdeite.models.encoder import Encoder
from cdeite.models.fields import relaxing_field, smoothing_jump
from cdeite.models.filter import Drift, Filter, Hidden
from cdeite.models.lipcde.lipschitz import bound_blocks
from cdeite.models.lipcde.substitute import Branch
from cdeite.parts import require_between, require_whole
from irregular_data.layout import Layout
from solvers.choice import Solver
from solvers.control import Control
from solvers.fields import MLPField
from solvers.solve import Solution

HIDDEN, MOST_SUBSTITUTE = 16, 64


@dataclass(frozen=True)
class Lipschitz(Encoder):
    substitute: int
    lipschitz: float
    noisy: bool

    def __post_init__(self) -> None:
        require_whole(0, MOST_SUBSTITUTE, substitute=self.substitute)
        require_between(0.01, math.inf, lipschitz=self.lipschitz)

    def build(self, layout: Layout, solver: Solver, seed: int) -> Filter:
        return LipschitzFilter(layout, solver, seed, self)

    def members(self, data: TrainingData, seeds: Sequence[int]) -> Sequence[SequenceModel]:
        if self.substitute and len(treatments := data.cohort.names("treatment")) < 2:
            warnings.warn(
                f"A substitute confounder rests on what several treatments share, but this cohort has {treatments}. "
                "Read the result as adjusted for the record alone, or pass substitute=0.",
                stacklevel=5,
            )
        return super().members(data, seeds)


class LipschitzFilter(Filter):
    """Its state is the CDE's, followed by the substitute.

    The fused kernels give no gradient for a held input, which is how this filter reads the substitute. They give
    one for a static feature, which is how the decoder reads it, so the branch learns from the decoder's loss.
    """

    resumable = False  # The branch's own filters are not part of the state.

    def __init__(self, layout: Layout, solver: Solver, seed: int, settings: Lipschitz) -> None:
        super().__init__(layout, HIDDEN, solver, seed)
        self.carried, self.lipschitz, self.noisy = settings.substitute, settings.lipschitz, settings.noisy
        sizes = (layout.channels, layout.inputs + self.carried, layout.static)
        self.field, self.hidden = relaxing_field(HIDDEN, self.width, *sizes, self.noisy), HIDDEN + self.carried
        self.jump = smoothing_jump(HIDDEN, self.width, layout.readings, layout.static)
        self.branch = Branch(layout, self.carried, self.lipschitz) if self.carried else None

    def start(self, static: Float[Tensor, "lanes static"]) -> Hidden:
        return pad(super().start(static), (0, self.carried))

    def constrain(self) -> None:
        for part in (self.field, self.jump):
            bound_blocks(part, self.lipschitz)
        if self.branch:
            self.branch.bound()

    def constrain_field(self, field: MLPField) -> None:
        bound_blocks(field, self.lipschitz)

    def integrate(
        self, z: Hidden, control: Control, seed: int, keep_states: bool = False, prior: Drift | None = None
    ) -> Solution:
        if self.branch is None:
            return super().integrate(z, control, seed, keep_states, prior)
        (z, held), control = z.split([HIDDEN, self.carried], 1), control.to(z.device)
        path = self.branch(control) if len(control.readings) else torch.cat([held, held.index_select(0, control.lane)])
        reading = replace(control, inputs=torch.cat([control.inputs, path.detach()[control.previous]], 1))
        solution = super().integrate(z, reading, seed, keep_states, prior)
        return replace(
            solution,
            final=torch.cat([solution.final, path.index_select(0, control.last_knot)], 1),
            states=None if solution.states is None else torch.cat([solution.states, path[len(control) :]], 1),
        )
