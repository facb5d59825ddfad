"""Score estimators on worlds whose exact answers are known.

    python experiments/worlds.py [ESTIMATOR ...] [--worlds NAME ...] [--subjects N] [--seeds N] [--epochs N]

The worlds and their scorer are not part of the project. They are read from `worlds/` and `tools/score.py` in `--root`.
"""

import argparse
import operator
import runpy
import time
from itertools import product
from pathlib import Path

import pandas as pd
from tasks import ROOT

import cdeite

ESTIMATORS = ["Estimator", "TECDE", "SCIPNet", "TESARCDE", "CFODE", "GCDE"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("estimators", nargs="*", default=ESTIMATORS, help="names in cdeite; Estimator has no heads")
    parser.add_argument("--root", type=Path, default=ROOT)
    parser.add_argument("--worlds", nargs="+", default=["pressor", "clinic", "sedation", "shock", "crowded"])
    parser.add_argument("--subjects", type=int, help="train on the first so many")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--networks", type=int, help="by default, each estimator's own")
    parser.add_argument("--epochs", type=int, help="likewise")
    parser.add_argument("--output", type=Path, help="a CSV file, with a row per fit")
    args = parser.parse_args()
    if not (scorer := args.root / "tools" / "score.py").is_file():
        parser.error(f"There is no scorer at {scorer}. Give the folder that holds the worlds as --root.")
    options, rows = {name: value for name in ("networks", "epochs") if (value := getattr(args, name))}, []
    for name in args.worlds:
        world = runpy.run_path(str(scorer))["World"](args.root / "worlds" / name)
        cohort = world.training(args.subjects)
        for estimator, seed in product(args.estimators, range(args.seeds)):
            began = time.perf_counter()
            model = operator.attrgetter(estimator)(cdeite)(horizon=max(world.after), seed=seed, **options).fit(cohort)
            fit = {"world": name, "estimator": estimator, "seed": seed, "fit_seconds": time.perf_counter() - began}
            rows.append(fit | world.score(model) | {"failed a check": float(not model.checks_["passed"].all())})
            if args.output:
                pd.DataFrame(rows).to_csv(args.output, index=False)
    scores = pd.DataFrame(rows).drop(columns="seed").groupby(["world", "estimator"], sort=False)
    print(scores.agg(["mean", "std"] if args.seeds > 1 else "mean").round(2).to_string())
