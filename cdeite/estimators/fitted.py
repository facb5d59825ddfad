"""What a fit leaves behind, and how it answers a question."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import zip_longest
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from cdeite.diagnostics.calibration import Calibration
from cdeite.diagnostics.positivity import Positivity, Summary, questions
from cdeite.estimators.results import Answer, Queries
from cdeite.models.base import Committee
from cdeite.models.ensemble import Ensemble
from cdeite.models.forecast import State
from cdeite.models.readout import risks_of
from cdeite.strategies.fixed_plans import Encode, chunks, forecast
from cdeite.strategies.gformula import Simulator
from irregular_data.clock import Clock
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision, Plans, locate
from irregular_data.errors import DataError
from irregular_data.plan import Plan
from irregular_data.policy import is_adaptive
from irregular_data.scaling import Scaling

CHUNK_EVENTS = 1_000_000  # Cutting histories takes several times their memory, so it is done this many at a time.
POOLED = 64  # Where subjects have their own times, about this many are forecast together.


@dataclass(frozen=True, eq=False)
class Fitted:
    ensemble: Committee
    calibration: Calibration
    support: Positivity
    horizon: float  # In the training cohort's time unit.
    # Reasons for ending follow-up that were taken for censoring by default.
    unstated: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def events(self) -> list[str]:
        risks = risks_of(self.ensemble)
        return risks.events if risks else []

    @property
    def scaling(self) -> Scaling:
        return self.ensemble.layout.scaling

    def horizon_in(self, time_unit: str) -> float:
        return self.scaling.convert(self.horizon, time_unit)

    def decide(self, cohort: Cohort, at: Any) -> Decision:
        require_cohort(cohort)
        decision = Decision.of(self.scaling.align(cohort), at)
        if not len(decision):
            raise DataError("No subject is asked about. Give a cohort, and an `at`, with at least one.")
        return decision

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
        for some in chunks(work, 1):
            own = after if after.ndim == 1 else after[some]
            known = summary and Summary(*(part[some] for part in summary))
            encoded = encode and partial(_encode_among, encode, some)
            parts.append(self._forecast_all(decision.take(some), pooled(own), plans, encoded, known).at(own))
        return self.judged(Answer.join(parts, decision, after))

    def judged(self, answer: Answer) -> Answer:
        """With the flags that the question itself earns, and no number for a subject who is no longer at risk."""
        decision, times, plans = answer.decision, answer.times, list(answer.plans.values())
        void = questions.unanswerable(decision, self.events, times)
        flags = void | questions.doubtful(decision, plans, self.unstated, times)
        scores = {reason: 1.0 - flagged for reason, flagged in flags.items()} | answer.scores
        answer = replace(answer, scores=scores, slips=questions.too_late(decision, plans, times))
        return answer.without(reduce(np.logical_or, void.values())[:, 0])

    def _forecast_all(
        self,
        decision: Decision,
        times: Float[np.ndarray, " after"],
        plans: Mapping[str, Plans],
        encode: Encode | None,
        summary: Summary | None,
    ) -> Answer:
        unit = decision.cohort.time_unit
        question = (self.scaling, decision, plans, times, self.horizon_in(unit))
        summary, risks = summary or self.support.summarise(decision), risks_of(self.ensemble)
        needs_courses = (risks and risks.weights.numel()) or any(map(is_adaptive, plans.values()))
        if needs_courses and isinstance(self.ensemble, Ensemble) and self.ensemble.networks[0].decoder is None:
            simulator = Simulator(self.ensemble, self.support, decision, summary, times)
            return Answer(*question, *simulator.answer(plans, encode), self.events)
        courses = [decision.treatments(plan, times.max()) for plan in plans.values()]
        forecasts = forecast(self.ensemble, decision, courses, np.tile(times, (len(decision), 1)), encode)
        return Answer(*question, forecasts, self.support.judge(summary, courses, times, unit))


def pooled(after: Queries) -> Float[np.ndarray, " after"]:
    """The times to forecast everyone at. A forecast ignores the other times, so each subject can then keep its own."""
    return after if after.ndim == 1 else np.unique(after[~np.isnan(after)])


def _encode_among(encode: Encode, among: np.ndarray, positions: np.ndarray, history: Cohort) -> list[State]:
    return encode(among[positions], history)


def named(plans: Mapping[str, Plans] | Plan | None) -> Mapping[str, Plans]:
    if plans is None or isinstance(plans, Plan):
        return {"continue": Plan()} if plans is None else {"plan": plans}
    if not isinstance(plans, Mapping) or not plans or not all(isinstance(name, str | Real) for name in plans):
        raise DataError(f"plans must map names to plans, as in {{'none': Plan.stop()}}; got {plans!r:.200}.")
    return plans


def require_cohort(cohort: object, takes_graph: bool = False) -> None:
    if not isinstance(cohort, Cohort):
        raise DataError(f"Expected a Cohort, but got a {type(cohort).__name__}. Read it with cdeite.read_events first.")
    if cohort.graph is not None and not takes_graph:
        raise DataError(
            "This cohort has a graph, which would be ignored here. Only CFGODE, CAGODE and heads.GraphCoupling use "
            "one; to treat subjects as independent, pass cohort.with_graph(None)."
        )
