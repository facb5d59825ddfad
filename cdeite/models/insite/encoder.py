"""INSITE."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cdeite.estimators.model import Horizon
from cdeite.estimators.standalone import Standalone
from cdeite.heads.base import require_between
from cdeite.models.data import Positions, TrainingData
from cdeite.models.insite.basis import Basis
from cdeite.models.insite.discovery import Discovery
from cdeite.models.insite.system import System
from cdeite.models.insite.trajectory import Rollout, trace
from cdeite.strategies.fixed_plans import chunks
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, lists_options, require_known
from irregular_data.scaling import Scale
from solvers.threads import one_thread_each

RESTARTS = {"smoothed": None, "latest": 1.0, "first": 0.0}  # How far each reading pulls the state.
HALF_LIVES = (1.0, 4.0, 16.0)  # In usual gaps between outcomes.
COVARIATES, MOST_CANDIDATES = 4, 1500
CHUNK_EVENTS, MOST_EVENTS = 25_000, 1_000_000
MARGIN = 2.0  # States stay within this many times the cohort's range, beyond each end of it.


class INSITE(Standalone):
    """After INSITE (Kacprzyk and others, 2024): sparse differential equations, refined on each patient's own past.

    It assumes that the measured variables are the whole state, and that their dynamics are nearly deterministic and
    sparse in its basis. It has no weights and no balancing.

    Args:
        refine: Fit each patient's coefficients to their history. Otherwise everyone has the cohort's.
        restart: Forecast from the "first" reading, as in the paper, from the "latest", or from a "smoothed" state.
        covariates: The numeric covariates that get equations too. By default, the four that are measured most.
        half_lives: Of each bolus's exposures, in the cohort's time unit. By default, 1, 4 and 16 usual gaps.
        options: `seed`, `device` and `networks`, the number of bootstrap replicates. `epochs` has no effect.
    """

    member = System

    def __init__(
        self,
        horizon: Horizon,
        *,
        refine: bool = True,
        restart: str = "smoothed",
        covariates: Sequence[str] | None = None,
        half_lives: Sequence[float] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(horizon, **options)
        require_known("restart", restart, list(RESTARTS))
        require_known("value of refine", refine, [True, False])
        self.refine, self.restart = bool(refine), restart
        self.covariates = None if covariates is None else [*dict.fromkeys(map(str, np.ravel(covariates)))]
        self.half_lives = None if half_lives is None else np.ravel(half_lives).tolist()
        for life in self.half_lives or ():
            require_between(1e-9, math.inf, half_lives=life)

    def rescale(self, data: TrainingData) -> TrainingData:
        """Equations are in the user's own units, so nothing is taken in logs."""
        cohort, scaling = data.cohort, data.layout.scaling

        def plain(values: np.ndarray) -> Scale:
            return Scale.of_measurements(values, np.arange(len(values)), "continuous")

        scales = tuple(
            scale if scale.shift is None else plain(cohort.value[cohort.variable == index])
            for index, scale in enumerate(scaling.scales)
        )
        static = tuple(
            replace(one, scale=plain(cohort.static[one.name].dropna().to_numpy(float))) if one.scale else one
            for one in scaling.static
        )
        return replace(data, layout=replace(data.layout, scaling=replace(scaling, scales=scales, static=static)))

    def learn(self, data: TrainingData, seeds: Sequence[int]) -> list[System]:
        basis, outcomes = self._basis(data), data.layout.outcomes
        bounds, sample = _bounds(basis, data.cohort), _thinned(data, data.train, MOST_EVENTS)
        count = min(math.ceil(data.cohort.counts[sample].sum() / CHUNK_EVENTS), len(sample))
        parts, held = [sample[n::count] for n in range(count)], _thinned(data, data.validation, 2 * CHUNK_EVENTS)
        draws = [data.bootstrap(np.random.default_rng(seed)).cpu() for seed in seeds]
        with one_thread_each():
            *train, check = (basis.read(data.select(subjects), bounds) for subjects in (*parts, held))
            found: list[Discovery] = []
            for state in reversed(range(len(basis.states))):
                # A covariate's equation matters less, and learns from one part of the cohort.
                one = Discovery(basis, state, train if state < outcomes else train[:1], check, data.persons[held])
                one.search()
                found.insert(0, one)
                for record in (*train, check) if state >= outcomes else ():
                    trace(record, state, Rollout(record, state, one.terms).run(one.coefficients, one.gain))
            pull = RESTARTS[self.restart]
            gains = [one.gain if pull is None or one.state >= outcomes else pull for one in found]
            shape = {"variables": basis.variables, "half_lives": basis.half_lives, "gains": gains}
            members = [System(data.layout, seed, terms=[one.terms for one in found], **shape) for seed in seeds]
            for state, one in enumerate(found):
                penalty = one.penalty(gains[state]) if self.refine and state < outcomes else None
                replicates, scatter = one.replicates([draw[part] for part in parts] for draw in draws), one.scatter()
                for member, coefficients in zip(members, replicates, strict=True):
                    member.bounds.copy_(bounds)
                    member.equations[state].coefficients.copy_(coefficients)
                    member.equations[state].scatter.copy_(scatter)
                    if penalty is not None:
                        member.equations[state].penalty.copy_(penalty)
        return [member.to(data.device) for member in members]

    @property
    def population(self) -> pd.Series:
        """The cohort's coefficients by (variable, term), in the training cohort's units."""
        rows = [torch.cat([one.coefficients for one in system.equations]).cpu() for system in self._systems]
        return self._labelled(torch.stack(rows).mean(0, keepdim=True)).iloc[0].rename("coefficient")

    @property
    def equations(self) -> str:
        """The cohort's equations, one to a line. Time is in the training cohort's unit."""
        lines = []
        for variable, terms in self.population.groupby(level="variable", sort=False):
            parts = (f"{value:.4g}" + ("" if term == "1" else f" * {term}") for (_, term), value in terms.items())
            lines.append(f"d {variable}/dt = " + " + ".join(parts).replace("+ -", "- "))
        return "\n".join(lines)

    @lists_options
    def coefficients(self, cohort: Cohort, *, at: Any = None) -> pd.DataFrame:
        """Each subject's own coefficients from its history up to `at`: a row each, with `population`'s labels."""
        decision, committee, rows = self.fitted.decide(cohort, at), self.fitted.ensemble, []
        history = decision.history
        with one_thread_each():
            for subjects in chunks(history.counts, CHUNK_EVENTS):
                states = committee.advance(None, committee.layout.record(history.take(subjects), decision.at[subjects]))
                rows.append(torch.stack([torch.cat(state[1:], 1) for state in states]).mean(0))
        return self._labelled(torch.cat(rows)).set_axis(pd.Index(decision.cohort.subjects, name="subject"))

    @property
    def _systems(self) -> list[System]:
        return cast(list[System], self.fitted.ensemble.replicates)

    def _labelled(self, coefficients: Float[Tensor, "rows terms"]) -> pd.DataFrame:
        basis, equations = self._systems[0].basis, self._systems[0].equations
        rows = [
            (basis.states[n].name, *basis.describe(n, term)) for n, one in enumerate(equations) for term in one.terms
        ]
        *labels, units = zip(*rows, strict=True)
        columns = pd.MultiIndex.from_arrays(labels, names=["variable", "term"])
        return pd.DataFrame(coefficients.numpy() * units, columns=columns)

    def _basis(self, data: TrainingData) -> Basis:
        scaling = data.layout.scaling
        counts = np.bincount(data.cohort.variable, minlength=len(scaling.variables))
        numeric = [one.name for one in scaling.variables if one.role == "covariate" and not one.categories]
        measured = [name for name in numeric if counts[scaling.positions[name]]]
        names = self.covariates
        if names is None:
            names = sorted(measured, key=lambda name: -counts[scaling.positions[name]])[:COVARIATES]
        for name in names:
            require_known("numeric covariate", name, measured)
        variables = (*range(data.layout.outcomes), *sorted(scaling.positions[name] for name in names))
        lives = HALF_LIVES if self.half_lives is None else [life / scaling.time_scale for life in self.half_lives]
        basis = Basis(data.layout, variables, tuple(lives))
        if (count := len(basis.terms(0))) > MOST_CANDIDATES:
            raise DataError(
                f"INSITE would search {count:,} terms an equation, and the limit is {MOST_CANDIDATES:,}. Give fewer "
                "`covariates` or `half_lives`, or read the cohort with fewer static features or treatments."
            )
        return basis


def _thinned(data: TrainingData, subjects: Positions, events: int) -> Positions:
    return subjects[:: 1 + int(data.cohort.counts[subjects].sum()) // events]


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
