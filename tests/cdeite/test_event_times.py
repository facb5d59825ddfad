"""Risks are right however the times of events were written down."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import cdeite
from cdeite import Plan
from cdeite.likelihoods.event_times import event_intervals
from cdeite.strategies.incidence import across
from irregular_data.endings import endings

QUICK = {"epochs": 1, "networks": 2, "linear": False}


def trial(record, visits=lambda random: np.arange(6.0), subjects=1200, seed=0, risks=(0.18, 0.05), reason="death"):
    """A constant risk per unit of time in each arm, until time 6. `record` turns a true time into the written one."""
    random, rows, ends = np.random.default_rng(seed), [], []
    for subject in range(subjects):
        times, death = visits(random), random.exponential(-1 / np.log1p(-risks[subject % 2]))
        stop = record(death, times) if death < 6 else 6
        rows += [
            (subject, time, "y", np.sin(subject + 9 * time))
            for time in times
            if time < death or (time == stop and record is next_visit)
        ]
        rows += [(subject, 0, "drug", subject % 2)]
        ends.append((subject, 0, stop, reason if death < 6 else None))
    table = pd.DataFrame(rows, columns=["subject", "time", "variable", "value"])
    follow_up = pd.DataFrame(ends, columns=["subject", "start", "stop", "reason"])
    return cdeite.read_events(table, outcomes=["y"], treatments={"drug": "rate"}, time_unit="day", follow_up=follow_up)


def jittered(random):
    return np.append(0, np.arange(1, 6) + random.uniform(-0.1, 0.1, 5))


def poisson(random):
    return np.concatenate([[0], np.sort(random.uniform(0, 6, 5))])


def next_visit(time, visits):
    return np.append(visits, 6)[visits.searchsorted(time)]


def unmeasured(time, visits):
    return next_visit(time, visits) - 1e-3 * visits[1]


WAYS = {
    "exact": (lambda time, _: time, jittered),
    "at the next whole time": (lambda time, _: np.ceil(time), lambda _: np.arange(6.0)),
    "at the next whole time, with no visit after the first": (lambda time, _: np.ceil(time), lambda _: np.zeros(1)),
    "when the next visit was due": (unmeasured, jittered),
    "exact, long after the last visit": (lambda time, _: time, lambda _: np.array([0, 0.6])),
    "found at a visit": (next_visit, poisson),
    "to a time coarser than the visits": (lambda time, _: 2 * np.ceil(time / 2), lambda _: np.arange(0, 6, 0.5)),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_risk_is_right_however_the_event_is_recorded(way):
    cohort = trial(*WAYS[way])
    model = cdeite.GCDE(horizon=6, **QUICK).fit(cohort)
    plans = {"never": Plan(), "always": Plan().rate("drug", 1)}
    risk = model.survival(cohort.subset(range(20)), at=0, after=[2, 6], plans=plans)["incidence"].mean("subject")
    true = trial(lambda time, _: time, WAYS[way][1]).followed
    counted = [[(true["stop"][arm::2] < time).mean() for time in (2, 6)] for arm in (0, 1)]
    np.testing.assert_allclose(risk.squeeze(), counted, atol=0.035)


@pytest.mark.parametrize("visits", [jittered, poisson, lambda _: np.zeros(1), lambda _: np.array([0, 0.6])])
def test_exact_times_are_left_exact(visits):
    cohort = trial(lambda time, _: time, visits, 400)
    assert not event_intervals(cohort, (cohort.reasons == "death")[:, None]).most.any()


def test_a_high_risk_in_each_period_is_not_understated():
    cohort = trial(lambda time, _: np.ceil(time), risks=(0.7, 0.7))
    result = cdeite.GCDE(horizon=6, **QUICK).fit(cohort).survival(cohort.subset(range(20)), at=0, after=1)
    assert result["incidence"].mean() == pytest.approx((cohort.ends == 1).mean(), abs=0.02)


def test_the_risk_does_not_hang_on_the_last_bit_of_the_usual_gap():
    gap = 0.5969192717136387  # Converting it to seconds and back changes it.
    cohort = trial(lambda time, _: time, lambda _: np.array([0, gap]), 600)
    rows = cohort.to_frame()
    follow_up = cohort.follow_up.assign(subject=cohort.subjects)
    cohort = cdeite.read_events(
        rows, outcomes=["y"], treatments={"drug": "rate"}, time_unit="hour", follow_up=follow_up
    )
    model = cdeite.GCDE(horizon=2, **QUICK).fit(cohort)
    assert model.fitted.scaling.per_model_time("hour") == gap
    result = model.survival(cohort.subset(range(20)), at=0, after=gap)
    assert result["incidence"].mean() == pytest.approx(1 - 0.82**gap, abs=0.04)


def test_events_are_named_in_any_letter_case():
    cohort = trial(lambda time, _: time, subjects=40, reason="Death ")
    assert cdeite.GCDE(horizon=2, **QUICK).fit(cohort).fitted.events == ["death"]
    assert cdeite.GCDE(horizon=2, events=["DEATH"], **QUICK).fit(cohort).fitted.events == ["DEATH"]


def test_simulated_flags_and_scores_take_their_own_values():
    random = np.random.default_rng(0)
    visits = pd.DataFrame({"subject": np.arange(60).repeat(8), "time": np.tile(np.arange(8), 60)})
    visits = visits.assign(y=random.normal(size=480), drug=random.integers(2, size=480))
    visits = visits.assign(flag=1.0 * (random.random(480) < 0.3), score=random.choice([3, 4, 5], 480))
    cohort = cdeite.read_visits(visits, outcomes=["y"], treatments={"drug": "bolus"}, time_unit="day")
    model = cdeite.GCDE(horizon=6, epochs=3, networks=2).fit(cohort)
    plans = {when: Plan().rule("drug", when, 1) for when in ("flag == 1", "score == 3 or score == 4 or score == 5")}
    dose = model.predict(cohort, at=1, after=6, plans=plans)["dose"].mean("subject").squeeze()
    np.testing.assert_allclose(dose / 6, [0.3, 1], atol=0.07)


def test_every_wording_of_death_is_one_event():
    cohort = trial(lambda time, _: time, subjects=5)
    reasons = ["death", "Died at home", "non-cardiac death", "alive, not dead", None]
    cohort = replace(cohort, followed=cohort.followed.assign(reason=pd.Series(reasons, dtype=object)))
    assert endings(cohort, ["death"]).tolist() == [0, 0, 0, -1, -1]
    assert endings(cohort, ["Non-cardiac death", "death"]).tolist() == [1, 1, 0, -1, -1]


def test_an_early_peak_of_risk_is_not_stepped_over():
    def hazards(_, time):
        return np.stack([0.05 * np.exp(-time / 4), np.full(len(time), 0.002)], 1)[:, None]

    start, stop = np.zeros(3), np.array([7, 90, 1000.0])
    survival = across(hazards, np.arange(3), (start, stop), (hazards(0, start), hazards(0, stop)))
    incidence, event_free, event_free_time = (part[:, 0] for part in survival)
    time = np.arange(0.005, 1000, 0.01)
    free = np.exp(-0.2 * (1 - np.exp(-time / 4)) - 0.002 * time)
    first, total = ((part * free).cumsum()[[699, 8999, -1]] / 100 for part in (hazards(0, time)[:, 0, 0], 1))
    np.testing.assert_allclose(incidence[:, 0], first, atol=0.003)
    np.testing.assert_allclose(event_free_time, total, rtol=0.005)
    np.testing.assert_allclose(incidence.sum(1) + event_free, 1)
