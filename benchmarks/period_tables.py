"""Simulated person-period tables with treatment-confounder feedback, and their true risks.

Row `t0` holds the covariates L1, L2 and L3, then the treatment A, then censoring C, then the event Y by `t0 + 1`, which
is missing where C is 1. A person's rows end at an event, at censoring or with the last period. L1 is a severity that
treatment lowers, L2 a measure that treatment raises, and L3 a binary complication; `age` is standardised.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
from scipy.special import expit

PERIODS, THRESHOLD = 6, 0.5
STATIC = ["age", "sex"]

# A person's latest values by name. `before` is the last period's treatment, and `t0` the period.
Formula = Callable[[SimpleNamespace], np.ndarray]

PLANS: dict[str, Formula] = {
    "always": lambda x: np.ones_like(x.L1),
    "never": lambda x: np.zeros_like(x.L1),
    "rule": lambda x: 1.0 * (x.L1 > THRESHOLD),  # Decided afresh in every period.
}


@dataclass(frozen=True)
class Scenario:
    """Means of the next L1 and L2, and log odds of the rest. Each covariate sees the new values of those above it."""

    L1: Formula
    L2: Formula
    L3: Formula
    A: Formula
    C: Formula
    Y: Formula


def habit(x: SimpleNamespace) -> np.ndarray:
    """Treatment tends to stay as it was, once there is a last period."""
    return 2.2 * (2 * x.before - 1) * (x.t0 > 0)


SCENARIOS = {
    # Guidelines and organs that respond at cut-offs, and a measure that is harmful at both ends.
    "thresholds": Scenario(
        L1=lambda x: 0.1 + 0.8 * x.L1 + 0.1 * x.age + 0.3 * (abs(x.L2) > 1) - x.A * (0.2 + 0.2 * (x.L1 > 1)),
        L2=lambda x: 0.75 * x.L2 + 0.25 * x.A - 0.3 * (x.L1 > 1),
        L3=lambda x: -2.2 + 2.5 * x.L3 + 1.0 * (x.L1 > 1) - 0.5 * x.A,
        A=lambda x: habit(x) - 1.2 + 1.7 * (x.L1 > 0.5) + 1.2 * (abs(x.L2) > 1) + 0.5 * x.L3 * x.sex,
        C=lambda x: -3.7 + 0.7 * (x.L1 > 1) + 0.4 * (abs(x.L2) > 1) - 0.3 * x.A,
        Y=lambda x: (
            -4.0
            + 1.1 * (x.L1 > 0.5)
            + 0.6 * np.maximum(x.L1 - 1.5, 0)
            + 1.3 * (abs(x.L2) > 1)
            + 0.7 * x.L3 * (x.age > 0)
            + 0.2 * x.age
            - x.A * (0.2 + 0.5 * (x.L1 > 0.5))
        ),
    ),
    # Smooth U-shapes, saturation, and covariates that matter together.
    "interactions": Scenario(
        L1=lambda x: 0.1 + 0.75 * x.L1 + 0.25 * np.tanh(x.L2 * x.age) + 0.2 * x.L3 - 0.3 * x.A * (1 + np.tanh(x.L1)),
        L2=lambda x: 0.75 * x.L2 + 0.25 * np.sin(1.5 * x.L1) + 0.3 * x.A * x.sex,
        L3=lambda x: -2.2 + 2.5 * x.L3 + 0.5 * x.L1 * x.L2 - 0.5 * x.A,
        A=lambda x: habit(x) - 0.7 + 1.1 * np.tanh(2 * x.L1 - 1) + np.tanh(x.L1 * x.L2) + 1.4 * np.tanh(x.L2**2 / 2),
        C=lambda x: -3.7 + 0.6 * np.tanh(x.L1 * x.L2) + 0.2 * x.age**2 - 0.3 * x.A,
        Y=lambda x: (
            -3.6
            + 0.5 * x.L1
            + 0.5 * x.L1 * x.L2
            + 1.8 * np.tanh(x.L2**2 / 3)
            + 0.3 * x.age
            + 0.6 * x.L3 * x.sex
            - x.A * (0.5 + 0.3 * np.tanh(x.L1) - 0.3 * np.tanh(x.age))
        ),
    ),
    # A control: main-effects models of the covariates and the event are right.
    "linear": Scenario(
        L1=lambda x: 0.15 + 0.8 * x.L1 + 0.1 * x.age + 0.1 * x.L2 - 0.35 * x.A,
        L2=lambda x: 0.75 * x.L2 + 0.25 * x.A - 0.1 * x.L1,
        L3=lambda x: -2.0 + 2.5 * x.L3 + 0.4 * x.L1 - 0.5 * x.A,
        A=lambda x: habit(x) - 0.4 + 0.9 * x.L1 + 0.3 * x.L2 + 0.4 * x.L3,
        C=lambda x: -3.4 + 0.3 * x.L1 + 0.2 * x.age - 0.3 * x.A,
        Y=lambda x: -3.0 + 0.6 * x.L1 + 0.3 * x.L2 + 0.5 * x.L3 + 0.3 * x.age + 0.2 * x.sex - 0.5 * x.A,
    ),
}


def draw(log_odds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return 1.0 * (rng.random(len(log_odds)) < expit(log_odds))


def enter(size: int, rng: np.random.Generator) -> SimpleNamespace:
    age, noise, L2 = rng.normal(size=(3, size))
    L1, sex = 0.2 + 0.3 * age + 0.9 * noise, draw(np.zeros(size), rng)
    return SimpleNamespace(t0=0, age=age, sex=sex, L1=L1, L2=L2, L3=draw(0.4 * L1 - 1.4, rng), before=np.zeros(size))


def advance(x: SimpleNamespace, scenario: Scenario, rng: np.random.Generator) -> None:
    x.L1 = rng.normal(scenario.L1(x), 0.5)
    x.L2 = rng.normal(scenario.L2(x), 0.6)
    x.L3 = draw(scenario.L3(x), rng)
    x.before, x.t0 = x.A, x.t0 + 1


def simulate(scenario: str, size: int = 2000, seed: int = 0) -> pd.DataFrame:
    """The observed table of `size` persons."""
    law, rng = SCENARIOS[scenario], np.random.default_rng(seed)
    x, followed, rows = enter(size, rng), np.ones(size, bool), []
    for _ in range(PERIODS):
        x.A = draw(law.A(x), rng)
        x.C = draw(law.C(x), rng)
        x.Y = np.where(x.C == 1, np.nan, draw(law.Y(x), rng))
        rows.append(pd.DataFrame({"id": np.arange(size), **vars(x)})[followed])
        followed = followed & (x.Y == 0)
        advance(x, law, rng)
    table = pd.concat(rows).drop(columns="before").sort_values(["id", "t0"], ignore_index=True)
    return table.astype(dict.fromkeys(["sex", "L3", "A", "C"], int))


@cache
def true_risks(scenario: str, plan: str, size: int = 1_000_000, seed: int = 0) -> tuple[float, ...]:
    """The risk by the end of each period had all followed the plan, uncensored. Its standard error is under 0.0003.

    It averages each course's chance of the event, which is less noisy than drawing events.
    """
    law, rng = SCENARIOS[scenario], np.random.default_rng(seed)
    x, survival, risks = enter(size, rng), np.ones(size), []
    for _ in range(PERIODS):
        x.A = PLANS[plan](x)
        survival *= expit(-law.Y(x))
        risks.append(float(1 - survival.mean()))
        advance(x, law, rng)
    return tuple(risks)
