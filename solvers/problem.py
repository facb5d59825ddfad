"""What every engine takes and returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from solvers.control import Control
from solvers.fields import Terms

Field = Callable[..., Tensor | Terms]
Jump = Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Problem:
    field: Field
    control: Control
    jump: Jump | None = None
    noise: Float[Tensor, "steps hidden"] | None = None  # Brownian increments.
    simulate: bool = False  # Whether the readings are standard noise, for the jump to scale.


class Trajectory(NamedTuple):
    final: Float[Tensor, "batch hidden"]
    states: Float[Tensor, "steps hidden"]  # After each step, its jump included.
    expected: Float[Tensor, "readings 2"]  # The mean and log scale that the jump gave each reading.


Engine = Callable[[Problem, Tensor], Trajectory]
