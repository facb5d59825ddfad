import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load, save

import cdeite
from cdeite import Plan
from cdeite.diagnostics.positivity import THRESHOLD, Positivity
from cdeite.diagnostics.relevance import Relevance
from cdeite.estimators.fitting import learnable
from irregular_data.decision import Decision
from irregular_data.scaling import Scaling

ICU = {"outcomes": ["map"], "treatments": {"norepinephrine": "rate", "fluid": "bolus"}}
BUSY = Plan().rate("norepinephrine", 0.3, start=1.5).bolus("fluid", 700, every=1.5)


def fitted(cohort, horizon):
    return Positivity.fit(cohort, Scaling.of(cohort), horizon)


def scores(support, cohort, plans, at, after):
    decision, after = Decision.of(support.drugs.scaling.align(cohort), at), np.array(after, float)
    found = support.assess(decision, [decision.treatments(plan, after.max()) for plan in plans], after)
    return {why: np.broadcast_to(score, (len(decision), len(plans), len(after))) for why, score in found.items()}


def flagged(*query):
    return np.min(list(scores(*query).values()), 0) < THRESHOLD


def reasons(support, cohort, plan, at, after):
    """Those that flag every subject."""
    found = scores(support, cohort, [plan], at, [after])
    return "; ".join(why for why, score in found.items() if (score < THRESHOLD).all())


def ward(orders, subjects=200, treatments=None):
    """Hourly readings for 20 hours. `orders` gives a subject's other rows from its readings and a generator."""
    random, rows = np.random.default_rng(0), []
    for subject in range(subjects):
        readings = random.normal() + 0.2 * random.normal(size=21)
        rows += [(subject, time, "y", value) for time, value in enumerate(readings)]
        rows += [(subject, *row) for row in orders(readings, random)]
    table = pd.DataFrame(rows, columns=["subject", "time", "variable", "value"])
    return cdeite.read_events(table, outcomes=["y"], treatments=treatments or {"drug": "bolus"}, time_unit="hour")


def patient(*rows, diagnosis="sepsis"):
    rows = [(0, "map", 70), (None, "age", 60), (None, "diagnosis", diagnosis), *rows]
    table = pd.DataFrame(rows, columns=["time", "variable", "value"])
    return cdeite.read_events(table.assign(subject=1), **ICU, time_unit="hour")


def assert_same(one, other):
    assert list(one) == list(other)
    for why in one:
        np.testing.assert_allclose(one[why], other[why], atol=1e-5, err_msg=why)


@pytest.fixture(scope="module")
def support():
    return fitted(cdeite.datasets.icu(500, seed=0).cohort, 6)


@pytest.fixture(scope="module")
def held_out():
    return cdeite.datasets.icu(150, seed=1)


def test_real_and_ordinary_plans_are_seldom_flagged(support, held_out):
    flags = flagged(support, held_out.cohort, [Plan.observed(), *held_out.plans.values()], held_out.at, [6])
    assert flags[:, 0].mean() <= 0.1
    assert flags[:, 1:].mean() <= 0.1


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        (Plan().rate("norepinephrine", 8), "the dose of norepinephrine is above"),
        (Plan().bolus("fluid", 15000), "the dose of fluid is above"),
        (Plan().bolus("fluid", 5), "the dose of fluid is below"),
        (Plan().bolus("fluid", 450, every=0.4), "the cumulative dose of fluid is above"),
    ],
)
def test_doses_outside_the_data_are_flagged(support, held_out, plan, reason):
    assert reason in reasons(support, held_out.cohort, plan, 10, 6)


def test_the_historys_doses_count_towards_the_total(support):
    plan = Plan().bolus("fluid", 650, every=1, count=3)
    loaded = patient((4, "map", 65), *[(time, "fluid", 650) for time in (1, 2, 3, 4)])
    assert "cumulative" not in reasons(support, loaded, Plan(), 5, 3)
    assert "cumulative" not in reasons(support, patient((4, "map", 65)), plan, 5, 3)
    assert "cumulative dose of fluid" in reasons(support, loaded, plan, 5, 3)


def test_a_flag_begins_with_its_dose_and_stays(support):
    flags = flagged(support, patient(), [Plan().rate("norepinephrine", 8, start=2, stop=2.1)], 0, [6, 1, 2, 2.05, 1])
    assert flags[0, 0].tolist() == [True, False, False, True, False]


def test_drugs_never_given_together_are_flagged_together():
    def orders(readings, random):
        return [(random.uniform(0, 15), random.choice(["a", "b"]), random.uniform(1, 2))]

    support = fitted(ward(orders, treatments={"a": "rate", "b": "rate"}), 8)
    fresh = ward(lambda *_: [], 3, {"a": "rate", "b": "rate"})
    assert not flagged(support, fresh, [Plan().rate("a", 1.5), Plan().rate("b", 1.5)], 5, [4]).any()
    assert "a and b together" in reasons(support, fresh, Plan().rate("a", 1.5).rate("b", 1.5), 5, 4)


