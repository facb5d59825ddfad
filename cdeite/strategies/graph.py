"""Any strategy on a graph. Subjects that affect one another are forecast together, by waveform relaxation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import numpy as np
from jaxtyping import Float, Int

from cdeite.heads.graph import GraphCoupling
from cdeite.likelihoods.visits import DIGITS
from cdeite.models.base import SequenceModel
from cdeite.models.data import TrainingData
from cdeite.models.encoder import Encoder
from cdeite.models.ensemble import Ensemble
from cdeite.models.forecast import Forecast
from cdeite.models.state import take
from cdeite.strategies.base import Estimate, Question, Strategy
from cdeite.strategies.fixed_plans import encode_histories, forecast
from irregular_data.aggregation import Rows
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision
from irregular_data.neighbours import Neighbours, decide_together
from irregular_data.scaling import Scaling


@dataclass(frozen=True, eq=False, kw_only=True)
class JointDecision(Decision):
    """Subjects being asked about, among all those connected to them."""

    connected: Decision
    joint: Decision  # The histories of `connected`, with their neighbours' rows.
    positions: Int[np.ndarray, " subjects"]  # In those two.

    def take(self, positions: Int[np.ndarray, " kept"]) -> JointDecision:
        own = super().take(positions)
        return replace(self, cohort=own.cohort, at=own.at, positions=self.positions[positions])


@dataclass(frozen=True)
class OnGraph(Strategy):
    couples = True
    alone: Strategy
    coupling: GraphCoupling
    others: Mapping[str, str] = field(default_factory=dict)  # For a plan's name, that of the neighbours', if another.

    @property
    def blends(self) -> bool:
        return self.alone.blends

    def member(self, encoder: Encoder, model: SequenceModel) -> SequenceModel:
        return self.alone.member(encoder, model)

    def check(self, cohort: Cohort) -> None:
        self.coupling.graph_of(cohort)

    def prepare(self, data: TrainingData, rescale: Callable[[TrainingData], TrainingData]) -> TrainingData:
        """In training the neighbours are observed, so each subject is a record of its own again."""
        # Patches of the graph are held out, so that most of a held-out subject's neighbours are held out too.
        data = rescale(replace(data, blocks=self.coupling.graph_of(data.cohort).blocks(data.persons)))
        neighbours = Neighbours(data.layout.scaling)
        record = neighbours.record(data.cohort, data.cohort.ends)
        return replace(data, cohort=record, layout=replace(data.layout, scaling=neighbours.scaling(record)))

    def decide(self, scaling: Scaling, cohort: Cohort, at: Any) -> JointDecision:
        neighbours = Neighbours.within(scaling)
        connected, asked = decide_together(neighbours.own.align(cohort), at)
        joint, own = (
            Decision(neighbours.record(connected.history, connected.at), connected.at, True),
            connected.take(asked),
        )
        return JointDecision(
            own.cohort, own.at, own.whole, own.everyone, connected=connected, joint=joint, positions=asked
        )

    def records(self, decision: Decision) -> Decision:
        return cast(JointDecision, decision).joint.take(cast(JointDecision, decision).positions)

    def answer(self, ensemble: Ensemble, question: Question) -> Estimate:
        decision, after = cast(JointDecision, question.decision), question.after
        connected, joint, asked = decision.connected, decision.joint, decision.positions
        graph, neighbours = (
            self.coupling.graph_of(connected.cohort).at(connected.at),
            Neighbours.within(ensemble.layout.scaling),
        )
        own = {name: connected.treatments(plan, after.max()) for name, plan in question.plans.items()}
        states = encode_histories(ensemble, joint.history, joint.at)  # Every sweep starts from the same.

        def solve(mine: str, theirs: str, shown: Rows, times: Float[np.ndarray, " after"]) -> Forecast:
            """One plan at a time, so that a subject whom two plans treat alike gets the same round-off under both."""
            course, each = neighbours.course(graph, own[mine], own[theirs], shown), np.tile(times, (len(joint), 1))
            return forecast(ensemble, joint, [course], each, lambda subjects, _: take(states, subjects))

        pairs = [(name, self.others.get(name, name)) for name in own]
        shown = {
            name: self._relax(ensemble, joint, partial(solve, name, name), after.max())
            for name in {*dict(pairs).values()}
        }
        forecasts = Forecast.join([solve(mine, theirs, shown[theirs], after) for mine, theirs in pairs], -3)
        given = [neighbours.course(graph, own[mine], own[theirs]).take(asked) for mine, theirs in pairs]
        return Estimate(
            Forecast(*(part.take(asked, -4) for part in forecasts)), question.judge(np.arange(len(asked)), given), {}
        )

    def _relax(
        self, ensemble: Ensemble, joint: Decision, solve: Callable[[Rows, np.ndarray], Forecast], until: float
    ) -> Rows:
        """Every subject's expected latest outcomes at each tick before `until`, in standard units."""
        scaling, outcomes, freshness = ensemble.layout.scaling, ensemble.layout.outcomes, _freshness(ensemble)
        gap = scaling.per_model_time(joint.cohort.time_unit)
        ticks = gap * np.arange(max(np.ceil(round(until / gap, DIGITS)), 1))
        latest = [scale.apply(joint.latest[:, index]) for index, scale in enumerate(scaling.scales[:outcomes])]
        shown = np.tile(np.nan_to_num(np.stack(latest, 1))[:, None], (1, len(ticks), 1))
        owner, tick, variable = np.indices(shown.shape).reshape(3, -1)
        # Each sweep settles one more tick for good, so more sweeps than ticks would change nothing.
        for _ in range(min(self.coupling.sweeps, len(ticks)) - 1):
            centre = solve(Rows(owner, ticks[tick], variable, shown.flatten()), ticks[1:]).centre[:, 0]
            for index, expected in enumerate(centre.swapaxes(0, 1)):
                shown[:, index + 1] = shown[:, index] + freshness * (expected - shown[:, index])
        return Rows(owner, ticks[tick], variable, shown.flatten())


def _freshness(ensemble: Ensemble) -> Float[np.ndarray, " outcomes"]:
    """The chance that an outcome is measured within a tick. In training, neighbours were seen only that often."""
    visits, random = ensemble.visits, np.random.default_rng(0)
    times = random.choice(visits.gaps.numpy(), 10_000).cumsum()
    seen = random.choice(visits.patterns.numpy(), len(times))[:, : ensemble.layout.outcomes]
    return np.array([np.diff(times[read], prepend=0).clip(max=1).sum() / times[-1] for read in seen.T])
