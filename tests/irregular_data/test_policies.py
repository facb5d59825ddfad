"""Shifts, titrations, conditions and grace periods, carried out with no model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from cdeite import DataError, Plan, read_events
from irregular_data.conditions import parse
from irregular_data.decision import Decision
from irregular_data.policy import Executor, split

NAN = np.nan
ROWS = [
    *[(1, 0, name, value) for name, value in {"map": 60, "rhythm": "af", "pressor": 0.3, "mode": "mask"}.items()],
    *[(2, 0, name, value) for name, value in {"map": 80, "rhythm": "sinus"}.items()],
    (3, 0, "fluid", 100),
    (1, 2, "pressor", 0.1),
    (1, 3, "fluid", 200),
    (2, 3, "mode", "tube"),
]
COHORT = replace(
    read_events(
        pd.DataFrame(ROWS, columns=["subject", "time", "variable", "value"]),
        outcomes=["map"],
        treatments={"pressor": "rate", "fluid": "bolus", "mode": "choice"},
        time_unit="hour",
    ),
    static=pd.DataFrame({"age": [70, 40, NAN], "sex": pd.Categorical(["f", "m", None])}),
)
DECISION = Decision.of(COHORT, 1)
MAP, RHYTHM, PRESSOR, FLUID, MODE = range(5)


def carried_out(plan, decision=DECISION):
    course, (policy, *_) = split(decision, plan, 10)
    return Executor.of(decision, course, policy), policy


def table(position, values):
    return np.where(np.arange(5) == position, np.array(values, float)[:, None], NAN)


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        (Plan().shift("pressor", times=2), [(0, 0.6)]),
        (Plan().shift("pressor", plus=0.1), [(0, 0.4), (0, 0.1), (0, 0.1)]),
        (Plan().shift("pressor", plus=-1), []),
        (Plan().shift("pressor", times=2).shift("pressor", plus=-0.1), [(0, 0.5)]),
        (Plan().shift("pressor", times=2).rate("pressor", 1, start=2), [(0, 0.6), (2, 1), (2, 1), (2, 1)]),
        (Plan.stop().shift("pressor", times=0.5), [(0, 0.15)]),
        (Plan.observed().shift("pressor", times=2, high=0.5), [(0, 0.5), (1, 0.2)]),
        ({2: Plan().shift("pressor", plus=1), 3: Plan().shift("pressor", plus=2)}, [(0, 0.3), (0, 1), (0, 2)]),
    ],
    ids=repr,
)
def test_a_shift_of_known_doses_is_a_fixed_schedule(plan, expected):
    course = DECISION.treatments(plan, 10)
    rows = np.column_stack([course.time, course.value])[course.variable == PRESSOR]
    np.testing.assert_allclose(rows, np.reshape(expected, (-1, 2)))


@pytest.mark.parametrize("base", [Plan(), Plan.observed(), Plan.usual()], ids=repr)
def test_orders_that_change_nothing_equal_the_plain_plan(base):
    np.testing.assert_equal(split(DECISION, base.shift("pressor", times=1), 10), split(DECISION, base, 10))
    assert base.rate("pressor", 1, grace=0) == base.rate("pressor", 1)


@pytest.mark.parametrize(
    ("position", "options", "expected"),
    [
        (PRESSOR, {"plus": -1, "low": 1}, [0, 0.5, 1, 2, NAN]),
        (PRESSOR, {"plus": 1, "high": 2}, [1, 1.5, 2, 3, NAN]),
        (PRESSOR, {"plus": -1}, [0, 0, 0.5, 2, NAN]),
        (FLUID, {"times": 2, "plus": 1}, [0, 2, 4, 7, NAN]),
    ],
)
def test_a_bound_only_stops_a_shift(position, options, expected):
    _, policy = carried_out(Plan.usual().shift(COHORT.variables[position].name, **options))
    doses = policy.answer(np.ones(5), np.ones((5, 5)), table(position, [0, 0.5, 1.5, 3, NAN]))
    np.testing.assert_allclose(doses, table(position, expected))


def test_a_titration_is_the_loop_that_one_would_write():
    executor, _ = carried_out(Plan().titrate("pressor", "map", low=65, high=75, step=0.1, every=0.25, maximum=0.5))
    tenths, pressures = [3, 0, 0], [60, 80, NAN]
    for review, readings in enumerate(np.random.default_rng(0).uniform(50, 90, (60, 3))):
        for lane, pressure in enumerate(pressures):
            tenths[lane] = min(max(tenths[lane] + int(pressure < 65) - int(pressure > 75), 0), 5)
        now = executor.next_stop()
        assert (now == review / 4).all()
        executor.give(now, executor.due(now))
        assert executor.running[:, PRESSOR].tolist() == [rate / 10 for rate in tenths]
        executor.note((pressures := readings)[:, None])


def test_a_titration_starts_from_a_rate_ordered_at_0_and_may_lower_its_target():
    executor, _ = carried_out(Plan().rate("pressor", 2).titrate("pressor", "map", 65, 75, step=-1))
    assert executor.due(np.zeros(3))[:, PRESSOR].tolist() == [1, 3, 2]


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("pressor > 0.2", [1, 0, 0]),
        ("pressor == 0", [0, 1, 1]),
        ("rhythm == 'af'", [1, 0, 0]),
        ('rhythm != "af"', [0, 1, 0]),
        ("map != 60", [0, 1, 0]),
        ("mode == 'mask'", [1, 0, 0]),
        ("age < 65 or sex == 'f'", [1, 1, 0]),
    ],
)
def test_rules_read_treatments_categories_and_static_features(when, expected):
    executor, policy = carried_out(Plan().rule("fluid", when, 1).rule("mode", when, "tube"))
    doses = executor.due(np.zeros(3))
    assert doses[:, FLUID].tolist() == parse(when).holds(DECISION.known).tolist() == expected
    np.testing.assert_equal(doses[:, MODE], np.where(expected, 1, [0, NAN, NAN]))
    assert policy.governed == (FLUID, MODE)


def test_in_a_grace_period_usual_care_says_when_and_the_plan_says_how_much():
    executor, policy = carried_out(Plan().rate("pressor", 1, start=1, grace=2))
    rates = []
    for time, natural in [(0, [NAN, 5, 5]), (1, [0, NAN, NAN]), (2, [0, 5, 0]), (3, [0, 0, 0]), (4, [7, 7, 7])]:
        assert executor.next_stop()[0] == [0, 1, 3, 3, np.inf][time]
        executor.give(now := np.full(3, time), executor.due(now))
        executor.give(now, policy.answer(now, executor.running, table(PRESSOR, natural)))
        rates.append(executor.running[:, PRESSOR].tolist())
    assert rates == [[0.3, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1], [1, 1, 1]]


def test_only_its_own_category_starts_a_choice_in_its_grace_period():
    _, policy = carried_out(Plan().choice("mode", "mask", grace=2))
    doses = policy.answer(np.ones(3), table(MODE, [0, 1, NAN]), table(MODE, [1, NAN, 0]))
    np.testing.assert_equal(doses[:, MODE], [0, NAN, 0])


def test_plans_print_as_they_are_written():
    plan = Plan.usual().shift("a", plus=-1, low=1).shift("b", times=1).rate("c", 1, grace=2).choice("d", "x", grace=1)
    plan = plan.titrate("e", "map", 65, 75, 0.1).rule("f", "sex == 'f'", "on")
    assert eval(repr(plan)) == plan
    assert not Plan().shift("a", times=2).adaptive


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (lambda: Plan().shift("pressor", low=1), "Give times= or plus="),
        (lambda: Plan().shift("presor", plus=1), "Did you mean 'pressor'"),
        (lambda: Plan().shift("fluid", plus=1), "no bolus of 'fluid' to shift"),
        (lambda: Plan.usual().shift("mode", plus=1), "rate or bolus to shift"),
        (lambda: Plan.usual().shift("pressor", plus=1).rate("pressor", 1), "also orders it"),
        (lambda: Plan().titrate("pressor", "map", 75, 65, 1), "low=75 above high=65"),
        (lambda: Plan().titrate("fluid", "map", 65, 75, 1), "only a rate"),
        (lambda: Plan().titrate("pressor", "rhythm", 65, 75, 1), "has categories"),
        (lambda: Plan().titrate("pressor", "map", 65, 75, 1, minimum=-1), "cannot be negative"),
        (lambda: Plan().rule("fluid", "map < 65", -1), "cannot be negative"),
        (lambda: Plan().rule("fluid", "map < 65", "lots"), "Give a number"),
        (lambda: Plan().rule("mode", "map < 65", "tub"), "Did you mean 'tube'"),
        (lambda: Plan().rule("fluid", "rhythm == 'sinos'", 1), "Did you mean 'sinus'"),
        (lambda: Plan().rule("fluid", "sex == 'x'", 1), r"\['f', 'm'\]"),
        (lambda: Plan().rule("fluid", "age == 'old'", 1), "is a number"),
        (lambda: Plan().rule("fluid", "rhythm == af", 1), "category in quotes"),
        (lambda: Plan().rate("pressor", 1, stop=1, grace=2), "stops at 1 but starts at 2"),
        (lambda: Plan().rate("pressor", 1, grace=2).rate("pressor", 2, start=1), "also sets it then"),
    ],
)
def test_bad_orders_are_named(plan, message):
    with pytest.raises(DataError, match=message):
        carried_out(plan())
