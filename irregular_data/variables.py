"""What a cohort's variables are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Role = Literal["outcome", "covariate", "treatment"]

TREATMENT_KINDS = ("bolus", "rate", "choice")
# "auto" is a number whose scale the model chooses: "continuous" as it is, or "positive" in logs.
OUTCOME_KINDS = ("auto", "continuous", "positive", "binary")


@dataclass(frozen=True)
class Variable:
    """Something with timed rows. A covariate's kind is "auto" or "category"."""

    name: str
    role: Role
    kind: str
    categories: tuple[str, ...] = ()  # Sorted. A "choice" or "category" row's value indexes these.
    unit: str | None = None
    relays: Role | None = None  # For a mean over a subject's neighbours, the role of what it averages.

    @property
    def holds(self) -> bool:
        """Whether a row stays in force until the next."""
        return self.kind in ("rate", "choice")


def dosed(variables: Sequence[Variable]) -> dict[str, str]:
    """The treatments that have amounts, and their kinds."""
    return {variable.name: variable.kind for variable in variables if variable.kind in ("rate", "bolus")}
