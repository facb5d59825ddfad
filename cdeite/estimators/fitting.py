"""The steps of a fit, which are the same for every method."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cdeite.diagnostics.calibration import Calibration
from cdeite.diagnostics.checks import Check, check_fit
from cdeite.diagnostics.natural_course import check_natural_course
from cdeite.diagnostics.positivity import Positivity
from cdeite.diagnostics.relevance import Relevance
from cdeite.estimators.fitted import Fitted
from cdeite.heads import Head
from cdeite.likelihoods.gaussian import SELDOM
from cdeite.models.base import SequenceModel
from cdeite.models.data import TrainingData
from cdeite.models.encoder import Encoder
from cdeite.models.ensemble import Ensemble
from cdeite.models.nonlinear import NonlinearStateSpace
from cdeite.strategies.base import Strategy
from cdeite.training.members import fit_ensemble
from cdeite.training.natural_gradient import linear_model_for
from cdeite.training.scales import on_best_scales, on_plain_scales
from irregular_data.alignment import with_a_measurement
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError
from irregular_data.layout import until
from irregular_data.leaks import refuse_leaks
from irregular_data.neighbours import without_outcomes
from irregular_data.privacy import pool_rare
from irregular_data.readers.subjects import WITHOUT_EVENTS
from irregular_data.scaling import Scaling
from solvers.choice import Solver
from solvers.seeding import Seeded
from solvers.threads import one_thread_each

MAX_HORIZON = 10_000  # In usual gaps between outcomes, each of which a forecast steps through.


@dataclass(frozen=True)
class Method:
    """What an estimator's settings come to."""

    encoder: Encoder
    heads: Sequence[Head]
    strategy: Strategy
    solver: Solver

    def member(self, model: SequenceModel, device: torch.device) -> SequenceModel:
        """One of the encoder's models, with what the strategy and the heads add to its form."""
        member = self.strategy.member(self.encoder, model)
        if any(head.diffusion for head in self.heads):
            member.add_noise()
        for parameter in member.parameters():  # Whatever the caller has made torch's default.
            parameter.data = parameter.data.float()
        return member.to(device)

    def fit(self, data: TrainingData, networks: int, horizon: float) -> Fitted:
        """`horizon` is in the cohort's time unit."""
        self._require_exact(data.cohort)
        heads = [copy.copy(head) for head in self.heads]  # Another model may share the originals.
        # Train from this seed with gradients on, whatever the caller and other threads do with torch.
        with Seeded(data.seed), one_thread_each(), torch.inference_mode(False), torch.enable_grad():
            data = self.strategy.prepare(data, on_best_scales if self.encoder.takes_logs else on_plain_scales)
            seeds = np.random.SeedSequence(data.seed).generate_state(networks).tolist()
            relevance, has_outcomes = Relevance.fit(data), data.layout.outcomes > 0
            # The shares of a blend are learned on the outcomes. In one, the networks matter less, so there are fewer.
            blends = self.strategy.blends and has_outcomes
            own = seeds[: max(networks // 2, 2)] if blends else seeds
            members = [self.member(model, data.device) for model in self.encoder.members(data, own)]
            for head in heads:
                head.prepare(data)
            ensemble = _blended(members, relevance, seeds) if blends else Ensemble(members)

            def assess() -> tuple[Calibration, list[Check]]:
                checks = check_fit(ensemble, data, relevance) if self.strategy.simulates and has_outcomes else []
                return Calibration.fit(ensemble, data), checks

            (calibration, checks), weights = fit_ensemble(ensemble, heads, data, assess)
            self.strategy.complete(ensemble, data, relevance.columns)
            # The filters' own forecasts are not those of an outcome that has its own likelihood.
            checks = [check for check in checks if check.outcome not in ensemble.regression.likelihoods]
            checks += check_natural_course(ensemble, data)
        positivity = Positivity.fit(without_outcomes(data.cohort), data.layout.scaling, horizon, relevance.ranked)
        return Fitted(
            self.strategy,
            ensemble.eval(),
            calibration,
            positivity,
            horizon,
            data.trainer.history,
            relevance=relevance,
            checks=checks,
            heads=heads,
            weights=weights,
        )

    def _require_exact(self, cohort: Cohort) -> None:
        for name, share in zip(cohort.names("outcome"), cohort.censored_shares, strict=False):
            if share > SELDOM and not self.encoder.takes_censored:
                raise DataError(
                    f"{share:.0%} of {name!r} is censored, as <0.5 is, and this estimator would take each limit for a "
                    "value. Use GCDE, or read the cohort with censored='half', 'limit' or 'omit'."
                )


def _blended(members: Sequence[SequenceModel], relevance: Relevance, seeds: Sequence[int]) -> Ensemble:
    """The members read every variable, and the state space models only those that matter."""
    layout, columns = relevance.layout, relevance.columns
    nonlinear = [NonlinearStateSpace(layout, seed, sorted(columns)) for seed in seeds[1:]]
    return Ensemble(members, nonlinear, linear_model_for(layout, columns))


def learnable(cohort: Cohort, horizon: float, known_in_advance: Sequence[str]) -> tuple[Cohort, Scaling]:
    """The rows that a fit may learn from, checked, and their default scales."""
    cohort = until(cohort, cohort.ends)
    _require_learnable(cohort)
    refuse_leaks(cohort := pool_rare(cohort), known_in_advance)
    scaling = Scaling.of(cohort := with_a_measurement(cohort), horizon=horizon)
    if horizon > MAX_HORIZON * scaling.time_scale:
        raise DataError(
            f"horizon={horizon:g} is over {MAX_HORIZON:,} times the usual gap between outcomes, {scaling.time_scale:g} "
            f"{cohort.time_unit}s. Check the time unit, or shorten the horizon."
        )
    return cohort, scaling


def _require_learnable(cohort: Cohort) -> None:
    occurs = np.zeros(len(cohort.variables), bool)
    is_dose = np.array([variable.is_rate or variable.kind == "bolus" for variable in cohort.variables])
    occurs[cohort.variable[~is_dose[cohort.variable] | (cohort.value != 0)]] = True
    for variable, present in zip(cohort.variables, occurs, strict=True):
        if variable.role != "covariate" and not present:
            found = [other.name for other, there in zip(cohort.variables, occurs, strict=True) if there]
            raise DataError(
                f"The {variable.role} {variable.name!r} never occurs in this cohort, whose variables are {found}. "
                "Check its spelling, or leave it out."
            )
    if not cohort.names("outcome"):
        _require_everyone(cohort)
    if (count := len(np.unique(cohort.persons[cohort.is_informative]))) < 2:
        what = "an outcome" if cohort.names("outcome") else "a timed row"
        raise DataError(f"Only {count} person has {what}. A fit needs one to learn from and one to check on.")


def _require_everyone(cohort: Cohort) -> None:
    """With no outcome to give them rows, the untreated are the ones who would go missing."""
    if absent := cohort.audit.get(WITHOUT_EVENTS):
        raise DataError(
            f"{absent:,} subjects of follow_up have no row among the events, so they were left out. If they were "
            "untreated, that would bias every risk. Give each a row, such as a dose of 0, or drop them from follow_up."
        )
    for subject in cohort.subjects[(cohort.counts == 0) & (cohort.starts == cohort.ends) & (cohort.ends != 0)][:1]:
        raise DataError(
            f"Subject {subject} has no timed row, so its time at risk is unknown. Give follow_up a `start`."
        )
