"""A cohort made ready for training: scaled, split by person, and turned into control paths."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cdeite.training.process_group import ProcessGroup
from irregular_data.cohort import Cohort
from irregular_data.layout import Layout, until
from solvers.choice import Solver
from solvers.control import Control

HELD_OUT, MOST_HELD_OUT = 0.15, 1000  # The share of persons that validate, and a cap on their number.
CACHED_EVENTS = 5_000_000  # A larger cohort's paths are built a batch at a time.
SAMPLE_EVENTS = 100_000
Positions = Int[np.ndarray, " subjects"]


def followed(cohort: Cohort) -> tuple[Cohort, Float[np.ndarray, " subjects"]]:
    """The rows up to the end of each subject's follow-up, and those ends."""
    return until(cohort, cohort.ends), cohort.ends


@dataclass(frozen=True, eq=False)
class TrainingData:
    cohort: Cohort
    ends: Float[np.ndarray, " subjects"]
    layout: Layout
    horizon: float  # In the model's time.
    solver: Solver
    device: torch.device
    seed: int
    epochs: int | None = None
    team: ProcessGroup = field(default_factory=ProcessGroup)
    checkpoints: Path | None = None  # What the names of checkpoint files begin with.
    blocks: Positions | None = None  # What is held out whole, if more than a person.

    @property
    def persons(self) -> Positions:
        return self.cohort.persons

    @cached_property
    def is_held_out(self) -> np.ndarray:
        # Only persons with an outcome can validate, and at least one of them is left to train on.
        measured = np.logical_or.reduceat(
            np.append(self.cohort.variable < self.layout.outcomes, False), self.cohort.offsets[:-1]
        )
        groups = self.persons if self.blocks is None else self.blocks
        candidates = np.unique(groups[measured & (self.cohort.counts > 0)])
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
        """Training subjects from all through the cohort, few enough to solve at once."""
        return self.train[:: 1 + int(self.mean_events * len(self.train)) // SAMPLE_EVENTS]

    def bootstrap(self, random: np.random.Generator) -> Float[Tensor, " subjects"]:
        """Each subject's weight in a Bayesian bootstrap of the persons. Those who train average 1."""
        weights = random.exponential(size=self.persons.max() + 1)[self.persons]
        return torch.tensor(weights / weights[self.train].mean(), dtype=torch.float32, device=self.device)

    @cached_property
    def whole(self) -> Control | None:
        return self.layout.record(self.cohort, self.ends) if len(self.cohort.time) <= CACHED_EVENTS else None

    def select(self, subjects: Positions) -> Control:
        """These subjects' whole records, on the CPU. Each clock starts at 0."""
        if self.whole is None:
            return self.layout.record(self.cohort.take(subjects), self.ends[subjects])
        return self.whole.select(torch.from_numpy(subjects))
