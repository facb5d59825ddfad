"""The doses that a plan decides at regular reviews, from what is known by then."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from irregular_data.conditions import Comparison, Condition, Known, Static, require_readable
from irregular_data.errors import DataError
from irregular_data.orders import Doses, coded, treatment
from irregular_data.variables import Variable


class Rule(Protocol):
    """Sets the treatment `name` at 0, `every`, 2·`every`, … from the decision."""

    @property
    def name(self) -> str: ...

    @property
    def every(self) -> float: ...

    @property
    def reads(self) -> list[str]:
        """The names that `dose` looks up."""

    def on(self, variables: Sequence[Variable], static: Static) -> Self:
        """The rule checked against a cohort, with any category as its code."""

    def dose(self, known: Known) -> Doses:
        """What one review orders."""

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Threshold:
    name: str
    when: str
    condition: Condition
    value: float | str
    otherwise: float | str | None
    every: float

    @property
    def reads(self) -> list[str]:
        return self.condition.names

    def on(self, variables: Sequence[Variable], static: Static) -> Self:
        _, variable = treatment(self.name, variables)
        require_readable(self.condition, variables, static)
        # The default of 0 gives nothing, which for a choice is no switch.
        stays = self.otherwise == 0 and variable.kind == "choice" and "0" not in variable.categories
        otherwise = None if self.otherwise is None or stays else coded(variable, self.otherwise)
        return replace(self, value=coded(variable, self.value), otherwise=otherwise)

    def dose(self, known: Known) -> Doses:
        return np.where(self.condition.holds(known), self.value, np.array(self.otherwise, float))

    def __str__(self) -> str:
        doses = f"value={self.value!r}, otherwise={self.otherwise!r}"
        return f"rule({self.name!r}, when={self.when!r}, {doses}, every={self.every:g})"


@dataclass(frozen=True)
class Titration:
    name: str
    target: str
    low: float
    high: float
    step: float
    every: float
    minimum: float
    maximum: float | None

    @property
    def reads(self) -> list[str]:
        return [self.target, self.name]

    def on(self, variables: Sequence[Variable], static: Static) -> Self:
        _, variable = treatment(self.name, variables)
        if not variable.is_rate:
            raise DataError(f"{self.name!r} is a {variable.kind}, and only a rate can be titrated. Use Plan.rule.")
        coded(variable, self.minimum)
        require_readable(Comparison(self.target, "<", self.low), variables, static)
        return self

    def dose(self, known: Known) -> Doses:
        value, rate = known[self.target], known[self.name]
        steps = 1 * (value < self.low) - (value > self.high)
        # Rounded, so that five steps up and five down end at exactly 0.
        stepped = (rate + steps * self.step).round(9 - math.floor(math.log10(abs(self.step))))
        return np.where(steps, stepped, rate).clip(self.minimum, self.maximum)

    def __str__(self) -> str:
        keys = ("low", "high", "step", "every", "minimum", "maximum")
        return f"titrate({self.name!r}, {self.target!r}, {', '.join(f'{key}={getattr(self, key)!r}' for key in keys)})"
