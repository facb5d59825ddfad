"""The g-formula: learn each next measurement, and roll that model forward under the plan.

`Rollout` defines it. A fixed plan with Gaussian outcomes and no events needs only the members' own `forecast`, which
is a quicker way to the same answer. Otherwise that forecast, under the average of the simulated doses, is a control
variate for the rollout. Most of the sampling error cancels, and a rule that always does the same is its schedule.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Int

from cdeite.likelihoods import Bernoulli, Likelihood
from cdeite.likelihoods.base import require_admissible
from cdeite.likelihoods.choice import likelihoods_for
from cdeite.models.base import SequenceModel
from cdeite.models.chart import Chart, assays_of
from cdeite.models.data import TrainingData, chunks
from cdeite.models.encoder import Encoder
from cdeite.models.ensemble import Ensemble, States
from cdeite.models.forecast import Forecast
from cdeite.models.state import take
from cdeite.models.state_regression import StateRegression
from cdeite.models.treatment import UsualCare
from cdeite.strategies.base import Arrays, Estimate, Question, Strategy, joined
from cdeite.strategies.courses import corrected, events_alone, uncorrected
from cdeite.strategies.fixed_plans import encode_histories, forecast_from
from cdeite.strategies.incidence import Survival
from cdeite.strategies.rollout import Rollout, Start
from cdeite.training.monitoring import fit_monitoring
from cdeite.training.state_regression import fit_state_regression, measured_until
from irregular_data.bounds import OPEN
from irregular_data.decision import Treatments
from irregular_data.errors import DataError
from irregular_data.policy import Policy, delivered, grouped, is_adaptive, split
from solvers.threads import one_thread_each, workers

ROWS, QUERIES = 128, 1024  # The most pairs of a subject and a plan that are simulated at once, and times asked of them.
ORDERS = 32_000  # The most doses and reviews that they may have between them.
CHUNK_EVENTS = 16_000  # Of the histories that are encoded at once.
MOST_REVIEWS = 10_000
UNSUPPORTED = 0.1  # A plan is flagged if more than this share of its courses are.
EXTRAS = ("dose", "quantiles", *Survival._fields)


@dataclass(frozen=True)
class GFormula(Strategy):
    simulates = True
    linear: bool
    likelihoods: Mapping[str, Likelihood]
    usual_care: bool

    @property
    def blends(self) -> bool:
        return self.linear

    def member(self, encoder: Encoder, model: SequenceModel) -> SequenceModel:
        return model

    def prepare(self, data: TrainingData, rescale: Callable[[TrainingData], TrainingData]) -> TrainingData:
        """A likelihood that the user gave knows its own bounds, so none is inferred for its outcome."""
        likelihoods_for(data.cohort, self.likelihoods)  # Any refusal comes before the training.
        scaling = data.layout.scaling
        own = {one.name: one.bounds or OPEN for one in scaling.variables if one.name in self.likelihoods}
        scaling = replace(scaling, bounds=scaling.bounds | own)
        return rescale(replace(data, layout=replace(data.layout, scaling=scaling)))

    def complete(self, ensemble: Ensemble, data: TrainingData, columns: Sequence[int]) -> None:
        ensemble.regression = StateRegression(data.layout, data.events, likelihoods_for(data.cohort, self.likelihoods))
        assays = assays_of(data.select(data.sample).readings)
        ensemble.chart = Chart(data.layout, data.horizon, measured_until(data), assays)
        ensemble.monitoring = fit_monitoring(data, ensemble.chart, columns)
        if ensemble.regression.size:
            fit_state_regression(ensemble, data)
        if self.usual_care and data.cohort.names("treatment"):
            ensemble.care = UsualCare.fit(data)

    def answer(self, ensemble: Ensemble, question: Question) -> Estimate:
        # Only what the user declared can rule a value out. The next patient may have one that training lacked.
        binary = {one.name: Bernoulli() for one in ensemble.layout.scaling.variables if one.kind == "binary"}
        require_admissible(question.decision.history, {**binary, **self.likelihoods})
        if not ensemble.regression.size and not any(map(is_adaptive, question.plans.values())):
            return super().answer(ensemble, question)
        arrays = _roll_out(ensemble, question)
        mean, centre, variance, deviations = (arrays.pop(name) for name in Forecast._fields)
        extras = {name: arrays.pop(name) for name in EXTRAS}
        return Estimate(Forecast(mean, centre, variance, np.moveaxis(deviations, -1, 0)), arrays, extras)


def _roll_out(ensemble: Ensemble, question: Question) -> Arrays:
    """The fields of a forecast, the extras and the scores. Each history is encoded once."""
    decision, plans, after, _, encode = question
    courses, policies = zip(*(split(decision, plan, after.max()) for plan in plans.values()), strict=True)
    for policy in {policy for each in policies for policy in each}:
        _require_possible(ensemble, policy, after.max())
    fixed, orders = Treatments.join(courses), max(decision.sizes(one, after.max()).max() for one in plans.values())
    size = min(ROWS, 1 + QUERIES // len(after), 1 + ORDERS // int(1 + orders))

    @torch.no_grad()
    @np.errstate(all="ignore")  # A lane that fails is flagged, by its NaN.
    def answer(chunk: np.ndarray) -> Arrays:
        history = decision.history.take(chunk)
        states = encode(chunk, history) if encode else encode_histories(ensemble, history, decision.at[chunk])
        place, plan = np.divmod(np.arange(len(chunk) * len(plans)), len(plans))
        subject = chunk[place]
        policy = [policies[p][s] for p, s in zip(plan, subject, strict=True)]
        distinct, alike = _distinct(subject, policy, course := fixed.take(plan * len(decision) + subject))
        parts, done = [], []
        for shared, members in grouped([policy[row] for row in distinct]).items():
            for some in np.array_split(members, -(-len(members) // size)):
                rows, own = distinct[some], take(states, place[distinct[some]])
                parts.append(_rows(ensemble, question, own, subject[rows], course.take(rows), shared))
                done.append(some)
        order = np.concatenate(done).argsort()[alike].reshape(len(chunk), len(plans))
        return {name: array[order] for name, array in joined(parts).items()}

    with one_thread_each() as cores, workers(cores) as pool:
        work = np.maximum(decision.history.counts, CHUNK_EVENTS / ROWS)
        return joined(list(pool.map(answer, chunks(work, CHUNK_EVENTS))))


def _distinct(subject: np.ndarray, policy: Sequence[Policy], course: Treatments) -> tuple[np.ndarray, np.ndarray]:
    """The rows that ask something new, and each row's place among those. Round-off along a batch is not an effect."""
    first: dict[Hashable, int] = {}
    doses = (part.tobytes() for part in np.split(np.column_stack(course[1:4]), course.offsets[1:-1]))
    keys = zip(subject, policy, doses, course.known_until, strict=True)
    return np.unique([first.setdefault(key, row) for row, key in enumerate(keys)], return_inverse=True)


