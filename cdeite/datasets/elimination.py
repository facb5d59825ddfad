"""First-order elimination whose rate a treatment changes: the drug model of INSITE (Kacprzyk et al., 2024)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit
from scipy.stats import truncnorm

from cdeite.datasets.policy import Values
from cdeite.datasets.recorder import Recorder
from cdeite.datasets.simulation import After, Answer, Simulation, common_noise, generator
from irregular_data.decision import Decision, Treatments
from irregular_data.errors import require_known
from irregular_data.plan import Plan
from irregular_data.variables import Variable

Level = Literal["A", "B", "C", "D"]

VARIABLES = (Variable("concentration", "outcome", "auto"), Variable("drug", "treatment", "rate"))
VISITS = np.arange(60) / 6


def one_compartment(subjects: int, *, seed: int = 0, confounding: float = 2.0, level: Level = "A") -> Simulation:
    """First-order elimination, dx/dt = -C x, where C is one rate off `drug` and another on it.

    The drug is started at time 0 or never. C is linear in its level, which the records only show at 0 and 1.

    Args:
        subjects: How many to simulate.
        seed: The same seed gives the same cohort.
        confounding: How strongly a high first x brings the drug. 0 randomises it.
        level: At "A" the rates are the static features `c0` and `c1`. "B" adds measurement noise, "C" also a constant
            to each rate, and "D" also a hidden shift of each subject's rates.

    Returns:
        A simulation whose oracle conditions on the true x and rates.

    Example:
        >>> list(cdeite.datasets.one_compartment(20, level="B").cohort.static)
        ['c0', 'c1']
    """
    rng = generator(subjects, seed, confounding=confounding)
    require_known("level", level, get_args(Level))
    first, features = rng.uniform(1, 50, subjects), rng.normal(0.5, 0.05, (2, subjects))
    everyone, recorder = np.arange(subjects), Recorder(VARIABLES, "hour")
    dose = recorder.decide(rng, everyone, 0.0, 1, expit(confounding * (first - 25) / 50))
    at = rng.choice(VISITS[1:-6], subjects)
    rates = features + np.array([[0.05], [0.15]]) * (level >= "C")
    if level == "D":
        rates = truncnorm.rvs(-rates / 0.25, np.inf, rates, 0.25, size=rates.shape, random_state=rng)
    system = Elimination(first, rates, 0.01 * (level >= "B"), seed)

    values = system.solve(everyone, VISITS, dose[:, None] * VISITS)
    for start, stop, value in zip(np.r_[0, VISITS], VISITS, values.T, strict=False):
        recorder.measure(everyone, start, stop, 0, value + system.noise * rng.normal(size=subjects), 1 / VISITS[1])
    plans = {"none": Plan.stop(), "treat": Plan().rate("drug", 1)}
    static = {"c0": features[0], "c1": features[1]}
    return recorder.finish(static, np.full(subjects, VISITS[-1]), at, 1.0, plans, system)


@dataclass(frozen=True, eq=False)
class Elimination:
    """The closed-form solution, and so the oracle."""

    first: Values  # The concentration at time 0.
    rates: Float[np.ndarray, "2 subjects"]  # Off the drug, and on it.
    noise: float
    seed: int

    def solve(
        self, subjects: Int[np.ndarray, " rows"], time: np.ndarray, exposure: Float[np.ndarray, "rows times"]
    ) -> Float[np.ndarray, "rows times"]:
        """`exposure` is the integral of the drug's level up to `time`."""
        off, on = self.rates[:, subjects, None]
        return self.first[subjects, None] * np.exp(-off * time - (on - off) * exposure)

    def __call__(self, decision: Decision, plans: Sequence[Treatments], after: After) -> Iterator[Answer]:
        noise = self.noise * common_noise(self.seed, decision, after, 1)
        before = np.nan_to_num(decision.latest[:, 1]) * decision.at  # No record changes its level after time 0.
        for plan in plans:
            row = np.repeat(np.arange(len(decision)), np.diff(plan.offsets))
            change = plan.value - np.where(np.diff(row, prepend=-1) == 0, np.roll(plan.value, 1), 0)
            exposure = before[:, None].repeat(len(after), axis=1)
            np.add.at(exposure, row, change[:, None] * np.maximum(after - plan.time[:, None], 0))
            mean = self.solve(decision.cohort.subjects, decision.at[:, None] + after, exposure)[..., None]
            yield np.stack([mean, mean + noise])
