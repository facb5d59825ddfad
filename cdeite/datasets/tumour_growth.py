"""Lung tumours under chemotherapy and radiotherapy: the daily model of Geng et al. (2017) and Lim et al. (2018)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.stats import truncnorm

from cdeite.datasets.policy import Values
from cdeite.datasets.recorder import Subjects
from cdeite.datasets.simulation import After, Answer
from cdeite.datasets.steps import doses_by_step, step_of
from irregular_data.decision import Decision, Treatments

MAX_DIAMETER = 13.0  # cm
MAX_VOLUME = np.pi * MAX_DIAMETER**3 / 6
CAPACITY = np.pi * 30**3 / 6
# By stage: the number of patients, the mean and deviation of log diameter, and the largest diameter.
STAGES = np.array(
    [
        (1432, 1.72, 4.70, 5),
        (128, 1.96, 1.63, 13),
        (1306, 1.91, 9.40, 13),
        (7248, 2.76, 6.87, 13),
        (12840, 3.86, 8.82, 13),
    ]
)

Doses = Float[np.ndarray, "2 rows"]  # Of chemotherapy and of radiotherapy.


def diameter(volume: Values) -> Values:
    return np.cbrt(6 * volume / np.pi)


class Tumours(NamedTuple):
    kind: Int[np.ndarray, " rows"]  # 0 responds more to radiotherapy, and 2 to chemotherapy.
    first_volume: Values
    growth: Values
    chemo_kill: Values
    radio_kill: Values

    @classmethod
    def draw(cls, rng: np.random.Generator, subjects: int) -> "Tumours":
        _, centre, spread, largest = rng.choice(STAGES, subjects, p=STAGES[:, 0] / STAGES[:, 0].sum()).T
        limits = (np.log(0.3) - centre) / spread, (np.log(largest) - centre) / spread
        log_diameter = truncnorm.rvs(*limits, centre, spread, size=subjects, random_state=rng)
        rates = np.zeros((subjects, 2))
        while (redraw := (rates <= 0).any(axis=1)).any():
            normals = rng.multivariate_normal([0, 0], [[1, 0.87], [0.87, 1]], redraw.sum(), method="cholesky")
            rates[redraw] = (0.0398, 7e-5) + normals * (0.168, 7.23e-3)
        kind = rng.integers(3, size=subjects)
        chemo_kill = rng.normal(0.028, 0.0007, subjects) + 0.0028 * (kind == 2)
        radio_kill = rates[:, 0] + 0.00398 * (kind == 0)
        return cls(kind, np.pi * np.exp(3 * log_diameter) / 6, rates[:, 1], chemo_kill, radio_kill)

    def rates(self, index: Any, volume: Values, drug: Values, doses: Doses) -> tuple[Values, Values, Values]:
        """Today's relative growth, relative cell kill and chemotherapy level, for the tumours at `index`."""
        drug, radio = drug / 2 + doses[0], doses[1]
        growth = self.growth[index] * np.log(CAPACITY / np.where(volume > 0, volume, CAPACITY))
        return growth, self.chemo_kill[index] * drug + self.radio_kill[index] * (radio + radio**2 / 10), drug


@dataclass(frozen=True, eq=False)
class Growth:
    """The daily step, and the oracle that repeats it under another course of doses."""

    tumours: Tumours
    limits: tuple[float, float]  # Of the volume.
    seed: int
    error: float = 0.0  # The standard deviation of a measurement.

    def noise(self, days: int) -> Float[np.ndarray, "days subjects"]:
        """A day's noise is the same however many days are asked for."""
        return np.random.default_rng([self.seed, 2]).normal(0, 0.01, (days, len(self.tumours.kind)))

    def errors(self, days: int) -> Float[np.ndarray, "days subjects"]:
        return np.random.default_rng([self.seed, 3]).normal(0, self.error, (days, len(self.tumours.kind)))

    def step(
        self, subjects: Subjects, volume: Values, drug: Values, doses: Doses, noise: Values
    ) -> tuple[Values, Values]:
        """Tomorrow's volume and today's chemotherapy level, from today's volume and doses and yesterday's level."""
        growth, kill, drug = self.tumours.rates(subjects, volume, drug, doses)
        return np.clip(volume * (1 + growth - kill + noise), *self.limits), drug

    def __call__(self, decision: Decision, plans: Sequence[Treatments], after: After) -> Iterator[Answer]:
        subjects, asked = decision.cohort.subjects, step_of(decision.at[:, None] + after)
        days = asked.max(initial=0) + 1
        noise, errors = self.noise(days)[:, subjects], self.errors(days)[:, subjects]
        past_noise = noise * (np.arange(days)[:, None] < step_of(decision.at))
        for plan in plans:
            doses = doses_by_step(decision, plan, days)
            volumes, drug = [np.tile(self.tumours.first_volume[subjects], (2, 1))], np.zeros(len(subjects))
            for day in range(days - 1):
                both = np.stack([past_noise[day], noise[day]])  # Of the mean, and of the draw.
                volume, drug = self.step(subjects, volumes[-1], drug, doses[day].T, both)
                volumes.append(volume)
            paths = np.stack(volumes, axis=-1)
            paths[1] += errors.T
            yield np.take_along_axis(paths, asked[None], axis=-1)[..., None]
