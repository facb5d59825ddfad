"""Fit every estimator on every task, and write the tables. Run it again to carry on from where it stopped.

    python experiments/leaderboard.py [--quick] [--root FOLDER] [--output FOLDER]

Each fit gets one core, and its result a file of its own. Delete a file to redo that fit. An estimator picks its
settings on held-out training subjects. `--root` holds the outside data: worlds/, tools/score.py
and data/physionet2012/.
"""

import argparse
import json
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from tasks import ROOT, TASKS, Task

from cdeite.estimators.catalogue import CATALOGUE
from irregular_data.files import atomic

DECODERS = ["TECDE", "SCIPNet", "TESARCDE", "CFODE", "LipCDE", "LipSCDE"]
# They cost the most, so they get two networks, as the baselines do, and fewer epochs on the larger tasks.
DECODER_EVENTS, DECODER_EPOCHS = 1_000_000, (8, 25)
BASELINES = ["MSM", "RMSN", "CRN", "GNet", "CausalTransformer", "IteratedGComputation", "GRU"]
ESTIMATORS = ["GCDE", *DECODERS, "INSITE", *BASELINES]
QUICK_SHARE = 0.1
FORMATS = {"error": "{:.3f}", "effect error": "{:.3f}", "coverage": "{:.0%}", "fit seconds": "{:.0f}"}


class Entry(NamedTuple):
    seed: int
    task: str
    estimator: str

    def file(self, folder: Path) -> Path:
        return folder / f"{self.task}.{self.estimator}.{self.seed}.json"


@lru_cache(maxsize=1)
def build(name: str, root: Path, share: float, seed: int) -> Task:
    return TASKS[name](root, share, seed)


def _options(estimator: str, task: Task, quick: bool) -> dict[str, int]:
    if quick:
        return {"networks": 2, "epochs": 3}
    epochs = int(np.clip(DECODER_EVENTS / len(task.train.time), *DECODER_EPOCHS))
    return {"networks": 2, "epochs": epochs} if estimator in DECODERS else {}


def run(entry: Entry, root: Path, folder: Path, quick: bool) -> None:
    task = build(entry.task, root, QUICK_SHARE if quick else 1, entry.seed)
    estimator, options = CATALOGUE[entry.estimator], _options(entry.estimator, task, quick)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        began = time.process_time()
        model = estimator(horizon=task.horizon, seed=entry.seed, **options).fit(task.train)
    figures = {"fit seconds": time.process_time() - began} | task.score(model)
    with atomic(entry.file(folder)) as temporary:
        Path(temporary).write_text(json.dumps(entry._asdict() | figures))
    print(*entry, *(f"{name} {value:.3f}" for name, value in figures.items()), flush=True)


def tables(results: pd.DataFrame) -> str:
    """Means over the seeds, with the lowest error on each task in bold. Times are those of the first seed."""
    results.loc[results["seed"] > 0, "fit seconds"] = None
    sections = []
    for figure, style in FORMATS.items():
        means = results.groupby(["estimator", "task"], sort=False)[figure].mean(skipna=figure == "fit seconds")
        means = means.unstack(sort=False)
        cells = means.map(style.format)
        if "error" in figure:
            cells = cells.mask(means == means.min(), "**" + cells + "**")
        rows = [["", *cells.columns], ["---"] * (1 + cells.shape[1]), *cells.reset_index().to_numpy()]
        sections.append(f"### {figure.capitalize()}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows))
    return "\n".join(sections)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="one seed, a tenth of the subjects and three epochs")
    parser.add_argument("--root", type=Path, default=ROOT)
    parser.add_argument("--output", type=Path, default=Path("build/leaderboard"))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--estimators", nargs="+", choices=ESTIMATORS, default=ESTIMATORS)
    parser.add_argument("--seeds", nargs="+", type=int, help="by default 0 1 2")
    parser.add_argument("--jobs", type=int, default=2, help="fits at once")
    args = parser.parse_args()
    if not args.root.is_dir() and not all(name.startswith(("daily", "irregular")) for name in args.tasks):
        parser.error(f"There is no outside data at {args.root}. Give --root, or only tumour tasks as --tasks.")
    folder = args.output / ("quick" if args.quick else "full")
    folder.mkdir(parents=True, exist_ok=True)
    seeds = args.seeds or range(1 if args.quick else 3)
    entries = [Entry(*parts) for parts in product(seeds, args.tasks, args.estimators)]
    os.environ["OMP_NUM_THREADS"] = "1"  # The workers read it as they start.
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        missing = [entry for entry in entries if not entry.file(folder).exists()]
        list(pool.map(partial(run, root=args.root, folder=folder, quick=args.quick), missing))
    text = tables(pd.DataFrame([json.loads(entry.file(folder).read_text()) for entry in entries]))
    (folder / "leaderboard.md").write_text(text)
    print(text)
