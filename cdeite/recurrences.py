"""Running summaries of a record, at each knot of its control: the records' starts, then the steps' ends."""

import torch
from jaxtyping import Float
from torch import Tensor

from solvers.control import Control
from solvers.linear import scan

LATEST_LIMIT = 5.0  # In standard units. A last value is clipped to it, so that an artefact cannot set a forecast.

Knots = Float[Tensor, "knots columns"]


def signed_log1p(amounts: Tensor) -> Tensor:
    """log(1 + x), mirrored below 0 for a level. Its slope at 0 is 1, which `abs` would make 0."""
    sign = 1 - 2 * (amounts < 0)
    return sign * (sign * amounts).log1p()


def recur(
    control: Control,
    start: Float[Tensor, "batch columns"],
    keep: Float[Tensor, " steps #columns"],
    add: Float[Tensor, "steps columns"],
) -> Knots:
    """z <- keep * z + add at each step. The scan runs on the CPU, whichever device holds the tensors."""
    before = scan(*(part.cpu() for part in (control.offsets, start, keep.expand_as(add), add))).to(add.device)
    return torch.cat([start, torch.addcmul(add, keep, before)])


def carry_forward(
    control: Control, values: Float[Tensor, "steps columns"], start: Float[Tensor, "batch columns"]
) -> Knots:
    """Each column's last value that is not NaN."""
    return recur(control, start, values.isnan().to(values.dtype), values.nan_to_num())


def latest_readings(control: Control, start: Float[Tensor, "batch readings"] | None = None) -> Knots:
    """Each variable's last reading. Before its first, that is `start`, or by default the cohort's mean of 0."""
    values = control.readings.dense(control.variables, torch.nan).clamp(-LATEST_LIMIT, LATEST_LIMIT)
    return carry_forward(control, values, values.new_zeros(len(control), control.variables) if start is None else start)