@pytest.mark.parametrize("horizon", [2, 8, 16])
def test_treating_before_anyone_was_treated_is_flagged(horizon):
    cohort = ward(lambda _, random: [(random.uniform(5, 12), "drug", 1)] * (random.random() < 0.7))
    support, fresh = fitted(cohort, horizon), ward(lambda *_: [], 5)
    assert "got drug this early" in reasons(support, fresh, Plan().bolus("drug", 1, at=1), 0, 2)
    assert not flagged(support, fresh, [Plan().bolus("drug", 1, at=1)], 6, [2]).any()


def test_going_against_what_such_patients_get_is_flagged():
    cohort = ward(
        lambda readings, _: [(time, "drug", int(value > 0)) for time, value in enumerate(readings)],
        400,
        {"drug": "rate"},
    )
    support, level = fitted(cohort, 4), Decision.of(cohort, 10).latest[:, 0]
    sick, well, between = (
        cohort.subset(cohort.subjects[rows]) for rows in (level > 1.5, level < -1.5, abs(level) < 0.1)
    )
    assert "almost never go without drug" in reasons(support, sick, Plan.stop(), 10, 2)
    assert "almost never get drug" in reasons(support, well, Plan().rate("drug", 1), 10, 2)
    assert not flagged(support, between, [Plan.stop(), Plan().rate("drug", 1)], 10, [2]).any()


@pytest.mark.parametrize(
    ("kind", "departure"),
    [
        ("rate", Plan.stop()),
        ("rate", Plan().rate("drug", 95)),
        ("bolus", Plan()),
        ("bolus", Plan().bolus("drug", 100, at=1)),  # Skips the second dose.
        ("bolus", Plan().bolus("drug", 100, at=1.5, every=4)),
        ("bolus", Plan().bolus("drug", 95, at=1, every=4)),
    ],
)
def test_departing_from_what_all_but_a_few_got_is_flagged(kind, departure):
    def orders(readings, _):
        return [(time, "drug", 100) for time in range(0, 21, 4) if readings[0] < 2]

    cohort = ward(orders, 100, {"drug": kind})
    support, treated = fitted(cohort, 8), cohort.subset(cohort.subjects[cohort.counts > 21][:5])
    assert 0 < (cohort.counts == 21).sum() < 5
    assert not flagged(support, treated, [Plan.observed()], 7, [1, 2, 5, 8]).any()
    assert "drug almost never varied" in reasons(support, treated, departure, 7, 8)


def test_a_drug_that_only_a_few_got_is_flagged():
    cohort = ward(lambda readings, _: [(3, "drug", 1)] * int(readings[0] > 2), 100)
    support, fresh = fitted(cohort, 8), ward(lambda *_: [], 3)
    assert "almost nobody in training got drug" in reasons(support, fresh, Plan().bolus("drug", 1), 3, 1)
    assert not flagged(support, fresh, [Plan()], 3, [8]).any()


def test_a_rare_choice_is_flagged_by_name():
    def orders(readings, random):
        return [(random.uniform(0, 9), "arm", "rare" if readings[0] > 2 else random.choice(["one", "two"]))]

    cohort = ward(orders, 100, {"arm": "choice"})
    assert "got arm = rare" in reasons(fitted(cohort, 8), cohort, Plan().choice("arm", "rare"), 5, 1)


@pytest.mark.parametrize(
    ("rows", "at", "reason"),
    [
        ([(1, "map", 801)], 1, "the latest map is unlike"),
        ([(0, "fluid", 50000)], 1, "the recent doses of fluid"),
        ([(200, "map", 70)], 200, "far longer"),
        ([], 24, "far older"),
    ],
)
def test_an_unusual_history_is_flagged(support, rows, at, reason):
    assert reasons(support, patient(), Plan(), 1, 1) == ""
    assert reason in reasons(support, patient(*rows), Plan(), at, 1)


def test_an_unseen_category_is_flagged(support):
    assert "diagnosis is unlike" in reasons(support, patient(diagnosis="burns"), Plan(), 1, 1)


def test_the_observed_plan_is_flagged_past_its_record(support):
    assert flagged(support, patient((3, "map", 70)), [Plan.observed()], 1, [2, 2.5]).ravel().tolist() == [False, True]


def test_a_score_ignores_other_queries_batch_mates_and_the_future(support, held_out):
    cohort = held_out.cohort
    together = scores(support, cohort, [Plan.stop(), BUSY], 10, [6, 0.5, 3])
    one = cohort.subset([7])
    alone = scores(support, one.where(one.time <= 10), [BUSY.bolus("fluid", 1e5, at=3)], 10, [3])
    assert_same({why: score[7:8, 1:, 2:] for why, score in together.items()}, alone)


