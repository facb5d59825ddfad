"""The interface of a strategy, and the simplest one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from cdeite.models.base import SequenceModel
from cdeite.models.data import TrainingData
from cdeite.models.encoder import Encoder
from cdeite.models.ensemble import Ensemble
from cdeite.models.forecast import Forecast
from cdeite.strategies.fixed_plans import Encode, forecast
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision, Plans, Treatments
from irregular_data.errors import DataError
from irregular_data.scaling import Scaling

Arrays = dict[str, np.ndarray]  # Each begins with (subjects, plans, after).


class Question(NamedTuple):
    decision: Decision
    plans: Mapping[str, Plans]
    after: Float[np.ndarray, " after"]
    # Scores the positivity of some courses of treatment for the subjects at these positions.
    judge: Callable[[Int[np.ndarray, " subjects"], Sequence[Treatments]], Arrays]
    encode: Encode | None = None  # A stream's, which has its patients' states already.


class Estimate(NamedTuple):
    forecast: Forecast
    scores: Arrays  # From `Question.judge`.
    extras: Arrays  # From rollouts: "dose", "quantiles" and the fields of `Survival`, as a mean and its deviations.


class Strategy(ABC):
    """How an ensemble is set up to answer plans, and how it answers them."""

    simulates: ClassVar[bool] = False  # Whether it rolls out courses, as rules, events and likelihoods need.
    couples: ClassVar[bool] = False  # Whether one subject's answer depends on the others.

    @abstractmethod
    def member(self, encoder: Encoder, model: SequenceModel) -> SequenceModel:
        """The encoder's model, with whatever this strategy adds to it."""

    @property
    def blends(self) -> bool:
        """Whether to blend the members with state space models."""
        return False

    def check(self, cohort: Cohort) -> None:
        if cohort.graph is not None:
            raise DataError(
                "This cohort has a graph, which would be ignored here. Only CFGODE, CAGODE and heads.GraphCoupling use "
                "one; to treat subjects as independent, pass cohort.with_graph(None)."
            )

    def prepare(self, data: TrainingData, rescale: Callable[[TrainingData], TrainingData]) -> TrainingData:
        """The records that the members learn from."""
        return rescale(data)

    def complete(self, ensemble: Ensemble, data: TrainingData, columns: Sequence[int]) -> None:
        """Fit any auxiliary models, once the members are trained. `columns` are the readings that matter most."""
        return

    def decide(self, scaling: Scaling, cohort: Cohort, at: Any) -> Decision:
        return Decision.of(scaling.align(cohort), at)

    def records(self, decision: Decision) -> Decision:
        """The subjects' records as the members read them."""
        return decision

    def answer(self, ensemble: Ensemble, question: Question) -> Estimate:
        """Plans that are fixed in advance need only the members' own forecasts."""
        decision, plans, after, judge, encode = question
        courses = [decision.treatments(plan, after.max()) for plan in plans.values()]
        forecasts = forecast(ensemble, decision, courses, np.tile(after, (len(decision), 1)), encode)
        return Estimate(forecasts, judge(np.arange(len(decision)), courses), {})


class Regression(Strategy):
    """Regress later outcomes on the history and the doses given meanwhile. Only weights can adjust that."""

    def member(self, encoder: Encoder, model: SequenceModel) -> SequenceModel:
        return encoder.regression(model)


def joined(parts: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
