"""The features that the treatment, censoring and outcome regressions share."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.interpolate import BSpline
from scipy.special import expit

from cdeite.strategies.doubly_robust.follow_up import FollowUp, Rows
from irregular_data.layout import Layout
from irregular_data.policy import Table
from solvers.schedule import Kind

KNOTS = np.array([-1.0, -0.33, 0.33, 1.0])  # In standard units.
LIMIT = 4.0
FREE = 0.1  # The ridge penalty on a treatment's own effect.
MOST_CURVED, MOST_PAIRED = 16, 6  # The features that may bend and modify effects, and those that may interact.

Features = Float[np.ndarray, "rows features"]


class Prognosis(NamedTuple):
    """Logistic regressions for each event within a step. Their risks level off, as no straight line does."""

    weights: Float[np.ndarray, "folds features events"]  # Each fitted without that fold.
    folds: Int[np.ndarray, " subjects"]
    steps: float  # Over which a risk also accumulates.
    spread: Float[np.ndarray, " 2*events"] | float = 1.0

    def __call__(self, lane: Rows, features: Features) -> Features:
        risks = expit((features @ self.weights)[self.folds[lane], np.arange(len(lane))])
        return np.column_stack([risks, 1 - (1 - risks) ** self.steps]) / self.spread


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """In order: a constant, the treatments given and those before, and the state, which are the straight features;
    hinges and products, which are shrunk more; and last the doses' splines and any prognosis, which are shrunk less.
    """

    layout: Layout
    real: FollowUp
    columns: list[int]  # The readings that matter, in order of how much.
    summary: Float[np.ndarray, "subjects grid features"]  # Of the past, as each step starts.
    # Some columns of `state`, and a value of each.
    cut_offs: tuple[Rows, Float[np.ndarray, " cuts"]] = (np.zeros(0, int), np.zeros(0))
    prognosis: Prognosis | None = None

    def state(self, rows: Rows) -> Features:
        """The last readings and the static features."""
        return np.column_stack([self._latest[rows], self._static[self.real.lane[rows]]])

    def __call__(self, rows: Rows, given: Table) -> Features:
        """At the start of these segments, had these treatments been given then."""
        return self._expand(rows, self._latest[rows], self.real.running[rows], given)

    def closing(self, rows: Rows, given: Table) -> Features:
        """What is known as these segments end, even of a subject who is never seen again: only the outcomes are new."""
        latest, is_outcome = self._latest[rows], np.less(self.columns, self.layout.outcomes)
        latest[:, is_outcome] = self.readings(self.real.measured(rows, self.real.stop[rows]))[:, is_outcome]
        return self._expand(rows, latest, self.real.given[rows] * self._holds, given)

    @cached_property
    def actions(self) -> int:
        """How many features describe the treatments given. They follow the constant."""
        return self.doses(self.real.given[:1]).shape[1]

    @cached_property
    def straight(self) -> int:
        """How many features precede the splines and products."""
        state = len(self.columns) + self._static.shape[1]
        return 1 + 2 * self.actions + state + len(self.cut_offs[0]) + self.summary.shape[2]

    def penalty(self, straight: float, curved: float) -> Float[np.ndarray, " features"]:
        """A ridge penalty for each feature."""
        penalty = np.full(self.width, float(curved))
        penalty[: self.straight], penalty[: 1 + self.actions], penalty[0] = straight, FREE, 1e-6
        risks = self.width - (2 * self.prognosis.weights.shape[2] if self.prognosis else 0)
        splines = risks - sum(len(knots) - 4 for knots in self._dose_knots.values())
        penalty[splines:risks], penalty[risks:] = straight / 100, straight / 3
        return penalty

    @cached_property
    def width(self) -> int:
        return self(np.zeros(1, int), self.real.given[:1]).shape[1]

    def _expand(self, rows: Rows, latest: Features, running: Table, given: Table) -> Features:
        lane, step = self.real.lane[rows], self.real.step[rows]
        state, before, doses = np.column_stack([latest, self._static[lane]]), self.doses(running), self.doses(given)
        is_past = state[:, self.cut_offs[0]] > self.cut_offs[1]
        straight = [np.ones((len(rows), 1)), doses, before, state, is_past, self.summary[lane, step]]
        numbers = state[:, :MOST_CURVED][:, self.is_graded]
        left, right = np.triu_indices(min(state.shape[1], MOST_PAIRED), 1)
        modifiers, centred = np.column_stack([state[:, :MOST_CURVED], is_past, before]), doses - self._usual_doses
        # Each hinge opens away from the centre, so that it is 0 for most rows.
        curved = [((numbers[..., None] - KNOTS) * np.sign(KNOTS)).clip(min=0), centred[..., None] * modifiers[:, None]]
        curved = [part.reshape(len(rows), part.shape[1] * part.shape[2]) for part in curved]
        curved += [numbers**2 / 2, state[:, left] * state[:, right] / 2]
        for column, knots in self._dose_knots.items():
            curved.append(BSpline(knots, np.eye(len(knots) - 4), 3)(doses[:, column].clip(*knots[[0, -1]])))
        table = np.column_stack([*straight, *curved])
        return np.column_stack([table, self.prognosis(lane, table)]) if self.prognosis else table

    @cached_property
    def _dose_knots(self) -> dict[int, Float[np.ndarray, " knots"]]:
        """Of a cubic spline in each graded dose. They grow with the cohort, or its bias would outlast the noise."""
        found, count = {}, round(len(self.real.end) ** 0.2)
        for column, doses in enumerate(self.doses(self.real.given[self.real.is_first]).T):
            if len(values := np.unique(doses)) > 2:
                knots = np.quantile(doses[doses != 0], np.linspace(0, 1, count + 2), method="nearest")
                found[column] = np.pad(np.union1d(knots, values[[0, -1]]), 3, "edge")
        return found

    @cached_property
    def _latest(self) -> Features:
        return self.readings(self.real.measured(np.arange(len(self.real.lane)), self.real.start))

    @cached_property
    def _static(self) -> Features:
        static = self.layout.scaling.encode_static(self.real.cohort).clip(-LIMIT, LIMIT)
        return (static - static.mean(0))[:, np.ptp(static, axis=0) > 0]

    @cached_property
    def _usual_doses(self) -> Float[np.ndarray, " actions"]:
        return self.doses(self.real.given).mean(0)

    @cached_property
    def _holds(self) -> Bool[np.ndarray, " treatments"]:
        return np.array([one.holds for one in self.real.cohort.variables[self.real.first_treatment :]], bool)

    @cached_property
    def is_graded(self) -> Bool[np.ndarray, " columns"]:
        """Whether each column of the state takes more than two values, without which it cannot bend."""
        return np.array([len(np.unique(one)) > 2 for one in (*self._latest.T, *self._static.T)[:MOST_CURVED]], bool)

    def readings(self, values: Table) -> Features:
        slots = [self.layout.slots[column] for column in self.columns]
        return self._encode(values, [(slot.variable, slot.level) for slot in slots], 0)

    def doses(self, values: Table) -> Features:
        slots = [slot for slot in self.layout.slots if slot.kind in (Kind.DOSE, Kind.INPUT)]
        return self._encode(values, [(slot.variable, slot.level) for slot in slots], self.real.first_treatment)

    def _encode(self, values: Table, slots: list[tuple[int, int]], first: int) -> Features:
        """In standard units, or as a mark for each level of a category. `values` starts at the variable `first`."""
        encoded = np.zeros((len(values), len(slots)))
        for column, (variable, level) in enumerate(slots):
            own = values[:, variable - first]
            encoded[:, column] = self.layout.scaling.scales[variable].apply(own) if level < 0 else own == level
        return np.nan_to_num(encoded).clip(-LIMIT, LIMIT)
