"""Do learned observation intensities track the true ones, and what does weighting by them do to the error?

    python experiments/intensity_weights.py

The trial is that of TESAR-CDE, at informativeness 6 (a slope of 36) and 0. Errors are on the days of treatment and
between them alike, under the arm really given. Intensities are compared at the measurements, where weights are used.
"""

from functools import partial

import numpy as np
from seeds import TEST, Figures, over_seeds

import cdeite
from cdeite.datasets import Simulation

MODELS = {
    "head off": cdeite.Estimator,
    "two-step": cdeite.TESARCDE,
    "multitask": partial(cdeite.TESARCDE, multitask=True),
}


def correlation(simulation: Simulation, model: cdeite.TESARCDE) -> float:
    table = model.weights_
    true = simulation.intensity_at(table["subject"], table["at"] + table["after"] - 1e-7)
    return np.corrcoef(1 / table["raw"], true)[0, 1]


def study(seed: int, networks: int) -> Figures:
    options = {"seed": seed, "networks": networks}
    for sampling, slope in (("informative", 36), ("random", 0)):
        trial = partial(cdeite.datasets.tumour, trial=True, sampling="informative", slope=slope)
        train, test = trial(200, seed=seed), trial(2000, seed=TEST + seed)
        query = {"at": test.at, "after": [1, 2, 3, 4, 5], "plans": {"given": cdeite.Plan.observed()}}
        truth, errors = test.predict(**query), {}
        for name, kind in MODELS.items():
            model, setting = kind(horizon=train.horizon, **options).fit(train.cohort), f"{sampling} trial, {name}"
            errors[name] = cdeite.metrics.rmse(model.predict(test.cohort, **query), truth)
            yield setting, "RMSE, cm3", errors[name]
            if model.fitted.heads:
                yield setting, "change in RMSE, %", 100 * (errors[name] / errors["head off"] - 1)
            if model.fitted.heads and slope:
                yield setting, "correlation", correlation(train, model)
    ward = cdeite.datasets.icu(300, seed=seed)
    for name in ("two-step", "multitask"):
        model = MODELS[name](horizon=ward.horizon, **options).fit(ward.cohort)
        yield f"icu, {name}", "correlation", correlation(ward, model)


if __name__ == "__main__":
    over_seeds(study, __doc__)
