"""The natural course check: held-out patients' simulated courses under usual care, beside their real ones.

Each landmark in a real record gets one simulated course. Their charts are compared, and not the model's expectations,
so it makes no difference that sicker patients are measured more.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int

from cdeite.diagnostics.checks import FALSE_ALARMS, Check
from cdeite.likelihoods.event_times import Intervals, event_intervals, expected_share
from cdeite.models.associations import critical_z
from cdeite.models.data import TrainingData
from cdeite.models.ensemble import Ensemble
from cdeite.models.state import map_state, take
from cdeite.models.treatment import UsualCare
from cdeite.strategies.fixed_plans import encode_histories
from cdeite.strategies.rollout import Moment, Rollout, Start
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision, Treatments
from irregular_data.endings import endings
from irregular_data.last_values import last_values
from irregular_data.plan import Plan
from irregular_data.policy import delivered, split
from irregular_data.variables import dosed

LEAST_PERSONS = 50  # Held out. With fewer the check would find nothing, and is not worth its time.
LANDMARKS, PER_SUBJECT, MOST_EVENTS, MOST_STOPS = 800, 4, 200_000, 100
CARE_UPDATES = 150  # For a model of usual care that serves only this check.
TIMES = 8  # At which the courses are read. The second and the last are compared.
# The least gaps that fail: in the outcome's standard deviations, as a ratio of events, and as one of doses.
LEAST_GAP, LEAST_RATIO, DOSE_RATIO = 0.15, 1.25, 2.0
USUAL_CARE = "usual care"  # The check of a drug's doses, which touches only plans that leave it to usual care.
LEVELS = ("is too high", "is too low")
SWINGS = ("changes more over time than it really does", "changes less over time than it really does")

Column = Float[np.ndarray, " landmarks"]
Persons = Int[np.ndarray, " landmarks"]


def check_natural_course(ensemble: Ensemble, data: TrainingData) -> list[Check]:
    if len(np.unique(data.persons[data.validation])) < LEAST_PERSONS or not ensemble.chart:
        return []
    # A little short of the horizon, so that no time falls on a grid of visits.
    after = 0.999 * min(data.horizon, MOST_STOPS) * data.layout.scaling.time_scale * np.arange(1, TIMES + 1) / TIMES
    recorded = _recording(data.cohort, ensemble.regression.events)
    subjects, at = _landmarks(data, after[-1], at_visits=bool(recorded.most.any()))
    if not len(subjects):
        return []
    decision, kept = Decision(data.cohort.take(subjects), at), ensemble.care
    if not kept and data.cohort.names("treatment"):
        ensemble.care = UsualCare.fit(data, CARE_UPDATES)
    (courses, given), ensemble.care = _simulate(ensemble, decision, after), kept
    person = data.persons[subjects]
    doses = list(_doses(decision, after, courses, given, person))
    checks = doses if kept else []
    if all(check.passed for check in doses):  # Courses under the wrong doses say nothing of the other models.
        checks += _outcomes(ensemble, decision, after, courses, person)
        checks += _events(ensemble, decision, after, courses, person, take(recorded, subjects))
    return checks


def _recording(cohort: Cohort, events: Sequence[str]) -> Intervals:
    if not events:
        return Intervals(*np.zeros((2, len(cohort))))
    return event_intervals(cohort, endings(cohort, events)[:, None] == np.arange(len(events)))


def _landmarks(data: TrainingData, reach: float, at_visits: bool) -> tuple[Int[np.ndarray, " landmarks"], Column]:
    """Held-out subjects, each several times over, at times that do not depend on how their own records go on.

    Where events are recorded late, only `at_visits` is a subject known to be free of them.
    """
    cohort, random = data.cohort, np.random.default_rng(data.seed)
    entry = cohort.entries
    subjects = data.validation.repeat(np.clip(LANDMARKS // len(data.validation), 1, PER_SUBJECT))
    subjects = data.thinned(subjects, MOST_EVENTS)
    room = max(np.nanquantile(cohort.ends - entry, 0.6) - reach, 0)
    at = entry[subjects] + room * random.random(len(subjects))
    kept = np.flatnonzero(at < cohort.ends[subjects])
    if at_visits:
        at = np.fmax.reduce(np.column_stack([entry[subjects], last_values(cohort, subjects, at)[1]]), 1)
    kept = kept[: len(kept) // 2 * 2]  # Random numbers come in antithetic pairs.
    return subjects[kept], at[kept]


@torch.no_grad()
@np.errstate(all="ignore")
def _simulate(ensemble: Ensemble, decision: Decision, after: Float[np.ndarray, " after"]) -> tuple[Moment, Treatments]:
    """Arrays that begin with (landmarks, after), and the doses given."""
    start = Start.of(ensemble, decision, encode_histories(ensemble, decision.history, decision.at))
    course, (policy, *_) = split(decision, Plan.usual(), after[-1])
    unit, draws = ensemble.layout.scaling.time_scale, np.arange(len(decision))[:, None]
    rollout = Rollout(ensemble, start, course, policy, unit, draws=draws)
    return map_state(lambda part: part[0], rollout.run(after)), rollout.given()[0]


def _doses(
    decision: Decision, after: np.ndarray, courses: Moment, given: Treatments, person: Persons
) -> Iterator[Check]:
    """Each drug's mean total, among those who are followed and event-free to the end."""
    variables, is_followed = decision.cohort.variables, decision.cohort.ends > decision.at + after[-1]
    real, event_free = decision.treatments(Plan.observed(), after[-1]), courses.survival.event_free[:, -1, 0]
    simulated, real_totals = (delivered(course, variables, after[-1:])[:, 0].T for course in (given, real))
    for name, own, seen in zip(dosed(variables), simulated, real_totals, strict=True):
        ours, our_parts = _mean(own, event_free)
        theirs, their_parts = _mean(seen, is_followed)
        z = _z(person, ours - theirs, our_parts - their_parts) * is_followed.any()
        # A level's total may be near 0 however much is given, so the gap is set against the totals' mean size.
        size = min(_mean(abs(own), event_free)[0], _mean(abs(seen), is_followed)[0])
        matters = abs(ours - theirs) > (DOSE_RATIO - 1) * size
        fault = f"total of {name} {LEVELS[int(z < 0)]}"
        yield _verdict(name, [(abs(z), matters, fault)], len(simulated))._replace(check=USUAL_CARE)


