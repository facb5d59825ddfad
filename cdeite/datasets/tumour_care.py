"""When tumours are treated and measured, as in the CRN, TE-CDE, SCIP-Net and TESAR-CDE studies."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import expit

from cdeite.datasets.policy import Values
from cdeite.datasets.recorder import Recorder, Subjects
from cdeite.datasets.simulation import Simulation, generator
from cdeite.datasets.tumour_growth import MAX_DIAMETER, MAX_VOLUME, Growth, Tumours, diameter
from irregular_data.errors import DataError, require_known
from irregular_data.plan import Plan
from irregular_data.variables import Variable

Sampling = Literal["regular", "random", "hawkes", "informative", "unrelated"]

VARIABLES = (
    Variable("volume", "outcome", "auto", unit="cm3"),
    Variable("chemo", "treatment", "bolus", unit="mg/m3"),
    Variable("radio", "treatment", "bolus", unit="Gy"),
)
DOSES = (5.0, 2.0)
PLANS = {
    "none": Plan(),
    "chemo": Plan().bolus("chemo", 5),
    "radio": Plan().bolus("radio", 2),
    "both": Plan().bolus("chemo", 5).bolus("radio", 2),
}
WINDOW = 16  # Days of diameters that a decision averages.
# The days of chemotherapy and of radiotherapy in each arm of the trial.
SEQUENTIAL = (range(27, 56, 7), range(62, 91, 7))
CONCURRENT = (range(27, 84, 14), range(27, 84, 14))


def tumour(
    subjects: int,
    *,
    seed: int = 0,
    confounding: float = 2.0,
    sampling: Sampling = "regular",
    slope: float = 4.0,
    scarcity: float = 1.0,
    kappa: float = 1.0,
    trial: bool = False,
    recorded_only: bool = False,
    days: int | None = None,
    noise: float = 0.0,
) -> Simulation:
    """Daily lung tumour volumes under chemotherapy and radiotherapy, after Geng et al. (2017).

    A time within a day reads that day's volume, and a dose within a day first shows on the next.

    Args:
        subjects: How many to simulate.
        seed: The same seed gives the same cohort.
        confounding: How strongly a large recent diameter brings treatment. 0 randomises it.
        sampling: Which days are measured: all ("regular"), half ("random"), by a self-exciting process ("hawkes"),
            by recent diameter ("informative"), or by static features that do not affect the outcome ("unrelated").
        slope: The logistic slope of "informative" and "unrelated" sampling.
        scarcity: Divides the probability of a measurement, except in "regular" and "hawkes" sampling.
        kappa: Multiplies the base rate of "hawkes" sampling at each of 3, 4 and 5 cm.
        trial: Whether a fair coin assigns one of two schedules, in place of treating by size.
        recorded_only: Whether decisions read measured volumes only. Otherwise the others are a hidden confounder.
        days: The length of follow-up. By default 60, or 120 in the trial.
        noise: The standard deviation of a measurement's error, in cm3.

    Returns:
        A simulation whose oracle conditions on the true volume and hidden parameters. `mean` is the course with no
        growth noise after the decision, and `draw` has the subject's own noise.

    Example:
        >>> list(cdeite.datasets.tumour(20, sampling="informative", days=30).plans)
        ['none', 'chemo', 'radio', 'both']
    """
    rng = generator(subjects, seed, confounding=confounding, slope=slope, scarcity=scarcity, kappa=kappa, noise=noise)
    require_known("sampling", sampling, get_args(Sampling))
    days = (120 if trial else 60) if days is None else days
    if scarcity < 1 or not isinstance(days, Integral) or days < 2:
        raise DataError(
            f"Got scarcity={scarcity!r} and days={days!r}. Give a scarcity of at least 1, and 2 or more days."
        )
    growth = Growth(Tumours.draw(rng, subjects), (1e-8, np.inf) if trial else (0, MAX_VOLUME), seed, noise)
    at = rng.integers(1, days if trial else min(days, 20), subjects)
    static: dict[str, Any] = {"type": pd.Categorical.from_codes(growth.tumours.kind, ["I", "II", "III"])}
    unrelated = rng.normal(size=(subjects, 10))
    if sampling == "unrelated":
        static |= {f"x{index}": column for index, column in enumerate(unrelated.T)}
    scans = _Scans(sampling, slope, scarcity, kappa, unrelated @ rng.uniform(-1, 1, 10), np.zeros(subjects))
    recorder, end = _follow(growth, scans, days, confounding, trial, recorded_only, rng)
    return recorder.finish(static, end, at, 5.0, PLANS, growth)


@dataclass
class _Scans:
    """The process that decides on which days a tumour is measured."""

    sampling: Sampling
    slope: float
    scarcity: float
    kappa: float
    score: Values  # Of the static features that have nothing to do with the outcome.
    excitation: Values  # Of the Hawkes process: a fading mean of the daily counts.

    def draw(self, rng: np.random.Generator, rows: Subjects, recent: Values, latest: Values) -> tuple[Values, Values]:
        """Today's probability of a measurement, and whether there is one, given the mean and the latest diameter."""
        if self.sampling == "hawkes":
            level = np.digitize(latest, [3, 4, 5])
            intensity = 0.05 * self.kappa**level + np.array([0.01, 0.1, 0.5, 0.9])[level] * self.excitation[rows]
            count = rng.poisson(np.minimum(intensity, 1e6))
            self.excitation[rows] += (1 - np.exp(-2)) * (count - self.excitation[rows])
            return -np.expm1(-intensity), count > 0
        drive = {"informative": _size(recent), "unrelated": self.score[rows]}.get(self.sampling, np.zeros(len(rows)))
        probability = np.ones(len(rows)) if self.sampling == "regular" else expit(self.slope * drive) / self.scarcity
        return probability, rng.random(len(rows)) < probability


