"""The leaderboard's tasks: a cohort to fit, and questions about other patients whose true answers are known."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import physionet
import xarray as xr
from seeds import TEST

import cdeite
from cdeite import metrics
from cdeite.simple_forecasts import last_value

ROOT = Path(__file__).resolve().parents[2] / "shared"


@dataclass(frozen=True)
class Task:
    train: cdeite.Cohort
    test: cdeite.Cohort
    question: dict[str, Any]  # The arguments of `predict`. The plan "none" is what effects are measured from.
    truth: xr.Dataset
    unit: float = 1.0  # Of the errors.
    weight: xr.DataArray | None = None  # How many patients each test subject stands for.

    @property
    def horizon(self) -> float:
        return max(self.question["after"])

    def score(self, model) -> dict[str, float]:
        forecast = model.predict(self.test, **self.question)
        effects = [
            result["mean"].drop_sel(plan="none") - result["mean"].sel(plan="none") for result in (forecast, self.truth)
        ]
        return {
            "error": self._average(metrics.rmse(forecast, self.truth, keep="subject") ** 2) ** 0.5 / self.unit,
            "effect error": self._average(metrics.rmse(*effects, keep="subject") ** 2) ** 0.5 / self.unit,
            "coverage": self._average(metrics.coverage(forecast, self.truth, keep="subject")),
        }

    def _average(self, values: xr.DataArray) -> float:
        return float((values if self.weight is None else values.weighted(self.weight)).mean(skipna=False))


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
    train, test = simulate(int(share * 1000), seed=seed), simulate(int(share * 30_000), seed=TEST + seed)
    # A few large tumours hold nearly all of the error. So all of those are asked about, and a sample of the rest.
    volume = last_value(test.cohort, "volume", test.at)
    chance = np.minimum(0.015 + volume / 300, 1)
    chance = chance[np.random.default_rng(seed).random(len(chance)) < chance]
    question = {"at": {subject: test.at[subject] for subject in chance.index}, "after": [1, 3, 5], "plans": test.plans}
    weight = xr.DataArray(1 / chance.rename_axis("subject"))
    cohort, unit = test.cohort.subset(chance.index), cdeite.datasets.MAX_VOLUME / 100
    return Task(train.cohort, cohort, question, test.predict(**question), unit, weight)


def semi_synthetic(root: Path, share: float, seed: int) -> Task:
    real = physionet.read(root / "data" / "physionet2012" / "set-a.tar.gz", int(share * 2000), physionet.FEW)
    train, test = cdeite.datasets.semi_synthetic(real, seed=seed, world=seed).split(0.5, seed)
    question = {"at": test.at, "after": train.horizon * np.array([0.2, 0.6, 1]), "plans": test.plans}
    return Task(train.cohort, test.cohort, question, test.predict(**question))


# Each takes the folder of outside data, the share of its full size, and a seed.
TASKS: dict[str, Callable[[Path, float, int], Task]] = {
    **{name: partial(world, name) for name in ("pressor", "clinic")},
    **{f"daily-{gamma}": partial(tumour, gamma, "regular") for gamma in (0, 4, 8)},
    **{f"irregular-{gamma}": partial(tumour, gamma, "informative") for gamma in (0, 4, 8)},
    "semi-synthetic": semi_synthetic,
}
