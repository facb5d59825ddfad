"""A binary outcome's probabilities under each plan, on the confounded `icu` simulator."""

from seeds import TEST, Figures, over_seeds

import cdeite
from cdeite import metrics


def study(seed: int, networks: int) -> Figures:
    world, test = (cdeite.datasets.icu(size, seed=own, binary=True) for size, own in ((1000, seed), (400, TEST + seed)))
    model = cdeite.GCDE(horizon=6, seed=seed, networks=networks).fit(world.cohort)
    question = {"at": test.at, "after": [1, 3, 6], "plans": {name: test.plans[name] for name in ("none", "high")}}
    ours, truth = (
        one.sel(outcome="oliguria") for one in (model.predict(test.cohort, **question), test.predict(**question))
    )
    for name, result in (("GCDE", ours), ("oracle", truth)):
        for score in (metrics.auroc, metrics.auprc, metrics.calibration_error):
            yield name, score.__name__, score(result, truth)
    yield "GCDE", "error of the probability", metrics.rmse(ours, truth)
    yield "GCDE", "coverage of the probability", metrics.coverage(ours, truth, of="mean")


if __name__ == "__main__":
    over_seeds(study, __doc__)
