"""Blood pressure in shock, under a titrated vasopressor and fluid boluses."""

from dataclasses import replace
from functools import partial
from math import inf

import numpy as np
import pandas as pd
from scipy.special import expit

from cdeite.datasets.care import Care, Chart, run
from cdeite.datasets.courses import CourseOracle
from cdeite.datasets.physiology import Physiology, Unpacked
from cdeite.datasets.policy import Amount, Policy, Values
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
    """Stays of about a day, in hours. The oracle's `mean` is exact given the recorded history.

    Low pressure and high lactate bring more treatment (`confounding`) and more measurements (`informativeness`);
    0 turns either off. `effect` scales all that the drugs do. With `events` a stay may end in death or
    discharge, and with `binary` low urine output is a second outcome.
    """
    rng = generator(subjects, seed, confounding=confounding, effect=effect, informativeness=informativeness)
    age, diagnosis = rng.normal(65, 13, subjects).clip(18, 95).round(), rng.choice(3, subjects, p=[0.25, 0.45, 0.3])
    end, at = rng.uniform(20, 28, subjects), rng.uniform(4, 14, subjects)
    body = Physiology(
        VARIABLES,
        "hour",
        memory=(16, 6, 1, inf, inf, inf, 8),
        noise=(3, 4, 0.12),
        in_logs=(False, False, True),
        lags={"norepinephrine": (0.05, 0.2), "fluid": (2, 0.25)},
        signals=partial(_signals, effect),
    )
    care = Care((0, 0, 1), partial(_watch, informativeness), _treat, confounding)
    if events:
        care = replace(care, hazards=_hazards)
    if binary:
        body, care = _with_oliguria(body), replace(care, panels=(0, *care.panels))
    recorder, oracle = run(body, care, np.c_[(age - 65) / 13, diagnosis == 0, diagnosis == 1], end, rng, seed)
    static = {"age": age, "diagnosis": pd.Categorical.from_codes(diagnosis, DIAGNOSES)}
    simulation = recorder.finish(static, end, at, 6.0, dict(PLANS), oracle)
    return replace(simulation, courses=CourseOracle(oracle, care, ["death", "discharge"] if events else []))


def _with_oliguria(body: Physiology) -> Physiology:
    """It is 1 if a noisy sign of low pressure and dryness is above zero."""

    def signals(factors: Unpacked, exposure: Unpacked, traits: Unpacked) -> list[Values]:
        pressure, *others = body.signals(factors, exposure, traits)
        return [pressure, (70 - pressure) / 8 + 0.5 * factors[1], *others]

    first, *rest = body.variables
    variables = (first, Variable("oliguria", "outcome", "binary"), *rest)
    return replace(
        body, variables=variables, noise=(3, 1, 4, 0.12), in_logs=(False, False, False, True), signals=signals
    )


def _hazards(chart: Chart) -> dict[str, Values]:
    """Low pressure and high lactate kill, as do high rates. Those who are well and off the pressor go home."""
    worry, rate = _worry(chart), np.nan_to_num(chart["norepinephrine"])
    death = 0.002 + 0.2 * expit(1.2 * worry - 1.5) + 0.1 * rate**2
    return {"death": death, "discharge": 0.04 * expit(-worry - 1) * np.exp(-5 * rate)}


def _signals(effect: float, factors: Unpacked, exposure: Unpacked, traits: Unpacked) -> list[Values]:
    shock, dryness, flutter, usual_pressure, usual_pulse, sensitivity, clearance = factors
    norepinephrine, fluid = exposure
    age, cardiac, septic = traits
    tone = effect * norepinephrine / (norepinephrine + 0.15)
    filling = effect * fluid / (fluid + 800)
    untreated = 77 + 4 * usual_pressure - 9 * shock - 3 * dryness + 2.5 * flutter - age - 4 * septic
    pressor_response = tone * (22 + 6 * sensitivity - 2 * age - 3 * septic)
    fluid_response = filling * (14 + 5 * dryness - 7 * cardiac)
    return [
        untreated + pressor_response + fluid_response,
        90 + 7 * usual_pulse + 6 * shock + 8 * dryness + 6 * septic + 8 * tone - 12 * filling,
        0.5 + 0.35 * shock + 0.2 * clearance + 0.25 * septic - 0.2 * filling,
    ]


def _worry(chart: Chart) -> Values:
    return (72 - chart["map"]) / 6 + 0.5 * np.log(chart["lactate"] / 2)


def _watch(informativeness: float, chart: Chart) -> list[Values]:
    attention = 2 * expit(informativeness * _worry(chart) / 2)
    return [0.55 + 0.7 * attention, 0.06 + 0.18 * attention]


def _treat(chart: Chart, confounding: float) -> list[Policy]:
    worry = confounding * _worry(chart)
    running = chart["norepinephrine"] > 0
    # A new rate stays near the running one, and moves up when pressure is low.
    anchor = np.where(running, np.sqrt(0.13 * chart["norepinephrine"]), 0.1)
    rate = Amount(anchor * np.exp(0.5 * np.tanh(worry / 2)), 0.4, running * (0.02 + 0.7 * expit(-1.5 * worry - 1.8)))
    titration = np.where(running, 0.55, 0.02 + 1.2 * expit(1.5 * worry - 2.2))
    thirst = worry / 2 + confounding * (chart["heart_rate"] - 95) / 15
    bolus = Amount(450 * np.exp(0.2 * np.tanh(thirst)), 0.35)
    return [Policy(titration, rate), Policy(0.03 + 0.3 * expit(thirst - 1), bolus)]