def test_scores_are_the_same_in_any_unit_and_origin(support, held_out):
    events = held_out.events
    seconds = cdeite.read_events(events.assign(time=events["time"] * 3600 + 1.7e9), **ICU, time_unit="second")
    plan = Plan().rate("norepinephrine", 0.3, start=5400).bolus("fluid", 700, every=5400)
    assert_same(
        scores(support, cdeite.read_events(events, **ICU, time_unit="hour"), [BUSY], 10, [1.5, 3, 6]),
        scores(support, seconds, [plan], 1.7e9 + 36000, [5400, 10800, 21600]),
    )


def test_saved_arrays_give_the_same_scores_and_do_not_grow_with_the_cohort(support, held_out):
    restored = Positivity.from_arrays(load(save(support.arrays())), support.drugs.scaling, 6)
    query = (held_out.cohort, [BUSY], 10, [1, 6])
    assert_same(scores(support, *query), scores(restored, *query))
    smaller = fitted(held_out.cohort, 6).arrays()
    assert all(smaller[name].shape == array.shape for name, array in support.arrays().items())


def test_two_subjects_support_nothing():
    cohort = ward(lambda _, random: [(random.uniform(0, 9), "drug", 1)], 2)
    found = np.array(list(scores(fitted(cohort, 4), cohort, [Plan(), Plan().bolus("drug", 1)], 5, [1]).values()))
    assert ((found >= 0) & (found <= 1)).all()
    assert (found.min(0) < THRESHOLD).all()


def test_times_between_the_points_of_a_regular_grid_are_flagged():
    def flagged(irregular):
        world = cdeite.datasets.pendulum(40, irregular=irregular)
        model = cdeite.GCDE(horizon=2.5, epochs=1, networks=2, linear=False).fit(world.cohort)
        reasons = model.predict(world.cohort, at=world.at, after=[0.25, 0.5, 0.75, 2])["reason"]
        return reasons.astype(str).str.contains("regular grid").mean(["subject", "plan", "outcome"]).values.tolist()

    assert flagged(irregular=False) == [1, 0, 1, 0]
    assert flagged(irregular=True) == [0, 0, 0, 0]


def without_outcome(described, **follow_up):
    """Half of 40 subjects are treated. The first so many have an age."""
    rows = [(subject, None, "age", 60) for subject in range(described)] + [(one, 0, "drug", 1) for one in range(20)]
    table = pd.DataFrame(rows, columns=["subject", "time", "variable", "value"])
    ends = pd.DataFrame({"subject": range(40), "stop": 8, "reason": "death", **follow_up})
    cohort = cdeite.read_events(table, outcomes=[], treatments={"drug": "bolus"}, time_unit="day", follow_up=ends)
    return learnable(cohort, 5, ())


def test_with_no_outcome_an_untreated_subject_counts():
    cohort, scaling = without_outcome(40, start=0)
    assert not flagged(Positivity.fit(cohort, scaling, 5), cohort, [Plan(), Plan().bolus("drug", 1)], 0, [5]).any()


@pytest.mark.parametrize(("described", "way_out"), [(40, "Give follow_up a `start`"), (20, "Give each a row")])
def test_with_no_outcome_an_untreated_subject_is_never_left_out(described, way_out):
    with pytest.raises(cdeite.DataError, match=way_out):
        without_outcome(described)


def test_a_seldom_drawn_lab_or_a_category_that_bars_a_drug_is_heeded_among_idle_variables(training_data):
    def orders(_, random):
        lab, rhythm = random.normal(), random.choice(["sinus", "af", "block"])
        rows = [(time, f"idle{index}", random.normal()) for time in (0, 10) for index in range(13)]
        times = [time for time in range(20) if lab < 0.5 and rhythm != "block" and random.random() < 0.4]
        return [*rows, (0, "lab", lab), (0, "rhythm", rhythm), *((time, "drug", 1) for time in times)]

    data = training_data(ward(orders, 150))
    cohort, scaling = data.cohort, data.layout.scaling
    support = Positivity.fit(cohort, scaling, 4, Relevance.fit(data).ranked)
    support = Positivity.from_arrays(load(save(support.arrays())), scaling, 4)
    lab, rhythm = (Decision.of(cohort, 1).latest[:, scaling.positions[name]] for name in ("lab", "rhythm"))
    is_block = rhythm == scaling.variables[scaling.positions["rhythm"]].categories.index("block")
    dosed, real = flagged(support, cohort, [Plan().bolus("drug", 1), Plan.observed()], 1, [4])[..., 0].T
    assert dosed[(lab > 1.2) & ~is_block].all()
    assert dosed[(lab < 0.5) & is_block].mean() > 0.8
    assert max(dosed[(lab < 0.5) & ~is_block].mean(), real.mean()) < 0.03
