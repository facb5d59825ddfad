"""Two made-up outcomes that follow real covariates and answer three treatments. Time is counted in steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy.interpolate import BPoly
from scipy.linalg import expm, solve_continuous_lyapunov
from scipy.special import expit

from cdeite.datasets.simulation import After, Answer
from cdeite.datasets.steps import doses_by_step, step_of
from irregular_data.decision import Decision, Treatments
from irregular_data.errors import DataError

Path = Float[np.ndarray, "steps rows outcomes"]
ByTreatment = Float[np.ndarray, "rows treatments"]

MAX_STEPS, MAX_CELLS = 10_000, 10_000_000
# A fast decline, a mild one and none, as cubics that level off at the end of the span.
TREND_SPAN, TREND_SHARES = 60, (0.35, 0.35, 0.3)
TRENDS = BPoly(np.array([[[1, 0.5, 0]], [[0.8, 0.5, 0]], [[-0.5, 0, 0]], [[-0.5, 0, 0]]]), [0, TREND_SPAN])
# By outcome.
TREND_WEIGHT, PROCESS_WEIGHT, COVARIATE_WEIGHT = np.array([[2, 3.5], [0.4, 0.5], [0.9, 1]])
NOISE = PROCESS_WEIGHT * np.sqrt([0.005, 0.001])
# By treatment.
ACTS_ON = np.array([[1, 0], [1, 1], [0, 1]])
BIAS, OUTCOME_SLOPE, COVARIATE_SLOPE = np.array([[0, 1, 0], [2.5, 2, 1.5], [2.5, 0.25, 0.25]])
LOOK_BACK = (3, 3, 20)
LAG = np.arange(1, 21)[:, None]
RESPONSE = (np.array([-1, -1, -0.75]) / np.sqrt(LAG) * (np.array([20, 20, 7]) >= LAG))[..., None] * ACTS_ON


def require_room(steps: float, subjects: int, way_out: str) -> None:
    if steps > MAX_STEPS or steps * subjects > MAX_CELLS:
        raise DataError(
            f"That takes {steps:,.0f} steps of {subjects:,} subjects, and the limits are {MAX_STEPS:,} steps and "
            f"{MAX_CELLS:,} in all. {way_out}"
        )


def covariate_terms(
    covariates: Float[np.ndarray, "steps subjects covariates"], world: int
) -> Float[np.ndarray, "steps subjects 5"]:
    """Smooth random functions for the two outcomes and then the three treatments, each 0 for an average subject."""
    rng, count, features = np.random.default_rng([world, 3]), covariates.shape[-1], 100
    first, second = np.arange(count) < count / 2, np.arange(count) >= count // 2
    terms = np.empty((*covariates.shape[:2], 5))
    kernels = [(first, 0.005, 4), (second, 0.005, 4), (first, 0.01, 3), (second, 0.01, 3), (first | second, 0.01, 3)]
    for index, (reads, decay, size) in enumerate(kernels):
        frequency = rng.normal(0, np.sqrt(2 * decay), (count, features)) * reads[:, None]
        phase, weight = rng.uniform(0, 2 * np.pi, features), rng.normal(0, size * np.sqrt(2 / features), features)
        for step, values in enumerate(covariates):
            terms[step, :, index] = (np.cos(values @ frequency + phase) - np.cos(phase)) @ weight
    return terms


def matern(rng: np.random.Generator, steps: int, subjects: int, length: float = 25.0) -> Path:
    """Matérn 5/2 processes of variance 1, drawn as a third-order Markov chain so that more steps only extend them."""
    drift = np.array([[0, 1, 0], [0, 0, 1], [-1, -3, -3]])
    stationary = solve_continuous_lyapunov(drift, -np.diag([0, 0, 16 / 3]))
    move = expm(drift * np.sqrt(5) / length)
    innovation_scale = np.linalg.cholesky(stationary - move @ stationary @ move.T)
    path, state = np.empty((steps, subjects, 2)), rng.normal(size=(subjects, 2, 3)) @ np.linalg.cholesky(stationary).T
    for step in range(steps):
        path[step], state = state[..., 0], state @ move.T + rng.normal(size=state.shape) @ innovation_scale.T
    return path


@dataclass(frozen=True, eq=False)
class SyntheticOutcomes:
    """The outcomes' course under any doses, and so the oracle."""

    terms: Float[np.ndarray, "steps subjects 5"]  # The last step's hold from then on.
    step: float
    seed: int

    def untreated(self, steps: int) -> tuple[Path, Path]:
        """Everyone's true outcomes, and the errors of measuring them. A step's are the same however many follow."""
        time, subjects = np.arange(steps), self.terms.shape[1]
        patient, instrument = np.random.default_rng([self.seed, 2]), np.random.default_rng([self.seed, 4])
        trend = TRENDS(np.minimum(time, TREND_SPAN))[:, patient.choice(3, (subjects, 2), p=TREND_SHARES)]
        path = TREND_WEIGHT * trend + PROCESS_WEIGHT * matern(patient, steps, subjects)
        path += COVARIATE_WEIGHT * self.terms[..., :2].take(time, axis=0, mode="clip")
        return path, NOISE * instrument.normal(size=path.shape)

    def log_odds(self, subjects: Int[np.ndarray, " rows"], path: Path, now: int) -> ByTreatment:
        """The log odds of each treatment, from the recent outcomes that it acts on and from the covariates."""
        recent = [path[max(now - back, 0) : now + 1].mean(axis=0) for back in LOOK_BACK]
        level = (np.stack(recent, axis=1) * ACTS_ON).sum(axis=2) / ACTS_ON.sum(axis=1)
        return BIAS + OUTCOME_SLOPE * level + COVARIATE_SLOPE * self.terms[min(now, len(self.terms) - 1), subjects, 2:]

    def give(self, subjects: Int[np.ndarray, " rows"], path: Path, now: int, doses: ByTreatment) -> None:
        """Add these doses' effects to the later steps of `path`. Of doses given together, the strongest counts."""
        strength, later = doses * expit(self.log_odds(subjects, path, now)), path[now + 1 : now + 1 + len(RESPONSE)]
        later += (strength[..., None] * RESPONSE[: len(later), None]).min(axis=2)

    def __call__(self, decision: Decision, plans: Sequence[Treatments], after: After) -> Iterator[Answer]:
        subjects, asked = decision.cohort.subjects, (decision.at[:, None] + after) / self.step
        require_room(asked.max(initial=0), self.terms.shape[1], "Ask about an earlier time.")
        asked, rows = step_of(asked), np.arange(len(subjects))[:, None]
        steps = asked.max(initial=0) + 1
        untreated, errors = (part[:, subjects] for part in self.untreated(steps))
        for plan in plans:
            doses, path = doses_by_step(decision, plan, steps, self.step), untreated.copy()
            for now in range(steps - 1):
                self.give(subjects, path, now, doses[now])
            yield np.stack([path[asked, rows], (path + errors)[asked, rows]])
