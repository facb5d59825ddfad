"""Inflammatory arthritis in a clinic, where treatment is ordered at visits."""

from functools import partial
from math import inf

import numpy as np
import pandas as pd
from scipy.special import expit

from cdeite.datasets.care import CarePolicy, Latest, run
from cdeite.datasets.physiology import Physiology, Unpacked
from cdeite.datasets.policy import CategoricalDose, DosingPolicy, LogNormalDose, Values
from cdeite.datasets.simulation import Simulation, generator
from irregular_data.plan import Plan
from irregular_data.variables import Variable

VARIABLES = (
    Variable("crp", "outcome", "positive", unit="mg/L"),
    Variable("haemoglobin", "outcome", "auto", unit="g/dL"),
    Variable("albumin", "covariate", "auto", unit="g/L"),
    Variable("therapy", "treatment", "choice", ("biologic", "methotrexate", "none")),
    Variable("steroid", "treatment", "bolus", unit="mg"),
)
PLANS = {name: Plan().choice("therapy", name) for name in ("none", "methotrexate", "biologic")} | {
    "continue": Plan(),
    "steroid": Plan().bolus("steroid", 80),
}


def outpatients(
    subjects: int, *, seed: int = 0, confounding: float = 1.0, effect: float = 1.0, informativeness: float = 1.0
) -> Simulation:
    """Arthritis over about two years of visits, in days, under a choice of therapy and steroid injections.

    Args:
        subjects: How many to simulate.
        seed: The same seed gives the same cohort.
        confounding: How strongly a high CRP brings stronger therapy and injections. 0 randomises them.
        effect: Scales all that the drugs do.
        informativeness: How strongly a high CRP brings the next visit forward.

    Returns:
        A simulation whose `mean` is exact given the recorded history. Its decision times are visits.

    Example:
        >>> cdeite.datasets.outpatients(20).cohort.names("treatment")
        ['therapy', 'steroid']
    """
    rng = generator(subjects, seed, confounding=confounding, effect=effect, informativeness=informativeness)
    age, male = rng.normal(56, 12, subjects).clip(18, 90).round(), rng.random(subjects) < 0.3
    end, due = rng.uniform(600, 850, subjects), rng.uniform(120, 360, subjects)
    physiology = Physiology(
        VARIABLES,
        "day",
        memory=(200, 25, inf, 400, inf, inf, inf),
        noise=(0.2, 0.3, 1.2),
        in_logs=(True, False, False),
        lags={"therapy": (10, 25), "steroid": (20, 8)},
        signals=partial(_signals, effect),
    )
    care = CarePolicy((0, 0, 0), partial(_sampling, informativeness), _treat, confounding, at_visits=True)
    recorder, oracle = run(physiology, care, np.c_[(age - 56) / 12, male], end, rng, seed)
    # The first visit after a date drawn in advance, which is known as soon as it happens.
    events, at = recorder.events.by_subject("time"), end.copy()
    later = events["time"] >= due[events["subject"]]
    np.minimum.at(at, events["subject"][later], events["time"][later])
    static = {"age": age, "sex": pd.Categorical.from_codes(male.astype(int), ["female", "male"])}
    return recorder.finish(static, end, at, 90.0, PLANS, oracle)


def _signals(effect: float, factors: Unpacked, exposure: Unpacked, traits: Unpacked) -> list[Values]:
    activity, flare, usual_crp, marrow, nutrition, biologic_response, methotrexate_response = factors
    biologic, methotrexate, _, steroid = exposure
    age, male = traits
    relief = effect * (
        biologic * (0.9 + 0.3 * biologic_response)
        + methotrexate * (0.45 + 0.2 * methotrexate_response - 0.05 * age)
        + steroid / (steroid + 60) * (1.1 + 0.25 * flare)
    )
    inflammation = 0.6 * activity + 0.35 * flare - relief
    return [
        2.9 + 0.35 * usual_crp + 0.1 * age + inflammation,
        12.4 + 1.3 * male + 0.7 * marrow - 0.3 * activity - 0.5 * inflammation - 0.6 * effect * methotrexate,
        39 + 1.5 * nutrition - 0.8 * age - 2.5 * activity + relief,
    ]


def _sampling(informativeness: float, latest: Latest) -> list[Values]:
    return [1 / 90 + expit(informativeness * 1.5 * np.log(latest["crp"] / 12)) / 22]


def _treat(latest: Latest, confounding: float) -> list[DosingPolicy]:
    severity = np.tanh(confounding * np.log(latest["crp"] / 11))
    anaemia = np.tanh(confounding * (12.5 - latest["haemoglobin"]) / 2)
    odds = np.exp(np.c_[1.5 * severity, -anaemia, -1.5 * severity])
    others = odds * (latest["therapy"][:, None] != np.arange(3))
    # The less the present therapy suits the patient, the likelier a switch. The first visit always sets one.
    switch = np.where(np.isnan(latest["therapy"]), 1, 0.4 * others.sum(axis=1) / odds.sum(axis=1))
    injection = LogNormalDose(80 * np.exp(0.25 * severity), 0.3)
    return [DosingPolicy(switch, CategoricalDose(others)), DosingPolicy(expit(2 * severity - 1.8), injection)]
