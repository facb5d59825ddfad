"""A drug's average effect on outcomes that are not Gaussian, with the likelihood that GCDE finds and with a Gaussian.

Each of 1,000 subjects has 24 daily visits. A hidden severity drifts about the subject's own level, and a marker shows
it with noise. Doses are random, or else follow the marker and the last outcome. The drug is a rate that acts while it
runs, or a bolus that fades.
"""

from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit
from seeds import TEST, Figures, over_seeds

import cdeite
from cdeite import Plan

DAYS, AT, AFTER = 24, 12, [1, 2, 3]
FADING = {"rate": 0.0, "bolus": 0.6}  # The share of the drug's action that is left a day later.
# Each draws readings from a risk, which the severity raises and the drug lowers.
OUTCOMES = {
    "88% zeros": lambda risk, random: (
        (random.random(risk.shape) < expit(risk - 1.75)) * random.lognormal(3 + 0.3 * risk, 0.7)
    ),
    "count": lambda risk, random: random.poisson(np.exp(0.7 + risk) * random.gamma(3, 1 / 3, risk.shape)),
    "score": lambda risk, random: np.digitize(2 * risk + random.normal(size=risk.shape), [-2, -0.5, 0.3, 1.5]),
}


def simulate(
    outcome: str, drug: str, confounded: bool, size: int, seed: int
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """The visits, and each day's severity and action of the drug."""
    random, rows, severities, actions = np.random.default_rng(seed), [], [], []
    level, drift, action = random.normal(0, 0.4, size), random.normal(0, 0.4, size), np.zeros(size)
    for day in range(DAYS):
        drift = 0.8 * drift + random.normal(0, 0.24, size)
        value, marker = OUTCOMES[outcome](level + drift - action, random), random.normal(level + drift, 0.3)
        urge = 2 * marker + (value > np.median(value)) - 0.3 if confounded else 0
        dose = 1.0 * (random.random(size) < expit(urge - (drug == "bolus")))
        rows.append(pd.DataFrame({"subject": range(size), "time": day, "y": value, "marker": marker, "drug": dose}))
        severities.append(level + drift)
        actions.append(action)
        action = FADING[drug] * action + 0.8 * dose
    return pd.concat(rows), np.array(severities), np.array(actions)


def true_effect(outcome: str, drug: str, severity: np.ndarray, action: np.ndarray) -> float:
    """Of a rate of 1 from the decision on, or of one bolus at it, against none, over the subjects and times."""
    after, means = np.array(AFTER)[:, None], []
    left = severity[AT + after[:, 0]] - action[AT] * FADING[drug] ** after
    for dose in (1, 0):
        risk = left - 0.8 * dose * (FADING[drug] ** (after - 1) if drug == "bolus" else 1)
        means.append(OUTCOMES[outcome](np.tile(risk, (2000, 1)), np.random.default_rng(0)).mean())
    return means[0] - means[1]


def share_found(outcome: str, drug: str, confounded: bool, kind: str, seed: int, networks: int) -> float:
    (train, *_), (test, *hidden) = (
        simulate(outcome, drug, confounded, size, own) for size, own in ((1000, seed), (300, TEST + seed))
    )
    train, test = (
        cdeite.read_visits(table, outcomes={"y": kind}, treatments={"drug": drug}, time_unit="day")
        for table in (train, test)
    )
    model = cdeite.GCDE(horizon=max(AFTER), seed=seed, networks=networks).fit(train)
    effect = model.effect(test, getattr(Plan(), drug)("drug", 1), versus=Plan.stop(), at=AT, after=AFTER)
    return effect["mean"].mean().item() / true_effect(outcome, drug, *hidden)


def study(seed: int, networks: int) -> Figures:
    for outcome, drug, confounded in product(OUTCOMES, FADING, (False, True)):
        setting = f"{outcome}, {'confounded' if confounded else 'randomised'} {drug}"
        for kind in ("auto", "continuous") if (drug, confounded) == ("rate", False) else ("auto",):
            yield setting, f"{kind}: estimate / truth", share_found(outcome, drug, confounded, kind, seed, networks)


if __name__ == "__main__":
    over_seeds(study, __doc__)
