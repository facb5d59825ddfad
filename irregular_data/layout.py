"""Causal control paths for the models: nothing in a step depends on a later row."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float

from irregular_data.cohort import Cohort
from irregular_data.decision import Treatments
from irregular_data.ragged import offsets_of, spans
from irregular_data.scaling import Scaling
from solvers.control import Control
from solvers.schedule import Events, Kind, step_through

STEP, GROWTH = 1.0, 0.25  # A step is a unit of the model's time, or this share of the time since the last event.
VALUE_LIMIT = 1e4  # In standard units. It keeps squares finite in float32, and alters no real value.


class Slot(NamedTuple):
    """One thing that a variable's row does. A category has a slot per level, set to 1 or 0."""

    variable: int
    kind: Kind
    column: int
    level: int  # -1 for a number.


@dataclass(frozen=True)
class Layout:
    """How a cohort's variables drive a solve.

    Measurements are readings, a bolus moves a channel at once, and rates and choices are held as inputs.

    Args:
        scaling: The variables, and their standard units.
        infused: Whether rates and choices also move a channel, so that a dose counts in proportion.

    Example:
        >>> layout = model.fitted.ensemble.layout
        >>> layout.outcomes, layout.channels, layout.inputs
        (1, 3, 1)
    """

    scaling: Scaling
    infused: bool = True

    @cached_property
    def slots(self) -> list[Slot]:
        slots: list[Slot] = []
        used = {"readings": 0, "channels": 1, "inputs": 0}
        spaces = {Kind.READING: "readings", Kind.DOSE: "channels", Kind.RATE: "channels", Kind.INPUT: "inputs"}
        held = [Kind.RATE, Kind.INPUT] if self.infused else [Kind.INPUT]
        for index, variable in enumerate(self.scaling.variables):
            kinds = held if variable.holds else [Kind.DOSE if variable.kind == "bolus" else Kind.READING]
            for kind in kinds:
                for level in range(len(variable.categories)) or [-1]:
                    slots.append(Slot(index, kind, used[spaces[kind]], level))
                    used[spaces[kind]] += 1
        return slots

    def count(self, *kinds: Kind) -> int:
        return sum(slot.kind in kinds for slot in self.slots)

    @property
    def channels(self) -> int:
        return 1 + self.count(Kind.DOSE, Kind.RATE)

    @property
    def inputs(self) -> int:
        return self.count(Kind.INPUT)

    @property
    def readings(self) -> int:
        """How many things can be read. The outcomes come first."""
        return self.count(Kind.READING)

    @property
    def outcomes(self) -> int:
        return sum(variable.role == "outcome" for variable in self.scaling.variables)

    @property
    def static(self) -> int:
        return sum(feature.width for feature in self.scaling.static)

    def events(self, rows: Cohort | Treatments, time: Float[np.ndarray, " rows"]) -> Events:
        """Rows of an aligned cohort as scaled events, at these times on the model's clock."""
        value = np.empty(len(time))
        for index, scale in enumerate(self.scaling.scales):
            chosen = np.flatnonzero(rows.variable == index)
            value[chosen] = scale.apply(rows.value[chosen])
        owner, kind, column, level = np.array(self.slots).T
        fan = np.bincount(owner, minlength=len(self.scaling.variables))
        copies = fan[rows.variable]
        slot, value = (
            spans(offsets_of(fan)[rows.variable], copies),
            value.clip(-VALUE_LIMIT, VALUE_LIMIT).repeat(copies),
        )
        if (level >= 0).any():
            value = np.where(level[slot] < 0, value, value == level[slot])
        kind = (
            kind[slot]
            if rows.censored is None
            else np.choose(rows.censored.repeat(copies) + 1, [Kind.BELOW, kind[slot], Kind.ABOVE])
        )
        return Events(offsets_of(copies)[rows.offsets], time.repeat(copies), kind, column[slot], value)

    def control(
        self,
        events: Events,
        end: Float[np.ndarray, " batch"],
        static: Float[np.ndarray, "batch static"],
        start: Float[np.ndarray, " batch"] | float = 0.0,
        growth: float = GROWTH,
    ) -> Control:
        """Step each subject from its start to its end."""
        sizes: dict[str, Any] = {"channels": self.channels, "inputs": self.inputs, "variables": self.readings}
        control = step_through(events, np.full(len(end), start), end, step=STEP, growth=growth, **sizes)
        return replace(control, static=torch.tensor(static, dtype=torch.float32))

    def age(
        self, cohort: Cohort, end: Float[np.ndarray, " subjects"], time: np.ndarray, owner: Any = slice(None)
    ) -> np.ndarray:
        """Times on the model's clock, which starts with each record, or at its `end` if that is first."""
        return (time - np.fmin(cohort.starts, end)[owner]) / self.scaling.per_model_time(cohort.time_unit)

    def record(self, cohort: Cohort, end: Float[np.ndarray, " subjects"]) -> Control:
        """An aligned cohort's whole records, each from its start to its end, which no event may follow."""
        events = self.events(cohort, self.age(cohort, end, cohort.time, cohort.owner))
        control = self.control(events, self.age(cohort, end, end), self.scaling.encode_static(cohort))
        return replace(control, subjects=cohort.subjects)


def until(cohort: Cohort, ends: Float[np.ndarray, " subjects"]) -> Cohort:
    """The cohort without the events that follow each subject's end."""
    filled = cohort.counts > 0
    if (cohort.time[cohort.offsets[1:][filled] - 1] <= ends[filled]).all():
        return cohort
    return cohort.where(cohort.time <= ends.repeat(cohort.counts))
