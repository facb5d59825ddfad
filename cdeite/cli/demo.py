"""The main job from end to end, on simulated stays whose true effects are known."""

import time
from pathlib import Path

import numpy as np
import pandas as pd

import cdeite
from cdeite.datasets import Simulation
from irregular_data.decision import Decision

HELD_OUT, AFTER = 200, [0.5, 2, 6]
COMPARED = {"low": "norepinephrine 0.08", "high": "norepinephrine 0.25", "fluid": "fluid 500 mL"}


def run(output: Path, subjects: int, seed: int) -> None:
    began = time.perf_counter()
    training, unseen = cdeite.datasets.icu(subjects, seed=seed), cdeite.datasets.icu(HELD_OUT, seed=seed + 1)
    print(f"A simulated ICU, in which low pressure brings treatment.\n{training.cohort}\n")
    print(f"Naive comparison: pressure on norepinephrine minus pressure off it is {_naive(training):+.1f} mmHg.")
    print("Fitting GCDE. The first run also compiles its kernels.", flush=True)
    model = cdeite.GCDE(horizon=training.horizon, seed=seed).fit(training.cohort)

    print(f"\nEffect on mean arterial pressure (mmHg) against no treatment, in {len(unseen.at)} new stays:")
    print(_effects(model, unseen).to_string(float_format="{:.1f}".format))
    print("`error` is the root mean squared error of single patients' effects.")

    subject = _in_shock(unseen)
    plans = {"no treatment": unseen.plans["none"]} | {label: unseen.plans[name] for name, label in COMPARED.items()}
    after = np.linspace(0, training.horizon, 49)
    forecast = model.predict(unseen.cohort, at={subject: unseen.at[subject]}, after=after, plans=plans)
    cdeite.plot(unseen.cohort, forecast, subject=subject, outcome="map", path=output)
    print(f"\nWrote {output}, the forecasts for new stay {subject}. All this took {time.perf_counter() - began:.0f} s.")


def _naive(simulation: Simulation) -> float:
    events = simulation.events.dropna(subset="time")
    value = events["value"].astype(float)
    rate = value.where(events["variable"] == "norepinephrine").groupby(events["subject"]).ffill()
    pressure = value.where(events["variable"] == "map")
    return float(pressure[rate > 0].mean() - pressure[~(rate > 0)].mean())


def _effects(model: "cdeite.Estimator", unseen: Simulation) -> pd.DataFrame:
    tables = {}
    for name, label in COMPARED.items():
        plan, none = unseen.plans[name], unseen.plans["none"]
        estimate = model.effect(unseen.cohort, plan, versus=none, at=unseen.at, after=AFTER).sel(outcome="map")
        truth = unseen.effect(plan, versus=none, at=unseen.at, after=AFTER).sel(outcome="map")
        columns = {
            "estimated": estimate["mean"].mean("subject"),
            "true": truth["mean"].mean("subject"),
            "error": cdeite.metrics.root_pehe(estimate, truth, keep="after"),
            "flagged": [f"{share:.0%}" for share in estimate["flagged"].mean("subject").to_numpy()],
        }
        tables[label] = pd.DataFrame(columns, [f"after {hours:g} h" for hours in AFTER])
    return pd.concat(tables)


def _in_shock(simulation: Simulation) -> int:
    """A patient for whom there is something to decide: the one whose latest pressure is nearest 62 mmHg."""
    decision = Decision.of(simulation.cohort, simulation.at)
    return int(decision.cohort.subjects[np.nanargmin(abs(decision.latest[:, 0] - 62))])
