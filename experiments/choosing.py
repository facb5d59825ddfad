"""The regret of choosing a plan for each patient, beside that of the best single plan for everyone; and its cost."""

import resource
import time

import numpy as np
import xarray as xr
from seeds import TEST, Figures, over_seeds

import cdeite
from cdeite import Aim, Plan, metrics

TARGET = 80


def regrets(setting: str, ranking: xr.Dataset, cost: xr.DataArray) -> Figures:
    """A subject with no plan allowed gets "none". The single plan is the best in hindsight."""
    chosen = ranking["best"].where(ranking["best"] != "", "none")
    regret = cost - cost.min("plan")
    ours, single = float(regret.sel(plan=chosen).mean()), float(regret.mean("subject").min())
    yield setting, "regret", ours
    yield setting, "regret of the best single plan", single
    yield setting, "ratio", ours / single
    yield setting, "probability given to the choice", float(ranking["probability_best"].sel(plan=chosen).mean())
    yield setting, "share of choices that were best", float((regret.sel(plan=chosen) == 0).mean())


def pressure(seed: int, networks: int) -> Figures:
    world, test = cdeite.datasets.icu(1000, seed=seed), cdeite.datasets.icu(1000, seed=TEST + seed)
    model = cdeite.GCDE(horizon=6, seed=seed, networks=networks).fit(world.cohort)
    plans = {"none": Plan.stop(), "fluid": test.plans["fluid"]}
    plans |= {f"rate {rate}": Plan().rate("norepinephrine", rate) for rate in (0.05, 0.1, 0.2, 0.3)}
    question = {"at": test.at, "after": [1, 2, 4]}
    cost = abs(test.predict(plans=plans, **question)["mean"] - TARGET).mean(["after", "outcome"])
    for setting, allow in (("icu", False), ("icu, flagged plans allowed", True)):
        ranking = cdeite.rank(
            model, test.cohort, plans, aim=Aim.nearest("map", TARGET), allow_flagged=allow, **question
        )
        yield from regrets(setting, ranking, cost)
    if seed == 0:
        yield from expense(model, test)


def expense(model: cdeite.Estimator, test: cdeite.datasets.Simulation) -> Figures:
    plans = {f"{rate:.3f}": Plan().rate("norepinephrine", rate) for rate in np.linspace(0.03, 0.3, 100)}

    def seconds(count: int, at: float = 12) -> float:
        began = time.process_time()
        cdeite.rank(model, test.cohort, dict(list(plans.items())[:count]), aim=Aim.highest("map"), at=at, after=6)
        return time.process_time() - began

    yield "1,000 patients", "CPU s, one plan", seconds(1)
    yield "1,000 patients", "CPU s, one plan with no history to encode", seconds(1, at=0)
    yield "1,000 patients", "CPU s, 100 plans", seconds(100)
    yield "1,000 patients", "peak MB of the process so far", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def tumour(seed: int, networks: int) -> Figures:
    world, test = cdeite.datasets.tumour(1000, seed=seed), cdeite.datasets.tumour(500, seed=TEST + seed)
    model = cdeite.GCDE(horizon=5, seed=seed, networks=networks).fit(world.cohort)
    doses, days = {"chemo": 5, "radio": 2}, range(5)
    plans = {f"{drug} {day}": Plan().bolus(drug, doses[drug], at=day) for drug in doses for day in days}
    options, plans = {drug: [f"{drug} {day}" for day in days] for drug in doses}, plans | {"none": Plan()}
    question = {"at": test.at, "after": 5}
    truth = test.predict(plans=plans, **question)["mean"].squeeze(["after", "outcome"], drop=True)
    ranking = cdeite.rank(model, test.cohort, plans, aim=Aim.lowest("volume"), **question)
    yield from regrets("tumour", ranking, truth)
    for name in ("treatment_accuracy", "timing_accuracy"):
        yield "tumour", name, getattr(metrics, name)(ranking["score"], truth, best="lowest", options=options)


def study(seed: int, networks: int) -> Figures:
    yield from pressure(seed, networks)
    yield from tumour(seed, networks)


if __name__ == "__main__":
    over_seeds(study, __doc__)