def _outcomes(
    ensemble: Ensemble, decision: Decision, after: np.ndarray, courses: Moment, person: Persons
) -> Iterator[Check]:
    """The mean change in the last charted value, and its mean size, among those who are still event-free."""
    assert ensemble.chart
    cohort, scaling, lane = decision.cohort, ensemble.layout.scaling, np.arange(len(decision))
    has_event = endings(cohort, ensemble.regression.events) >= 0
    for outcome, name in enumerate(cohort.names("outcome")):
        tests = []
        for time in (1, TIMES - 1):
            is_followed = cohort.ends > decision.at + after[time]
            real = last_values(cohort, lane, decision.at + after[time]).value
            before, real, simulated = (
                scaling.scales[outcome].apply(part[:, outcome]).clip(*ensemble.chart.limits[:, outcome].tolist())
                for part in (decision.latest, real, courses.latest[:, time])
            )
            is_known = is_followed | has_event
            # Those who were lost may have differed from the rest, by about their share of a standard deviation.
            allowed, start = LEAST_GAP + 1 - is_known.mean(), np.nan_to_num(before)
            for words, change in ((LEVELS, np.positive), (SWINGS, np.abs)):
                ours, our_parts = _mean(change(simulated - start), is_known * courses.survival.event_free[:, time, 0])
                theirs, their_parts = _mean(change(real - start), is_followed)
                z = _z(person, ours - theirs, our_parts - their_parts)
                tests.append((abs(z), abs(ours - theirs) > allowed, f"{name} {words[int(z < 0)]}"))
        yield _verdict(name, tests, len(tests) * ensemble.layout.outcomes)


def _events(
    ensemble: Ensemble, decision: Decision, after: np.ndarray, courses: Moment, person: Persons, recorded: Intervals
) -> Iterator[Check]:
    """Each event's count, against the simulated hazard among survivors over the time that each patient was at risk.

    An event that was recorded late ends that time where it is expected to have happened.
    """
    cohort, events = decision.cohort, ensemble.regression.events
    risks = np.nansum(np.diff(courses.survival.incidence[:, :, 0], axis=1, prepend=0), 0)
    hazards = risks / np.nansum(np.diff(courses.survival.event_free_time[:, :, 0], prepend=0), 0)[:, None]
    left, right = ((cohort.ends - lead - decision.at).clip(min=0) for lead in recorded)
    before, by = (np.diff(np.minimum(end[:, None], after), prepend=0) @ hazards for end in (left, right))
    cumulative = before + (by - before) * expected_share((by - before).sum(1, keepdims=True))
    in_reach = np.divide(after[-1] - left, right - left, out=1.0 * (right <= after[-1]), where=right > left).clip(0, 1)
    for place, name in enumerate(events):
        happened, expected = (endings(cohort, events) == place) * in_reach, cumulative[:, place]
        ratio = (expected.sum() + 0.5) / (happened.sum() + 0.5)
        z = _z(person, (expected - happened).sum(), expected - happened)
        fault = f"{name} is too {'rare' if ratio < 1 else 'common'}"
        yield _verdict(name, [(abs(z), max(ratio, 1 / ratio) > LEAST_RATIO, fault)], len(events))


def _mean(values: Column, weights: Column) -> tuple[float, Column]:
    """A weighted mean of the values that there are, and each one's part in its error."""
    weights, values = np.nan_to_num(weights * np.isfinite(values)), np.nan_to_num(values)
    weights = weights / max(weights.sum(), 1e-9)
    return (mean := weights @ values), weights * (values - mean)


def _z(person: Persons, estimate: float, parts: Column) -> float:
    return float(estimate / (np.linalg.norm(np.bincount(person, parts)) + 1e-9))


def _verdict(name: str, tests: list[tuple[float, bool, str]], count: int) -> Check:
    """Each test is a z-score's size, whether its gap is large enough to matter, and the fault that it would show."""
    failed = [(z, fault) for z, matters, fault in tests if matters and z > critical_z(count, FALSE_ALARMS)]
    meaning = f"its simulated {max(failed)[1]}" if failed else f"its simulated {name} matched the real one on average"
    return Check("natural course", name, max(tests)[0], not failed, f"on held-out persons under usual care {meaning}")
