"""Three systems that no default was chosen on. Reading this file while choosing one spoils them as a check."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace as Values  # Arrays by name, over subjects or particles.

import numpy as np


@dataclass(frozen=True)
class Reading:
    mean: Callable[[Values], np.ndarray]  # Of the state. For a category, the location of a logistic variable.
    noise: float  # Log-normal, or that variable's scale.
    rate: Callable[[Values], np.ndarray | float]  # Of the latest recorded values.
    categories: tuple[str, ...] = ()  # Divided at 0, 1, ...


@dataclass(frozen=True)
class System:
    unit: str
    step: float
    duration: float
    static: tuple[str, float, float]  # The first trait is recorded: its name, mean and standard deviation.
    traits: tuple[str, ...]  # Standard normal, and fixed.
    wander: dict[str, float]  # Standard Ornstein-Uhlenbeck processes, and their time constants.
    start: Callable[[Values], dict]  # The other states, given those two kinds.
    drift: Callable[[Values, np.ndarray | float], dict]  # Of the state and the time.
    readings: dict[str, Reading]  # The first is the outcome.
    treatments: dict[str, str]  # Each is also a state, which a bolus adds to and a rate sets.
    care: Callable[[Values, Values, np.random.Generator], dict]  # Latest values and their ages to doses, NaN for none.
    rounds: float  # The rate of decisions between the outcome's visits, which each have one too.
    plans: dict[str, list[tuple[str, float, float]]]  # Treatment, amount and time, after all rates are stopped.
    after: tuple[float, ...]
    irrelevant: int = 0


def chance(rng, log_odds):
    return rng.logistic(size=len(log_odds)) < log_odds


def dose(rng, median, multiple):
    return multiple * np.ceil(rng.lognormal(np.log(median), 0.27) / multiple)


def glucose_drift(x, time):
    """A minimal model, with unrecorded meals and a dawn rise on the patient's own clock."""
    day = 2 * np.pi / 24 * (time + 4 * x.phase)
    meals = sum(size * np.exp(14 * (np.cos(day - angle) - 1)) for size, angle in ((0.8, 2.1), (1, 3.4), (1.2, 5)))
    fasting = 10 * np.exp(0.15 * x.severity + 0.2 * x.stress + 0.2 * np.cos(day - 1.3))
    inflow = 2.2 * np.exp(0.3 * x.appetite) * meals + 0.25 * x.dextrose + 2 / (1 + (x.glucose / 3.5) ** 6)
    uptake = 0.07 * np.exp(0.3 * x.sensitivity - 0.2 * x.weight - 0.2 * x.stress) * x.action / (1 + x.action / 10)
    absorbed = 0.9 * np.exp(0.2 * x.absorption) * x.insulin
    return {
        "insulin": -absorbed,
        "plasma": absorbed - 0.9 * x.plasma,
        "action": 0.6 * (2 * x.plasma - x.action),
        "dextrose": -1.2 * x.dextrose,
        "glucose": 0.25 * (fasting - x.glucose) + inflow - uptake * x.glucose - 0.15 * np.maximum(x.glucose - 13, 0),
    }


def glucose_care(last, age, rng):
    insulin = chance(
        rng, -2 + 0.55 * (last.glucose - 11).clip(max=5) + 0.8 * np.log(last.ketones / 0.3) - 2 * (age.insulin < 2)
    )
    dextrose = chance(rng, -2.4 + 0.7 * (8 - last.glucose).clip(min=-1.5) - 2 * (age.dextrose < 1))
    return {
        "insulin": np.where(insulin, dose(rng, 1 + 0.3 * last.glucose, 1), np.nan),
        "dextrose": np.where(dextrose, dose(rng, np.where(last.glucose < 5, 18, 12), 5), np.nan),
    }


GLUCOSE = System(
    unit="hour",
    step=0.2,
    duration=72,
    static=("weight", 84, 13),
    traits=("weight", "severity", "sensitivity", "absorption"),
    # The phase drifts a little. As a trait, its several posterior modes would be blurred by the filter's kernel.
    wander={"phase": 5000, "stress": 12, "appetite": 5},
    start=lambda x: {"glucose": 11 * np.exp(0.15 * x.severity + 0.2 * x.stress), "plasma": 0, "action": 0},
    drift=glucose_drift,
    readings={
        "glucose": Reading(lambda x: x.glucose, 0.06, lambda last: 0.65 + 0.5 * (abs(last.glucose - 10) > 4)),
        "ketones": Reading(lambda x: 0.3 * np.exp(0.6 * x.stress), 0.25, lambda last: 0.06 + 0.2 * (last.glucose > 14)),
    },
    treatments={"insulin": "bolus", "dextrose": "bolus"},
    care=glucose_care,
    rounds=0.1,
    plans={
        "none": [],
        "correct": [("insulin", 5, 0)],
        "twice": [("insulin", 4, 0), ("insulin", 6, 4)],
        "covered": [("insulin", 6, 0), ("dextrose", 15, 3)],
    },
    after=(1, 2, 4, 6, 9),
)


def marrow_drift(x, time):
    """Friberg's model. Neutrophils clear the growth factor, which hastens them out and exposes their precursors."""
    transit = 0.75 * np.exp(0.15 * x.maturation)
    boost = x.filgrastim / (x.filgrastim + 200)
    kill = 2 * np.tanh(0.0065 * np.exp(0.3 * x.sensitivity + 0.15 * x.age) * x.chemotherapy * (1 + boost))
    growth = transit * (x.blood + 0.02) ** -0.17 * 1.02**0.17 * np.exp(0.05 * x.reserve) * (1 + 1.55 * boost)
    flow = transit * (1 + 1.3 * boost)
    return {
        "chemotherapy": -1.0 * x.chemotherapy,
        "filgrastim": -(0.6 + 0.9 * x.blood / (1 + x.blood / 2)) * x.filgrastim,
        "stem": (growth - flow - kill - 0.04 * (x.stem - 1)) * x.stem,
        "early": flow * (x.stem - x.early),
        "middle": flow * (x.early - x.middle),
        "late": flow * (x.middle - x.late),
        "blood": flow / transit * 2 * x.late - 2 * x.blood,
    }


