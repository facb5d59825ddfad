"""How often the average effect's 90% interval covers 0, when sicker patients get more of drugs that do nothing.

python experiments/null_effect.py [--subjects 300] [--seeds 20]
"""

import argparse

import cdeite

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    covered = 0
    for seed in range(options.seeds):
        world = cdeite.datasets.icu(options.subjects, seed=seed, effect=0)
        model = cdeite.GCDE(horizon=world.horizon, seed=seed).fit(world.cohort)
        effect = model.average_effect(
            world.cohort, world.plans["high"], versus=world.plans["none"], at=world.at, after=4
        )
        mean, lower, upper = (effect[name].item() for name in ("mean", "lower", "upper"))
        covered += lower <= 0 <= upper
        print(f"seed {seed}: {mean:+.2f} mmHg ({lower:+.2f} to {upper:+.2f})", flush=True)
    print(f"The interval covers 0 in {covered} of {options.seeds} cohorts.")
