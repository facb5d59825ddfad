"""From subjects' scores at the points of a grid to a cohort's curves at any time."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
from scipy.integrate import cumulative_trapezoid

from cdeite.strategies.doubly_robust.balancing import WEIGHTED, Balanced
from cdeite.strategies.doubly_robust.follow_up import Times, snapped
from cdeite.strategies.doubly_robust.model_view import ModelView

LEAST_SURVIVAL = 0.05  # Below this, an outcome among the survivors is too unsteady a ratio.


class Curves(NamedTuple):
    """Columns are the outcomes, each event's incidence, the chance of no event, and the time with none."""

    times: Times
    mean: Float[np.ndarray, "times columns"]
    influence: Float[np.ndarray, "subjects times columns"]  # Each subject's part in the error of `mean`.
    # The least variance. Where no event was seen the influences show none, but the next subject might have had one.
    floor: Float[np.ndarray, "times columns"]
    method: Shaped[np.ndarray, "times columns"]  # Empty where there is no estimate.

    @classmethod
    def of(
        cls,
        grid: Times,
        scores: Float[np.ndarray, "subjects steps events+outcomes"],
        balanced: list[Balanced],
        view: ModelView,
        centre: Float[np.ndarray, "grid outcomes"],
    ) -> "Curves":
        """The outcomes' scores are those of their gaps from `centre`."""
        points, outcomes = len(balanced) + 1, centre.shape[1]
        incidence, product = np.split(np.pad(scores, ((0, 0), (1, 0), (0, 0))), [scores.shape[2] - outcomes], 2)
        product[:, 0] = view.outcomes[:, 0] - centre[0]
        # A curve of incidence cannot fall, and the risks cannot add up to more than 1.
        risks = np.maximum.accumulate(incidence.mean(0))
        risks /= risks.sum(1, keepdims=True).clip(min=1)
        incidence += risks - incidence.mean(0)
        free = 1 - incidence.sum(2, keepdims=True)
        survival = free.mean(0).clip(min=LEAST_SURVIVAL)
        ratio = product.mean(0) / survival
        outcome = centre[:points] + ratio + (product - ratio * free) / survival
        values = np.concatenate(
            [outcome, incidence, free, cumulative_trapezoid(free, grid[:points], axis=1, initial=0)], 2
        )

        names = np.array([WEIGHTED if not balanced else balanced[0].method, *(one.method for one in balanced)], object)
        method = np.tile(names[:, None], values.shape[2])
        method[:, :outcomes][~view.is_measured[:points] | (survival <= LEAST_SURVIVAL)] = ""
        floor = np.zeros(method.shape)
        floor[1:, outcomes:] = np.array([one.effective**-2 for one in balanced])[:, None]
        floor[:, -1] *= (grid[:points] / 2) ** 2
        return cls(grid[:points], values.mean(0), (values - values.mean(0)) / len(values), floor, method)

    def at(self, after: Times) -> "Curves":
        """Straight between the points, with the last column its exact integral."""
        after = snapped(after, self.times)
        right = self.times.searchsorted(after).clip(max=len(self.times) - 1)
        left = np.where(self.times[right] == after, right, (right - 1).clip(min=0))
        passed = after - self.times[left]
        share = (passed / np.maximum(self.times[right] - self.times[left], 1e-300)).clip(max=1)[:, None]
        mean, influence, floor = (
            part[..., left, :] + share * (part[..., right, :] - part[..., left, :]) for part in self[1:4]
        )
        for new, old in ((mean, self.mean), (influence, self.influence)):
            new[..., -1] = old[..., left, -1] + passed * (old[..., left, -2] + new[..., -2]) / 2
        is_known = (self.method[left] != "") & (after <= self.times[-1])[:, None]
        return Curves(after, mean, influence, floor, np.where(is_known, self.method[right], ""))
