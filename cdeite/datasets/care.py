"""Run usual care event by event. Intensities read recorded values only, so they are constant between events."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from cdeite.datasets.kinetics import SITE
from cdeite.datasets.physiology import KalmanOracle, Physiology, Traits
from cdeite.datasets.policy import Policy, Values
from cdeite.datasets.recorder import Recorder, Subjects

Chart = dict[str, Values]  # Each variable's latest value, NaN before its first.


@dataclass(frozen=True)
class Care:
    panels: tuple[int, ...]  # The panel of each measured variable. A panel's variables are measured together.
    watch: Callable[[Chart], Sequence[Values]]  # Each panel's intensity.
    treat: Callable[[Chart, float], Sequence[Policy]]  # Each treatment's policy, at this confounding.
    confounding: float
    at_visits: bool = False  # Whether treatment is decided at each measurement, or has intensities of its own.
    hazards: Callable[[Chart], dict[str, Values]] = lambda _: {}  # Of each event that ends follow-up.


def chart_of(body: Physiology, latest: Float[np.ndarray, "variables rows"]) -> Chart:
    return {variable.name: values for variable, values in zip(body.variables, latest, strict=True)}


def run(
    body: Physiology, care: Care, traits: Traits, end: Values, rng: np.random.Generator, seed: int
) -> tuple[Recorder, KalmanOracle]:
    """Measure everything at time 0, then follow each subject to its `end`, or to an event before it."""
    ward = _Ward(body, care, traits, rng)
    rows, panels = np.arange(len(end)), max(care.panels) + 1
    ward.measure(rows, np.zeros(len(end)), np.ones((panels, len(end)), bool), np.zeros((panels, len(end))))
    while len(rows):
        rows = ward.step(rows, end[rows])
    return ward.recorder, KalmanOracle(body, traits, seed, *map(np.concatenate, zip(*ward.hidden, strict=True)))


class _Ward:
    def __init__(self, body: Physiology, care: Care, traits: Traits, rng: np.random.Generator) -> None:
        self.body, self.care, self.traits, self.rng = body, care, traits, rng
        self.recorder = Recorder(body.variables, body.time_unit)
        self.now = np.zeros(len(traits))
        self.factors = rng.normal(size=(len(traits), len(body.memory)))
        self.drugs = body.kinetics.untreated(len(traits))
        self.latest = np.full((len(body.variables), len(traits)), np.nan)
        self.hidden: list[tuple[Subjects, Values, Float[np.ndarray, "rows factors"]]] = []

    def step(self, rows: Subjects, end: Values) -> Subjects:
        """Move each subject to its next event, the first of competing exponential clocks. Returns those who stay."""
        start, watch = self.now[rows], self.care.watch(self._chart(rows))
        policies = [] if self.care.at_visits else self._policies(rows)
        hazards = self.care.hazards(self._chart(rows))
        chances = (policy.chance for _, policy, _ in policies)
        intensities = np.array(np.broadcast_arrays(*watch, *chances, *hazards.values()))
        rings = start + self.rng.exponential(size=intensities.shape) / intensities
        self.now[rows] = stop = np.minimum(rings.min(axis=0), end)
        fired, events = np.split(rings == stop, [len(watch) + len(policies)])
        for reason, happened in zip(hazards, events, strict=True):
            self.recorder.leave(rows[happened], stop[happened], reason)

        shock = self.rng.normal(size=(len(rows), len(self.body.memory)))
        self.factors[rows] = self.body.drift(self.factors[rows], stop - start, shock)
        self.drugs[rows] = self.body.kinetics.flow(self.drugs[rows], stop - start)
        self.measure(rows, start, fired[: len(watch)], intensities)
        for given, (variable, policy, reference) in zip(fired[len(watch) :], policies, strict=True):
            dose = np.where(given, policy.dose.draw(self.rng, len(rows)), np.nan)
            self._give(rows, start, variable, dose, policy, reference)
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
        shock = self.rng.normal(size=(len(rows), len(self.body.noise)))
        readings = self.body.reading(self.factors[rows], self.drugs[rows, :, SITE], self.traits[rows], shock)
        for variable, panel in enumerate(self.care.panels):
            value = np.where(fired[panel], readings[:, variable], np.nan)
            self.recorder.measure(rows, start, self.now[rows], variable, value, intensities[panel])
            self._note(rows, variable, value)
        if self.care.at_visits:
            rows = rows[fired.any(axis=0)]
            for variable, policy, reference in self._policies(rows):
                self._give(rows, None, variable, policy.decide(self.rng, len(rows)), policy, reference)

    def _give(
        self, rows: Subjects, start: Values | None, variable: int, dose: Values, policy: Policy, reference: Policy
    ) -> None:
        self.recorder.treat(rows, start, self.now[rows], variable, dose, policy, reference)
        given = ~np.isnan(dose)
        self.drugs[rows[given]] = self.body.kinetics.give(self.drugs[rows[given]], variable, dose[given])
        self._note(rows, variable, dose)

    def _note(self, rows: Subjects, variable: int, value: Values) -> None:
        self.latest[variable, rows] = np.where(np.isnan(value), self.latest[variable, rows], value)

    def _chart(self, rows: Subjects) -> Chart:
        return chart_of(self.body, self.latest[:, rows])

    def _policies(self, rows: Subjects) -> list[tuple[int, Policy, Policy]]:
        """Each treatment's position, its policy, and its policy without confounding."""
        chart, positions = self._chart(rows), range(len(self.body.noise), len(self.body.variables))
        return list(
            zip(positions, self.care.treat(chart, self.care.confounding), self.care.treat(chart, 0), strict=True)
        )
