"""Compare estimators with the lowest error that any estimator could reach on daily tumour volumes.

    python experiments/tumour_bound.py [ESTIMATOR ...] [--confounding 0 2 4 8] [--subjects 10000] [--epochs N]

The protocol is the Causal Transformer's. From a day of a test patient's record, one step scores all four treatment
options. Six steps keep that day's treatment, then give one dose of one therapy on one of the next five days.
The score is the RMSE against the patient's own noisy course, in per cent of the largest volume.
"""

import argparse
import operator
from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd

import cdeite
from cdeite import Plan
from cdeite.datasets import MAX_VOLUME
from cdeite.datasets.tumour_care import DOSES
from cdeite.datasets.tumour_growth import CAPACITY, Growth, Tumours

# Most of the error arises before a patient's response is known, so later days are sampled, and weighted to match.
DAYS = dict.fromkeys(range(10), 1) | dict.fromkeys(range(12, 55, 5), 5)
PARTICLES = 1000
OPTIONS = np.array([[[0, 0]], [[1, 0]], [[0, 1]], [[1, 1]]])  # Plans, days, therapies.
SLIDING = np.eye(12)[2:].reshape(10, 6, 2)

# The prior of (growth, chemo kill, radio kill) before its truncation, and what each tumour type adds.
CENTRE, BONUS = np.array([7e-5, 0.028, 0.0398]), np.array([[0, 0, 0.00398], [0, 0, 0], [0, 0.0028, 0]])
SPREAD = np.array([7.23e-3, 0.0007, 0.168])
COVARIANCE = np.outer(SPREAD, SPREAD) * [[1, 0, 0.87], [0, 1, 0], [0.87, 0, 1]]
NOISE = 0.01

Forecaster = Callable[[int, np.ndarray, np.ndarray], np.ndarray]  # Day, subjects, doses -> (subjects, plans).


