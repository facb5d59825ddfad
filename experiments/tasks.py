"""The leaderboard's tasks: a cohort to fit, and questions about other patients whose true answers are known."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

import cdeite
from cdeite import metrics

ROOT = Path(__file__).resolve().parents[2] / "shared"
TEST = 1000  # Added to a seed to draw its test cohort.


@dataclass(frozen=True)
class Task:
    train: cdeite.Cohort
    test: cdeite.Cohort
    question: dict[str, Any]  # The arguments of `predict`. The plan "none" is what effects are measured from.
    truth: xr.Dataset
    unit: float = 1.0  # Of the errors.

    @property
    def horizon(self) -> float:
        return max(self.question["after"])

    def score(self, model) -> dict[str, float]:
        forecast = model.predict(self.test, **self.question)
        effects = (
            part["mean"].drop_sel(plan="none") - part["mean"].sel(plan="none") for part in (forecast, self.truth)
        )
        return {
            "error": metrics.rmse(forecast, self.truth) / self.unit,
            "effect error": metrics.rmse(*effects) / self.unit,
            "coverage": metrics.coverage(forecast, self.truth),
        }


def world(name: str, root: Path, share: float, seed: int) -> Task:
    source = runpy.run_path(str(root / "tools" / "score.py"))["World"](root / "worlds" / name)
    train, test = (source.read(source.folder / f"{part}.csv.gz") for part in ("train", "test"))
    truth = source.truth.expand_dims(outcome=train.names("outcome"))
    draw = truth["loc"] + truth["scale"] * np.random.default_rng(seed).normal(size=truth["loc"].shape)
    truth = truth.assign(draw=np.exp(draw) if source.task["log_outcome"] else draw)
    question = {"at": source.at, "after": source.after, "plans": source.plans}
    return Task(train.subset(train.subjects[: int(share * len(train))]), test, question, truth)


def tumour(confounding: float, sampling: str, root: Path, share: float, seed: int) -> Task:
    simulate = partial(cdeite.datasets.tumour, confounding=confounding, sampling=sampling)
    train, test = simulate(int(share * 1000), seed=seed), simulate(int(share * 2000), seed=TEST + seed)
    question = {"at": test.at, "after": [1, 3, 5], "plans": test.plans}
    return Task(train.cohort, test.cohort, question, test.predict(**question), cdeite.datasets.MAX_VOLUME / 100)


# Each takes the folder of outside data, the share of its full size, and a seed.
TASKS: dict[str, Callable[[Path, float, int], Task]] = {
    **{name: partial(world, name) for name in ("pressor", "clinic")},
    **{f"daily-{gamma}": partial(tumour, gamma, "regular") for gamma in (0, 4, 8)},
    **{f"irregular-{gamma}": partial(tumour, gamma, "informative") for gamma in (0, 4, 8)},
}
