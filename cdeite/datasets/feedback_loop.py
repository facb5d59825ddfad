"""A small case of treatment-confounder feedback, with good overlap."""

from functools import partial

import numpy as np
from scipy.special import expit

from cdeite.datasets.care import CarePolicy, Latest, run
from cdeite.datasets.physiology import Physiology, Unpacked
from cdeite.datasets.policy import DosingPolicy, LogNormalDose, Values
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
    """Treatment-confounder feedback with good overlap: sixteen days, measured at random.

    Illness raises a symptom and a marker. The dosing intensity stays between 0.15 and 0.85 a day.

    Args:
        subjects: How many to simulate.
        seed: The same seed gives the same cohort.
        confounding: How strongly a high marker brings doses. 0 randomises them.
        effect: Scales how much a dose lowers the symptom and the marker.

    Returns:
        A simulation whose `mean` is exact given the recorded history.

    Example:
        >>> cdeite.datasets.feedback(20).cohort.names("covariate")
        ['marker']
    """
    rng = generator(subjects, seed, confounding=confounding, effect=effect)
    physiology = Physiology(
        VARIABLES,
        "day",
        memory=(4, 2),
        noise=(0.2, 0.2),
        in_logs=(False, False),
        lags={"dose": (4, 0.3)},
        signals=partial(_signals, effect),
    )
    end, at = np.full(subjects, 16.0), rng.uniform(3, 12, subjects)
    care = CarePolicy((0, 0), _sampling, _treat, confounding)
    recorder, oracle = run(physiology, care, np.zeros((subjects, 0)), end, rng, seed)
    return recorder.finish({}, end, at, 4.0, PLANS, oracle)


def _signals(effect: float, factors: Unpacked, exposure: Unpacked, traits: Unpacked) -> list[Values]:
    (illness, mood), (drug,) = factors, exposure
    return [illness + 0.2 * mood - 0.4 * effect * drug, illness - 0.2 * effect * drug]


def _sampling(latest: Latest) -> list[Values]:
    return [np.full(len(latest["marker"]), 2.0)]


def _treat(latest: Latest, confounding: float) -> list[DosingPolicy]:
    return [DosingPolicy(0.15 + 0.7 * expit(2.5 * confounding * (latest["marker"] + 0.3)), LogNormalDose(1.0, 0.2))]
