"""How much lower is the effect's error on the half of the pendulums that a model is surest of?

    python experiments/trimming.py

With the head off, the doubt is the disagreement between networks alone.
"""

from functools import partial

from seeds import TEST, Figures, over_seeds

import cdeite
from cdeite.metrics import coverage, root_pehe

MODELS = {"head off": partial(cdeite.Estimator, cdeite.encoders.ODE()), "CFODE": cdeite.CFODE}


def study(seed: int, networks: int) -> Figures:
    train, test = cdeite.datasets.pendulum(750, seed=seed), cdeite.datasets.pendulum(500, seed=TEST + seed)
    query = {"plan": test.plans["treat"], "versus": test.plans["none"], "at": test.at, "after": [0.5, 1, 1.5, 2, 2.5]}
    truth = test.effect(**query)
    for name, kind in MODELS.items():
        effect = (
            kind(horizon=train.horizon, seed=seed, networks=networks).fit(train.cohort).effect(test.cohort, **query)
        )
        surest = cdeite.trim(effect, keep=0.5)
        whole, half = root_pehe(effect, truth), root_pehe(surest, truth.sel(subject=surest["subject"]))
        yield name, "root PEHE, all", whole
        yield name, "root PEHE, surest half", half
        yield name, "fall, %", 100 * (1 - half / whole)
        yield name, "coverage at 0.9", coverage(effect, truth)


if __name__ == "__main__":
    over_seeds(study, __doc__)
