"""Direct and spillover effects on a simulated network, beside the truth and the same model without the graph.

python experiments/spillover.py [--world strong] [--subjects 2000] [--seeds 3] [--models graph no-graph balancing]
"""

import argparse
import time
from functools import partial

import numpy as np
import pandas as pd

import cdeite
from cdeite import Plan, datasets

WORLDS = {
    "strong": (partial(datasets.vaccination, spillover=3), "once"),
    "none": (partial(datasets.vaccination, spillover=0), "once"),
    "outcomes-only": (partial(datasets.vaccination, spillover=0, contagion=0.2), "once"),
    "irregular": (partial(datasets.vaccination, spillover=3, observed=0.6), "once"),
    "poor-overlap": (partial(datasets.vaccination, spillover=3, confounding=1), "once"),
    "regions": (partial(datasets.tumour_regions, spillover=1, drift=1, days=20), "chemo"),
}
MODELS = {"graph": cdeite.CAGODE, "no-graph": cdeite.GCDE, "balancing": partial(cdeite.CAGODE, training="balancing")}
AFTER, ASKED = [1, 2, 3, 4, 5], 450


def score(world, name, subjects, seed):
    """Fit on one simulation, and ask about another."""
    simulate, treated = WORLDS[world]
    training, simulation = simulate(subjects, seed=seed), simulate(ASKED, seed=seed + 1000)
    known, cohort = (
        one.cohort.with_graph(None) if name == "no-graph" else one.cohort for one in (training, simulation)
    )
    began = time.process_time()
    model = MODELS[name](horizon=simulation.horizon, seed=seed).fit(known)
    row = {"model": name, "seed": seed, "fit seconds": time.process_time() - began}

    plan, none = simulation.plans[treated], simulation.plans["none"]
    chosen = np.random.default_rng(seed).random(len(cohort)) < 0.5
    half = {subject: plan if given else Plan() for subject, given in enumerate(chosen)}
    question = {"at": simulation.at, "after": AFTER, "plans": {"none": none, "all": plan, "half": half}}
    forecast, truth = model.predict(cohort, **question), simulation.predict(**question)
    row["rmse"] = float(np.sqrt(((forecast["mean"] - truth["mean"]) ** 2).mean()))
    row["coverage"] = float(((forecast["lower"] <= truth["draw"]) & (truth["draw"] <= forecast["upper"])).mean())
    row["flagged"] = float(forecast["flagged"].mean())
    if name != "no-graph":
        contrast = {"versus": none, "at": simulation.at, "after": AFTER[-1]}
        found = cdeite.graph_effects(model, cohort, plan, average=True, **contrast).squeeze()
        true = simulation.graph_effects(plan, **contrast)["mean"].mean("subject").squeeze()
        for effect in ("direct", "spillover"):
            row[f"true {effect}"], row[effect] = float(true.sel(effect=effect)), float(found["mean"].sel(effect=effect))
        row |= {end: float(found[end].sel(effect="spillover")) for end in ("lower", "upper")}
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--world", choices=WORLDS, default="strong")
    parser.add_argument("--subjects", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["graph", "no-graph"])
    options = parser.parse_args()
    rows = [
        score(options.world, name, options.subjects, seed) for name in options.models for seed in range(options.seeds)
    ]
    print(pd.DataFrame(rows).round(4).to_string(index=False))
