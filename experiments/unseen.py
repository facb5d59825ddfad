"""Score estimators on three systems that no default was chosen on. Run it only once the defaults are settled.

    python experiments/unseen.py [--systems NAME ...] [--subjects N] [--seeds N] [--estimators NAME ...]

A seed draws the training cohort and starts the fit. The test subjects are always the same, and their truth is kept in
`build/unseen`. The floors are that truth's own errors. With `--seeds 0`, only the truth is computed.
"""

import argparse
import hashlib
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from seeds import TEST
from unseen_systems import SYSTEMS, System
from unseen_truth import expected, simulate, table

import cdeite

HERE = Path(__file__).resolve().parent
TEST_SUBJECTS = 150


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def effects(outcomes: np.ndarray) -> np.ndarray:
    """Over (subject, plan, after), against the first plan, which is "none"."""
    return outcomes[:, 1:] - outcomes[:, :1]


def read(system: System, rows: pd.DataFrame) -> cdeite.Cohort:
    outcomes = list(system.readings)[:1]
    return cdeite.read_events(rows, outcomes=outcomes, treatments=system.treatments, time_unit=system.unit)


def as_plan(system: System, orders: list[tuple[str, float, float]]) -> cdeite.Plan:
    plan = cdeite.Plan.stop()
    for name, amount, when in orders:
        plan = (plan.rate if system.treatments[name] == "rate" else plan.bolus)(name, amount, when)
    return plan


def questions(name: str) -> tuple[cdeite.Cohort, dict[int, float], np.ndarray]:
    """Test histories, their decision times, and two independent runs of the truth over (subject, plan, after)."""
    system, rng = SYSTEMS[name], np.random.default_rng(TEST)
    record = simulate(system, TEST_SUBJECTS, rng)
    # The decision is at the first visit after a random step, so choosing it looks at nothing later.
    visits = ~np.isnan(record[next(iter(system.readings))])
    steps = (visits & (np.arange(len(visits))[:, None] > rng.uniform(0.25, 0.7, TEST_SUBJECTS) * len(visits))).argmax(0)
    at = record["time"][steps, np.arange(TEST_SUBJECTS)]
    rows = table(system, record, rng)
    late = rows["time"] - at[rows["subject"]]
    rows = rows[~((late > 0) | ((late == 0) & rows["variable"].isin(system.treatments)))]

    source = b"".join(path.read_bytes() for path in sorted(HERE.glob("unseen_*.py")))
    cache = HERE.parent / "build" / "unseen" / f"{name}-{hashlib.sha256(source + at.tobytes()).hexdigest()[:12]}.npy"
    if not cache.exists():
        cache.parent.mkdir(parents=True, exist_ok=True)
        np.save(cache, [[expected(system, record, *one, run) for one in enumerate(steps)] for run in rng.spawn(2)])
    return read(system, rows), dict(enumerate(at.tolist())), np.load(cache)


def score(model, system: System, test: cdeite.Cohort, at: dict[int, float], truth: np.ndarray) -> dict[str, float]:
    plans = {name: as_plan(system, orders) for name, orders in system.plans.items()}
    query, labels = {"at": at, "after": list(system.after), "level": 0.9}, {"subject": list(at)}
    forecast = model.predict(test, plans=plans, **query).isel(outcome=0).sel(labels)
    contrasts = [model.effect(test, plan, versus=plans["none"], **query) for plan in list(plans.values())[1:]]
    mean, lower, upper = (
        np.stack([one[part].isel(outcome=0).sel(labels) for one in contrasts], 1) for part in ("mean", "lower", "upper")
    )
    true = effects(truth)
    return {
        "outcome RMSE": rms(forecast["mean"].values - truth),
        "effect RMSE": rms(mean - true),
        "effects covered": ((lower <= true) & (true <= upper))[true != 0].mean(),
        "flagged": float(forecast["flagged"].mean()),
        "failed a check": float(not model.checks_["passed"].all()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--subjects", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--estimators", nargs="+", default=["GCDE"], help="names in cdeite or cdeite.baselines")
    args = parser.parse_args()
    classes = {name: getattr(cdeite, name, None) or getattr(cdeite.baselines, name) for name in args.estimators}
    for name in args.systems:
        system, (test, at, runs) = SYSTEMS[name], questions(name)
        truth, error, fits = runs.mean(0), (runs[0] - runs[1]) / 2, {}  # Half the difference errs as the mean does.
        floor = f"floor {rms(error):.4f} for outcomes and {rms(effects(error)):.4f} for effects"
        print(f"{name}: true effects' RMS {rms(effects(truth)):.3f}; {floor}", flush=True)
        for seed, estimator in product(range(args.seeds), classes):
            rng = np.random.default_rng(seed)
            train = read(system, table(system, simulate(system, args.subjects, rng), rng))
            began = time.process_time()
            model = classes[estimator](horizon=max(system.after), seed=seed).fit(train)
            seconds = time.process_time() - began
            fits[estimator, seed] = score(model, system, test, at, truth) | {"fit CPU seconds": seconds}
        if fits:
            scores = pd.DataFrame(fits).T.groupby(level=0, sort=False)
            print(scores.agg(["mean", "std"] if args.seeds > 1 else "mean").round(3).to_string(), flush=True)
