"""A batch of records as the instants at which something could happen, and what happened at each."""

from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from cdeite.recurrences import latest_readings
from irregular_data.layout import Layout
from irregular_data.variables import Role
from solvers.control import Control, offsets_of
from solvers.schedule import Kind


class Instants:
    """Each record's start and the end of each of its flows, in order. Knots are rows of `control.knots`."""

    def __init__(self, control: Control) -> None:
        lanes = torch.arange(len(control), device=control.offsets.device)
        is_flow = control.durations > 0
        flows, passed = is_flow.nonzero()[:, 0], offsets_of(is_flow.long())
        order = torch.cat([passed[control.offsets[:-1]] + lanes, passed[1:][flows] + control.lane[flows]]).argsort()
        arrival = torch.cat([lanes, len(control) + flows])[order]
        self.control, self.of_step = control, passed[1:] + control.lane
        self.lane, self.time = control.knot_lane[arrival], control.knots[arrival]
        self.is_first = arrival < len(control)
        self.is_last = self.is_first.roll(-1)
        self.inputs = pad(control.inputs, (0, 0, len(control), 0))[arrival]  # Those held on the way here.
        # An intensity reads the knot that the flow left, and a decision the knot after this instant's readings.
        self.departure = torch.cat([lanes, control.previous[flows]])[order]
        self.is_dose = ~is_flow & (control.moves.offsets.diff() > 0)
        undosed = (~self.is_dose).nonzero()[:, 0]
        self.decision = arrival.scatter_reduce(0, self.of_step[undosed], len(control) + undosed, "amax")

    def __len__(self) -> int:
        return len(self.lane)

    def total(self, by_step: Float[Tensor, "steps columns"]) -> Float[Tensor, "instants columns"]:
        return by_step.new_zeros(len(self), by_step.shape[1]).index_add(0, self.of_step, by_step)

    @cached_property
    def readings(self) -> Float[Tensor, "steps variables"]:
        return self.control.readings.dense(self.control.variables, torch.nan)

    @cached_property
    def latest(self) -> Float[Tensor, "knots variables"]:
        return latest_readings(self.control)


class Occurrences(NamedTuple):
    """The events of several kinds. A kind has an atom of probability wherever a trigger up to its own is set."""

    happened: Bool[Tensor, "instants kinds"]
    mark: Float[Tensor, "instants kinds"]
    triggers: Bool[Tensor, "instants kinds"]
    is_trial: Bool[Tensor, " instants"]  # Whether what happened at the instant itself is modelled.


def treatments(layout: Layout, instants: Instants, aggregates: Role | None = None) -> Occurrences:
    """Each bolus, and each change of a rate or a choice. The mark is the dose, or a category's number from 1.

    A treatment can be ordered at a record's start, at a visit, or along with an earlier treatment.
    They are the subject's own, or with `aggregates` its neighbours'.
    """
    doses = instants.total(instants.control.moves.dense(layout.channels) * instants.is_dose[:, None])
    held = torch.stack([instants.inputs, instants.inputs.roll(-1, 0)])
    levels = [doses.new_zeros(2, len(instants), 0)]  # Before and after each instant.
    given = (slot for slot in layout.slots if slot.kind in (Kind.DOSE, Kind.INPUT))
    given = (slot for slot in given if layout.scaling.variables[slot.variable].aggregates == aggregates)
    for _, (first, *others) in groupby(given, lambda slot: slot.variable):
        if first.kind == Kind.DOSE:
            level = torch.stack([torch.zeros_like(doses[:, 0]), doses[:, first.column]])
        else:
            level = held[..., first.column] + sum((slot.level + 1) * held[..., slot.column] for slot in others)
        levels.append(level[..., None])
    before, after = torch.cat(levels, 2)
    # What is given as a record ends acts on nothing in it.
    happened = (before != after) & ~instants.is_last[:, None]
    seen = ~instants.readings.isnan().all(1) & ~instants.is_dose
    is_visit = (instants.total(seen[:, None].float()) > 0) | instants.is_first[:, None]
    return Occurrences(happened, after, torch.cat([is_visit, happened], 1)[:, :-1], ~instants.is_last)


def measurements(layout: Layout, instants: Instants) -> Occurrences:
    """Each measurement of an outcome after a record's start. It has no mark, since its value is not chosen."""
    seen = instants.total((~instants.readings[:, : layout.outcomes].isnan()).float()) > 0
    happened = seen & ~instants.is_first[:, None]
    return Occurrences(happened, torch.zeros_like(happened).float(), torch.zeros_like(happened), ~instants.is_first)
