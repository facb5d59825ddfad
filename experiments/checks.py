"""Whether a fit's checks fail when it is starved of training, or of the models that read only what matters.

python experiments/checks.py [--root FOLDER] [--worlds NAME ...] [--seeds N]
"""

import argparse
import runpy
from itertools import product
from pathlib import Path

from tasks import ROOT

import cdeite

FAULTS = {"one epoch": {"epochs": 1}, "networks alone": {"linear": False, "networks": 2}}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=ROOT)
    parser.add_argument("--worlds", nargs="+", default=["crowded", "sedation", "shock", "pressor"])
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    for name, fault, seed in product(args.worlds, args.faults, range(args.seeds)):
        world = runpy.run_path(str(args.root / "tools" / "score.py"))["World"](args.root / "worlds" / name)
        model = cdeite.GCDE(horizon=max(world.after), seed=seed, **FAULTS[fault]).fit(world.training())
        print(f"\n{name}, {fault}, seed {seed}: effect error {world.score(model)['effect_rmse']:.2f}")
        print(model.checks_.to_string(), flush=True)
