"""Sampled courses and the chances of a condition, against new patients' real courses under their recorded doses.

The model is fitted on confounded stays. The new ones are randomised, since doses that answer readings reveal them.
"""

import numpy as np
import pandas as pd
from seeds import TEST, Figures, over_seeds

import cdeite

AT, AFTER, LOW = 12, np.linspace(0, 6, 49), 70
LAGS, CHANCES = [0, 0.25, 0.5, 1, 2, 4, 6], [0, 0.1, 0.3, 0.5, 0.7, 0.9, 1]
QUESTION = {"at": AT, "plans": cdeite.Plan.observed(), "draws": 100}


def autocorrelation(model: cdeite.Estimator, cohort: cdeite.Cohort, real: pd.DataFrame) -> Figures:
    """Of errors, between each pair of a patient's real measurements, and between the draws at the same two times."""
    draws = model.sample(cohort, after=AFTER, **QUESTION)["value"].values[:, 0, :, :, 0]
    real = real.assign(place=np.rint(real["after"] / AFTER[1]).astype(int)).drop_duplicates(["subject", "place"])
    own = draws[real["subject"], :, real["place"]]
    errors = (np.column_stack([real["value"], own]) - own.mean(1)[:, None]) / own.std(1)[:, None]
    rows = real.assign(row=range(len(real)))
    pairs = rows.merge(rows, on="subject").query("after_x < after_y")
    for lag, some in pairs.groupby(pd.cut(pairs["after_y"] - pairs["after_x"], LAGS), observed=True):
        first, second = errors[some["row_x"]], errors[some["row_y"]]
        for name, columns in (("real", slice(1)), ("sampled", slice(1, None))):
            yield f"correlation at {lag} h", name, np.corrcoef(first[:, columns].flat, second[:, columns].flat)[0, 1]


def calibration(model: cdeite.Estimator, cohort: cdeite.Cohort, real: pd.DataFrame) -> Figures:
    """A real course has shown the condition by one of its measurements if that one or an earlier one does."""
    chances = model.probability(cohort, f"map < {LOW}", after=AFTER[::2], **QUESTION).isel(plan=0)
    real = real.assign(probability=real["value"] < LOW)
    real["probability_by"] = real.groupby("subject")["probability"].cummax()
    for name in ("probability", "probability_by"):
        table, seen = chances[name].values, real[name]
        ours = np.array([np.interp(row.after, AFTER[::2], table[row.subject]) for row in real.itertuples()])
        for chance, some in real.assign(ours=ours).groupby(pd.cut(ours, CHANCES, include_lowest=True), observed=True):
            yield f"{name} in {chance}", "stated", some["ours"].mean()
            yield f"{name} in {chance}", "real", some[name].mean()
        yield name, "Brier score", np.mean((ours - seen) ** 2)
        yield name, "the same for the cohort's share", seen.var(ddof=0)
    hours = [
        6 * np.interp(AFTER, own["after"], own["probability"]).mean() for _, own in real.groupby("subject")
    ]  # Joining the measurements.
    ours = chances["time"].values[real["subject"].unique(), -1]
    yield f"hours below {LOW}, of 6", "stated", ours.mean()
    yield f"hours below {LOW}, of 6", "real", np.mean(hours)


def study(seed: int, networks: int) -> Figures:
    model = cdeite.GCDE(horizon=6, seed=seed, networks=networks).fit(cdeite.datasets.icu(400, seed=seed).cohort)
    test = cdeite.datasets.icu(300, seed=TEST + seed, confounding=0)
    real = test.events.query(f"variable == 'map' and {AT} < time <= {AT + AFTER[-1]}").sort_values("time")
    real = real.assign(after=real["time"] - AT, value=real["value"].astype(float))[["subject", "after", "value"]]
    yield from autocorrelation(model, test.cohort, real)
    yield from calibration(model, test.cohort, real)


if __name__ == "__main__":
    over_seeds(study, __doc__)
