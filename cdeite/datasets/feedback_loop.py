"""A small case of treatment-confounder feedback, with good overlap."""

from functools import partial

import numpy as np
from scipy.special import expit

from cdeite.datasets.care import Care, Chart, run
from cdeite.datasets.physiology import Physiology, Unpacked
from cdeite.datasets.policy import Amount, Policy, Values
from cdeite.datasets.simulation import Simulation, generator
from irregular_data.plan import Plan
from irregular_data.variables import Variable

VARIABLES = (
    Variable("symptom", "outcome", "auto"),
    Variable("marker", "covariate", "auto"),
    Variable("dose", "treatment", "bolus"),
)
PLANS = {
    "none": Plan(),
    "once": Plan().bolus("dose", 1, at=1),
    "twice": Plan().bolus("dose", 1, at=1, every=1.5, count=2),
    "thrice": Plan().bolus("dose", 1, at=0.5, every=1.25, count=3),
}


def feedback(subjects: int, *, seed: int = 0, confounding: float = 1.0, effect: float = 1.0) -> Simulation:
    """Sixteen days, measured at random. The oracle's `mean` is exact given the recorded history.

    Illness raises the symptom and the marker, a high marker brings doses (`confounding`), and a dose
    lowers both (`effect`). The dosing intensity stays between 0.15 and 0.85 a day.
    """
    rng = generator(subjects, seed, confounding=confounding, effect=effect)
    body = Physiology(
        VARIABLES,
        "day",
        memory=(4, 2),
        noise=(0.2, 0.2),
        in_logs=(False, False),
        lags={"dose": (4, 0.3)},
        signals=partial(_signals, effect),
    )
    end, at = np.full(subjects, 16.0), rng.uniform(3, 12, subjects)
    recorder, oracle = run(body, Care((0, 0), _watch, _treat, confounding), np.zeros((subjects, 0)), end, rng, seed)
    return recorder.finish({}, end, at, 4.0, dict(PLANS), oracle)


def _signals(effect: float, factors: Unpacked, exposure: Unpacked, traits: Unpacked) -> list[Values]:
    (illness, mood), (drug,) = factors, exposure
    return [illness + 0.2 * mood - 0.4 * effect * drug, illness - 0.2 * effect * drug]


def _watch(chart: Chart) -> list[Values]:
    return [np.full(len(chart["marker"]), 2.0)]


def _treat(chart: Chart, confounding: float) -> list[Policy]:
    return [Policy(0.15 + 0.7 * expit(2.5 * confounding * (chart["marker"] + 0.3)), Amount(1.0, 0.2))]
