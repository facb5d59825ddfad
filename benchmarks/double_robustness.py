"""Coverage of a cohort's risk difference, and its bias when the outcome model or the treatment model is crippled.

python benchmarks/double_robustness.py [--cohorts 100] [--size 500] [--cripple]

The tables are those of period_tables.py, with treatment-confounder feedback, and the scenarios take turns. The contrast
is always against never, by the last period. Fits are short, since they only summarise the history.
"""

import argparse
from contextlib import ExitStack
from unittest.mock import patch

import pandas as pd
from period_tables import PERIODS, STATIC, simulate, true_risks

import cdeite
from cdeite import Plan
from cdeite.strategies.doubly_robust import balancing, sequential
from cdeite.strategies.doubly_robust.basis import FeatureMap
from cdeite.strategies.doubly_robust.weights import Weights

SCENARIOS, ENDLESS = ("thresholds", "interactions"), (1e9, 1e9)
ROLES = {"subject": "id", "time": "t0", "treatments": {"A": "rate"}, "events": {"Y": "Y"}, "censoring": "C"}
sound_weights = Weights.of


def blind_weights(basis: FeatureMap, *others):
    blind = FeatureMap(basis.layout, basis.real, [], basis.summary[..., :0])
    return sound_weights(blind, *others)


# An endless penalty leaves a regression only the treatment, and the weights are then balanced on nothing else.
OUTCOME = [(sequential, "PENALTIES", [ENDLESS]), (balancing, "PENALTIES", ENDLESS)]
TREATMENT = [(Weights, "of", blind_weights)]
CRIPPLED = {"neither": [], "outcome": OUTCOME, "treatment": TREATMENT, "both": OUTCOME + TREATMENT}


def study(seed: int, size: int, settings: list[str]) -> list[dict]:
    scenario, rows = SCENARIOS[seed % 2], []
    truth = true_risks(scenario, "always")[-1] - true_risks(scenario, "never")[-1]
    cohort = cdeite.read_periods(simulate(scenario, size, 1000 + seed), static=STATIC, **ROLES)
    model = cdeite.GCDE(horizon=PERIODS, epochs=2, networks=2, seed=seed).fit(cohort)
    for setting in settings:
        with ExitStack() as stack:
            for change in CRIPPLED[setting]:
                stack.enter_context(patch.object(*change))
            question = {"versus": Plan().rate("A", 0), "at": 0, "after": PERIODS, "level": 0.95}
            effect = model.average_effect(cohort, Plan().rate("A", 1), **question)
        estimate, lower, upper = (effect["risk_difference" + end].item() for end in ("", "_lower", "_upper"))
        scores = {"bias": estimate - truth, "covered": lower <= truth <= upper, "width": upper - lower}
        rows.append({"crippled": setting, "method": effect["method"].item(), **scores})
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cohorts", type=int, default=100)
    parser.add_argument("--size", type=int, default=500)
    parser.add_argument("--cripple", action="store_true")
    options = parser.parse_args()
    settings = list(CRIPPLED) if options.cripple else ["neither"]
    runs = pd.DataFrame([row for seed in range(options.cohorts) for row in study(seed, options.size, settings)])
    table = runs.groupby("crippled", sort=False)[["bias", "covered", "width"]].mean()
    table.insert(1, "its standard error", runs.groupby("crippled")["bias"].sem())
    print(table.round(3).to_string(), runs.value_counts(["crippled", "method"]).to_string(), sep="\n\n")
