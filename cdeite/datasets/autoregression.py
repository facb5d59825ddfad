"""Autoregressive covariates and a hidden confounder: the simulator that LipCDE (Cao et al., 2023) is tested on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from cdeite.datasets.recorder import Recorder
from cdeite.datasets.simulation import After, Answer, Simulation, generator, require_whole
from cdeite.datasets.steps import doses_by_step, step_of
from irregular_data.decision import Decision, Treatments
from irregular_data.errors import DataError
from irregular_data.plan import Plan
from irregular_data.variables import Variable

LAGS = 5
SEEN = 3  # Covariates, and as many treatments.
VARIABLES = (
    Variable("y", "outcome", "auto"),
    *(Variable(f"x{index + 1}", "covariate", "auto") for index in range(SEEN)),
    *(Variable(f"a{index + 1}", "treatment", "bolus") for index in range(SEEN)),
)


def hidden_confounder(
    subjects: int,
    *,
    seed: int = 0,
    world: int = 0,
    confounding: float = 0.4,
    missing: float = 0.0,
    hidden: int = 1,
    slope: float = 30.0,
    noise: float = 0.0,
) -> Simulation:
    """20 to 29 daily visits, in which hidden factors drive three treatments and the outcome.

    A time within a day reads that day's outcome, and a dose within a day first shows on the next.

    Args:
        subjects: How many to simulate.
        seed: The same seed gives the same cohort.
        world: Draws the coefficients. Cohorts with one `world` and different seeds can train and test each other.
        confounding: The hidden factors' share in the outcome and in each decision, from 0 to 1.
        missing: The probability that a visit after the first goes unrecorded. Its doses are always recorded.
        hidden: The number of hidden factors. The first drives treatment, and their mean the outcome.
        slope: The logistic slope of each decision. 0 randomises treatment.
        noise: The standard deviation of the outcome's measurement error.

    Returns:
        A simulation whose oracle conditions on the true covariates and hidden factors. `mean` is the course with no
        noise after the decision, and `draw` has the subject's own noise.

    Example:
        >>> cdeite.datasets.hidden_confounder(20, missing=0.3).cohort.names("treatment")
        ['a1', 'a2', 'a3']
    """
    rng = generator(subjects, seed, confounding=confounding, missing=missing, slope=slope, noise=noise)
    require_whole(0, world=world)
    require_whole(1, hidden=hidden)
    if confounding > 1 or missing >= 1:
        raise DataError(f"Got confounding={confounding} and missing={missing}. Give at most 1, and less than 1.")
    system = Autoregression.draw(world, rng.normal(0, 2, (subjects, SEEN + hidden)), confounding, noise, seed)
    end = rng.integers(19, 29, subjects)
    days, recorder = end.max() + 1, Recorder(VARIABLES, "day")
    (innovations, errors), doses = system.noise(days), np.zeros((days, subjects, SEEN))
    states = [system.start]
    for day in range(days):
        states.append(system.step(states, doses[:day], innovations[day]))
        rows = np.flatnonzero(day <= end)
        values = np.c_[system.outcome(states[-1]) + errors[day], states[-1][:, :SEEN]][rows]
        values[(rng.random(len(rows)) < missing) & (day > 0)] = np.nan
        for variable, value in enumerate(values.T):
            recorder.measure(rows, max(day - 1.0, 0.0), float(day), variable, value, 1 - missing)

        rows = np.flatnonzero(day < end)
        recent = np.sum(states[-LAGS:], axis=0)[rows]
        log_odds = slope * (confounding * recent[:, [SEEN]] + (1 - confounding) * recent[:, :SEEN])
        for index, probability in enumerate(expit(log_odds).T):
            doses[day, rows, index] = recorder.decide(rng, rows, float(day), 1 + SEEN + index, probability)
    always = Plan().bolus("a1", 1, every=1).bolus("a2", 1, every=1).bolus("a3", 1, every=1)
    return recorder.finish({}, end, end // 2, 5.0, {"none": Plan(), "all": always}, system)


@dataclass(frozen=True, eq=False)
class Autoregression:
    """The daily step of the covariates and then the hidden factors, and the oracle that repeats it."""

    memory: Float[np.ndarray, "lags parts"]
    response: Float[np.ndarray, "lags treatments parts"]
    start: Float[np.ndarray, "subjects parts"]  # On the day before the record starts.
    share: float  # Of the hidden factors in the outcome.
    error: float  # The standard deviation of the outcome's measurement.
    seed: int

    @classmethod
    def draw(cls, world: int, start: np.ndarray, share: float, error: float, seed: int) -> "Autoregression":
        rng, parts = np.random.default_rng([world, 3]), start.shape[1]
        own, shared = rng.normal(0, 0.5, (2, LAGS, SEEN, 1))
        response = np.concatenate([own * np.eye(SEEN), shared.repeat(parts - SEEN, axis=2)], axis=2)
        memory = rng.normal(1 - np.arange(1, LAGS + 1) / LAGS, 0.2, (parts, LAGS)).T
        return cls(memory, response, start, share, error, seed)

    def noise(self, days: int) -> tuple[Float[np.ndarray, "days subjects parts"], Float[np.ndarray, "days subjects"]]:
        """Of the state and of the outcome's measurement. A day's is the same however many days are asked for."""
        normal = np.random.default_rng([self.seed, 2]).normal(size=(days, len(self.start), self.start.shape[1] + 1))
        return 0.01 * normal[..., 1:], self.error * normal[..., 0]

    def step(
        self,
        states: list[Float[np.ndarray, "*rows parts"]],
        doses: Float[np.ndarray, "days rows treatments"],
        innovation: Float[np.ndarray, "*rows parts"],
    ) -> Float[np.ndarray, "*rows parts"]:
        """Today's state, from the states and doses up to yesterday's."""
        carried = sum(state * weight for state, weight in zip(reversed(states), self.memory, strict=False))
        caused = sum(dose @ weight for dose, weight in zip(doses[::-1], self.response, strict=False))
        return np.clip((carried + caused) / LAGS + innovation, -1, 1)

    def outcome(self, state: Float[np.ndarray, "*rows parts"]) -> Float[np.ndarray, "*rows"]:
        return self.share * state[..., SEEN:].mean(axis=-1) + (1 - self.share) * state[..., :SEEN].mean(axis=-1)

    def __call__(self, decision: Decision, plans: Sequence[Treatments], after: After) -> Iterator[Answer]:
        subjects, asked = decision.cohort.subjects, step_of(decision.at[:, None] + after)
        days = asked.max(initial=0) + 1
        innovations, errors = (part[:, subjects] for part in self.noise(days))
        past_innovations = innovations * (np.arange(days)[:, None] <= step_of(decision.at))[..., None]
        for plan in plans:
            doses, states = doses_by_step(decision, plan, days), [self.start[subjects]]
            for day in range(days):
                states.append(self.step(states, doses[:day], np.stack([past_innovations[day], innovations[day]])))
            outcomes = self.outcome(np.stack(states[1:], axis=2))
            outcomes[1] += errors.T
            yield np.take_along_axis(outcomes, asked[None], axis=-1)[..., None]