class Trial:
    """Test patients, and the questions asked about them."""

    def __init__(self, subjects: int, confounding: float, seed: int) -> None:
        self.simulation = cdeite.datasets.tumour(subjects, seed=seed, confounding=confounding)
        cohort = self.cohort = self.simulation.cohort
        table = np.zeros((subjects, 61, 3))
        table[cohort.owner, cohort.time.astype(int), cohort.variable] = cohort.value
        self.volume, self.doses = table[..., 0], table[..., 1:]
        self.drug = self.doses[..., 0] @ np.triu(0.5 ** (np.arange(61.0) - np.arange(61)[:, None]))

    def questions(self, forecaster: Forecaster) -> pd.DataFrame:
        rows = []
        for day, weight in DAYS.items():
            subjects = np.flatnonzero((self.volume[:, day] > 0) & (self.volume[:, day] < MAX_VOLUME))
            options, sliding = (np.tile(plans * DOSES, (len(subjects), 1, 1, 1)) for plans in (OPTIONS, SLIDING))
            sliding[:, :, 0] = self.doses[subjects, None, day]
            for doses in (options, sliding):
                volume = forecaster(day, subjects, doses)
                labels = {"steps": doses.shape[2], "day": day, "weight": weight}
                rows.append(
                    pd.DataFrame(labels | {"subject": subjects.repeat(doses.shape[1]), "volume": volume.ravel()})
                )
        return pd.concat(rows, ignore_index=True)

    @cached_property
    def truth(self) -> pd.DataFrame:
        return self.questions(self.asking(self.simulation, "draw"))

    def error(self, forecaster: Forecaster) -> pd.Series:
        """By the number of steps."""
        truth = self.truth
        squared = (self.questions(forecaster)["volume"] - truth["volume"]) ** 2 * truth["weight"]
        totals = truth.assign(squared=squared).groupby("steps")[["squared", "weight"]].sum(skipna=False)
        return 100 * np.sqrt(totals["squared"] / totals["weight"]) / MAX_VOLUME

    def asking(self, model, variable: str = "mean") -> Forecaster:
        def forecast(day: int, subjects: np.ndarray, doses: np.ndarray) -> np.ndarray:
            plans = {}
            for index, courses in enumerate(doses.swapaxes(0, 1)):
                distinct, which = np.unique(courses, axis=0, return_inverse=True)
                orders = [_plan(course) for course in distinct]
                plans[index] = {subject: orders[one] for subject, one in zip(subjects.tolist(), which, strict=True)}
            cohort = () if model is self.simulation else (self.cohort,)
            at = dict.fromkeys(subjects.tolist(), day)
            return model.predict(*cohort, at=at, after=doses.shape[2], plans=plans)[variable].values[:, :, 0, 0]

        return forecast

    def optimal(self, day: int, subjects: np.ndarray, doses: np.ndarray) -> np.ndarray:
        """The posterior mean, by importance sampling over each patient's parameters.

        Daily growth is linear in them, so the proposal is their exact posterior under the untruncated prior.
        A particle's weight is then 1 if the truncation allows it, and 0 if not.
        """
        random, kind = np.random.default_rng(day), self.simulation.oracle.tumours.kind[subjects]
        volume, radio = self.volume[subjects, : day + 1], self.doses[subjects, :day, 1]
        design = np.stack([np.log(CAPACITY / volume[:, :-1]), -self.drug[subjects, :day], -radio - radio**2 / 10], 2)
        change, precision = volume[:, 1:] / volume[:, :-1] - 1, np.linalg.inv(COVARIANCE)
        covariance = np.linalg.inv(precision + design.mT @ design / NOISE**2)
        pull = (CENTRE + BONUS[kind]) @ precision + np.vecmat(change, design) / NOISE**2
        shocks = random.normal(size=(len(subjects), PARTICLES, 3)) @ np.linalg.cholesky(covariance).mT
        particles = np.matvec(covariance, pull)[:, None] + shocks
        weight = (particles > BONUS[kind, None]).all(2) + 1e-12

        growth = Growth(Tumours(kind, volume[:, 0], *particles.transpose(2, 0, 1)), (0, MAX_VOLUME), 0)
        noise, means = random.normal(0, NOISE, (doses.shape[2], *weight.shape)), []
        for course in doses.transpose(1, 2, 3, 0):
            state = volume[:, -1:], self.drug[subjects, day - 1, None] * (day > 0)
            for given, shock in zip(course, noise, strict=True):
                state = growth.step(slice(None), *state, given[..., None], shock)
            means.append(np.average(state[0], 1, weight))
        return np.stack(means, 1)


def _plan(course: np.ndarray) -> Plan:
    plan = Plan()
    for day, therapy in zip(*course.nonzero(), strict=True):
        plan = plan.bolus(("chemo", "radio")[therapy], course[day, therapy], at=int(day))
    return plan


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("estimators", nargs="*", default=["GCDE"], help="such as baselines.CausalTransformer")
    parser.add_argument("--confounding", nargs="+", type=float, default=[0, 2, 4, 8])
    parser.add_argument("--subjects", type=int, default=10_000)
    parser.add_argument("--tested", type=int, default=1000)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for confounding in args.confounding:
        trial = Trial(args.tested, confounding, seed=1000 + args.seed)
        cohort = cdeite.datasets.tumour(args.subjects, seed=args.seed, confounding=confounding).cohort
        errors = {"Bayes-optimal": trial.error(trial.optimal)}
        for name in args.estimators:
            model = operator.attrgetter(name)(cdeite)(horizon=6, seed=args.seed, epochs=args.epochs).fit(cohort)
            errors[name] = trial.error(trial.asking(model))
        table = pd.DataFrame(errors).T
        table = pd.concat({"error": table, "ratio": table / table.iloc[0]}, axis=1)
        print(f"Confounding {confounding:g}\n{table.round(3)}", flush=True)
