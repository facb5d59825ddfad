"""What a sequence model is asked, what it answers, and how answers are pooled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from cdeite.likelihoods.gaussian import LOG_SCALES, expectation
from cdeite.likelihoods.visits import Visits
from irregular_data.layout import Layout
from solvers.control import Control
from solvers.schedule import Events

DRAWS = 8  # Courses that one network simulates for each subject and fixed plan.

Answers = Float[np.ndarray, "lanes after outcomes"]
Draws = Float[np.ndarray, "draws lanes after outcomes"]


@dataclass(frozen=True, eq=False)
class Future:
    """A fixed plan for each lane, on the model's clock, which reads 0 at the decision."""

    layout: Layout
    visits: Visits
    treatments: Events
    after: Float[np.ndarray, "lanes after"]
    owner: Int[np.ndarray, " lanes"]  # The row of the state that each lane starts from.
    static: Float[np.ndarray, "lanes static"]

    def __len__(self) -> int:
        return len(self.owner)

    @cached_property
    def end(self) -> Float[np.ndarray, " lanes"]:
        return self.after.max(1)

    @cached_property
    def control(self) -> Control:
        return self.layout.control(self.treatments, self.end, self.static)

    @cached_property
    def first_alike(self) -> list[int]:
        """For each lane, the first that asks the same. Round-off varies along a batch, and is not an effect."""
        first: dict[tuple[bytes, ...], int] = {}
        offsets, *columns = self.treatments
        questions = zip(self.owner, self.after, np.split(np.column_stack(columns), offsets[1:-1]), strict=True)
        return [first.setdefault(tuple(part.tobytes() for part in one), lane) for lane, one in enumerate(questions)]

    def with_visits(self, seed: int) -> Control:
        """The lanes, DRAWS times over, with simulated visits whose readings hold standard noise."""
        events = self.visits.draw(self.end.max(), DRAWS, seed).among(self.treatments, self.end)
        return self.layout.control(events, np.tile(self.end, DRAWS), np.tile(self.static, (DRAWS, 1)))

    def moments(self, parameters: Float[Tensor, "draws*lanes*after readings 2"]) -> tuple[Draws, Draws]:
        """The outcomes' means and variances in standard units, from what a model emitted."""
        outcomes = parameters[:, : self.layout.outcomes].cpu().double().numpy()
        centre, log_scale = np.moveaxis(outcomes.reshape(-1, *self.after.shape, self.layout.outcomes, 2), -1, 0)
        return centre, np.exp(2 * log_scale.clip(*LOG_SCALES))


def keyed_by_draw(control: Control, draws: int, stream: int) -> Control:
    """Give every subject the same Brownian noise, so that a forecast rests on the record and not on its id."""
    return replace(control, subjects=(stream * DRAWS + np.arange(draws)).repeat(len(control) // draws))


def mixture_moments(weights: np.ndarray | float, centres: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, ...]:
    """The mean and variance of a mixture along the first axis."""
    centre = (weights * centres).sum(0)
    return centre, (weights * (variances + (centres - centre) ** 2)).sum(0)


class Forecast(NamedTuple):
    mean: Answers  # In the user's units.
    centre: Answers  # With the variance, this describes a measurement in standard units.
    variance: Answers
    # Posterior draws of `mean`, centred and scaled so that their squares sum to its variance. A row is the same
    # draw under every plan, so the rows of two plans subtract to those of an effect.
    deviations: Draws

    @classmethod
    def of_draws(cls, layout: Layout, centre: Draws, variance: Draws) -> Forecast:
        """From equally likely courses. They are pooled in standard units, so that no wild one carries the mean."""
        pooled, spread = mixture_moments(1 / len(centre), centre, variance)
        return cls(expectation(layout, pooled, spread), pooled, spread, centre[:0])

    @classmethod
    def mixture(
        cls,
        parts: Sequence[Forecast],
        weights: Float[np.ndarray, "parts outcomes"],
        dissent: Float[np.ndarray, "parts outcomes"],
    ) -> Forecast:
        """A weighted mean of models. `dissent` weighs each one's squared gap from it, in the variance of that mean."""
        shares = weights[:, None, None, :]
        means, centres, variances = (np.stack([getattr(part, name) for part in parts]) for name in cls._fields[:3])
        mean, (centre, variance) = (shares * means).sum(0), mixture_moments(shares, centres, variances)
        within = [np.sqrt(share) * part.deviations for share, part in zip(shares, parts, strict=True)]
        return cls(mean, centre, variance, np.concatenate([np.sqrt(dissent)[:, None, None] * (means - mean), *within]))

    @classmethod
    def join(cls, parts: Sequence[Forecast], axis: int) -> Forecast:
        """`axis` counts from the end, since `deviations` has one more."""
        return cls(*(np.concatenate(arrays, axis) for arrays in zip(*parts, strict=True)))
