"""Exposures: what a bank of two-compartment chains makes of each treatment's doses."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from cdeite.models.state import take
from irregular_data.layout import Layout
from solvers.control import TIME, Control
from solvers.linear import scan
from solvers.schedule import Kind

CHAINS = 3  # Per source: a fast one, a middling one and a slow one.
BOLUS_KNEE = 0.3  # A bolus fills a chain faster than this to about 1, and a slower one as a rate would.

Rows = Float[Tensor, "rows sources chains"]


class Kinetics(NamedTuple):
    """Positive parameters. A dose enters the first compartment, whose saturated level feeds the second."""

    first_rate: Rows
    second_rate: Rows
    first_saturation: Rows
    second_saturation: Rows
    steepness: Rows  # Hill's exponent.

    def saturate(self, level: Rows) -> Rows:
        # The offset keeps the slope at zero finite. Below zero, where a treatment of the kind "level" may take it,
        # the curve is its own mirror image.
        raised = level * torch.exp((self.steepness - 1) * torch.log(level.abs() + 0.05))
        return raised / (1 + self.first_saturation * raised.abs())


class Levels(NamedTuple):
    first: Rows
    second: Rows

    def exposures(self, kinetics: Kinetics) -> Float[Tensor, "rows sources 2*chains"]:
        return torch.cat(
            [kinetics.saturate(self.first), self.second / (1 + kinetics.second_saturation * self.second.abs())], 2
        )


class Sources:
    """What has kinetics: time itself, each bolus, and each held input."""

    def __init__(self, layout: Layout) -> None:
        self.pulses = [TIME, *(slot.column for slot in layout.slots if slot.kind == Kind.DOSE)]
        self.is_bolus = torch.tensor([False] + [True] * (len(self.pulses) - 1) + [False] * layout.inputs)

    def __len__(self) -> int:
        return len(self.is_bolus)

    def follow(self, kinetics: Kinetics, start: Levels, control: Control) -> Levels:
        """The levels at each of the control's knots. The kinetics have a row for each lane, or one for all."""
        pulses = control.moves.dense(control.channels)[:, self.pulses]
        given, rate = torch.cat([pulses, control.inputs * pulses[:, :1]], 1), kinetics.first_rate
        entry = torch.where(self.is_bolus[:, None], rate / (rate + BOLUS_KNEE), rate)
        each, entry = (kinetics, entry) if len(rate) == 1 else take((kinetics, entry), control.lane)
        return _through_chains(each, start, control, given[..., None] * entry)


def _through_chains(each: Kinetics, start: Levels, control: Control, added: Rows) -> Levels:
    """Over a step, the second compartment sees the first's exact average."""
    duration = control.durations.float()[:, None, None]

    def compartment(start: Rows, keep: Rows, add: Rows) -> tuple[Rows, Rows]:
        before = scan(control.offsets, start.flatten(1), keep.flatten(1), add.flatten(1)).view(keep.shape)
        return before, torch.cat([start, torch.addcmul(add, keep, before)])

    decay = each.first_rate * duration + 1e-12
    share = -torch.expm1(-decay) / decay
    before, first = compartment(start.first, torch.exp(-decay), added * share)
    rise = torch.where(decay < 0.01, 0.5, (1 - share) / decay.clamp(min=0.01))
    change = -torch.expm1(-each.second_rate * duration)
    return Levels(
        first, compartment(start.second, 1 - change, change * each.saturate(before * share + added * rise))[1]
    )