def marrow_care(last, age, rng):
    low, rested = np.log(2.5 / last.neutrophils), age.chemotherapy.clip(max=12)
    chemotherapy = chance(rng, -6.5 + 0.3 * rested - 2.2 * low.clip(min=-0.6) + 0.5 * np.log(last.monocytes / 0.5))
    filgrastim = chance(rng, -3 + 2.2 * low.clip(min=-0.4) + 1.2 * (age.filgrastim < 2))
    return {
        "chemotherapy": np.where(chemotherapy, dose(rng, 70 * np.exp(-0.3 * low.clip(-0.6, 1)), 5), np.nan),
        "filgrastim": np.where(filgrastim, np.where(chance(rng, low - 0.7), 480, 300), np.nan),
    }


MARROW = System(
    unit="day",
    step=0.2,
    duration=98,
    static=("age", 61, 10),
    traits=("age", "baseline", "maturation", "sensitivity"),
    wander={"reserve": 8, "margination": 2},
    start=lambda x: dict.fromkeys(("stem", "early", "middle", "late", "blood"), np.exp(0.15 * x.reserve)),
    drift=marrow_drift,
    readings={
        "neutrophils": Reading(
            lambda x: 4 * x.blood * np.exp(0.25 * x.baseline + 0.1 * x.margination),
            0.12,
            lambda last: 0.5 + 0.5 * (last.neutrophils < 1.5),
        ),
        "monocytes": Reading(lambda x: 0.5 * x.early, 0.25, lambda last: 0.2 + 0.2 * (last.neutrophils < 1.5)),
    },
    treatments={"chemotherapy": "bolus", "filgrastim": "bolus"},
    care=marrow_care,
    rounds=0.2,
    plans={
        "none": [],
        "cycle": [("chemotherapy", 75, 0)],
        "supported": [("chemotherapy", 75, 0), ("filgrastim", 300, 5), ("filgrastim", 300, 6)],
        "factor": [("filgrastim", 300, 0)],
    },
    after=(2, 5, 8, 12, 16),
)


def warfarin_drift(x, time):
    """The antibiotic slows warfarin's clearance. Inflammation and fasting each slow the making of clotting factors."""
    inflamed = 1 / (1 + np.exp(1 - 1.5 * x.infection))
    clearance = 0.5 * np.exp(0.25 * x.metabolism - 0.1 * x.age) * (1 - 0.65 * x.inhibitor / (x.inhibitor + 0.4))
    potency = 0.1 * np.exp(0.2 * x.sensitivity + 0.35 * x.fasting)
    synthesis = (0.9 - 0.5 * inflamed) * (1 - 0.25 * np.tanh(x.fasting)) / (1 + (potency * x.level) ** 1.5)
    return {
        "level": x.warfarin - clearance * x.level,
        "inhibitor": 0.8 * (x.metronidazole / 1000 - x.inhibitor),
        "factors": 0.55 * (synthesis - x.factors),
    }


def warfarin_care(last, age, rng):
    inflamed, high = np.log(last.crp / 20).clip(-2, 2), np.log(last.inr / 2.3)
    risk = 0.9 * inflamed + 1.2 * (last.intake - 0.6) + high
    warfarin = np.where(
        chance(rng, -1.7 + 0.85 * risk + 3 * (last.warfarin == 0)), 0, dose(rng, 3.8 * np.exp(-0.25 * risk), 0.5)
    )
    treated = chance(rng, -2.2 + 1.2 * inflamed + 0.6 * last.intake + 1.5 * (last.metronidazole > 0))
    metronidazole = treated * rng.choice([1000, 1500], len(risk))
    return {
        "warfarin": np.where(chance(rng, -0.8 + 1.5 * abs(high)), warfarin, np.nan),
        "metronidazole": np.where(
            chance(rng, 0 * risk - 0.6) & (treated != (last.metronidazole > 0)), metronidazole, np.nan
        ),
    }


WARFARIN = System(
    unit="day",
    step=0.2,
    duration=56,
    static=("age", 72, 8),
    traits=("age", "metabolism", "sensitivity"),
    wander={"infection": 14, "fasting": 8},
    start=lambda x: {"level": 0, "inhibitor": 0, "factors": 0.75 - 0.15 * np.tanh(x.infection + x.fasting)},
    drift=warfarin_drift,
    readings={
        "inr": Reading(lambda x: 1.1 / (0.08 + x.factors), 0.07, lambda last: 0.55 + 0.5 * (last.inr > 3.2)),
        "crp": Reading(lambda x: 20 * np.exp(x.infection), 0.15, lambda last: 0.07 + 0.06 * (last.crp > 50)),
        "intake": Reading(lambda x: 0.9 * x.fasting, 0.15, lambda last: 0.25, ("full", "reduced", "minimal")),
    },
    treatments={"warfarin": "rate", "metronidazole": "rate"},
    care=warfarin_care,
    rounds=0.2,
    plans={
        "none": [],
        "warfarin": [("warfarin", 4, 0)],
        "antibiotic": [("metronidazole", 1000, 0)],
        "both": [("warfarin", 4, 0), ("metronidazole", 1000, 0)],
    },
    after=(1, 2, 4, 7),
    irrelevant=100,
)

SYSTEMS = {"glucose": GLUCOSE, "marrow": MARROW, "warfarin": WARFARIN}
