"""What a fit leaves behind, and how it answers a question."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial, reduce
from itertools import zip_longest
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from cdeite.diagnostics.calibration import Calibration
from cdeite.diagnostics.checks import Check
from cdeite.diagnostics.natural_course import USUAL_CARE
from cdeite.diagnostics.positivity import Positivity, Summary, questions
from cdeite.diagnostics.relevance import Relevance
from cdeite.estimators.results import FAILED, Answer, Queries
from cdeite.heads import Head
from cdeite.models.data import chunks
from cdeite.models.ensemble import Ensemble, States
from cdeite.models.state import take
from cdeite.strategies.base import Arrays, Question, Strategy
from cdeite.strategies.fixed_plans import Encode, encode_histories
from irregular_data.clock import Clock
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision, Plans, Treatments, locate
from irregular_data.errors import DataError
from irregular_data.neighbours import without_outcomes
from irregular_data.plan import Plan
from irregular_data.policy import split
from irregular_data.scaling import Scaling

CHUNK_EVENTS = 1_000_000  # Cutting histories takes several times their memory, so it is done this many at a time.
POOLED = 64  # Where subjects have their own times, about this many are forecast together.


@dataclass(frozen=True, eq=False)
class Fitted:
    strategy: Strategy
    ensemble: Ensemble
    calibration: Calibration
    positivity: Positivity
    horizon: float  # In the training cohort's time unit.
    history: pd.DataFrame
    _: KW_ONLY
    unstated: Sequence[str] = ()  # Reasons for ending follow-up that were taken for censoring by default.
    relevance: Relevance | None = None  # An older file has none.
    checks: Sequence[Check] = ()
    # These two are about the training subjects, so a file holds neither.
    heads: Sequence[Head] = ()
    weights: pd.DataFrame | None = None

    @property
    def events(self) -> list[str]:
        return self.ensemble.regression.events

    @property
    def scaling(self) -> Scaling:
        return self.ensemble.layout.scaling

    def horizon_in(self, time_unit: str) -> float:
        return self.scaling.convert(self.horizon, time_unit)

    def decide(self, cohort: Cohort, at: Any) -> Decision:
        self.strategy.check(require_cohort(cohort))
        decision = self.strategy.decide(self.scaling, cohort, at)
        if not len(decision):
            raise DataError("No subject is asked about. Give a cohort, and an `at`, with at least one.")
        return decision

    def states(self, decision: Decision) -> States:
        records = self.strategy.records(decision)
        return encode_histories(self.ensemble, records.history, records.at)

    def times(self, after: Any, clock: Clock) -> Float[np.ndarray, " after"]:
        if isinstance(after, Mapping):
            raise DataError("This call compares subjects or plans at the same times. Give `after` as a list.")
        times = np.array([clock.duration(time, "after") for time in (after if np.ndim(after) else [after])])
        if not len(times):
            raise DataError("after is empty. Give at least one time.")
        if times.max() > (horizon := self.horizon_in(clock.unit)) * (1 + 1e-9):
            raise DataError(
                f"after={times.max():g} is past the model's horizon of {horizon:g} {clock.unit}s. "
                "Ask for an earlier time, or fit with a longer horizon."
            )
        return times

    def queries(self, decision: Decision, after: Any) -> tuple[Int[np.ndarray, " asked"], Queries]:
        """The positions of the subjects that `after` asks about, and their times."""
        clock = decision.cohort.clock
        if not isinstance(after, Mapping):
            return np.arange(len(decision)), self.times(after, clock)
        if not after:
            raise DataError("after names no subject. Give the times of at least one.")
        positions, own = locate(decision.cohort, list(after), "after, or in `at`,"), list(after.values())
        rows = [self.times(own[index], clock) for index in positions.argsort()]
        return np.sort(positions), np.array(list(zip_longest(*rows, fillvalue=np.nan))).T

    def answer(self, cohort: Cohort, at: Any, after: Any, plans: Mapping[str, Plans]) -> Answer:
        decision = self.decide(cohort, at)
        asked, times = self.queries(decision, after)
        return self.respond(decision.take(asked), times, plans)

    def respond(
        self,
        decision: Decision,
        after: Queries,
        plans: Mapping[str, Plans],
        encode: Encode | None = None,
        summary: Summary | None = None,
    ) -> Answer:
        """A stream gives `encode` and `summary`, since its decision holds only the end of each record."""
        doses = sum(decision.sizes(plan, np.nanmax(after)) for plan in plans.values())
        work = np.maximum((decision.cohort.counts + doses) / CHUNK_EVENTS, (after.ndim - 1) * after.shape[-1] / POOLED)
        parts = []
        for some in chunks(work, np.inf if self.strategy.couples else 1):
            own = after if after.ndim == 1 else after[some]
            known = summary and take(summary, some)
            encoded = encode and partial(_encode_among, encode, some)
            parts.append(self._estimate(decision.take(some), _pooled(own), plans, encoded, known).at(own))
        return self._flagged(Answer.join(parts, decision, after))

    def _flagged(self, answer: Answer) -> Answer:
        """With the flags that the question itself earns, and no number for a subject who is no longer at risk."""
        decision, times, plans = answer.decision, answer.times, list(answer.plans.values())
        void = questions.unanswerable(decision, self.events, times)
        flags = void | questions.doubtful(decision, plans, self.unstated, times)
        scores = {reason: 1.0 - flagged for reason, flagged in flags.items()} | answer.scores
        for check in (check for check in self.checks if check.check == USUAL_CARE and not check.passed):
            drug, policies = self.scaling.positions[check.outcome], (split(decision, plan, 0)[1] for plan in plans)
            is_usual = np.array([[drug in policy.usual for policy in each] for each in policies])
            scores[check.meaning] = np.where(is_usual.T[..., None], FAILED, 1)
        answer = replace(answer, scores=scores, slips=questions.too_late(decision, plans, times), checks=self.checks)
        return answer.without(reduce(np.logical_or, void.values())[:, 0])

    def _estimate(
        self,
        decision: Decision,
        times: Float[np.ndarray, " after"],
        plans: Mapping[str, Plans],
        encode: Encode | None,
        summary: Summary | None,
    ) -> Answer:
        unit, records = decision.cohort.time_unit, self.strategy.records(decision)
        if (given := without_outcomes(records.cohort)) is not records.cohort:  # Neighbours' outcomes are not doses.
            records = replace(records, cohort=given)
        summary = summary or self.positivity.summarise(records)

        def judge(subjects: Int[np.ndarray, " subjects"], courses: Sequence[Treatments]) -> Arrays:
            return self.positivity.judge(take(summary, subjects), courses, times, unit)

        estimate = self.strategy.answer(self.ensemble, Question(decision, plans, times, judge, encode))
        return Answer(self.ensemble, self.calibration, decision, plans, times, self.horizon_in(unit), *estimate)


def _pooled(after: Queries) -> Float[np.ndarray, " after"]:
    """The times to forecast everyone at. A forecast ignores the other times, so each subject can then keep its own."""
    return after if after.ndim == 1 else np.unique(after[~np.isnan(after)])


def _encode_among(encode: Encode, among: np.ndarray, positions: np.ndarray, history: Cohort) -> States:
    return encode(among[positions], history)


def named(plans: Mapping[str, Plans] | Plan | None) -> Mapping[str, Plans]:
    if plans is None or isinstance(plans, Plan):
        return {"continue": Plan()} if plans is None else {"plan": plans}
    if not isinstance(plans, Mapping) or not plans or not all(isinstance(name, str | Real) for name in plans):
        raise DataError(f"plans must map names to plans, as in {{'none': Plan.stop()}}; got {plans!r:.200}.")
    return plans


def require_cohort(cohort: object) -> Cohort:
    if not isinstance(cohort, Cohort):
        raise DataError(f"Expected a Cohort, but got a {type(cohort).__name__}. Read it with cdeite.read_events first.")
    return cohort
