"""Cumulative incidence over a step, by the midpoint rule, halving the step wherever the hazards bend within it."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

# In cumulative hazard. A whole step gets more, since each reading makes the hazard jump as the step starts.
STEP_TOLERANCE, PART_TOLERANCE = 1e-2, 1e-3
MOST_HALVINGS = 10

Times = Float[np.ndarray, " rows"]
Hazards = Float[np.ndarray, "rows 1+doubts events"]
Fate = Float[np.ndarray, "rows 1+doubts events+2"]  # Each event's incidence, the chance of none, and its integral.


def then(first: Fate, second: Fate) -> Fate:
    """One stretch of time followed by another, which those who are still event-free enter."""
    both = first + first[..., -2:-1] * second
    both[..., -2] = first[..., -2] * second[..., -2]
    return both


def across(
    hazards_at: Callable[[Int[np.ndarray, " rows"], Times], Hazards],
    lanes: Int[np.ndarray, " rows"],
    times: tuple[Times, Times],
    ends: tuple[Hazards, Hazards],
    halvings: int = 0,
) -> Fate:
    """The fate of those at risk as each step starts.

    The hazards at its `ends` only show where to halve it, since the first has yet to answer that instant's doses.
    """
    (start, stop), (first, last) = times, ends
    middle, elapsed = (start + stop) / 2, (stop - start)[:, None, None]
    hazards = hazards_at(lanes, middle)
    total = (hazards * elapsed).sum(2, keepdims=True) + 1e-300
    at_risk = -np.expm1(-total) / total * elapsed
    fate = np.concatenate([hazards * at_risk, np.exp(-total), at_risk], 2)

    def is_rough(first: Hazards) -> np.ndarray:
        """By the gap to Simpson's rule."""
        error = (abs(first + last - 2 * hazards) * elapsed)[:, 0].sum(1) / 6
        return np.asarray(error > (PART_TOLERANCE if halvings else STEP_TOLERANCE))

    if not halvings and (rough := is_rough(first)).any():  # Most of these only jumped as the step began.
        first = first.copy()
        first[rough] = hazards_at(lanes[rough], (start + (stop - start) / 2**MOST_HALVINGS)[rough])
    if halvings < MOST_HALVINGS and (rough := is_rough(first)).any():

        def halves(*parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            before, inside, after = (part[rough] for part in parts)
            return np.concatenate([before, inside]), np.concatenate([inside, after])

        finer = (np.tile(lanes[rough], 2), halves(start, middle, stop), halves(first, hazards, last))
        fate[rough] = then(*np.split(across(hazards_at, *finer, halvings + 1), 2))
    return fate
