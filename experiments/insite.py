"""How accurate are INSITE's equations, and what do refinement and each kind of restart add?

    python experiments/insite.py

Errors are RMSEs in the outcome's units, over the simulator's plans and horizon. "Unchanged" is `Plan()`.
"""

import numpy as np
from seeds import TEST, Figures, over_seeds

import cdeite

SETTINGS = {
    "default": {},
    "population": {"refine": False},
    "latest": {"restart": "latest"},
    "first": {"restart": "first"},
    "first, population": {"restart": "first", "refine": False},
}


def study(seed: int, networks: int) -> Figures:
    for name in ("A", "B", "C", "D", "tumour"):
        simulate, knobs = (
            (cdeite.datasets.one_compartment, {"level": name}) if len(name) == 1 else (cdeite.datasets.tumour, {})
        )
        train, test = simulate(1000, seed=seed, **knobs), simulate(300, seed=TEST + seed, **knobs)
        after = np.arange(1, 6) * train.horizon / (6 if knobs else 5)
        query = {"at": test.at, "after": after, "plans": test.plans | {"unchanged": cdeite.Plan()}}
        truth, plans = test.predict(**query), {"plan": list(test.plans)}
        for setting, options in SETTINGS.items():
            model = cdeite.INSITE(train.horizon, seed=seed, networks=networks, **options).fit(train.cohort)
            forecast = model.predict(test.cohort, **query)
            yield f"{name}, {setting}", "error", cdeite.metrics.rmse(forecast.sel(plans), truth.sel(plans))
            if name == "D":
                errors = cdeite.metrics.rmse(forecast, truth, keep="plan")
                yield f"{name}, {setting}", "error, unchanged", float(errors.sel(plan="unchanged"))
            if not options:
                yield f"{name}, {setting}", "terms", len(model.population)


if __name__ == "__main__":
    over_seeds(study, __doc__)
