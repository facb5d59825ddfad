"""Forecasts for subjects that affect one another, by waveform relaxation on a clock that they share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from cdeite.estimators.fitted import Fitted, pooled, require_cohort
from cdeite.estimators.results import Answer
from cdeite.heads.graph import GraphCoupling
from cdeite.likelihoods.visits import DIGITS
from cdeite.models.data import TrainingData
from cdeite.models.ensemble import Ensemble
from cdeite.models.forecast import Forecast
from cdeite.strategies.fixed_plans import CHUNK_STEPS, Encode, chunks, forecast, join
from irregular_data.aggregation import Rows
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision, Plans, Treatments
from irregular_data.graph import Graph
from irregular_data.neighbours import Neighbours, decide_together, without_outcomes
from solvers.threads import one_thread_each


def in_blocks(data: TrainingData, coupling: GraphCoupling) -> TrainingData:
    """Hold out patches of the graph, so that most of a held-out subject's neighbours are held out too."""
    graph = coupling.graph_of(data.cohort)
    return replace(data, blocks=graph.blocks(data.persons))


def couple(data: TrainingData) -> TrainingData:
    """In training the neighbours are observed, so each subject is a record of its own again."""
    neighbours = Neighbours(data.layout.scaling)
    record = neighbours.record(data.cohort, data.ends)
    return replace(data, cohort=record, layout=replace(data.layout, scaling=neighbours.scaling(record)))


@dataclass(frozen=True, eq=False)
class Coupled(Fitted):
    ensemble: Ensemble
    coupling: GraphCoupling

    @cached_property
    def neighbours(self) -> Neighbours:
        return Neighbours.within(self.scaling)

    def decide(self, cohort: Cohort, at: Any) -> Decision:
        _, joint, asked = self._decide(cohort, at)
        return joint.take(asked)

    def answer(self, cohort: Cohort, at: Any, after: Any, plans: Mapping[str, Plans]) -> Answer:
        return self.cross(cohort, at, after, plans, [(name, name) for name in plans])

    def cross(
        self, cohort: Cohort, at: Any, after: Any, plans: Mapping[str, Plans], pairs: Sequence[tuple[str, str]]
    ) -> Answer:
        """For each pair of plans: every subject follows the first, among neighbours who fare as under the second."""
        decision, joint, asked = self._decide(cohort, at)
        named, queries = self.queries(decision.take(asked), after)
        asked, times, graph = asked[named], pooled(queries), self.coupling.graph_of(decision.cohort).at(decision.at)
        own = {name: decision.treatments(plan, times.max()) for name, plan in plans.items()}
        encode = self._encoded(joint)
        shown = dict(zip(own, self._relax(joint, graph, list(own.values()), times.max(), encode), strict=True))

        courses = [self.neighbours.course(graph, own[mine], own[theirs], shown[theirs]) for mine, theirs in pairs]
        forecasts = self._forecast(joint, courses, times, encode)
        given = [self.neighbours.course(graph, own[mine], own[theirs]) for mine, theirs in pairs]
        scores = self.support.assess(replace(joint, cohort=without_outcomes(joint.cohort)), given, times)
        answer = Answer(
            self.neighbours.own,
            decision.take(asked),
            {str(index): plans[mine] for index, (mine, _) in enumerate(pairs)},
            times,
            self.horizon_in(cohort.time_unit),
            Forecast(*(part.take(asked, -4) for part in forecasts)),
            {reason: score[asked] for reason, score in scores.items()},
        )
        return replace(self.judged(answer.at(queries)), plans=plans)

    def _decide(self, cohort: Cohort, at: Any) -> tuple[Decision, Decision, np.ndarray]:
        """Whole components; their histories with the neighbours' rows; and where those asked about are in them."""
        require_cohort(cohort, takes_graph=True)
        self.coupling.graph_of(cohort)
        decision, asked = decide_together(self.neighbours.own.align(cohort), at)
        return decision, Decision(self.neighbours.record(decision.history, decision.at), decision.at, True), asked

    def _encoded(self, joint: Decision) -> Encode:
        """Every sweep starts from the same states, so they are worked out once."""
        ensemble, history = self.ensemble, joint.history
        with one_thread_each():
            parts = [
                ensemble.advance(None, ensemble.layout.record(history.take(some), joint.at[some]))
                for some in chunks(history.counts / 2, CHUNK_STEPS[ensemble.device.type])
            ]
        states = [tuple(map(torch.cat, zip(*member, strict=True))) for member in zip(*parts, strict=True)]
        return lambda subjects, _: [tuple(part[subjects] for part in state) for state in states]

    def _forecast(self, joint: Decision, courses: list[Treatments], times: np.ndarray, encode: Encode) -> Forecast:
        """One plan at a time, so that a subject whom two plans treat alike gets the same round-off under both."""
        after = np.tile(times, (len(joint), 1))
        return join([forecast(self.ensemble, joint, [course], after, encode) for course in courses], -3)

    def _relax(self, joint: Decision, graph: Graph, own: list[Treatments], until: float, encode: Encode) -> list[Rows]:
        """Under each plan, every subject's expected latest outcomes at each tick before `until`, in standard units."""
        gap, outcomes = self.scaling.per_model_time(joint.cohort.time_unit), self.ensemble.layout.outcomes
        ticks = gap * np.arange(max(np.ceil(round(until / gap, DIGITS)), 1))
        latest = [scale.apply(joint.latest[:, index]) for index, scale in enumerate(self.scaling.scales[:outcomes])]
        shown = np.tile(np.nan_to_num(np.stack(latest, 1))[:, None], (len(own), 1, len(ticks), 1))
        owner, tick, variable = np.indices(shown.shape[1:]).reshape(3, -1)

        def rows() -> list[Rows]:
            return [Rows(owner, ticks[tick], variable, values.flatten()) for values in shown]

        # Each sweep settles one more tick for good, so more sweeps than ticks would change nothing.
        for _ in range(min(self.coupling.sweeps, len(ticks)) - 1):
            courses = [self.neighbours.course(graph, one, one, seen) for one, seen in zip(own, rows(), strict=True)]
            centre = self._forecast(joint, courses, ticks[1:], encode).centre
            for index, expected in enumerate(centre.transpose(2, 1, 0, 3)):
                shown[:, :, index + 1] = shown[:, :, index] + self._freshness * (expected - shown[:, :, index])
        return rows()

    @cached_property
    def _freshness(self) -> Float[np.ndarray, " outcomes"]:
        """The chance that an outcome is measured within a tick. In training, neighbours were seen only that often."""
        visits, random = self.ensemble.networks[0].visits, np.random.default_rng(0)
        times = random.choice(visits.gaps.cpu().numpy(), 10_000).cumsum()
        seen = random.choice(visits.patterns.cpu().numpy(), len(times))[:, : self.ensemble.layout.outcomes]
        return np.array([np.diff(times[read], prepend=0).clip(max=1).sum() / times[-1] for read in seen.T])
