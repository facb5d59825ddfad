"""What a fit leaves behind, and how it answers a question."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float

from cdeite.estimators.calibration import Calibration
from cdeite.estimators.forecasting import Encode, chunks, forecast, join
from cdeite.estimators.results import Answer
from cdeite.models.committee import Committee
from cdeite.models.ensemble import Ensemble
from cdeite.rollouts.answers import Simulator, joined
from cdeite.rollouts.risks import risks_of
from cdeite.support import Summary, Support
from irregular_data.bedside import is_adaptive
from irregular_data.clock import Clock
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision, Plans
from irregular_data.errors import DataError
from irregular_data.plan import Plan
from irregular_data.scaling import Scaling

CHUNK_EVENTS = 1_000_000  # Cutting histories takes several times their memory, so it is done this many at a time.


@dataclass(frozen=True, eq=False)
class Fitted:
    ensemble: Committee
    calibration: Calibration
    support: Support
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
        times = np.array([clock.duration(time, "after") for time in (after if np.ndim(after) else [after])])
        if not len(times):
            raise DataError("after is empty. Give at least one time.")
        if times.max() > (horizon := self.horizon_in(clock.unit)) * (1 + 1e-9):
            raise DataError(
                f"after={times.max():g} is past the model's horizon of {horizon:g} {clock.unit}s. "
                "Ask for an earlier time, or fit with a longer horizon."
            )
        return times

    def answer(self, cohort: Cohort, at: Any, after: Any, plans: Mapping[str, Plans]) -> Answer:
        decision, parts = self.decide(cohort, at), []
        for subjects in chunks(decision.cohort.counts, CHUNK_EVENTS):
            answer = self.respond(decision.take(subjects), after, plans)
            parts.append((answer.forecast, answer.scores, answer.extras))
        forecasts, scores, extras = zip(*parts, strict=True)
        whole = replace(answer, decision=decision, forecast=join(forecasts, -4))
        return replace(whole, scores=joined(scores), extras=joined(extras))

    def respond(
        self,
        decision: Decision,
        after: Any,
        plans: Mapping[str, Plans],
        encode: Encode | None = None,
        summary: Summary | None = None,
    ) -> Answer:
        """A stream gives `encode` and `summary`, since its decision holds only the end of each record."""
        cohort = decision.cohort
        times = self.times(after, cohort.clock)
        question = (self.scaling, decision, plans, times, self.horizon_in(cohort.time_unit))
        summary, risks = summary or self.support.summarise(decision), risks_of(self.ensemble)
        needs_courses = (risks and risks.weights.numel()) or any(map(is_adaptive, plans.values()))
        if needs_courses and isinstance(self.ensemble, Ensemble) and self.ensemble.networks[0].decoder is None:
            simulator = Simulator(self.ensemble, self.support, decision, summary, times)
            return Answer(*question, *simulator.answer(plans, encode), self.events)
        courses = [decision.treatments(plan, times.max()) for plan in plans.values()]
        forecasts = forecast(self.ensemble, decision, courses, np.tile(times, (len(decision), 1)), encode)
        return Answer(*question, forecasts, self.support.judge(summary, courses, times, cohort.time_unit))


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
