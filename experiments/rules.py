"""Errors under threshold rules and usual care, beside those under fixed plans, on the confounded `icu` simulator."""

import time

from seeds import TEST, Figures, over_seeds

import cdeite
from cdeite import Plan, metrics
from cdeite.datasets import monte_carlo

monte_carlo.DRAWS, monte_carlo.SUBJECTS = 2000, 20  # So that the truth's own sampling error is small.
DRUG, AFTER = "norepinephrine", [1, 2, 4, 6]
ADAPTIVE = {
    "rate rule": Plan.stop().rule(DRUG, "map < 72", 0.15),
    "bolus rule": Plan.stop().rule("fluid", "map < 70 or (heart_rate > 100 and lactate > 2)", 400, every=2),
    "titration": Plan().titrate(DRUG, "map", low=70, high=80, step=0.03, every=0.5, maximum=0.4),
    "usual care": Plan.usual(),
    "usual care, shifted": Plan.usual().shift(DRUG, times=1.3, high=0.4),
}
ALIKE = {
    "always": (Plan().rule(DRUG, "map < 1000", 0.15), Plan().rate(DRUG, 0.15)),
    "never": (Plan().rule(DRUG, "map < 0", 0.15), Plan.stop()),
}


def study(seed: int, networks: int) -> Figures:
    world, test = cdeite.datasets.icu(1000, seed=seed), cdeite.datasets.icu(120, seed=TEST + seed)
    model = cdeite.GCDE(horizon=6, seed=seed, networks=networks, usual_care=True).fit(world.cohort)
    question = {"at": test.at, "after": AFTER}
    fixed = metrics.rmse(model.predict(test.cohort, plans=test.plans, **question), test.predict(**question))
    yield "fixed plans", "error, mmHg", fixed
    for name, plan in ADAPTIVE.items():
        began = time.process_time()
        forecast = model.predict(test.cohort, plans={name: plan}, **question)
        yield name, "CPU ms a subject", 1000 * (time.process_time() - began) / len(test.at)
        truth = test.predict(plans={name: plan}, **question)
        yield name, "error, mmHg", metrics.rmse(forecast, truth)
        yield name, "error over that of fixed plans", metrics.rmse(forecast, truth) / fixed
        yield name, "coverage of a measurement", metrics.coverage(forecast, truth)
        yield name, "coverage of the mean", metrics.coverage(forecast, truth, of="mean")
        yield name, "flagged", float(forecast["flagged"].mean())
        ours, true = (result["dose"].sel(after=6).mean(["subject", "plan"]) for result in (forecast, truth))
        for drug in true["treatment"][true > 0].values:
            yield name, f"{drug} over the true dose", float((ours / true).sel(treatment=drug))
    for name, (rule, schedule) in ALIKE.items():
        gap = model.effect(test.cohort, rule, versus=schedule, at=dict(list(test.at.items())[:30]), after=AFTER)
        yield f"{name} fires", "largest gap from its schedule, mmHg", float(abs(gap["mean"]).max())


if __name__ == "__main__":
    over_seeds(study, __doc__)
