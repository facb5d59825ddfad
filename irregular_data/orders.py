"""The doses that a plan states outright, and the shifts that it makes to others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
from jaxtyping import Float

from irregular_data.errors import DataError, require_known
from irregular_data.variables import Variable, dosed

MAX_DOSES = 100_000
Doses = Float[np.ndarray, " rows"]  # NaN for none.


@dataclass(frozen=True)
class Order:
    kind: str
    name: str
    value: float | str
    start: float
    stop: float | None = None
    every: float | None = None
    count: int | None = 1  # None repeats without end.
    grace: float = 0

    @property
    def deadline(self) -> float:
        return self.start + self.grace

    def size(self, until: float) -> float:
        """At least as many doses as it gives up to `until`."""
        if self.every is None:
            return 1
        return max(min(self.count or math.inf, (until - self.start) // self.every + 2), 0)

    def on(self, variables: Sequence[Variable]) -> tuple[int, float]:
        """Its treatment's position, and its dose as a row of that would hold it."""
        position, variable = treatment(self.name, variables)
        if (method := "rate" if variable.is_rate else variable.kind) != self.kind:
            raise DataError(f"{self.name!r} is a {variable.kind}, not a {self.kind}. Use Plan.{method}.")
        return position, coded(variable, self.value)

    def __str__(self) -> str:
        when = f"{'at' if self.kind == 'bolus' else 'start'}={self.start:g}"
        stop = "" if self.stop is None else f", stop={self.stop:g}"
        repeat = "" if self.every is None else f", every={self.every:g}, count={self.count}"
        grace = f", grace={self.grace:g}" if self.grace else ""
        return f"{self.kind}({self.name!r}, {self.value!r}, {when}{stop}{repeat}{grace})"


@dataclass(frozen=True)
class Shift:
    name: str
    times: float = 1
    plus: float = 0
    low: float = -math.inf
    high: float = math.inf
    of_bolus: bool = False  # Known once it is `on` a cohort's variables.

    def on(self, variables: Sequence[Variable]) -> tuple[int, Shift]:
        """Its treatment's position, and the shift as that kind of treatment takes it."""
        position, variable = treatment(self.name, variables)
        require_known("rate or bolus to shift:", self.name, dosed(variables))
        low = self.low if variable.kind == "level" else max(self.low, 0)
        return position, replace(self, low=low, high=max(self.high, low), of_bolus=variable.kind == "bolus")

    def apply(self, doses: Doses) -> Doses:
        """A bound stops a dose that moves towards it, and never moves one."""
        moved = (doses * self.times + self.plus).clip(np.minimum(doses, self.low), np.maximum(doses, self.high))
        return np.where(self.of_bolus & (doses == 0), 0, moved)

    def __str__(self) -> str:
        stated = [key for key in ("times", "plus", "low", "high") if getattr(self, key) != getattr(Shift, key)]
        keys = stated if {"times", "plus"} & set(stated) else ["times", *stated]
        return f"shift({self.name!r}, {', '.join(f'{key}={getattr(self, key)!r}' for key in keys)})"


def schedule(orders: Sequence[Order], variables: Sequence[Variable], until: float) -> list[tuple[float, int, float]]:
    """The orders as (time, position in `variables`, value), in time order, up to `until`."""
    events: dict[tuple[float, int], float] = {}
    orders = sorted(orders, key=lambda order: order.start)
    for rank, order in enumerate(orders):
        position, dose = order.on(variables)
        if (count := order.size(until)) > MAX_DOSES:
            raise DataError(f"{order.name!r} every {order.every:g} is over {MAX_DOSES:,} doses. Order it as a rate.")
        for time in (order.start + index * (order.every or 0) for index in range(int(count))):
            events[time, position] = dose + (events.get((time, position), 0) if order.kind == "bolus" else 0)
        if order.stop is not None and not any(
            later.name == order.name and later.start <= order.stop for later in orders[rank + 1 :]
        ):
            events[order.stop, position] = 0.0
    return sorted((time, position, value) for (time, position), value in events.items() if time <= until)


def treatment(name: str, variables: Sequence[Variable]) -> tuple[int, Variable]:
    """The treatment of this name, and its position."""
    found = {one.name: (position, one) for position, one in enumerate(variables) if one.role == "treatment"}
    require_known("treatment", name, found)
    return found[name]


def coded(variable: Variable, dose: float | str) -> float:
    """A dose as a row of this treatment would hold it."""
    if variable.kind == "choice":
        return variable.code(label_of(dose))
    if isinstance(dose, str):
        raise DataError(f"{variable.name!r} is a {variable.kind}, but is ordered at {dose!r}. Give a number.")
    if dose < 0 and variable.kind != "level":
        raise DataError(
            f"{variable.name!r} is ordered at {dose:g}, and a {variable.kind} cannot be negative. Give at least 0, or "
            "read the treatment as a 'level'."
        )
    return dose


def label_of(category: object) -> str:
    """A category as a cohort spells it."""
    return f"{float(category):.15g}" if isinstance(category, Real) else str(category)
