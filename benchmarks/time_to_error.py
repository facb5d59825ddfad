"""Time a baseline on the leaderboard's tasks, and then the shortest fit of GCDE whose error is no higher.

    PYTHONPATH=experiments OMP_NUM_THREADS=1 python benchmarks/time_to_error.py [--tasks pressor] [--baseline GNet]

Times are those of a whole `fit`, with its tuning and calibration. The baseline is timed at its defaults, and again
with as many networks and epochs as default GCDE has. GCDE gets two networks, and more epochs until it is as good.
"""

import argparse
import time
from functools import cache, partial
from pathlib import Path

from tasks import ROOT, TASKS, Task

import cdeite
from cdeite.models.data import EPOCHS

LADDER = (1, 2, 3, 5, 8, 12, 18, 25)


def trial(task: Task, estimator: type, **options: int) -> tuple[float, float]:
    """The fit's seconds, and its error."""
    began = time.perf_counter()
    model = estimator(horizon=task.horizon, **options).fit(task.train)
    return time.perf_counter() - began, task.score(model)["error"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["pressor", "clinic", "irregular-4"])
    parser.add_argument("--baseline", choices=cdeite.baselines.__all__, default="GNet")
    parser.add_argument("--root", type=Path, default=ROOT)
    args = parser.parse_args()
    baseline = getattr(cdeite.baselines, args.baseline)
    for estimator in (cdeite.GCDE, baseline):  # Compiled code loads on first use.
        estimator(horizon=2, epochs=1, networks=2).fit(cdeite.datasets.icu(20).cohort)
    for name in args.tasks:
        task = TASKS[name](args.root, 1, 0)
        ours = cache(partial(trial, task, cdeite.GCDE, networks=2))
        for label, options in (("default", {}), ("long", {"networks": 4, "epochs": EPOCHS})):
            seconds, error = trial(task, baseline, **options)
            epochs = next((epochs for epochs in LADDER if ours(epochs=epochs)[1] <= error), LADDER[-1])
            own_seconds, own_error = ours(epochs=epochs)
            print(
                f"{name}: {label} {args.baseline} {error:.3f} in {seconds:.1f} s; GCDE {own_error:.3f} in "
                f"{own_seconds:.1f} s at {epochs} epochs, {own_seconds / seconds:.2f} of the time",
                flush=True,
            )
