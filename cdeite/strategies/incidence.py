"""Cumulative incidence over a step, by the midpoint rule, halving the step wherever the hazards bend within it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from cdeite.models.state import assign, take

# In cumulative hazard. A whole step gets more, since each reading makes the hazard jump as the step starts.
STEP_TOLERANCE, PART_TOLERANCE = 1e-2, 1e-3
MOST_HALVINGS = 10

Times = Float[np.ndarray, " rows"]
Hazards = Float[np.ndarray, "rows 1+draws events"]  # At the fit, then at each posterior draw.


class Survival(NamedTuple):
    """Over a stretch of time, for those at risk as it starts."""

    incidence: Float[np.ndarray, "*rows 1+draws events"]
    event_free: Float[np.ndarray, "*rows 1+draws"]
    event_free_time: Float[np.ndarray, "*rows 1+draws"]

    @classmethod
    def under(cls, hazards: Hazards, elapsed: Times) -> Survival:
        """Under hazards that hold still."""
        total = hazards.sum(2) * elapsed[:, None] + 1e-300
        at_risk = -np.expm1(-total) / total * elapsed[:, None]
        return cls(hazards * at_risk[..., None], np.exp(-total), at_risk)

    def then(self, later: Survival) -> Survival:
        """This stretch followed by another, which those who are still event-free enter."""
        return Survival(
            self.incidence + self.event_free[..., None] * later.incidence,
            self.event_free * later.event_free,
            self.event_free_time + self.event_free * later.event_free_time,
        )


def across(
    hazards_at: Callable[[Int[np.ndarray, " rows"], Times], Hazards],
    lanes: Int[np.ndarray, " rows"],
    times: tuple[Times, Times],
    ends: tuple[Hazards, Hazards],
    halvings: int = 0,
) -> Survival:
    """The hazards at a step's `ends` only show where to halve it. The first has yet to answer that instant's doses."""
    (start, stop), (first, last) = times, ends
    middle, elapsed = (start + stop) / 2, stop - start
    hazards = hazards_at(lanes, middle)
    survival = Survival.under(hazards, elapsed)

    def is_rough(first: Hazards) -> np.ndarray:
        """By the gap to Simpson's rule."""
        error = abs(first + last - 2 * hazards)[:, 0].sum(1) * elapsed / 6
        return np.asarray(error > (PART_TOLERANCE if halvings else STEP_TOLERANCE))

    if not halvings and (rough := is_rough(first)).any():  # Most of these only jumped as the step began.
        first = first.copy()
        first[rough] = hazards_at(lanes[rough], (start + elapsed / 2**MOST_HALVINGS)[rough])
    if halvings < MOST_HALVINGS and (rough := is_rough(first)).any():

        def halves(*parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            before, inside, after = (part[rough] for part in parts)
            return np.concatenate([before, inside]), np.concatenate([inside, after])

        finer = (np.tile(lanes[rough], 2), halves(start, middle, stop), halves(first, hazards, last))
        both, count = across(hazards_at, *finer, halvings + 1), rough.sum()
        assign(survival, rough, take(both, np.arange(count)).then(take(both, count + np.arange(count))))
    return survival
