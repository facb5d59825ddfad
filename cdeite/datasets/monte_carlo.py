"""The truth under rules, under usual care and with events, by running a simulator on from the decision."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from cdeite.datasets.care import CarePolicy, by_name
from cdeite.datasets.kinetics import ORDERED, SITE
from cdeite.datasets.physiology import KalmanOracle
from cdeite.datasets.simulation import After
from irregular_data.decision import Decision, Plans, Treatments
from irregular_data.policy import Executor, Policy, delivered, grouped, overlaid, reached, split
from irregular_data.variables import dosed

SUBJECTS = 100  # Simulated at once.
DRAWS = 400  # Courses for each subject.
# A course's survival has each event's cumulative incidence, and then these two columns.
EVENT_FREE, EVENT_FREE_TIME = -2, -1


@dataclass(frozen=True, eq=False)
class MonteCarloOracle:
    """Means over courses that start from the exact posterior.

    Hazards read recorded values only, so having survived until the decision says nothing more about the state.
    """

    oracle: KalmanOracle
    care: CarePolicy  # Its treatments must have intensities of their own, and not wait for visits.
    events: list[str]

    def __call__(self, decision: Decision, plans: Plans, after: After) -> xr.Dataset:
        fixed, policies = split(decision, plans, after.max())
        parts = [
            self._simulate(decision.take(rows), fixed.take(rows), policy, np.unique(after))
            for policy, members in grouped(policies).items()
            for rows in np.array_split(members, -(-len(members) // SUBJECTS))
        ]
        result = xr.concat(parts, "subject").sel(subject=decision.cohort.subjects, after=after)
        return result if self.events else result[["mean", "draw", "dose"]]

    def _simulate(self, decision: Decision, course: Treatments, policy: Policy, after: After) -> xr.Dataset:
        """No course ends in an event. Instead each is weighted by its probability of having had none."""
        physiology, care, cohort = self.oracle.physiology, self.care, decision.cohort
        rng = np.random.default_rng([self.oracle.seed, 3, cohort.subjects[0]])
        row, measured = np.arange(len(decision)).repeat(DRAWS), len(physiology.noise)
        mean, covariance, drugs = self.oracle.posterior(decision)
        offset = rng.normal(size=(len(mean), DRAWS // 2, mean.shape[1])) @ np.linalg.cholesky(covariance).mT
        factors = mean[row] + np.concatenate([offset, -offset], 1).reshape(len(row), -1)  # Antithetic pairs.
        drugs, traits = drugs[row], self.oracle.traits[cohort.subjects[row]]
        drugs[..., ORDERED] = 0  # A course restates whatever goes on running.
        executor = Executor.of(decision, course, policy, row)
        now, survival = np.zeros(len(row)), np.tile([0.0] * len(self.events) + [1.0, 0.0], (len(row), 1))
        usual, answers = np.full(executor.latest.shape, np.nan), []

        for time in after:
            while len(active := np.flatnonzero(~reached(time, now))):
                doses, ordered = np.full(usual.shape, np.nan), executor.due(np.where(reached(time, now), -1, now))
                doses[active] = overlaid(ordered, policy.answer(now, overlaid(executor.running, ordered), usual))[
                    active
                ]
                executor.give(now, doses)
                for variable in range(measured, len(physiology.variables)):
                    given = np.flatnonzero(~np.isnan(doses[:, variable]))
                    drugs[given] = physiology.kinetics.give(drugs[given], variable, doses[given, variable])
                latest = by_name(physiology, executor.current[active].T)
                sampling, policies = care.sampling(latest), care.treat(latest, care.confounding) if policy.usual else []
                dosing = [policies[variable - measured] for variable in policy.usual]
                rates = np.array([*sampling, *(one.propensity for one in dosing)])
                arrivals = now[active] + rng.exponential(size=rates.shape) / rates
                stop = np.minimum(arrivals.min(0), executor.next_stop()[active]).clip(max=time)
                elapsed, now[active], fired = stop - now[active], stop, arrivals == stop

                hazards = np.reshape([*care.hazards(latest).values()], (-1, len(active))).T
                total = hazards.sum(1) + 1e-300
                time_at_risk = survival[active, EVENT_FREE] * -np.expm1(-total * elapsed) / total
                survival[active] += time_at_risk[:, None] * np.column_stack([hazards, -total, np.ones(len(active))])
                factors[active] = physiology.drift(factors[active], elapsed, rng.normal(size=factors[active].shape))
                drugs[active] = physiology.kinetics.flow(drugs[active], elapsed)
                noise, readings = rng.normal(size=(len(active), measured)), np.full((len(row), measured), np.nan)
                values = physiology.reading(factors[active], drugs[active, :, SITE], traits[active], noise)
                readings[active] = np.where(fired[list(care.panels)].T, values, np.nan)
                executor.note(readings)
                for variable, one, given in zip(policy.usual, dosing, fired[len(sampling) :], strict=True):
                    usual[active, variable] = np.where(given, one.dose.draw(rng, len(active)), np.nan)
            state = (factors, drugs[..., SITE], traits)
            expected = physiology.expected(physiology.signal(*state), np.square(physiology.noise))
            answers.append((expected, physiology.reading(*state, rng.normal(size=expected.shape)), survival.copy()))

        by_time = [np.stack(part, 1) for part in zip(*answers, strict=True)]
        by_time.append(delivered(executor.given(), physiology.variables, after))
        expected, draws, survival, amounts = (part.reshape(len(decision), DRAWS, len(after), -1) for part in by_time)
        outcomes, free, average = cohort.names("outcome"), survival[..., EVENT_FREE, None], survival.mean(1)
        survivor = (free / rng.exponential(size=free.shape)).argmax(1)[:, None]  # Drawn in proportion to `free`.
        dims = ("subject", "after")
        results = {
            "mean": ((*dims, "outcome"), ((expected * free).sum(1) / free.sum(1))[..., : len(outcomes)]),
            "draw": ((*dims, "outcome"), np.take_along_axis(draws, survivor, 1)[:, 0, :, : len(outcomes)]),
            "dose": ((*dims, "treatment"), amounts.mean(1)),
            "incidence": ((*dims, "event"), average[..., :EVENT_FREE]),
            "event_free": (dims, average[..., EVENT_FREE]),
            "event_free_time": (dims, average[..., EVENT_FREE_TIME]),
        }
        labels = {"outcome": outcomes, "treatment": list(dosed(cohort.variables)), "event": self.events}
        return xr.Dataset(results, {"subject": cohort.subjects, "after": after, **labels})
