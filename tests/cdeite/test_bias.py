"""The weighted regressions remove biases that the same regression has with no head, where the truth is known."""

import numpy as np
import pandas as pd

import cdeite
from cdeite import Plan

SEED = 0
COLUMNS = ["subject", "time", "variable", "value"]
SMALL = {"encoder": cdeite.encoders.CDE(8, 8), "networks": 2, "settings": cdeite.TrainingSettings(checks=2)}
DOSE_EFFECT = -1.0  # On the next day's outcome.
MEMORY = 4.0  # The days over which the watched outcome's mean decays by a factor of e.


def dosed_when_high(subjects, seed):
    """A daily autoregression. A dose follows 80% of the positive readings, and 20% of the others."""
    random, rows = np.random.default_rng(seed), []
    for subject in range(subjects):
        value = random.normal()
        for day in range(5):
            rows.append((subject, day, "y", value))
            if dosed := random.random() < (0.8 if value > 0 else 0.2):
                rows.append((subject, day, "dose", 1.0))
            value = 0.8 * value + DOSE_EFFECT * dosed + random.normal(0.5, 1)
    events = pd.DataFrame(rows, columns=COLUMNS)
    return cdeite.read_events(events, outcomes=["y"], treatments={"dose": "bolus"}, time_unit="day")


def watched_when_high(subjects, seed, days):
    """An Ornstein-Uhlenbeck process, read at a rate of 4 a day after a positive reading and 0.7 after any other."""
    random, rows = np.random.default_rng(seed), []
    for subject in range(subjects):
        time, value = 0.0, random.normal()
        while time < days:
            rows.append((subject, time, "y", value))
            gap = random.exponential(1 / (4 if value > 0 else 0.7))
            kept = np.exp(-gap / MEMORY)
            time, value = time + gap, kept * value + np.sqrt(1 - kept**2) * random.normal()
    follow_up = pd.DataFrame({"subject": range(subjects), "stop": days})
    return cdeite.read_events(pd.DataFrame(rows, columns=COLUMNS), outcomes=["y"], time_unit="day", follow_up=follow_up)


def test_scipnet_removes_most_of_the_bias_from_time_varying_confounding():
    """A dose tomorrow tells a plain regression that tomorrow's reading was high, which hides the dose's effect."""
    train, test = dosed_when_high(1600, SEED), dosed_when_high(200, 100 + SEED)

    def bias(kind):
        model = kind(horizon=2, epochs=3, seed=SEED, **SMALL).fit(train)
        effect = model.effect(test, Plan().bolus("dose", 1, at=1), versus=Plan(), at=2, after=2)
        return float(effect["mean"].mean()) - DOSE_EFFECT

    plain, weighted = bias(cdeite.Estimator), bias(cdeite.SCIPNet)
    assert plain > 0.2
    assert abs(weighted) < plain / 2


def test_tesarcde_removes_most_of_the_bias_from_informative_sampling():
    """Courses that rise after the decision give more readings, so a plain regression overstates the later mean."""
    train, test = watched_when_high(800, SEED, days=8), watched_when_high(200, 100 + SEED, days=3)
    last, after = test.to_frame().groupby("subject").last(), np.array([2, 3, 4])
    truth = np.mean([last["value"] * np.exp((last["time"] - 3 - days) / MEMORY) for days in after])

    def bias(kind):
        model = kind(horizon=4, epochs=3, seed=SEED, **SMALL).fit(train)
        return float(model.predict(test, at=3, after=after)["mean"].mean()) - truth

    plain, weighted = bias(cdeite.Estimator), bias(cdeite.TESARCDE)
    assert plain > 0.2
    assert abs(weighted) < plain / 2
