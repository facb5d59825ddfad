"""What a cohort's variables are."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from irregular_data.errors import require_known

Role = Literal["outcome", "covariate", "treatment"]

RATES = ("rate", "level")
TREATMENT_KINDS = ("bolus", "rate", "choice", "level")
# "auto" leaves the choice to the model. "continuous" is a Gaussian as it is, and "positive" one in logs.
OUTCOME_KINDS = ("auto", "continuous", "positive", "binary", "count", "ordinal")
SIGNS = ("", ">", "<")  # What precedes a value, by its entry in `Cohort.censored`.
RARE = "(rare)"  # Stands for every variable, or every category, that too few persons have for a model to name it.


@dataclass(frozen=True)
class Variable:
    """Something with timed rows. A covariate's kind is "auto" or "category"."""

    name: str
    role: Role
    kind: str
    categories: tuple[str, ...] = ()  # Sorted. A "choice" or "category" row's value indexes these.
    unit: str | None = None
    aggregates: Role | None = None  # For a mean over a subject's neighbours, the role of what it averages.
    bounds: tuple[float, float] | None = None  # As declared. An open end is infinite.
    # The categories that `RARE` stands for in the cohort being asked about. A model never holds them.
    rare: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, after a trip through JSON. A file may call `aggregates` "relays"."""
        fields = {"aggregates" if key == "relays" else key: value for key, value in saved.items()}
        fields["categories"] = tuple(saved["categories"])
        fields["bounds"] = saved.get("bounds") and tuple(saved["bounds"])
        return cls(**fields)

    @property
    def is_rate(self) -> bool:
        """Whether it runs at an amount. A level is a rate that may be negative."""
        return self.kind in RATES

    @property
    def holds(self) -> bool:
        """Whether a row stays in force until the next."""
        return self.is_rate or self.kind == "choice"

    def code(self, label: str, pooled: bool = False) -> int:
        """A category's position. If `pooled`, any unknown one joins the pool of rare ones, where there is one."""
        if label not in self.categories and RARE in self.categories and (pooled or label in self.rare):
            label = RARE
        require_known(f"category of {self.name}", label, self.categories)
        return self.categories.index(label)


def dosed(variables: Sequence[Variable]) -> dict[str, str]:
    """The treatments that have amounts, and their kinds."""
    return {variable.name: variable.kind for variable in variables if variable.is_rate or variable.kind == "bolus"}