def _follow(
    growth: Growth,
    scans: _Scans,
    days: int,
    confounding: float,
    trial: bool,
    recorded_only: bool,
    rng: np.random.Generator,
) -> tuple[Recorder, Values]:
    """Each day: measure, let those who died or recovered go, treat, and grow."""
    recorder, noise, volume = Recorder(VARIABLES, "day"), growth.noise(days), growth.tumours.first_volume.copy()
    rows, drug, end = np.arange(len(volume)), np.zeros(len(volume)), np.zeros(len(volume))
    concurrent = np.full(len(volume), 0.5)  # The probability of that arm, given the treatments so far.
    known = np.full((days + 1, len(volume)), np.nan)  # The diameters that decisions may read.
    latest, errors = diameter(volume), growth.errors(days + 1)
    for day in range(days + 1):
        end[rows] = day
        if not recorded_only:
            known[day, rows] = latest[rows] = diameter(volume[rows])
        probability, seen = scans.draw(rng, rows, _recent(known[: day + 1, rows], latest[rows]), latest[rows])
        measured = rows[seen] if day else rows
        reading = volume + errors[day]
        value = np.where(np.isin(rows, measured), reading[rows], np.nan)
        recorder.measure(rows, max(day - 1.0, 0.0), float(day), 0, value, probability)
        if recorded_only:
            known[day, measured] = latest[measured] = diameter(np.maximum(reading[measured], 0))

        rows = rows[(volume[rows] > 0) & (volume[rows] < growth.limits[1])]
        if day == days or not len(rows):
            break
        by_size = expit(confounding * _size(_recent(known[: day + 1, rows], latest[rows])))
        doses = np.zeros((2, len(rows)))
        for index, amount in enumerate(DOSES):
            arms = day in SEQUENTIAL[index], day in CONCURRENT[index]
            scheduled = arms[0] + (arms[1] - arms[0]) * concurrent[rows]
            probability, reference = (scheduled, scheduled) if trial else (by_size, 0.5)
            doses[index] = recorder.decide(rng, rows, float(day), index + 1, probability, amount, reference)
            if arms[0] != arms[1]:
                concurrent[rows] = (doses[index] > 0) == arms[1]
        volume[rows], drug[rows] = growth.step(rows, volume[rows], drug[rows], doses, noise[day, rows])
        if not trial:  # A patient recovers with the probability that no cell is left.
            volume[rows] *= rng.random(len(rows)) >= np.exp(-5.8e8 * volume[rows])
    return recorder, end


def _recent(known: Float[np.ndarray, "days rows"], latest: Values) -> Values:
    """The mean of the diameters known in the window, or else the latest known."""
    count = np.isfinite(known[-WINDOW:]).sum(axis=0)
    return np.where(count > 0, np.nansum(known[-WINDOW:], axis=0) / np.maximum(count, 1), latest)


def _size(diameters: Values) -> Values:
    return diameters / MAX_DIAMETER - 0.5
