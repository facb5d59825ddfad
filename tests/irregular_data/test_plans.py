"""Plans, and what they come to for each subject at a decision time."""

from dataclasses import replace

import pandas as pd
import pytest

from cdeite import DataError, Plan, read_events
from irregular_data.decision import Decision

ROWS = [
    (1, 0, "map", 70),
    (1, 1, "pressor", 0.1),
    (1, 1, "mode", "cpap"),
    (1, 2, "map", 60),
    (1, 2, "fluid", 500),
    (1, 3, "pressor", 0.3),
    (1, 4, "fluid", 250),
    (2, 0, "map", 80),
    (2, 5, "mode", "mask"),
]
COHORT = read_events(
    pd.DataFrame(ROWS, columns=["subject", "time", "variable", "value"]),
    outcomes=["map"],
    treatments={"pressor": "rate", "fluid": "bolus", "mode": "choice"},
    time_unit="hour",
)
CPAP = (0, "mode", 0)


def given(plan, at=2):
    course = Decision.of(COHORT, at and {1: at}).treatments(plan, 10)
    rows = zip(course.time[: course.offsets[1]], course.variable, course.value, strict=False)
    return [(time, COHORT.variables[variable].name, value) for time, variable, value in rows]


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        (Plan(), [(0, "pressor", 0.1), CPAP]),
        (Plan.stop(), [CPAP]),
        (Plan().rate("pressor", 2), [(0, "pressor", 2), CPAP]),
        (Plan.stop().rate("pressor", 2, start=1, stop=3), [CPAP, (1, "pressor", 2), (3, "pressor", 0)]),
        (
            Plan.stop().rate("pressor", 5, start=2).rate("pressor", 2, stop=4),
            [(0, "pressor", 2), CPAP, (2, "pressor", 5)],
        ),
        (Plan.stop().bolus("fluid", 9, at=1, every=4), [CPAP, (1, "fluid", 9), (5, "fluid", 9), (9, "fluid", 9)]),
        (Plan.stop().bolus("fluid", 9, at=1, every=4, count=1).bolus("fluid", 1, at=1), [CPAP, (1, "fluid", 10)]),
        (Plan.stop().choice("mode", "mask", start=1), [CPAP, (1, "mode", 1)]),
        (Plan.observed(), [(0, "pressor", 0.1), (0, "fluid", 500), CPAP, (1, "pressor", 0.3), (2, "fluid", 250)]),
        (Plan.observed().rate("pressor", 0), [(0, "pressor", 0), (0, "fluid", 500), CPAP, (2, "fluid", 250)]),
        ({2: Plan.stop()}, [(0, "pressor", 0.1), CPAP]),
    ],
    ids=repr,
)
def test_what_a_plan_gives(plan, expected):
    assert given(plan) == expected


def test_a_level_may_be_negative():
    variables = tuple(replace(one, kind="level") if one.kind == "rate" else one for one in COHORT.variables)
    value = COHORT.value.copy()
    value[COHORT.variable == 1] *= -1
    decision = Decision.of(replace(COHORT, variables=variables, value=value), {1: 2})
    for plan, doses, change in [(Plan(), [-0.1], "inf"), (Plan.stop(), [], 0), (Plan().rate("pressor", -2), [-2], 0)]:
        course = decision.treatments(plan, 5)
        assert course.value[course.variable == 1].tolist() == doses
        assert decision.first_change(course) == float(change)


def test_history_has_measurements_at_the_decision_and_doses_before_it():
    assert Decision.of(COHORT, {1: 2}).history.value.tolist() == [70, 0.1, 0, 60]


def test_without_a_decision_time_the_last_dose_is_history_and_is_not_given_twice():
    assert Decision.of(COHORT).history.counts.tolist() == [7, 2]
    assert given(Plan.observed(), at=None) == [(0, "pressor", 0.3), CPAP]


def test_plans_are_immutable_and_print_as_they_are_written():
    plan = Plan.stop()
    ordered = plan.rate("pressor", 0.1, stop=2).bolus("fluid", 500, at=1, every=2, count=3).choice("mode", "mask")
    assert plan == Plan.stop()
    assert eval(repr(ordered)) == ordered


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: given(Plan().rate("presor", 1)), r"Did you mean 'pressor'.*\['pressor', 'fluid', 'mode'\]"),
        (lambda: given(Plan().bolus("pressor", 1)), "is a rate, not a bolus"),
        (lambda: given(Plan().choice("mode", "tube")), r"\['cpap', 'mask'\]"),
        (lambda: given(Plan().bolus("fluid", 1, every=1e-9)), "as a rate"),
        (lambda: given({7: Plan()}), "Subject 7"),
        (lambda: given(Plan().rate("pressor", -1)), "at -1, and a rate cannot be negative"),
        (lambda: Plan().bolus("fluid", -5), "amount=-5"),
        (lambda: Plan().bolus("fluid", 5, count=3), "time between doses"),
        (lambda: Plan().rate("pressor", 1, start=3, stop=2), "stops at 2 but starts at 3"),
        (lambda: Decision.of(COHORT, {"1": 2}), r"Subject '1'.*\[1, 2\]"),
        (lambda: Decision.of(COHORT, "2026-01-01"), "not a finite number"),
    ],
)
def test_bad_orders_are_named(call, message):
    with pytest.raises(DataError, match=message):
        call()
