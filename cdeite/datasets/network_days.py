"""Run a daily model on a graph: once under usual care for the record, and again under any plans for the truth."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from cdeite.datasets.policy import Values
from cdeite.datasets.recorder import Recorder
from cdeite.datasets.simulation import After, Answer, Simulation
from cdeite.datasets.steps import doses_by_step, step_of
from irregular_data.decision import Decision, Plans, Treatments
from irregular_data.errors import DataError
from irregular_data.graph import Graph
from irregular_data.neighbours import decide_together
from irregular_data.plan import Plan
from irregular_data.variables import Variable

State = Float[np.ndarray, "*batch subjects worlds"]  # A world is one assignment of plans to all subjects.
Step = Callable[[csr_array, State, State, State, State], tuple[State, State]]
HORIZON, NOISE = 5.0, 0.01
WORLDS = 256  # Simulated at once.


def both_ways(one: Int[np.ndarray, " links"], other: Int[np.ndarray, " links"]) -> Graph:
    """A fixed graph of equal weights, without loops or duplicates."""
    source, target = np.unique(np.hstack([[one, other], [other, one]])[:, np.tile(one != other, 2)], axis=1)
    return Graph.sorted(source, target, np.ones(len(source)), np.full(len(source), -np.inf))


@dataclass(frozen=True, eq=False, repr=False)
class NetworkSimulation(Simulation):
    """A simulation on a graph. `mean` is the course from the true state with no noise after the decision."""

    oracle: "DailyNetwork"

    def predict(self, *, at: Any = None, after: Any, plans: Mapping[str, Plans] | None = None) -> xr.Dataset:
        """As `Simulation.predict`. Subjects that `at` omits are simulated too, since they affect the others."""
        decision, asked = decide_together(self.cohort, at)
        shared = None if at is None else dict(zip(decision.cohort.subjects.tolist(), decision.at.tolist(), strict=True))
        return super().predict(at=shared, after=after, plans=plans).isel(subject=asked)

    def graph_effects(self, plan: Plans, *, versus: Plans, at: Any = None, after: Any) -> xr.Dataset:
        """The truth for `cdeite.graph_effects`. Each subject's direct effect takes a simulation of its own.

        Args:
            plan, versus, at, after: As in `effect`.

        Returns:
            `mean`, with a dimension `effect` of "direct", "spillover" and "total".

        Example:
            >>> simulation = cdeite.datasets.vaccination(30)
            >>> simulation.graph_effects(Plan().bolus("vaccine", 1), versus=Plan(), at=9, after=3)["mean"].dims
            ('effect', 'subject', 'after', 'outcome')
        """
        both = self.predict(at=at, after=after, plans={"plan": plan, "versus": versus})
        decision, _ = decide_together(self.cohort, at)
        everyone, nobody = (both["mean"].sel(plan=name, drop=True) for name in ("plan", "versus"))
        courses = [decision.treatments(one, both["after"].values.max()) for one in (plan, versus)]
        alone = everyone.copy(data=self.oracle.alone(decision, courses, both["after"].values, both["subject"].values))
        effects = xr.concat([alone - nobody, everyone - alone, everyone - nobody], "effect")
        return effects.assign_coords(effect=["direct", "spillover", "total"]).to_dataset(name="mean")


@dataclass(frozen=True, eq=False)
class DailyNetwork:
    """A daily model on a graph, and its oracle.

    `step` maps the matrix that averages over neighbours, the outcome, yesterday's drug level, today's doses and the
    noise to tomorrow's outcome and today's drug level.
    """

    variables: tuple[Variable, ...]
    graph: Graph
    first: Values
    step: Step
    seed: int
    person: Int[np.ndarray, " subjects"] | None = None

    def run(
        self,
        rng: np.random.Generator,
        propensity: Callable[[csr_array, Float[np.ndarray, "days subjects"]], Values],
        amounts: Sequence[float],
        observed: float,
        days: int,
        at: int,
        static: Mapping[str, Any],
        plans: dict[str, Plan],
    ) -> NetworkSimulation:
        """Simulate usual care. `propensity` reads only the latest measurements, as they stood on each day so far."""
        if not isinstance(observed, Real) or not 0 < float(observed) <= 1:
            raise DataError(f"observed={observed!r} must be a probability above 0 and at most 1.")
        recorder, rows, noise = Recorder(self.variables, "day"), np.arange(len(self.first)), self._noise(days)
        level, drug, seen = self.first[:, None], np.zeros((len(rows), 1)), [self.first]
        recorder.measure(rows, 0.0, 0.0, 0, self.first, observed)
        for day in range(days):
            averaging = self._averaging(day)
            decide = partial(recorder.decide, rng, rows, float(day), probability=propensity(averaging, np.array(seen)))
            doses = np.array([decide(variable, amount=amount) for variable, amount in enumerate(amounts, 1)])
            level, drug = self.step(averaging, level, drug, doses[..., None], noise[day])
            measured = rng.random(len(rows)) < observed
            recorder.measure(rows, float(day), day + 1.0, 0, np.where(measured, level[:, 0], np.nan), observed)
            seen.append(np.where(measured, level[:, 0], seen[-1]))
        plain = recorder.finish(static, np.full(len(rows), days), at, HORIZON, plans, self)
        cohort = replace(plain.cohort, graph=self.graph, person=self.person)
        return NetworkSimulation(**vars(plain) | {"cohort": cohort})

    def __call__(self, decision: Decision, plans: Sequence[Treatments], after: After) -> list[Answer]:
        subjects, doses = decision.cohort.subjects, self._doses(decision, plans, after)
        paths = [self._paths(decision, doses, after, noisy)[subjects] for noisy in (False, True)]
        return list(np.moveaxis(np.stack(paths), -1, 0)[..., None])

    def alone(
        self, decision: Decision, plans: Sequence[Treatments], after: After, subjects: Int[np.ndarray, " asked"]
    ) -> Float[np.ndarray, "asked after 1"]:
        """Each subject's mean if it follows the first plan and everyone else the second."""
        doses, parts = self._doses(decision, plans, after), []
        for some in np.array_split(subjects, -(-len(subjects) // WORLDS)):
            mixed = np.where(np.arange(len(self.first))[:, None] == some, doses[..., :1], doses[..., 1:])
            parts.append(self._paths(decision, mixed, after, False)[some, :, np.arange(len(some))])
        return np.concatenate(parts)[..., None]

    def _doses(self, decision: Decision, plans: Sequence[Treatments], after: After) -> State:
        days = step_of(decision.at + after.max()).max() + 1
        doses = np.zeros((days, len(self.variables) - 1, len(self.first), len(plans)))
        for world, plan in enumerate(plans):
            doses[..., decision.cohort.subjects, world] = doses_by_step(decision, plan, days).mT
        return doses

    def _paths(self, decision: Decision, doses: State, after: After, noisy: bool) -> State:
        """The outcomes over (subjects, after, worlds)."""
        at, noise = np.zeros(len(self.first)), self._noise(len(doses))
        at[decision.cohort.subjects] = decision.at
        if not noisy:
            noise *= np.arange(len(doses))[:, None, None] < step_of(at)[:, None]
        drug = np.zeros(doses.shape[2:])
        levels = [self.first[:, None] + drug]
        for day in range(len(doses) - 1):
            level, drug = self.step(self._averaging(day), levels[-1], drug, doses[day], noise[day])
            levels.append(level)
        return np.stack(levels, 1)[np.arange(len(at))[:, None], step_of(at[:, None] + after)]

    def _averaging(self, day: int) -> csr_array:
        return self.graph.at(np.full(len(self.first), day)).averaging(len(self.first))

    def _noise(self, days: int) -> State:
        return np.random.default_rng([self.seed, 2]).normal(0, NOISE, (days, len(self.first), 1))
