"""Discover a cohort's equations, and build a bootstrap replicate of them for each member."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from cdeite.models.base import SequenceModel
from cdeite.models.data import TrainingData
from cdeite.models.encoder import Encoder
from cdeite.models.insite.basis import Basis
from cdeite.models.insite.discovery import Discovery
from cdeite.models.insite.system import System
from cdeite.models.insite.trajectory import Recursion, trace
from cdeite.parts import require_between
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, require_known
from irregular_data.layout import Layout
from solvers.choice import Solver

RESTARTS = {"smoothed": None, "latest": 1.0, "first": 0.0}  # How far each reading pulls the state.
HALF_LIVES = (1.0, 4.0, 16.0)  # In usual gaps between outcomes.
COVARIATES, MOST_CANDIDATES = 4, 1500
CHUNK_EVENTS, MOST_EVENTS = 25_000, 1_000_000
MARGIN = 2.0  # States stay within this many times the cohort's range, beyond each end of it.


@dataclass(frozen=True)
class SparseEquations(Encoder):
    infused, takes_logs = False, False  # Equations are in the user's own units.
    takes_censored = False
    refine: bool
    restart: str
    covariates: Sequence[str] | None
    half_lives: Sequence[float] | None

    def __post_init__(self) -> None:
        require_known("restart", self.restart, list(RESTARTS))
        require_known("value of refine", self.refine, [True, False])
        for life in () if self.half_lives is None else np.ravel(self.half_lives).tolist():
            require_between(1e-9, math.inf, half_lives=life)

    def restore(self, layout: Layout, solver: Solver, seed: int, shape: Mapping[str, Any]) -> SequenceModel:
        return System(layout, seed, shape)

    def members(self, data: TrainingData, seeds: Sequence[int]) -> list[System]:
        basis, outcomes = self._basis(data), data.layout.outcomes
        bounds, sample = _bounds(basis, data.cohort), data.thinned(data.train, MOST_EVENTS)
        count = min(math.ceil(data.cohort.counts[sample].sum() / CHUNK_EVENTS), len(sample))
        parts, held = [sample[n::count] for n in range(count)], data.thinned(data.validation, 2 * CHUNK_EVENTS)
        draws = [data.bootstrap(np.random.default_rng(seed)).cpu() for seed in seeds]
        *train, check = (basis.read(data.select(subjects), bounds) for subjects in (*parts, held))
        found: list[Discovery] = []
        for state in reversed(range(len(basis.states))):
            # A covariate's equation matters less, and learns from one part of the cohort.
            one = Discovery(basis, state, train if state < outcomes else train[:1], check, data.persons[held])
            one.search()
            found.insert(0, one)
            for record in (*train, check) if state >= outcomes else ():
                trace(record, state, Recursion(record, state, one.terms).run(one.coefficients, one.gain))
        pull = RESTARTS[self.restart]
        gains = [one.gain if pull is None or one.state >= outcomes else pull for one in found]
        shape = {"variables": basis.variables, "half_lives": basis.half_lives, "gains": gains}
        members = [System(data.layout, seed, shape | {"terms": [one.terms for one in found]}) for seed in seeds]
        for state, one in enumerate(found):
            penalty = one.penalty(gains[state]) if self.refine and state < outcomes else None
            replicates, scatter = one.replicates([draw[part] for part in parts] for draw in draws), one.scatter()
            for member, coefficients in zip(members, replicates, strict=True):
                member.bounds.copy_(bounds)
                member.equations[state].coefficients.copy_(coefficients)
                member.equations[state].scatter.copy_(scatter)
                if penalty is not None:
                    member.equations[state].penalty.copy_(penalty)
        return members

    def _basis(self, data: TrainingData) -> Basis:
        scaling = data.layout.scaling
        counts = np.bincount(data.cohort.variable, minlength=len(scaling.variables))
        numeric = [one.name for one in scaling.variables if one.role == "covariate" and not one.categories]
        measured = [name for name in numeric if counts[scaling.positions[name]]]
        names = sorted(measured, key=lambda name: -counts[scaling.positions[name]])[:COVARIATES]
        if self.covariates is not None:
            names = [*dict.fromkeys(map(str, np.ravel(self.covariates)))]
        for name in names:
            require_known("numeric covariate", name, measured)
        variables = (*range(data.layout.outcomes), *sorted(scaling.positions[name] for name in names))
        if not variables:
            raise DataError("INSITE has no outcome or numeric covariate to find an equation for here. Use GCDE.")
        lives = HALF_LIVES if self.half_lives is None else (np.ravel(self.half_lives) / scaling.time_scale).tolist()
        basis = Basis(data.layout, variables, tuple(lives))
        if (count := len(basis.terms(0))) > MOST_CANDIDATES:
            raise DataError(
                f"INSITE would search {count:,} terms an equation, and the limit is {MOST_CANDIDATES:,}. Give fewer "
                "`covariates` or `half_lives`, or read the cohort with fewer static features or treatments."
            )
        return basis


def _bounds(basis: Basis, cohort: Cohort) -> Float[Tensor, "2 states"]:
    """A variable that is never negative stays so, and a binary one stays a chance."""
    bounds = []
    for index, state in zip(basis.variables, basis.states, strict=True):
        values = cohort.value[cohort.variable == index] / state.unit
        low, high = np.quantile(values, [0.001, 0.999])
        margin = MARGIN * max(high - low, 1)
        least = max(low - margin, 0) if values.min() >= 0 else low - margin
        bounds.append((least, 1 if cohort.variables[index].kind == "binary" else high + margin))
    return torch.tensor(bounds, dtype=torch.float64).T
