"""From a rollout's courses to the arrays of an answer: outcomes among the event-free, and risks."""

import numpy as np
from jaxtyping import Float

from cdeite.likelihoods.gaussian import expectation, gaussians
from cdeite.likelihoods.mixtures import LEVELS, mixture_quantiles
from cdeite.models.ensemble import Ensemble
from cdeite.models.forecast import Draws, Forecast, mixture_moments
from cdeite.strategies.base import Arrays
from cdeite.strategies.incidence import Survival
from cdeite.strategies.rollout import COURSES, Moment


def uncorrected(base: Forecast) -> Arrays:
    """For a fixed plan that is asked about beside a rule. With no events, everyone stays event-free."""
    rows = base.mean.shape[:2]
    survival = Survival(np.zeros((*rows, 1, 0)), np.ones((*rows, 1)), np.zeros((*rows, 1)))
    forecast = base._replace(deviations=np.moveaxis(base.deviations, 0, -1))
    return forecast._asdict() | survival._asdict() | {"quantiles": np.zeros((*rows, 0, len(LEVELS)))}


def events_alone(courses: Moment) -> Arrays:
    """Flags are kept by outcome, so a blank forecast stands in for one. It is NaN where a course failed."""
    survival = _risks(courses, courses.latest[..., :0], courses.latest[:0, ..., :0])
    blank = 0 * survival["event_free"][..., :1]
    return uncorrected(Forecast(blank, blank, blank + 1, blank[None])) | survival


def corrected(ensemble: Ensemble, base: Forecast, courses: Moment, scheduled: Moment) -> Arrays:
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
