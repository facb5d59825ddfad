"""Do learned treatment weights track the true ones, and do they remove the bias of a regression?

    python experiments/treatment_weights.py

The bias is each plan's mean error in its effect against no treatment, in absolute value, averaged over plans and times.
"""

import numpy as np
import pandas as pd
import torch
from scipy.stats import lognorm
from seeds import TEST, Figures, over_seeds

import cdeite
from cdeite.datasets import Simulation
from cdeite.likelihoods.point_process import BINS


def spans(table: pd.DataFrame) -> tuple[np.ndarray, ...]:
    """Each window, moved back by more than round-off, so that it has the doses at its start and none at its end."""
    return table["subject"].to_numpy(), table["at"].to_numpy() - 1e-7, (table["at"] + table["after"]).to_numpy() - 1e-7


def tracking(setting: str, simulation: Simulation, model: cdeite.SCIPNet) -> Figures:
    table = model.weights_
    yield setting, "mean raw weight", table["raw"].mean()
    yield setting, "mean clipped weight", table["clipped"].mean()
    yield setting, "effective share of targets", table.attrs["effective_sample_size"] / len(table)
    yield setting, "correlation of logs", np.corrcoef(np.log(table["raw"]), simulation.log_weight(*spans(table)))[0, 1]


def denominators(setting: str, simulation: Simulation, model: cdeite.SCIPNet, dosed: str | None = None) -> Figures:
    """The correlation when both weights have the simulator's numerator, which ignores what past doses reveal.

    It is for decisions made at points. The learned density of the doses of `dosed` is relative to the cohort's own.
    """
    subject, start, stop = spans(model.weights_)
    times = (torch.from_numpy(time / model.fitted.scaling.time_scale) for time in (start, stop))
    learned = model.fitted.heads[0].timelines[0].log_likelihood(torch.tensor(subject), *times).numpy()
    if dosed:
        doses = simulation.events.query("variable == @dosed")
        values = doses["value"].to_numpy(float)
        log_density = np.log(BINS) + lognorm.logpdf(values, *lognorm.fit(values, floc=0))
        keys, total = (doses["subject"] + 1j * doses["time"]).to_numpy(), np.append(0, log_density.cumsum())
        learned += total[keys.searchsorted(subject + 1j * stop)] - total[keys.searchsorted(subject + 1j * start)]
    true = simulation.log_weight(subject, start, stop)
    shared = true + simulation.log_likelihood(subject, start, stop) - learned
    yield setting, "the same, with one numerator", np.corrcoef(shared, true)[0, 1]


def study(seed: int, networks: int) -> Figures:
    options = {"seed": seed, "networks": networks}
    train, test = cdeite.datasets.feedback(1000, seed=seed), cdeite.datasets.feedback(500, seed=TEST + seed)
    query, biases = {"at": test.at, "after": [1, 2, 3, 4], "plans": test.plans}, []
    truth = test.predict(**query)
    for name, kind in (("feedback, head off", cdeite.Estimator), ("feedback, SCIPNet", cdeite.SCIPNet)):
        model = kind(horizon=train.horizon, **options).fit(train.cohort)
        forecast = model.predict(test.cohort, **query)
        error = (forecast["mean"] - truth["mean"]).mean("subject")
        biases.append(float(abs(error.drop_sel(plan="none") - error.sel(plan="none")).mean()))
        yield name, "outcome RMSE", cdeite.metrics.rmse(forecast, truth)
        yield name, "effect bias", biases[-1]
    yield name, "bias removed, %", 100 * (1 - biases[1] / biases[0])
    yield from tracking(name, train, model)

    daily = cdeite.datasets.tumour(500, seed=seed, confounding=4, sampling="random", recorded_only=True, days=30)
    visits = cdeite.datasets.outpatients(500, seed=seed)
    for name, simulation, dosed in (("tumour, daily", daily, None), ("outpatients, at visits", visits, "steroid")):
        model = cdeite.SCIPNet(simulation.horizon, **options).fit(simulation.cohort)
        yield from tracking(name, simulation, model)
        yield from denominators(name, simulation, model, dosed)


if __name__ == "__main__":
    over_seeds(study, __doc__)
