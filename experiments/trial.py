"""Recover a real trial's answer after confounding it: ACTG 193A, triple therapy against the rest.

python experiments/trial.py PATH/TO/cd4.csv [--seeds 3] [--limit 2.7 [--censored limit]]

Sick patients are mostly kept if treated, and well ones if untreated. The outcome is log(CD4 + 1) at weeks 12 to 20.
With --limit, the model is told of lower values only that they are lower, and --censored is the reader's option.
"""

import argparse

import numpy as np
import pandas as pd

import cdeite
from cdeite import Plan


def contrast(table: pd.DataFrame, column: str) -> tuple[float, float]:
    """The difference between arms in the patients' means over the window, and its standard error."""
    means = table[table["week"].between(12, 20, inclusive="right")].groupby(["triple", "id"])[column].mean()
    arms = means.groupby("triple")
    return arms.mean().diff().iloc[-1], np.hypot(*arms.sem())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--limit", type=float, default=-np.inf)
    parser.add_argument("--censored")
    options = parser.parse_args()
    table = pd.read_csv(options.path).assign(triple=lambda rows: (rows["group"] == 4) * 1.0)
    baseline = table[table["week"] == 0].set_index("id")
    table = table[table["id"].isin(baseline.index)]
    table = table.assign(change=table["logcd4"] - table["id"].map(baseline["logcd4"]))
    print("Whole trial: {:+.2f} (SE {:.2f})".format(*contrast(table, "change")))
    sick = baseline["logcd4"] < baseline["logcd4"].median()
    for seed in range(options.seeds):
        kept = np.random.default_rng(seed).random(len(sick)) < np.where(sick == baseline["triple"], 0.9, 0.2)
        rows = table[table["id"].isin(baseline.index[kept])]
        roles = {"outcomes": ["logcd4"], "treatments": {"triple": "rate"}, "covariates": [], "static": ["age", "sex"]}
        shown = rows.assign(logcd4=[f"<{options.limit}" if one < options.limit else one for one in rows["logcd4"]])
        cohort = cdeite.read_visits(
            shown, subject="id", time="week", time_unit="week", censored=options.censored, **roles
        )
        model = cdeite.GCDE(horizon=20, seed=seed).fit(cohort)
        effect = model.average_effect(cohort, Plan().rate("triple", 1), versus=Plan.stop(), at=0, after=16)
        mean, lower, upper = (effect[name].item() for name in ("mean", "lower", "upper"))
        naive = contrast(rows, "logcd4")[0]
        print(
            f"Seed {seed}, {len(cohort)} patients: naive {naive:+.2f}, GCDE {mean:+.2f} ({lower:+.2f} to {upper:+.2f})"
        )
