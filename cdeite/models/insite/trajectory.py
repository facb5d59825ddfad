"""One equation along records, in closed form, and its coefficients refined for each subject."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from cdeite.models.insite.basis import Design, Term
from cdeite.recurrences import recur
from solvers.control import offsets_of
from solvers.linear import scan

MOST_GROWTH = 5.0  # Of a state's logarithm in one step.
REFINEMENTS = 10  # Steps for every subject, so that batch mates cannot change when one stops.

Coefficients = Float[Tensor, "*batch terms"]  # The cohort's, or a row for each subject.


class Run(NamedTuple):
    errors: Float[Tensor, " targets"]  # Each reading less what was expected just before it.
    final: Float[Tensor, " batch"]
    path: Float[Tensor, " steps"]  # The mean of each step's two ends, before any reading.
    slopes: Float[Tensor, "targets terms"]  # Of what was expected, by each coefficient. No rows unless asked for.


def trace(record: Design, state: int, run: Run) -> None:
    """Let later equations read this state as it moves between readings, as they will in a forecast.

    Were it held still, an effect that passes through it would be learned as direct too, and be counted twice.
    """
    held = record.factors[:, 1 + state]
    held.copy_(torch.where(run.path.isnan(), held, run.path.clamp(*record.bounds[:, state])))


class Recursion:
    """The state starts at its first reading. Each later one is a target, and then pulls it the share `gain` over."""

    def __init__(self, record: Design, state: int, terms: Sequence[Term]) -> None:
        own, factor, drive = torch.tensor(terms).T
        self.control, self.start, self.own = record.control, record.start[:, state, None], own
        self.features = record.factors[:, factor].mul_(record.drives[:, drive])
        self.seen, self.values = ~record.readings[:, state].isnan(), record.readings[:, state].nan_to_num()
        passed = offsets_of(self.seen.long())
        self.is_first = self.seen & (passed[:-1] == passed[self.control.offsets][self.control.lane])
        self.targets = (self.seen & ~self.is_first).nonzero()[:, 0]
        self.lane = self.control.lane[self.targets]

    def run(self, coefficients: Coefficients, gain: float, slopes: bool = False) -> Run:
        control, sides = self.control, torch.stack([1 - self.own, self.own], 1).double()
        if coefficients.ndim == 1:
            push, growth = (self.features @ (coefficients[:, None] * sides)).T
        else:
            push, growth = ((self.features * coefficients.index_select(0, control.lane)) @ sides).T
        growth = growth.clamp(max=MOST_GROWTH)
        is_small, keep = growth.abs() < 1e-5, growth.exp()
        share = torch.where(is_small, 1 + growth / 2, (keep - 1) / growth)
        pull = torch.where(self.is_first, 1.0, gain * self.seen.double())
        kept, added = ((1 - pull) * keep)[:, None], torch.lerp(share * push, self.values, pull)[:, None]
        knots = recur(control, self.start, kept, added)
        before, final = knots[control.previous], knots[control.last_knot]
        carried = keep * before[:, 0]
        reached = carried + share * push
        run = Run((self.values - reached)[self.targets], final[:, 0], (before[:, 0] + reached) / 2, self.features[:0])
        if not slopes:
            return run
        by_growth = carried + push * torch.where(is_small, 0.5, (keep - share) / growth)
        direct = (torch.stack([share, by_growth], 1) @ sides.T).mul_(self.features)
        start = direct.new_zeros(len(control), len(self.own))
        earlier = scan(control.offsets, start, kept.expand_as(direct), (1 - pull[:, None]) * direct)
        return run._replace(slopes=keep[self.targets, None] * earlier[self.targets] + direct[self.targets])

    def total(self, by_target: Float[Tensor, "targets ..."]) -> Float[Tensor, "batch ..."]:
        return by_target.new_zeros(len(self.control), *by_target.shape[1:]).index_add_(0, self.lane, by_target)

    def refine(
        self,
        population: Float[Tensor, " terms"],
        penalty: Float[Tensor, "terms terms"],
        gain: float,
        used: Bool[Tensor, " targets"] | None = None,
    ) -> Float[Tensor, "batch terms"]:
        """Minimise each subject's squared errors plus change · penalty · change, by damped Gauss-Newton steps.

        A subject takes only the steps that lower its own loss, so with no usable past it keeps the population's.
        """
        weight = torch.ones(len(self.targets)) if used is None else used.float()

        def examine(change: Tensor) -> tuple[Tensor, Tensor]:
            errors, *_, slopes = self.run(population + change, gain, slopes=True)
            errors, slopes, pulled = errors * weight, slopes * weight[:, None], change @ penalty
            curvature = torch.stack([self.total(slopes * column[:, None]) for column in slopes.T], 1) + penalty
            step = torch.linalg.solve_ex(curvature, self.total(slopes * errors[:, None]) - pulled).result
            return self.total(errors.square()) + (pulled * change).sum(1), step

        change = population.new_zeros(len(self.control), len(population))
        loss, step = examine(change)
        for _ in range(REFINEMENTS):
            trial, onward = examine(change + step)
            better = (trial < loss)[:, None]
            change, step = torch.where(better, change + step, change), torch.where(better, onward, step / 4)
            loss = torch.fmin(loss, trial)
        return population + change
