"""Blood pressure in shock, under a titrated vasopressor and fluid boluses."""

from dataclasses import replace
from functools import partial
from math import inf

import numpy as np
import pandas as pd
from scipy.special import expit

from cdeite.datasets.care import CarePolicy, Latest, run
from cdeite.datasets.monte_carlo import MonteCarloOracle
from cdeite.datasets.physiology import Physiology, Unpacked
from cdeite.datasets.policy import DosingPolicy, LogNormalDose, Values
from cdeite.datasets.simulation import Simulation, generator
from irregular_data.plan import Plan
from irregular_data.variables import Variable

VARIABLES = (
    Variable("map", "outcome", "auto", unit="mmHg"),
    Variable("heart_rate", "covariate", "auto", unit="beats/min"),
    Variable("lactate", "covariate", "auto", unit="mmol/L"),
    Variable("norepinephrine", "treatment", "rate", unit="mcg/kg/min"),
    Variable("fluid", "treatment", "bolus", unit="mL"),
)
DIAGNOSES = ("cardiac", "sepsis", "surgery")
PLANS = {
    "none": Plan.stop(),
    "continue": Plan(),
    "low": Plan().rate("norepinephrine", 0.08),
    "high": Plan().rate("norepinephrine", 0.25),
    "fluid": Plan.stop().bolus("fluid", 500),
}


def icu(
    subjects: int,
    *,
    seed: int = 0,
    confounding: float = 1.0,
    effect: float = 1.0,
    informativeness: float = 1.0,
    events: bool = False,
    binary: bool = False,
) -> Simulation:
    """Blood pressure in shock, under a norepinephrine rate and fluid boluses. Stays last about a day, in hours.

    Args:
        subjects: How many to simulate.
        seed: The same seed gives the same cohort.
        confounding: How strongly low pressure and high lactate bring treatment. 0 randomises it.
        effect: Scales all that the drugs do.
        informativeness: How strongly they bring measurements. 0 makes their times independent of the state.
        events: Whether a stay may end in death or discharge.
        binary: Whether low urine output, `oliguria`, is a second outcome beside `map`.

    Returns:
        A simulation whose `mean` is exact given the recorded history. It also answers rules and usual care.

    Example:
        >>> cdeite.datasets.icu(20, binary=True).cohort.names("outcome")
        ['map', 'oliguria']
    """
    rng = generator(subjects, seed, confounding=confounding, effect=effect, informativeness=informativeness)
    age, diagnosis = rng.normal(65, 13, subjects).clip(18, 95).round(), rng.choice(3, subjects, p=[0.25, 0.45, 0.3])
    end, at = rng.uniform(20, 28, subjects), rng.uniform(4, 14, subjects)
    physiology = Physiology(
        VARIABLES,
        "hour",
        memory=(16, 6, 1, inf, inf, inf, 8),
        noise=(3, 4, 0.12),
        in_logs=(False, False, True),
        lags={"norepinephrine": (0.05, 0.2), "fluid": (2, 0.25)},
        signals=partial(_signals, effect),
    )
    care = CarePolicy((0, 0, 1), partial(_sampling, informativeness), _treat, confounding)
    if events:
        care = replace(care, hazards=_hazards)
    if binary:
        physiology, care = _with_oliguria(physiology), replace(care, panels=(0, *care.panels))
    recorder, oracle = run(physiology, care, np.c_[(age - 65) / 13, diagnosis == 0, diagnosis == 1], end, rng, seed)
    static = {"age": age, "diagnosis": pd.Categorical.from_codes(diagnosis, DIAGNOSES)}
    simulation = recorder.finish(static, end, at, 6.0, PLANS, oracle)
    return replace(simulation, adaptive=MonteCarloOracle(oracle, care, ["death", "discharge"] if events else []))


def _with_oliguria(physiology: Physiology) -> Physiology:
    """Add low urine output as a binary outcome, with a probit link to low pressure and hypovolaemia."""

    def signals(factors: Unpacked, exposure: Unpacked, traits: Unpacked) -> list[Values]:
        pressure, *others = physiology.signals(factors, exposure, traits)
        return [pressure, (70 - pressure) / 8 + 0.5 * factors[1], *others]

    first, *rest = physiology.variables
    variables = (first, Variable("oliguria", "outcome", "binary"), *rest)
    return replace(
        physiology, variables=variables, noise=(3, 1, 4, 0.12), in_logs=(False, False, False, True), signals=signals
    )


def _hazards(latest: Latest) -> dict[str, Values]:
    """Low pressure and high lactate kill, as do high rates. Those who are well and off the pressor go home."""
    severity, rate = _severity(latest), np.nan_to_num(latest["norepinephrine"])
    death = 0.002 + 0.2 * expit(1.2 * severity - 1.5) + 0.1 * rate**2
    return {"death": death, "discharge": 0.04 * expit(-severity - 1) * np.exp(-5 * rate)}


def _signals(effect: float, factors: Unpacked, exposure: Unpacked, traits: Unpacked) -> list[Values]:
    shock, hypovolaemia, fluctuation, usual_pressure, usual_pulse, sensitivity, clearance = factors
    norepinephrine, fluid = exposure
    age, cardiac, septic = traits
    tone = effect * norepinephrine / (norepinephrine + 0.15)
    filling = effect * fluid / (fluid + 800)
    untreated = 77 + 4 * usual_pressure - 9 * shock - 3 * hypovolaemia + 2.5 * fluctuation - age - 4 * septic
    pressor_response = tone * (22 + 6 * sensitivity - 2 * age - 3 * septic)
    fluid_response = filling * (14 + 5 * hypovolaemia - 7 * cardiac)
    return [
        untreated + pressor_response + fluid_response,
        90 + 7 * usual_pulse + 6 * shock + 8 * hypovolaemia + 6 * septic + 8 * tone - 12 * filling,
        0.5 + 0.35 * shock + 0.2 * clearance + 0.25 * septic - 0.2 * filling,
    ]


def _severity(latest: Latest) -> Values:
    return (72 - latest["map"]) / 6 + 0.5 * np.log(latest["lactate"] / 2)


def _sampling(informativeness: float, latest: Latest) -> list[Values]:
    relative_rate = 2 * expit(informativeness * _severity(latest) / 2)
    return [0.55 + 0.7 * relative_rate, 0.06 + 0.18 * relative_rate]


def _treat(latest: Latest, confounding: float) -> list[DosingPolicy]:
    severity = confounding * _severity(latest)
    running = latest["norepinephrine"] > 0
    # A new rate stays near the running one, and moves up when pressure is low.
    anchor = np.where(running, np.sqrt(0.13 * latest["norepinephrine"]), 0.1)
    stopping = running * (0.02 + 0.7 * expit(-1.5 * severity - 1.8))
    rate = LogNormalDose(anchor * np.exp(0.5 * np.tanh(severity / 2)), 0.4, stopping)
    titration = np.where(running, 0.55, 0.02 + 1.2 * expit(1.5 * severity - 2.2))
    fluid_need = severity / 2 + confounding * (latest["heart_rate"] - 95) / 15
    bolus = LogNormalDose(450 * np.exp(0.2 * np.tanh(fluid_need)), 0.35)
    return [DosingPolicy(titration, rate), DosingPolicy(0.03 + 0.3 * expit(fluid_need - 1), bolus)]
