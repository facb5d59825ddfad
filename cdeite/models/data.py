"""A cohort made ready for training: scaled, split by person, and turned into control paths."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from irregular_data.cohort import Cohort
from irregular_data.layout import Layout
from solvers.choice import Solver
from solvers.control import Control

HELD_OUT, MOST_HELD_OUT = 0.15, 1000  # The share of persons that validate, and a cap on their number.
CACHED_EVENTS = 5_000_000  # A larger cohort's paths are built a batch at a time.
SAMPLE_EVENTS = 100_000
EPOCHS = 25

Positions = Int[np.ndarray, " subjects"]
Job = Iterator[float]  # Work that yields the share of it that is done.


class Objective(NamedTuple):
    """What the training loop minimises."""

    name: str  # For `history_`.
    module: nn.Module
    loss: Callable[[Positions, float], Tensor]  # From a batch and the share of training done, to a mean loss.
    validate: Callable[[], Float[Tensor, " subjects"]]  # Each held-out subject's loss.
    random: np.random.Generator  # The one that `loss` draws from, which a checkpoint has to keep.
    pace: float = 1.0  # The share of the learning rate to use.
    epochs: float = EPOCHS  # For a cohort of middling size, if the user gave no number.
    most_updates: int | None = None  # It holds whatever the user gave.
    decay: float = 1.0  # The share of the weight decay to use.


class Trainer(Protocol):
    """What models and heads ask of `cdeite.training`, which imports them."""

    @property
    def epochs(self) -> int | None:
        """The number that the user gave."""

    @property
    def history(self) -> pd.DataFrame:
        """The losses of all that it has minimised."""

    def minimise(self, objective: Objective, data: TrainingData) -> Job: ...

    def run(self, jobs: Sequence[Job], label: str, device: torch.device) -> None: ...

    def mean(self, tensor: Tensor) -> Tensor:
        """Over the processes that share the fit, so that round-off cannot make one of them decide differently."""


@dataclass(frozen=True, eq=False)
class TrainingData:
    cohort: Cohort  # It has no rows past the end of follow-up.
    layout: Layout
    horizon: float  # In the model's time.
    solver: Solver
    device: torch.device
    seed: int
    trainer: Trainer
    events: Sequence[str] = ()  # The reasons for ending follow-up that are not censoring.
    blocks: Positions | None = None  # What is held out whole, if more than a person.

    def run(self, jobs: Sequence[Job], label: str) -> None:
        self.trainer.run(jobs, label, self.device)

    @property
    def persons(self) -> Positions:
        return self.cohort.persons

    @cached_property
    def is_held_out(self) -> np.ndarray:
        # Only persons with an outcome can validate, and at least one of them is left to train on.
        groups = self.persons if self.blocks is None else self.blocks
        candidates = np.unique(groups[self.cohort.is_informative])
        count = min(max(round(HELD_OUT * len(candidates)), min(10, len(candidates) // 3), 1), MOST_HELD_OUT)
        return np.isin(groups, np.random.default_rng(self.seed).permutation(candidates)[:count])

    @cached_property
    def train(self) -> Positions:
        return np.flatnonzero(~self.is_held_out & (self.cohort.counts > 0))

    @cached_property
    def validation(self) -> Positions:
        return np.flatnonzero(self.is_held_out & (self.cohort.counts > 0))

    @property
    def mean_events(self) -> float:
        return float(self.cohort.counts[self.train].mean())

    @cached_property
    def sample(self) -> Positions:
        """Training subjects who are few enough to solve at once."""
        return self.thinned(self.train, SAMPLE_EVENTS)

    @cached_property
    def mean_readings(self) -> float:
        return max(len(self.select(self.sample).readings), 1) / len(self.sample)

    def thinned(self, subjects: Positions, events: int) -> Positions:
        """Evenly spaced ones among these subjects, who have at most about so many events."""
        return subjects[:: 1 + int(self.cohort.counts[subjects].sum()) // events]

    def in_chunks(self, subjects: Positions) -> list[Positions]:
        """These subjects, in runs that are small enough to solve at once."""
        return [subjects[some] for some in chunks(self.cohort.counts[subjects], SAMPLE_EVENTS)]

    def bootstrap(self, random: np.random.Generator) -> Float[Tensor, " subjects"]:
        """Each subject's weight in a Bayesian bootstrap of the persons. Those who train average 1."""
        weights = random.exponential(size=self.persons.max() + 1)[self.persons]
        return torch.tensor(weights / weights[self.train].mean(), dtype=torch.float32, device=self.device)

    @cached_property
    def whole(self) -> Control | None:
        return self.layout.record(self.cohort, self.cohort.ends) if len(self.cohort.time) <= CACHED_EVENTS else None

    def select(self, subjects: Positions) -> Control:
        """These subjects' whole records, on the CPU. Each clock starts at 0."""
        if self.whole is None:
            return self.layout.record(self.cohort.take(subjects), self.cohort.ends[subjects])
        return self.whole.select(torch.from_numpy(subjects))


def chunks(work: np.ndarray, budget: float) -> list[Positions]:
    """Runs of positions whose work adds up to about the budget."""
    return np.split(np.arange(len(work)), np.flatnonzero(np.diff(np.cumsum(work) // budget)) + 1)
