"""Run usual care event by event. Intensities read recorded values only, so they are constant between events."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from cdeite.datasets.kinetics import SITE
from cdeite.datasets.physiology import KalmanOracle, Physiology, Traits
from cdeite.datasets.policy import DosingPolicy, Values
from cdeite.datasets.recorder import Recorder, Subjects

Latest = dict[str, Values]  # Each variable's latest value, NaN before its first.
Doses = Float[np.ndarray, "treatments rows"]  # NaN where none is given.


@dataclass(frozen=True)
class CarePolicy:
    """When subjects are measured, treated and leave, as functions of their latest recorded values."""

    panels: tuple[int, ...]  # The panel of each measured variable. A panel's variables are measured together.
    sampling: Callable[[Latest], Sequence[Values]]  # Each panel's intensity.
    treat: Callable[[Latest, float], Sequence[DosingPolicy]]  # Each treatment's policy, at this confounding.
    confounding: float
    at_visits: bool = False  # Whether treatment is decided at each measurement, or has intensities of its own.
    hazards: Callable[[Latest], dict[str, Values]] = lambda _: {}  # Of each event that ends follow-up.


def by_name(physiology: Physiology, latest: Float[np.ndarray, "variables rows"]) -> Latest:
    return {variable.name: values for variable, values in zip(physiology.variables, latest, strict=True)}


def run(
    physiology: Physiology, care: CarePolicy, traits: Traits, end: Values, rng: np.random.Generator, seed: int
) -> tuple[Recorder, KalmanOracle]:
    """Measure everything at time 0, then follow each subject to its `end`, or to an event before it."""
    loop = _EventLoop(physiology, care, traits, rng)
    rows, panels = np.arange(len(end)), max(care.panels) + 1
    loop.measure(rows, np.zeros(len(end)), np.ones((panels, len(end)), bool), np.zeros((panels, len(end))))
    while len(rows):
        rows = loop.step(rows, end[rows])
    return loop.recorder, KalmanOracle(physiology, traits, seed, *map(np.concatenate, zip(*loop.hidden, strict=True)))


class _EventLoop:
    """The true state of every subject, each on its own clock."""

    def __init__(self, physiology: Physiology, care: CarePolicy, traits: Traits, rng: np.random.Generator) -> None:
        self.physiology, self.care, self.traits, self.rng = physiology, care, traits, rng
        self.recorder = Recorder(physiology.variables, physiology.time_unit)
        self.now = np.zeros(len(traits))
        self.factors = rng.normal(size=(len(traits), len(physiology.memory)))
        self.drugs = physiology.kinetics.untreated(len(traits))
        self.latest = np.full((len(physiology.variables), len(traits)), np.nan)
        self.hidden: list[tuple[Subjects, Values, Float[np.ndarray, "rows factors"]]] = []

    def step(self, rows: Subjects, end: Values) -> Subjects:
        """Move each subject to its next event, the first of competing exponential clocks. Returns those who stay."""
        start, latest = self.now[rows], self._latest(rows)
        sampling, hazards = self.care.sampling(latest), self.care.hazards(latest)
        policies = [] if self.care.at_visits else self.care.treat(latest, self.care.confounding)
        dosing = (policy.propensity for policy in policies)
        intensities = np.array(np.broadcast_arrays(*sampling, *dosing, *hazards.values()))
        arrivals = start + self.rng.exponential(size=intensities.shape) / intensities
        self.now[rows] = stop = np.minimum(arrivals.min(axis=0), end)
        fired, events = np.split(arrivals == stop, [len(sampling) + len(policies)])
        for reason, happened in zip(hazards, events, strict=True):
            self.recorder.leave(rows[happened], stop[happened], reason)

        normals = self.rng.normal(size=(len(rows), len(self.physiology.memory)))
        self.factors[rows] = self.physiology.drift(self.factors[rows], stop - start, normals)
        self.drugs[rows] = self.physiology.kinetics.flow(self.drugs[rows], stop - start)
        self.measure(rows, start, fired[: len(sampling)], intensities)
        if policies:
            amounts = [policy.dose.draw(self.rng, len(rows)) for policy in policies]
            self._give(rows, start, np.where(fired[len(sampling) :], amounts, np.nan), policies, latest)
        return rows[(stop < end) & ~events.any(axis=0)]

    def measure(
        self,
        rows: Subjects,
        start: Values,
        fired: Bool[np.ndarray, "panels rows"],
        intensities: Float[np.ndarray, "clocks rows"],
    ) -> None:
        """Take the panels that fired, and make any decision that goes with a visit."""
        self.hidden.append((rows, self.now[rows], self.factors[rows]))
        normals = self.rng.normal(size=(len(rows), len(self.physiology.noise)))
        readings = self.physiology.reading(self.factors[rows], self.drugs[rows, :, SITE], self.traits[rows], normals)
        for variable, panel in enumerate(self.care.panels):
            value = np.where(fired[panel], readings[:, variable], np.nan)
            self.recorder.measure(rows, start, self.now[rows], variable, value, intensities[panel])
            self._note(rows, variable, value)
        if self.care.at_visits:
            rows = rows[fired.any(axis=0)]
            latest = self._latest(rows)
            policies = self.care.treat(latest, self.care.confounding)
            self._give(rows, None, np.array([one.decide(self.rng, len(rows)) for one in policies]), policies, latest)

    def _give(
        self, rows: Subjects, start: Values | None, doses: Doses, policies: Sequence[DosingPolicy], latest: Latest
    ) -> None:
        """Give what `policies` drew from these `latest` values, and record how likely it was with no confounding."""
        treatments = zip(doses, policies, self.care.treat(latest, 0), strict=True)
        for variable, (dose, policy, reference) in enumerate(treatments, len(self.physiology.noise)):
            self.recorder.treat(rows, start, self.now[rows], variable, dose, policy, reference)
            given = ~np.isnan(dose)
            self.drugs[rows[given]] = self.physiology.kinetics.give(self.drugs[rows[given]], variable, dose[given])
            self._note(rows, variable, dose)

    def _note(self, rows: Subjects, variable: int, value: Values) -> None:
        self.latest[variable, rows] = np.where(np.isnan(value), self.latest[variable, rows], value)

    def _latest(self, rows: Subjects) -> Latest:
        return by_name(self.physiology, self.latest[:, rows])