def _rows(
    ensemble: Ensemble,
    question: Question,
    states: States,
    subject: Int[np.ndarray, " rows"],
    course: Treatments,
    policy: Policy,
) -> Arrays:
    """Arrays that begin with (rows, after), for pairs of a subject and a plan that share a policy."""
    decision, after, scaling = question.decision, question.after, ensemble.layout.scaling
    own, unit = decision.take(subject), scaling.per_model_time(decision.cohort.time_unit)
    history, start = own.history, Start.of(ensemble, own, states)
    given, adaptive, scheduled = [course], None, None
    if any(policy):
        rollout = Rollout(ensemble, start, course, policy, unit)
        adaptive, course, given = rollout.run(after), rollout.average_course(), rollout.given()
    if any(policy) or ensemble.regression.size:
        reviews = [rule.every for rule in policy.rules]
        scheduled = Rollout(ensemble, start, course, Policy(), unit, reviews).run(after)
    if scheduled and not ensemble.layout.outcomes:
        arrays = events_alone(adaptive or scheduled)
    else:
        base = forecast_from(ensemble, states, history, [course], np.tile(after, (len(subject), 1)))
        base = Forecast(*(part[..., 0, :, :] for part in base))
        arrays = corrected(ensemble, base, adaptive or scheduled, scheduled) if scheduled else uncorrected(base)
    for reason, score in question.judge(subject, given).items():
        arrays[reason] = np.broadcast_to(np.quantile(score, UNSUPPORTED, 1), (len(subject), len(after)))
    return arrays | {"dose": np.mean([delivered(one, history.variables, after) for one in given], 0)}


def _require_possible(ensemble: Ensemble, policy: Policy, until: float) -> None:
    if policy.usual and ensemble.care is None:
        raise DataError("Plan.usual() and a grace period need a model of usual care. Fit with usual_care=True.")
    measured = {one.name for one in ensemble.layout.scaling.variables if one.role != "treatment"}
    for rule in policy.rules:
        if until > MOST_REVIEWS * rule.every:
            raise DataError(f"{rule.name!r} every {rule.every:g} is over {MOST_REVIEWS:,} reviews. Review less often.")
        for name in measured.intersection(rule.reads).difference(ensemble.members[0].modelled):
            raise DataError(f"A rule reads {name!r}, which this model does not forecast. Name it in `covariates`.")
