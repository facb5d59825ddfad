"""The g-formula: learn each next measurement, and roll that model forward under the plan.

`Rollout` defines it. A fixed plan with Gaussian outcomes and no events needs only the members' own `forecast`, which
is a quicker way to the same answer. Otherwise that forecast, under the average of the simulated doses, is a control
variate for the rollout. Most of the sampling error cancels, and a rule that always does the same is its schedule.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float, Int

from cdeite.likelihoods import Bernoulli, Likelihood
from cdeite.likelihoods.base import require_admissible
from cdeite.likelihoods.choice import likelihoods_for
from cdeite.likelihoods.gaussian import expectation, gaussians
from cdeite.likelihoods.mixtures import LEVELS, mixture_quantiles
from cdeite.models.base import SequenceModel
from cdeite.models.chart import Chart, assays_of
from cdeite.models.data import TrainingData, chunks
from cdeite.models.encoder import Encoder
from cdeite.models.ensemble import Ensemble, States
from cdeite.models.forecast import Draws, Forecast, mixture_moments
from cdeite.models.state import take
from cdeite.models.state_regression import StateRegression
from cdeite.models.treatment import UsualCare
from cdeite.strategies.base import Arrays, Estimate, Question, Strategy, joined
from cdeite.strategies.fixed_plans import encode_histories, forecast_from
from cdeite.strategies.incidence import Survival
from cdeite.strategies.rollout import COURSES, Moment, Rollout, Start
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
        ensemble.chart = Chart(
            data.layout, data.horizon, measured_until(data), assays_of(data.select(data.sample).readings)
        )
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
        subject, first = chunk[place], dict[Hashable, int]()
        course, policy = (
            fixed.take(plan * len(decision) + subject),
            [policies[p][s] for p, s in zip(plan, subject, strict=True)],
        )
        # Rows that ask the same are simulated once. Round-off varies along a batch, and is not an effect.
        doses = (part.tobytes() for part in np.split(np.column_stack(course[1:4]), course.offsets[1:-1]))
        keys = zip(subject, policy, doses, course.known_until, strict=True)
        distinct, alike = np.unique([first.setdefault(key, row) for row, key in enumerate(keys)], return_inverse=True)
        parts, done = [], []
        for shared, members in grouped([policy[row] for row in distinct]).items():
            for some in np.array_split(members, -(-len(members) // size)):
                rows = distinct[some]
                parts.append(
                    _rows(ensemble, question, take(states, place[rows]), subject[rows], course.take(rows), shared)
                )
                done.append(some)
        order = np.concatenate(done).argsort()[alike].reshape(len(chunk), len(plans))
        return {name: array[order] for name, array in joined(parts).items()}

    with one_thread_each() as cores, workers(cores) as pool:
        work = np.maximum(decision.history.counts, CHUNK_EVENTS / ROWS)
        return joined(list(pool.map(answer, chunks(work, CHUNK_EVENTS))))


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
        arrays = _events_alone(adaptive or scheduled)
    else:
        base = forecast_from(ensemble, states, history, [course], np.tile(after, (len(subject), 1)))
        base = Forecast(*(part[..., 0, :, :] for part in base))
        arrays = _corrected(ensemble, base, adaptive or scheduled, scheduled) if scheduled else _uncorrected(base)
    for reason, score in question.judge(subject, given).items():
        arrays[reason] = np.broadcast_to(np.quantile(score, UNSUPPORTED, 1), (len(subject), len(after)))
    return arrays | {"dose": np.mean([delivered(one, history.variables, after) for one in given], 0)}


def _uncorrected(base: Forecast) -> Arrays:
    """For a fixed plan that is asked about beside a rule. With no events, everyone stays event-free."""
    rows = base.mean.shape[:2]
    survival = Survival(np.zeros((*rows, 1, 0)), np.ones((*rows, 1)), np.zeros((*rows, 1)))
    forecast = base._replace(deviations=np.moveaxis(base.deviations, 0, -1))
    return forecast._asdict() | survival._asdict() | {"quantiles": np.zeros((*rows, 0, len(LEVELS)))}


def _events_alone(courses: Moment) -> Arrays:
    """Flags are kept by outcome, so a blank forecast stands in for one. It is NaN where a course failed."""
    survival = _risks(courses, courses.latest[..., :0], courses.latest[:0, ..., :0])
    blank = 0 * survival["event_free"][..., :1]
    return _uncorrected(Forecast(blank, blank, blank + 1, blank[None])) | survival


def _corrected(ensemble: Ensemble, base: Forecast, courses: Moment, scheduled: Moment) -> Arrays:
    """`base`, changed by how `courses` differ from those under the schedule that it forecasts."""
    layout, regression, (mean, centre, variance, deviations) = ensemble.layout, ensemble.regression, base
    weights = courses.survival.event_free + 1e-300  # An outcome is among those who are still event-free.
    weights = weights / weights.sum(0)

    def pooled(moment: Moment, weights: np.ndarray | float) -> tuple[Float[np.ndarray, "rows after outcomes"], ...]:
        own = (part[..., : layout.outcomes] for part in (moment.expected.centre, moment.expected.variance))
        centre, variance = mixture_moments(weights, *own)
        return expectation(layout, centre, variance), centre, variance

    new_mean, new_centre, new_variance = pooled(courses, weights[..., :1])
    old_mean, old_centre, old_variance = pooled(scheduled, 1 / COURSES)
    for index, gaussian in enumerate(gaussians(layout)):
        mean[..., index], factor = gaussian.shifted(mean[..., index], old_mean[..., index], new_mean[..., index])
        deviations[..., index] *= factor
    more, quantiles = np.zeros((regression.draws, *mean.shape)), np.zeros((*mean.shape[:2], 0, len(LEVELS)))
    for outcome, (likelihood, columns) in regression.outcomes.items():
        parameters = courses.expected.parameters[..., columns]
        mean[..., outcome], *draws = np.moveaxis((weights * likelihood.mean(parameters)).sum(0), 2, 0)
        more[..., outcome] = (np.array(draws) - mean[..., outcome]) / np.sqrt(len(draws))
        own = mixture_quantiles(likelihood, parameters[..., 0, :], weights[..., 0])
        quantiles = np.concatenate([quantiles, own[:, :, None]], 2)
    moments = (part[..., : layout.outcomes] for part in (courses.expected.centre, courses.expected.variance))
    survival = _risks(courses, expectation(layout, *moments), base.deviations)
    deviations = np.moveaxis(np.concatenate([deviations, more]), 0, -1)
    forecast = Forecast(mean, centre + new_centre - old_centre, variance * new_variance / old_variance, deviations)
    return forecast._asdict() | survival | {"quantiles": quantiles}


def _risks(courses: Moment, outcomes: Draws, deviations: Draws) -> Arrays:
    """The fields of `Survival`. In place of its draws, each has its mean and then rows like `Forecast.deviations`.

    They are the hazards' posterior draws, the sampling error of the courses, and the errors of the outcomes' forecasts.
    Such an error moves a risk by as much as the risk follows that outcome from course to course.
    """
    if not courses.survival.incidence.size:
        return {name: part[0, :, :, :1] for name, part in courses.survival._asdict().items()}
    centred, risks = outcomes - outcomes.mean(0), {}
    # Where the courses hardly differ they show no slope, so a ridge keeps it from being taken far past their spread.
    ridge = len(centred) * np.square(deviations).sum(0) + 1e-6 * np.square(centred).sum(0) + 1e-30
    gram = np.einsum("crao,crap->raop", centred, centred) + ridge[..., None] * np.eye(centred.shape[-1])
    for name, part in courses.survival._asdict().items():
        draws = np.moveaxis(part if part.ndim == 5 else part[..., None], 3, 0)
        fitted, mean = draws[0] - draws[0].mean(0), draws.mean(1)
        slopes = np.linalg.solve(gram, np.einsum("crao,crae->raoe", centred, fitted))
        pairs = np.mean(np.split(fitted, 2), 0)  # Antithetic twins are one independent draw.
        rows = [
            mean[:1],
            (mean[1:] - mean[0]) / np.sqrt(max(len(mean) - 1, 1)),
            pairs / np.sqrt(len(pairs) * (len(pairs) - 1)),
            np.einsum("drao,raoe->drae", deviations, slopes),
        ]
        stacked = np.moveaxis(np.concatenate(rows), 0, 2)
        risks[name] = stacked.reshape(*stacked.shape[:3], *part.shape[4:])
    return risks


def _require_possible(ensemble: Ensemble, policy: Policy, until: float) -> None:
    if policy.usual and ensemble.care is None:
        raise DataError("Plan.usual() needs a model of usual care. Fit with usual_care=True.")
    for rule in policy.rules:
        if until > MOST_REVIEWS * rule.every:
            raise DataError(f"{rule.name!r} every {rule.every:g} is over {MOST_REVIEWS:,} reviews. Review less often.")
        for name in set(rule.condition.names) - set(ensemble.members[0].modelled):
            raise DataError(f"A rule reads {name!r}, which this model does not forecast. Name it in `covariates`.")
