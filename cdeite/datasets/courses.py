"""The truth under rules, under usual care and with events, by running a simulator on from the decision."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from cdeite.datasets.care import Care, chart_of
from cdeite.datasets.kinetics import ORDERED, SITE
from cdeite.datasets.physiology import KalmanOracle
from cdeite.datasets.simulation import After
from irregular_data.decision import Decision, Plans, Treatments
from irregular_data.policy import Executor, Policy, delivered, grouped, reached, split
from irregular_data.variables import dosed

SUBJECTS = 100  # Simulated at once.
DIMENSIONS = {
    "mean": ["outcome"],
    "draw": ["outcome"],
    "dose": ["treatment"],
    "incidence": ["event"],
    "event_free": [],
    "event_free_time": [],
}


@dataclass(frozen=True, eq=False)
class CourseOracle:
    """Means over courses that start from the exact belief. Hazards read the chart, so survival so far adds nothing."""

    oracle: KalmanOracle
    care: Care  # Its treatments have intensities of their own.
    events: list[str]
    draws: int = 400

    def __call__(self, decision: Decision, plans: Plans, after: After) -> xr.Dataset:
        fixed, policies = split(decision, plans, after.max())
        times, back = np.unique(after, return_inverse=True)
        parts, done = [], []
        for policy, members in grouped(policies).items():
            for rows in np.array_split(members, -(-len(members) // SUBJECTS)):
                parts.append(self._follow(decision.take(rows), fixed.take(rows), policy, times))
                done.append(rows)
        order, cohort = np.concatenate(done).argsort(), decision.cohort
        values = {
            name: (["subject", "after", *last], np.concatenate(arrays)[order][:, back])
            for (name, last), arrays in zip(DIMENSIONS.items(), zip(*parts, strict=True), strict=True)
        }
        labels = {"outcome": cohort.names("outcome"), "treatment": list(dosed(cohort.variables)), "event": self.events}
        result = xr.Dataset(values, {"subject": cohort.subjects, "after": after, **labels})
        return result if self.events else result[["mean", "draw", "dose"]]

    def _follow(self, decision: Decision, course: Treatments, policy: Policy, after: After) -> list[np.ndarray]:
        """Nobody leaves. Instead each course counts by its chance of having had no event."""
        body, care, subjects = self.oracle.physiology, self.care, decision.cohort.subjects
        rng = np.random.default_rng([self.oracle.seed, 3, subjects[0]])
        row, measured = np.arange(len(decision)).repeat(self.draws), len(body.noise)
        mean, covariance, drugs = self.oracle.belief(decision)
        shock = rng.normal(size=(len(mean), self.draws // 2, mean.shape[1])) @ np.linalg.cholesky(covariance).mT
        factors = mean[row] + np.concatenate([shock, -shock], 1).reshape(len(row), -1)
        drugs, traits = drugs[row], self.oracle.traits[subjects[row]]
        drugs[..., ORDERED] = 0  # A course restates whatever goes on running.
        executor = Executor(body.variables, course.take(row), policy.rules, decision.latest[row])
        now, fate = np.zeros(len(row)), np.tile([0.0] * len(self.events) + [1.0, 0.0], (len(row), 1))
        usual, answers = np.full(executor.latest.shape, np.nan), []

        for time in after:
            while len(lanes := np.flatnonzero(~reached(time, now))):
                doses = np.full(usual.shape, np.nan)
                doses[lanes] = np.fmax(executor.due(np.where(reached(time, now), -1, now)), usual)[lanes]
                executor.give(now, doses)
                for variable in range(measured, len(body.variables)):
                    given = np.flatnonzero(~np.isnan(doses[:, variable]))
                    drugs[given] = body.kinetics.give(drugs[given], variable, doses[given, variable])
                chart = chart_of(body, np.where(executor.holds, executor.running, executor.latest)[lanes].T)
                watch, policies = care.watch(chart), care.treat(chart, care.confounding) if policy.usual else []
                rates = np.array([*watch, *(policies[variable - measured].chance for variable in policy.usual)])
                rings = now[lanes] + rng.exponential(size=rates.shape) / rates
                stop = np.minimum(rings.min(0), executor.next_stop()[lanes]).clip(max=time)
                elapsed, now[lanes], fired = stop - now[lanes], stop, rings == stop

                hazards = np.reshape([*care.hazards(chart).values()], (-1, len(lanes))).T
                total = hazards.sum(1) + 1e-300
                at_risk = fate[lanes, -2] * -np.expm1(-total * elapsed) / total
                fate[lanes] += at_risk[:, None] * np.column_stack([hazards, -total, np.ones(len(lanes))])
                factors[lanes] = body.drift(factors[lanes], elapsed, rng.normal(size=(len(lanes), mean.shape[1])))
                drugs[lanes] = body.kinetics.flow(drugs[lanes], elapsed)
                noise, readings = rng.normal(size=(len(lanes), measured)), np.full((len(row), measured), np.nan)
                values = body.reading(factors[lanes], drugs[lanes, :, SITE], traits[lanes], noise)
                readings[lanes] = np.where(fired[list(care.panels)].T, values, np.nan)
                executor.note(readings)
                for variable, given in zip(policy.usual, fired[len(watch) :], strict=True):
                    usual[lanes, variable] = np.where(
                        given, policies[variable - measured].dose.draw(rng, len(lanes)), np.nan
                    )
            state = (factors, drugs[..., SITE], traits)
            expected = body.expected(body.signal(*state), np.square(body.noise))
            answers.append((expected, body.reading(*state, rng.normal(size=expected.shape)), fate.copy()))

        expected, draws, fates, amounts = (
            part.reshape(len(decision), self.draws, len(after), -1)
            for part in (
                *(np.stack(part, 1) for part in zip(*answers, strict=True)),
                delivered(executor.given(), body.variables, after),
            )
        )
        outcomes, free, fate = len(decision.cohort.names("outcome")), fates[..., -2:-1], fates.mean(1)
        survivor = (free / rng.exponential(size=free.shape)).argmax(1)[:, None]
        among_free = (expected * free).sum(1) / free.sum(1), np.take_along_axis(draws, survivor, 1)[:, 0]
        return [
            *(part[..., :outcomes] for part in among_free),
            amounts.mean(1),
            fate[..., :-2],
            fate[..., -2],
            fate[..., -1],
        ]
