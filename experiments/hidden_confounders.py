"""Does LipCDE's substitute confounder help, as the hidden factor's share rises?

    python experiments/hidden_confounders.py --seeds 2

Errors are 100 times the RMSE over the next five days, with all treatments off or all on. Each seed is another world.
"""

from seeds import TEST, Figures, over_seeds

import cdeite

MODELS = {"no substitute": (cdeite.LipCDE, 0), "LipCDE": (cdeite.LipCDE, 2), "LipSCDE": (cdeite.LipSCDE, 2)}


def study(seed: int, networks: int) -> Figures:
    for confounding in (0, 0.4, 0.8):
        knobs = {"world": seed, "confounding": confounding, "missing": 0.15}
        train = cdeite.datasets.hidden_confounder(500, seed=seed, **knobs)
        test = cdeite.datasets.hidden_confounder(500, seed=TEST + seed, **knobs)
        query, contrast = {"at": test.at, "after": [1, 2, 3, 4, 5]}, {"versus": test.plans["none"]}
        truth, true_effect = test.predict(**query), test.effect(test.plans["all"], **contrast, **query)
        yield f"{confounding}, truth", "size of effects", 100 * cdeite.metrics.rmse(0 * true_effect, true_effect)
        for name, (kind, substitute) in MODELS.items():
            model = kind(train.horizon, substitute=substitute, seed=seed, networks=networks).fit(train.cohort)
            forecast = model.predict(test.cohort, plans=test.plans, **query)
            effect = model.effect(test.cohort, test.plans["all"], **contrast, **query)
            yield f"{confounding}, {name}", "outcome error", 100 * cdeite.metrics.rmse(forecast, truth)
            yield f"{confounding}, {name}", "effect error", 100 * cdeite.metrics.rmse(effect, true_effect)


if __name__ == "__main__":
    over_seeds(study, __doc__)
