"""Cohort risks in a real trial, and false alarms when its arms are shuffled: the Mayo Clinic's PBC trial.

python experiments/shuffled_trial.py PATH/TO/pbcseq.csv [--shuffles 40]

The table is `pbcseq` of the R package survival. This needs lifelines, for the Aalen-Johansen curves and the Cox model.
"""

import argparse

import numpy as np
import pandas as pd
from lifelines import AalenJohansenFitter, CoxPHFitter

import cdeite
from cdeite import Plan

YEARS, EVENTS = 5, {2: "death", 1: "transplant"}
COVARIATES = ["albumin", "protime", "edema", "ascites", "stage"]
PLANS = {0: Plan().rate("trt", 0), 1: Plan().rate("trt", 1)}


def fit(table: pd.DataFrame, seed: int) -> tuple[cdeite.Cohort, cdeite.GCDE]:
    first = table.groupby("id", as_index=False).first()
    follow_up = first.assign(stop=first["futime"], reason=first["status"].map(EVENTS))[["id", "stop", "reason"]]
    roles = {"outcomes": ["bili"], "treatments": {"trt": "rate"}, "covariates": COVARIATES, "static": ["age", "sex"]}
    cohort = cdeite.read_visits(table, subject="id", time="day", time_unit="year", follow_up=follow_up, **roles)
    return cohort, cdeite.GCDE(horizon=YEARS, events=list(EVENTS.values()), seed=seed).fit(cohort)


def cox_width(table: pd.DataFrame) -> float:
    """Of a 95% interval for the standardised risk difference, by the delta method on the arm's coefficient.

    The model is of death, with transplants censored, and adjusts for the same variables at entry.
    """
    first = table.groupby("id").first()
    rows = first[["trt", "age", "futime", *COVARIATES]].assign(
        bili=np.log(first["bili"]), male=first["sex"] == "m", died=first["status"] == 2
    )
    cox = CoxPHFitter().fit(rows, "futime", "died")
    free = cox.predict_survival_function(rows.assign(trt=0.5), [YEARS]).to_numpy()
    return 2 * 1.96 * cox.standard_errors_["trt"] * float(np.mean(-free * np.log(free)))


def shuffled(table: pd.DataFrame, seed: int) -> dict[str, float]:
    arms = table.groupby("id")["trt"].first()
    arms[:] = np.random.default_rng(seed).permutation(arms.to_numpy())
    table = table.assign(trt=table["id"].map(arms))
    cohort, model = fit(table, seed)
    question = {"versus": PLANS[0], "at": 0, "after": YEARS, "level": 0.95}
    average = model.average_effect(cohort, PLANS[1], **question).sel(event="death")
    each = model.survival_effect(cohort.subset(cohort.subjects[seed % 4 :: 4]), PLANS[1], **question).sel(event="death")
    lower, upper = (average[f"risk_difference_{end}"].item() for end in ("lower", "upper"))
    return {
        "holds 0": lower <= 0 <= upper,
        "difference": average["risk_difference"].item(),
        "width": upper - lower,
        "Cox width": cox_width(table),
        "doubly robust": average["event_method"].item() == "doubly robust",
        "patients excluding 0": float(((each["incidence_lower"] > 0) | (each["incidence_upper"] < 0)).mean()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path")
    parser.add_argument("--shuffles", type=int, default=40)
    options = parser.parse_args()
    table = pd.read_csv(options.path)
    table[["day", "futime"]] /= 365.25
    cohort, model = fit(table, 0)
    curves = model.average(cohort, plans=PLANS, at=0, after=range(1, YEARS + 1), level=0.95).sel(event="death")
    for arm, rows in table.groupby("id").first().groupby("trt"):
        observed = AalenJohansenFitter(calculate_variance=False, seed=0).fit(rows["futime"], rows["status"], 2)
        own = curves.sel(plan=arm)[["incidence", "incidence_lower", "incidence_upper"]].to_pandas()
        print(own.assign(aalen_johansen=observed.predict(own.index)).round(3), flush=True)
    runs = []
    for seed in range(options.shuffles):
        runs.append(shuffled(table, seed))
        print(seed, {name: round(float(value), 3) for name, value in runs[-1].items()}, flush=True)
    print(pd.DataFrame(runs).astype(float).agg(["mean", "std"]).round(3).to_string())
