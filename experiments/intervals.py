"""Error and interval coverage of default GCDE on simulators with an exact oracle.

python experiments/intervals.py [--simulators icu outpatients] [--subjects 2000] [--seeds 3]
"""

import argparse
import time

import numpy as np
import pandas as pd

import cdeite
from cdeite import metrics


def study(name: str, subjects: int, seed: int, shares: list[float]) -> dict[str, float]:
    simulate = getattr(cdeite.datasets, name)
    train, test = simulate(subjects, seed=seed), simulate(1000, seed=1000 + seed)
    start = time.perf_counter()
    model = cdeite.GCDE(horizon=train.horizon, seed=seed).fit(train.cohort)
    seconds = time.perf_counter() - start
    query, first = {"at": test.at, "after": train.horizon * np.array(shares)}, {"outcome": [0]}
    forecast, truth = (
        model.predict(test.cohort, plans=test.plans, **query).isel(first),
        test.predict(**query).isel(first),
    )
    inside = ((forecast["lower"] <= truth["draw"]) & (truth["draw"] <= forecast["upper"])).mean(["subject", "after"])
    errors, widths, covered = [], [], []
    for plan in [plan for label, plan in test.plans.items() if label != "none"]:
        effect = model.effect(test.cohort, plan, versus=test.plans["none"], **query).isel(first)
        true = test.effect(plan, versus=test.plans["none"], **query).isel(first)["mean"]
        errors.append((effect["mean"] - true).values)
        widths.append((effect["upper"] - effect["lower"]).values)
        covered.append(((effect["lower"] <= true) & (true <= effect["upper"])).values[true.values != 0])
    squares, surest = np.square(errors), np.mean(widths, (0, 2, 3)).argsort()[: len(test.at) // 2]
    return {
        "outcome RMSE": float(metrics.rmse(forecast, truth)),
        "effect RMSE": np.sqrt(squares.mean()),
        "surest half / all": np.sqrt(squares[:, surest].mean() / squares.mean()),
        "coverage, worst plan": float(inside.min()),
        "coverage, best plan": float(inside.max()),
        "effect coverage": np.concatenate(covered).mean(),
        **next(iter(model.summary().attrs["shares"].values())),
        "failed a check": float(not model.checks_["passed"].all()),
        "fit, s": seconds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulators", nargs="+", default=["icu", "outpatients", "feedback"])
    parser.add_argument("--subjects", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--times", type=float, nargs="+", default=[0.1, 0.25, 0.5, 1], help="as shares of the horizon")
    options = parser.parse_args()
    for name in options.simulators:
        runs = pd.DataFrame([study(name, options.subjects, seed, options.times) for seed in range(options.seeds)])
        print(
            f"\n{name}\n{runs.agg(['mean', 'min', 'max'] if len(runs) > 1 else ['mean']).round(3).to_string()}",
            flush=True,
        )
