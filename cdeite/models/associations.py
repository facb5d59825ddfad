"""Score tests of whether something depends on a variable's record so far, with errors clustered by person."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from scipy.special import ndtri
from torch import Tensor
from torch.nn.functional import pad

from cdeite.models.chart import MEMORIES
from cdeite.recurrences import LATEST_LIMIT, carry_forward, recur, signed_log1p
from solvers.control import Control

SUMMARIES = 4  # Of each reading: its last value, that value's size, a fading mean, and the value if it is new.
FADING = 0.3  # The weight of each new reading in that mean.

Table = Float[Tensor, "rows columns"]


class Observations(NamedTuple):
    """Some moments of some records, with what was known at each and what happened."""

    person: Int[Tensor, " rows"]
    baseline: Table  # The static features, the time and the treatments so far.
    summaries: Float[Tensor, "rows readings summaries"]
    targets: Table


def baseline_at_knots(control: Control, horizon: float) -> Table:
    lane, inputs = control.knot_lane, pad(control.inputs, (0, 0, len(control), 0))
    doses = fading_totals(control, control.moves.dense(control.channels), horizon)
    time = control.knots.float().log1p()[:, None]
    return torch.cat([torch.ones_like(time), time, control.static[lane], inputs, signed_log1p(doses)], 1)


def fading_totals(control: Control, amounts: Float[Tensor, "steps columns"], horizon: float) -> Table:
    """At each knot, for each of MEMORIES in turn."""
    start, ages = torch.zeros(len(control), amounts.shape[1]), control.durations.float()[:, None] / horizon
    return torch.cat([recur(control, start, torch.exp(-ages / memory), amounts) for memory in MEMORIES], 1)


def summaries_at_knots(control: Control) -> Float[Tensor, "knots readings summaries"]:
    """Each is centred over the readings, so that none stands for whether or when its variable was measured."""
    values = control.readings.dense(control.variables, torch.nan).clamp(-LATEST_LIMIT, LATEST_LIMIT)
    values, sizes = (part - part.nanmean(0) for part in (values, values.abs()))
    start, fresh = torch.zeros(len(control), control.variables), values.nan_to_num()
    mean = recur(control, start, 1 - FADING * values.isfinite(), FADING * fresh)
    last, size = (carry_forward(control, part, start) for part in (values, sizes))
    return torch.stack([last, size, mean, torch.cat([start, fresh])], 2)


def residuals(table: Table, given: Table) -> Table:
    """What a regression on `given` leaves of each column."""
    gram = (given.T @ given).double()
    ridge = (1e-5 * gram.diag() + 1e-6).diag()
    return table - given @ torch.linalg.solve(gram + ridge, (given.T @ table).double()).to(table.dtype)


def z_scores(person: Int[Tensor, " rows"], features: Table, errors: Table) -> Float[Tensor, "features targets"]:
    """Of each product's mean against 0. None can pass the root of the number of persons."""
    own = person.unique(return_inverse=True)[1]
    zeros = features.new_zeros(len(person.unique()), features.shape[1])
    sums = torch.stack([zeros.index_add(0, own, features * error[:, None]) for error in errors.T], 2)
    return sums.sum(0) / (sums.norm(dim=0) + 1e-3)


def critical_z(tests: int, false_alarms: float) -> float:
    """The size that this many of so many z-scores would pass by chance."""
    return float(-ndtri(false_alarms / 2 / max(tests, 1)))
