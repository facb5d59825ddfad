"""Time `fit` and `predict` end to end, on the fused kernels and on the torch engine.

python benchmarks/estimator.py [--device cpu cuda] [--subjects 200 2000] [--backends auto torch]
"""

import argparse
import itertools
from functools import partial

from measure import median_seconds, seconds

import cdeite

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", nargs="+", default=["cpu"])
    parser.add_argument("--subjects", nargs="+", type=int, default=[2000])
    parser.add_argument("--backends", nargs="+", default=["auto"])
    parser.add_argument("--epochs", type=int)
    options = parser.parse_args()
    test = cdeite.datasets.icu(500, seed=1)
    query = {"after": [0.5, 1, 2, 4, 6], "plans": dict(list(test.plans.items())[:4])}
    print("| Device | Backend | Subjects | Fit, s | 500 subjects × 4 plans, s | 1 subject × 4 plans, ms |")
    print("|---|---|---|---|---|---|")
    for device, backend, subjects in itertools.product(options.device, options.backends, options.subjects):
        build = partial(cdeite.GCDE, horizon=6, device=device, solver=cdeite.Solver(backend=backend))
        build(epochs=1).fit(cdeite.datasets.icu(30).cohort).predict(test.cohort, at={0: 9}, **query)  # Compiles.
        model = build(epochs=options.epochs)
        fit = seconds(partial(model.fit, cdeite.datasets.icu(subjects).cohort))
        many = seconds(partial(model.predict, test.cohort, at=test.at, **query))
        one = median_seconds(partial(model.predict, test.cohort.subset([0]), at=12, **query))
        print(f"| {device} | {backend} | {subjects:,} | {fit:.1f} | {many:.2f} | {one * 1e3:.0f} |", flush=True)
