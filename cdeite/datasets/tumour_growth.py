"""Lung tumours under chemotherapy and radiotherapy: the daily model of Geng et al. (2017) and Lim et al. (2018)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.stats import truncnorm

from cdeite.datasets.policy import Values
from cdeite.datasets.simulation import After, Answer, whole_course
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
            shock = rng.multivariate_normal([0, 0], [[1, 0.87], [0.87, 1]], redraw.sum(), method="cholesky")
            rates[redraw] = (0.0398, 7e-5) + shock * (0.168, 7.23e-3)
        kind = rng.integers(3, size=subjects)
        chemo_kill = rng.normal(0.028, 0.0007, subjects) + 0.0028 * (kind == 2)
        radio_kill = rates[:, 0] + 0.00398 * (kind == 0)
        return cls(kind, np.pi * np.exp(3 * log_diameter) / 6, rates[:, 1], chemo_kill, radio_kill)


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
        self,
        subjects: Int[np.ndarray, " rows"],
        volume: Values,
        drug: Values,
        doses: Float[np.ndarray, "2 rows"],
        noise: Values,
    ) -> tuple[Values, Values]:
        """Tomorrow's volume and today's chemotherapy level, from today's volume and doses and yesterday's level."""
        tumours, (chemo, radio) = self.tumours, doses
        drug = drug / 2 + chemo
        growth = tumours.growth[subjects] * np.log(CAPACITY / np.where(volume > 0, volume, CAPACITY))
        kill = tumours.chemo_kill[subjects] * drug + tumours.radio_kill[subjects] * (radio + radio**2 / 10)
        return np.clip(volume * (1 + growth - kill + noise), *self.limits), drug

    def __call__(self, decision: Decision, plans: Sequence[Treatments], after: After) -> list[Answer]:
        subjects, asked = decision.cohort.subjects, day_of(decision.at[:, None] + after)
        days = asked.max(initial=0) + 1
        noise, errors = self.noise(days)[:, subjects], self.errors(days)[:, subjects]
        past_noise = noise * (np.arange(days)[:, None] < day_of(decision.at))
        answers = []
        for plan in plans:
            course, doses = whole_course(decision, plan), np.zeros((days + 1, 2, len(subjects)))
            np.add.at(
                doses, (day_of(course["time"].to_numpy()), course["variable"] - 1, course["row"]), course["value"]
            )
            volumes, drug = [np.tile(self.tumours.first_volume[subjects], (2, 1))], np.zeros(len(subjects))
            for day in range(days - 1):
                volume, drug = self.step(
                    subjects, volumes[-1], drug, doses[day], np.stack([past_noise[day], noise[day]])
                )
                volumes.append(volume)
            paths = np.stack(volumes, axis=-1)
            paths[1] += errors.T
            answers.append(np.take_along_axis(paths, asked[None], axis=-1)[..., None])
        return answers


def day_of(time: Float[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
    # The margin keeps a sum such as 0.1 + 2.9 on its intended day.
    return np.floor(time + 1e-9).astype(np.int64)
