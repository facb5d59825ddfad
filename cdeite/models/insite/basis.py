"""The terms that an equation may hold, and their values along a record.

A term is a factor times a drive, times the equation's own state or not. So each equation is linear in its own
state. Quantities are divided by their spreads but not centred, since centring would turn one product into four.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from cdeite.recurrences import carry_forward, recur
from irregular_data.layout import Layout, Slot
from solvers.control import Control
from solvers.schedule import Kind

ROUND_OFF = 1e-6  # Of a reading in float32. A zero must come back as zero, or a term could be fitted to its error.


class Quantity(NamedTuple):
    name: str  # Empty for the constant.
    unit: float = 1.0  # What a value of 1 is in the user's units.
    origin: float = 0.0  # What to add to a standardised value, to undo its centring.
    source: int = -1  # A static feature's column, or a treatment's variable.
    is_mark: bool = False  # Whether it is a static feature of 0 or 1.


class Term(NamedTuple):
    own: int  # The power of the equation's own state: 0 or 1.
    factor: int
    drive: int


class Design(NamedTuple):
    control: Control
    start: Float[Tensor, "batch states"]  # The cohort's means.
    readings: Float[Tensor, "steps states"]  # NaN where there is none.
    factors: Float[Tensor, "steps factors"]  # A state is as last read before each step, until `trace` moves it.
    drives: Float[Tensor, "steps drives"]  # Integrated over each step.
    exposures: Float[Tensor, "batch exposures"]  # At the end.
    bounds: Float[Tensor, "2 states"]


@dataclass(frozen=True)
class Basis:
    layout: Layout
    variables: tuple[int, ...]  # Those that have an equation, the outcomes first.
    half_lives: tuple[float, ...]  # Of each bolus's exposures, in the model's time.

    @cached_property
    def states(self) -> list[Quantity]:
        scaling = self.layout.scaling
        pairs = [(scaling.variables[index], scaling.scales[index]) for index in self.variables]
        return [Quantity(variable.name, scale.spread, scale.centre / scale.spread) for variable, scale in pairs]

    @cached_property
    def columns(self) -> list[int]:
        """Where the states are among the readings."""
        columns = {slot.variable: slot.column for slot in self.layout.slots if slot.kind == Kind.READING}
        return [columns[variable] for variable in self.variables]

    @cached_property
    def statics(self) -> list[Quantity]:
        found, column = [], 0
        for feature in self.layout.scaling.static:
            if scale := feature.scale:
                found.append(Quantity(feature.name, scale.spread, scale.centre / scale.spread, column))
                found.append(Quantity(f"[{feature.name} missing]", source=column + 1, is_mark=True))
            for level, category in enumerate(feature.categories[1:], 1):
                found.append(Quantity(f"[{feature.name}={category}]", source=column + level, is_mark=True))
            column += feature.width
        return found

    @cached_property
    def factors(self) -> list[Quantity]:
        return [Quantity(""), *self.states, *self.statics]

    @cached_property
    def drives(self) -> list[Quantity]:
        """Time, the running treatments and the exposures, which act over time; then the doses, which act at once."""
        scaling, gap = self.layout.scaling, self.layout.scaling.time_scale

        def drive(slot: Slot, form: str, duration: float) -> Quantity:
            variable = scaling.variables[slot.variable]
            name = variable.name if slot.level < 0 else f"[{variable.name}={variable.categories[slot.level]}]"
            return Quantity(form.format(name), scaling.scales[slot.variable].spread * duration, source=slot.variable)

        held, doses = ([slot for slot in self.layout.slots if slot.kind == kind] for kind in (Kind.INPUT, Kind.DOSE))
        return [
            Quantity("", gap),
            *(drive(slot, "{}", gap) for slot in held),
            *(drive(slot, f"exposure({{}}, {life * gap:.4g})", gap) for slot, life in product(doses, self.half_lives)),
            *(drive(slot, "impulse({})", 1) for slot in doses),
        ]

    @cached_property
    def origins(self) -> Float[Tensor, " states"]:
        return torch.tensor([state.origin for state in self.states], dtype=torch.float64)

    @cached_property
    def decays(self) -> Float[Tensor, " exposures"]:
        return (np.log(2) / torch.tensor(self.half_lives, dtype=torch.float64)).repeat(self.layout.channels - 1)

    def terms(self, state: int) -> list[Term]:
        every = product(range(2), range(len(self.factors)), range(len(self.drives)))
        return [Term(*term) for term in every if term[1] != 1 + state]

    def describe(self, state: int, term: Term) -> tuple[str, float]:
        """A term's name, and what turns its coefficient into the user's units."""
        parts = [self.factors[term.factor], self.drives[term.drive], *[self.states[state]] * term.own]
        name = " * ".join(part.name for part in parts if part.name) or "1"
        return name, self.states[state].unit / float(np.prod([part.unit for part in parts]))

    def factors_of(
        self, states: Float[Tensor, "rows states"], static: Float[Tensor, "rows static"]
    ) -> Float[Tensor, "rows factors"]:
        origins = states.new_tensor([feature.origin for feature in self.statics])
        features = static[:, [feature.source for feature in self.statics]] + origins
        return torch.cat([torch.ones_like(states[:, :1]), states, features], 1)

    def read(self, control: Control, bounds: Float[Tensor, "2 states"]) -> Design:
        """Readings are clipped to the bounds, so that an artefact cannot run away with an equation."""
        readings = control.readings.dense(control.variables, torch.nan)[:, self.columns]
        readings, start = (readings + self.origins).clamp(*bounds), self.origins.expand(len(control), -1)
        readings[readings.abs() < ROUND_OFF * self.origins.abs()] = 0
        latest = carry_forward(control, readings, start)[control.previous]
        duration, doses = control.durations[:, None], control.moves.dense(control.channels)[:, 1:].double()
        keep, added = torch.exp(-self.decays * duration), doses.repeat_interleave(len(self.half_lives), 1)
        knots = recur(control, added.new_zeros(len(control), len(self.decays)), keep, added)
        exposures, final = knots[control.previous], knots[control.last_knot]
        drives = torch.cat([duration, control.inputs * duration, exposures * (1 - keep) / self.decays, doses], 1)
        factors = self.factors_of(latest, control.static[control.lane])
        return Design(control, start, readings, factors, drives, final, bounds)
