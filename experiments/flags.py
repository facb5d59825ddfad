"""How often the support flags fire: on the plans really given, on ordinary plans, and far outside the data.

    python experiments/flags.py [WORLD ...] [--subjects N] [--reasons]

A world is a folder with `train.csv.gz` and a `task.json` that names its roles and plans. No model is fitted, so these
shares leave out a model's own reasons.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import cdeite
from cdeite import Cohort, Plan
from cdeite.diagnostics.positivity import THRESHOLD, Positivity
from irregular_data.decision import Decision
from irregular_data.scaling import Scaling

SIMULATORS = ["icu", "outpatients", "feedback", "tumour", "pendulum", "cardiovascular", "dexamethasone"]
Study = tuple[str, Cohort, float, dict[str, Plan], dict | None]


def studies(worlds: list[Path], subjects: int) -> Iterator[Study]:
    for name in SIMULATORS:
        simulation = getattr(cdeite.datasets, name)(subjects, seed=1)
        yield name, simulation.cohort, simulation.horizon, simulation.plans, dict(simulation.at)
    for folder in worlds:
        task, plans = json.loads((folder / "task.json").read_text()), {}
        roles = {"outcomes": [task["outcome"]], "treatments": task["treatments"], "time_unit": task["unit"]}
        for name, orders in task["plans"].items():
            plans[name] = Plan.stop()
            for kind, *order in orders:
                plans[name] = getattr(plans[name], kind)(*order)
        yield folder.name, cdeite.read_events(folder / "train.csv.gz", **roles), max(task["after"]), plans, None


def far_plans(train: Cohort, horizon: float) -> dict[str, list[Plan]]:
    """Ten times the largest dose; and usual boluses, twice as many within a horizon as anybody had."""
    plans: dict[str, list[Plan]] = {"tenfold": [], "stacked": []}
    for index, variable in enumerate(train.variables):
        rows = (train.variable == index) & (train.value > 0)
        if variable.kind in ("bolus", "rate"):
            plans["tenfold"].append(getattr(Plan(), variable.kind)(variable.name, 10 * train.value[rows].max()))
        if variable.kind == "bolus":
            clock = train.time[rows] + train.owner[rows] * (np.ptp(train.time) + 2 * horizon)
            count = 2 * int((clock.searchsorted(clock + horizon) - np.arange(len(clock))).max())
            usual = np.median(train.value[rows])
            plans["stacked"].append(Plan().bolus(variable.name, usual, every=horizon / count, count=count))
    return plans


def measure(study: Study, reasons: bool) -> dict[str, float]:
    name, cohort, horizon, plans, at = study
    train, test = cohort.split(0.75, seed=0)
    scaling, began = Scaling.of(train), time.perf_counter()
    support = Positivity.fit(train, scaling, horizon)
    result = {"fit, s": time.perf_counter() - began}
    if at is None:
        first = test.starts
        times = first + np.random.default_rng(0).random(len(test)) * np.maximum(test.last - first - horizon, 0)
        at = dict(zip(test.subjects.tolist(), times, strict=True))
    decision = Decision.of(test, {subject: at[subject] for subject in test.subjects.tolist() if subject in at})
    groups = {"given": [Plan.observed()], "ordinary": list(plans.values()), **far_plans(train, horizon)}
    for group, members in groups.items():
        if not members:
            continue
        # A plan counts as flagged if it is at any time within the horizon and, for a real one, within its record.
        after = horizon * np.arange(1, 9) / 8
        if spacing := support.limits["grid"][0] * horizon:  # Any time off the grid is flagged, whatever the plan.
            early = decision.at[0] - spacing * np.floor(decision.at[0] / spacing + 1e-9)
            after = spacing * np.floor((early + after) / spacing + 1e-9).clip(min=1) - early
        courses = [decision.treatments(plan, horizon) for plan in members]
        known = after <= np.stack([course.known_until for course in courses], 1)[..., None]
        flags = {
            reason: ((score < THRESHOLD) & known).any(2)[known.any(2)]
            for reason, score in support.assess(decision, courses, after).items()
        }
        result[f"{group}, %"] = 100 * np.any(list(flags.values()), 0).mean()
        if reasons and group in ("given", "ordinary"):
            print(*(f"{name}, {group}: {flag.mean():.1%} {why}\n" for why, flag in flags.items() if flag.any()), end="")
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("worlds", nargs="*", type=Path)
    parser.add_argument("--subjects", type=int, default=2000, help="per simulator; a quarter are held out")
    parser.add_argument("--reasons", action="store_true", help="also print how often each reason fires")
    args = parser.parse_args()
    table = {study[0]: measure(study, args.reasons) for study in studies(args.worlds, args.subjects)}
    print(pd.DataFrame(table).T.round(1).to_string(na_rep=""))
