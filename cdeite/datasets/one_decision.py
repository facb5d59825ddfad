"""Deterministic systems with one decision: a bolus of amount 1, or none, at a fixed time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.integrate import solve_ivp

from cdeite.datasets.policy import Values
from cdeite.datasets.recorder import Recorder
from cdeite.datasets.simulation import After, Answer, Simulation, common_noise, whole_course
from irregular_data.decision import Decision, Treatments
from irregular_data.errors import DataError
from irregular_data.plan import Plan
from irregular_data.variables import Variable

State = Float[np.ndarray, "parts rows"]
Doses = Float[np.ndarray, "rows doses"]


@dataclass(frozen=True, eq=False)
class DosedODE:
    """An ODE driven by the sum over doses of amount * pulse(time since the dose). It is its own oracle."""

    variables: tuple[Variable, ...]  # The outcome and any covariates, which lead the state, then the treatment.
    start: State
    parameters: State
    field: Callable[[State, State, Values], Sequence[Values]]  # Of the state, the parameters and the drive.
    pulse: Callable[[Doses], Doses]
    noise: tuple[float, ...]  # Each measured variable's standard deviation.
    seed: int

    def solve(
        self, subjects: Int[np.ndarray, " rows"], times: Float[np.ndarray, "rows times"], given: Doses, amounts: Doses
    ) -> Float[np.ndarray, "parts rows times"]:
        """The state at each subject's own times. Every dose starts a new segment, so that none is stepped over."""
        knots = np.c_[times, np.minimum(given, times.max(axis=1, keepdims=True))]
        order, parameters = knots.argsort(axis=1), self.parameters[:, subjects]

        def slope(share: float, flat: Values, now: Values, length: Values) -> Values:
            since = np.maximum((now + share * length)[:, None] - given, 0)
            drive = (amounts * (given <= now[:, None]) * self.pulse(since)).sum(axis=1)
            return (np.array(self.field(flat.reshape(len(self.start), len(now)), parameters, drive)) * length).ravel()

        states, now = [self.start[:, subjects]], np.zeros(len(subjects))
        for knot in np.take_along_axis(knots, order, axis=1).T:
            with np.errstate(over="ignore", invalid="ignore"):  # A trial step may overflow, and is then rejected.
                path = solve_ivp(
                    slope, (0, 1), states[-1].ravel(), "DOP853", [1], args=(now, knot - now), rtol=1e-8, atol=1e-8
                )
            if not path.success:
                raise DataError(f"The system diverges under doses of up to {amounts.max():g}. Give smaller ones.")
            states.append(path.y.reshape(states[0].shape))
            now = knot
        asked = order.argsort(axis=1)[None, :, : times.shape[1]]
        return np.take_along_axis(np.stack(states[1:], axis=-1), asked, axis=-1)

    def __call__(self, decision: Decision, plans: Sequence[Treatments], after: After) -> Iterator[Answer]:
        noise = self.noise[0] * common_noise(self.seed, decision, after, 1)
        for plan in plans:
            course = whole_course(decision, plan)
            rank = course.groupby("row").cumcount().to_numpy()
            given, amounts = np.zeros((2, len(decision), rank.max(initial=-1) + 1))
            given[course["row"], rank], amounts[course["row"], rank] = course["time"], course["value"]
            mean = self.solve(decision.cohort.subjects, decision.at[:, None] + after, given, amounts)[0, ..., None]
            yield np.stack([mean, mean + noise])


@dataclass(frozen=True)
class Study:
    """When a system is measured, and when its one decision is made."""

    time_unit: str
    visits: int  # Evenly spaced from 0 to `end`, or as many on average if irregular.
    end: float
    decision: float
    horizon: float

    def run(
        self, system: DosedODE, propensity: Values, static: dict[str, Any], irregular: bool, rng: np.random.Generator
    ) -> Simulation:
        """Treat with probability `propensity`. Irregular visits follow the first as a Poisson process."""
        size, intensity = len(propensity), (self.visits - 1) / self.end
        subjects, recorder = np.arange(size), Recorder(system.variables, self.time_unit)
        times = np.tile(np.linspace(0, self.end, self.visits), (size, 1))
        if irregular:
            times = np.zeros((size, 1))
            while times[:, -1].min() <= self.end:
                times = np.c_[times, times[:, -1] + rng.exponential(1 / intensity, size)]
        dose = recorder.decide(rng, subjects, self.decision, len(system.noise), propensity)
        stops = np.minimum(times, self.end)
        states = system.solve(subjects, stops, np.full((size, 1), self.decision), dose[:, None])

        starts = np.c_[np.zeros(size), stops[:, :-1]]
        row, visit = (starts < self.end).nonzero()
        for variable, noise in enumerate(system.noise):
            value = states[variable, row, visit] + noise * rng.normal(size=len(row))
            value[times[row, visit] > self.end] = np.nan
            recorder.measure(row, starts[row, visit], stops[row, visit], variable, value, intensity)
        plans = {"none": Plan(), "treat": Plan().bolus(system.variables[-1].name, 1)}
        return recorder.finish(static, np.full(size, self.end), self.decision, self.horizon, plans, system)
