"""Find the regular grid that some events keep to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

ON_GRID, TOLERANCE = 0.99, 1e-4  # The share of events that must keep to a grid, and how closely, in its spacings.

Times = Float[Tensor, " rows"]
Array = TypeVar("Array", Tensor, np.ndarray)


@dataclass(frozen=True)
class Grid:
    """The multiples of `spacing` from each record's start. A spacing of 0 is continuous time."""

    spacing: float = 0.0

    @classmethod
    def of(cls, lane: Int[Tensor, " rows"], time: Times) -> Grid:
        """The grid that these events keep to, if there is one."""
        gaps = torch.cat([time[:1], torch.where(lane.diff() == 0, time.diff(), time[1:])])
        if not len(apart := gaps[gaps > 0].numpy()):
            return cls()
        shortest = np.quantile(apart, 1 - ON_GRID, method="inverted_cdf")
        grid = cls(float(np.median(apart / (apart / shortest).round().clip(1))))  # The median sheds round-off.
        return grid if grid.holds(time).double().mean() >= ON_GRID else cls()

    def distance(self, time: Array) -> Array:
        """From the nearest point, in spacings."""
        return abs(time / self.spacing - (time / self.spacing).round()) if self.spacing else 0 * time

    def holds(self, time: Times) -> Bool[Tensor, " rows"]:
        return self.distance(time) < TOLERANCE

    def exposure(self, start: Times, stop: Times) -> Times:
        """The time at risk strictly between these times."""
        if not self.spacing:
            return stop - start
        points = (stop / self.spacing - TOLERANCE).floor() - (start / self.spacing + TOLERANCE).floor()
        return self.spacing * points.clamp(min=0)

    def log_intensity(self, log_rate: Tensor) -> Tensor:
        """Events per unit time. On a grid that is the chance of one, over the spacing."""
        if not self.spacing:
            return log_rate
        return (-torch.expm1(-log_rate.exp() * self.spacing) / self.spacing).log()
