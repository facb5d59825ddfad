"""Known treatments and outcomes over real covariates."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.special import expit, logit

from cdeite import datasets
from cdeite.datasets.overlay_outcomes import matern
from irregular_data.errors import DataError
from irregular_data.plan import Plan
from irregular_data.readers import read_events

OBSERVED = {"factual": Plan.observed()}


@cache
def ward(subjects=40):
    return datasets.icu(subjects).cohort


def messy(**options):
    """Timestamps, text ids, persons, a category, an artefact, a late report, a drug, a taken name and short records."""
    rng, start = np.random.default_rng(0), pd.Timestamp("2150-03-04 10:07")
    rows = [("a", minute, "y1", str(80 + 9 * rng.normal()), minute) for minute in range(0, 600, 20)]
    rows += [("a", 7, "rhythm", "sinus", 7), ("a", 133, "rhythm", "paced", 190), ("a", 50, "drug", "2", 50)]
    rows += [
        ("b", 45, "y1", "1e12", 45),
        ("b", 70, "y1", "70", 70),
        ("c", 5, "drug", "1", 5),
        ("d", None, "age", "60", None),
    ]
    frame = pd.DataFrame(rows, columns=["subject", "time", "variable", "value", "reported"])
    for column in ("time", "reported"):
        frame[column] = start + pd.to_timedelta(frame[column], "min")
    frame["person"] = frame["subject"].replace("b", "a")
    kinds = {"outcomes": ["y1"], "treatments": {"drug": "rate"}}
    return read_events(frame, reported="reported", person="person", **kinds, **options)


def table(simulation, variable, column="value"):
    rows = pd.concat([simulation.propensity, simulation.intensity]).query("variable == @variable")
    return rows.pivot(index="subject", columns="stop", values=column)


def test_a_messy_cohort_keeps_its_measurements_at_their_own_times():
    simulation = datasets.semi_synthetic(messy(time_unit="minute"))
    cohort = simulation.cohort
    assert [one.name for one in cohort.variables] == ["y1", "y2", "real_y1", "rhythm", "a1", "a2", "a3"]
    assert simulation.horizon == 100
    assert cohort.follow_up["stop"].tolist() == [580, 25, 0, 0]
    rhythm = cohort.to_frame().query("variable == 'rhythm'")[["subject", "time", "reported", "value"]]
    assert rhythm.to_numpy().tolist() == [[0, 7, 7, "sinus"], [0, 133, 190, "paced"]]
    assert abs(simulation.predict(after=[0, 30, 2000])["draw"]).max(skipna=False) < 20
    assert any({0, 1} <= set(part.cohort.subjects) for part in simulation.split(0.5))


def test_the_time_unit_changes_nothing():
    minutes, days = (datasets.semi_synthetic(messy(time_unit=unit)) for unit in ("minute", "day"))
    np.testing.assert_array_equal(minutes.cohort.variable, days.cohort.variable)
    np.testing.assert_allclose(minutes.cohort.value, days.cohort.value)
    np.testing.assert_allclose(*(one.predict(at=one.at, after=one.horizon)["mean"] for one in (minutes, days)))


def test_the_cohort_is_what_the_reader_makes_of_its_rows():
    cohort = datasets.semi_synthetic(datasets.tumour(10).cohort, missing=0.3, steps=20).cohort
    treatments = dict.fromkeys(cohort.names("treatment"), "bolus")
    read = read_events(cohort.to_frame(), outcomes=["y1", "y2"], treatments=treatments, time_unit="day")
    for field in ("offsets", "time", "variable", "value", "last"):
        np.testing.assert_array_equal(getattr(read, field), getattr(cohort, field), strict=True)
    assert cohort.time.max() == 20


@pytest.mark.parametrize("covariates", [None, [], "map"])
def test_the_factual_plan_reproduces_the_record(covariates):
    simulation = datasets.semi_synthetic(ward(), step=0.1, covariates=covariates)
    draw = simulation.predict(at=0.1 * 7, after=0.1 * np.arange(60), plans=OBSERVED)["draw"]
    for name in ("y1", "y2"):
        np.testing.assert_allclose(draw.sel(outcome=name).squeeze(), table(simulation, name).iloc[:, 6:66], atol=1e-12)


def test_a_dose_fades_as_the_root_of_its_age_and_the_strongest_of_two_counts():
    simulation, lags = datasets.semi_synthetic(ward(), step=1), np.arange(23)

    def effect(plan):
        return simulation.effect(plan, versus=Plan(), at=6, after=lags)["mean"]

    third = effect(Plan().bolus("a3", 2))
    first_step = third.sel(outcome="y2", after=1).values
    shape = np.where((lags > 0) & (lags <= 7), 1 / np.sqrt(lags.clip(1)), 0)
    np.testing.assert_allclose(third.sel(outcome="y2"), first_step[:, None] * shape, atol=1e-12)
    np.testing.assert_array_equal(third.sel(outcome="y1"), 0)
    # The policy reads the same need as the dose does, but through measurement error.
    np.testing.assert_allclose(first_step, -0.75 * 2 * table(simulation, "a3", "probability")[6], atol=0.01)
    both = effect(Plan().bolus("a3", 2).bolus("a2", 1))
    xr.testing.assert_allclose(both, np.minimum(third, effect(Plan().bolus("a2", 1))))


def test_the_policy_reads_only_recorded_outcomes():
    simulation = datasets.semi_synthetic(ward(), step=1, covariates=[], missing=0.5, confounding=0.7)
    recorded = table(simulation, "y1").ffill(axis=1).loc[:, 12:15].dropna()
    chance = table(simulation, "a1", "probability")[15][recorded.index]
    np.testing.assert_allclose(chance, expit(0.7 * 2.5 * recorded.mean(axis=1)))


def test_later_covariates_change_nothing_before_them():
    cohort, rng = ward(), np.random.default_rng(0)
    value = cohort.value.copy()
    for variable in range(len(cohort.variables)):  # Swapping values keeps their mean and spread.
        later = (cohort.time > 9) & (cohort.variable == variable)
        value[later] = rng.permutation(value[later])
    first, second = (
        datasets.semi_synthetic(real, step=1, covariates=["map"]) for real in (cohort, replace(cohort, value=value))
    )
    for name, column in (("y1", "value"), ("a1", "probability")):
        change = (table(first, name, column) - table(second, name, column)).abs().max()
        assert change.loc[:9].max() < 1e-9 < 0.01 < change.loc[10]


def test_a_covariate_counts_for_nothing_until_it_is_reported():
    cohort = messy(time_unit="minute")
    blank = cohort.where((cohort.variable != 1) | (cohort.reported > cohort.time))
    with_it, without = (datasets.semi_synthetic(blank, step=20, covariates=names) for names in (["rhythm"], []))
    np.testing.assert_array_equal(*(table(one, "y1").loc[:, :180] for one in (with_it, without)))


def test_a_naive_comparison_gets_the_sign_wrong_unless_treatment_is_randomised():
    def naive_and_true(confounding):
        simulation = datasets.semi_synthetic(ward(600), step=1, confounding=confounding)
        treated, outcome = table(simulation, "a3").loc[:, 2:15].notna(), table(simulation, "y2").loc[:, 3:16]
        change = (outcome - outcome.mean()).to_numpy()
        effect = simulation.effect(simulation.plans["a3"], versus=Plan(), at=simulation.at, after=1)["mean"]
        return change[treated].mean() - change[~treated].mean(), effect.sel(outcome="y2").mean()

    naive, true = naive_and_true(1)
    assert naive > 0.1 > -0.25 > true
    assert naive_and_true(0)[0] < -0.1


def test_the_parts_of_a_split_share_the_truth_of_the_whole():
    whole = datasets.semi_synthetic(ward())
    train, test = whole.split(0.75)
    subjects = test.cohort.subjects
    assert sorted([*train.cohort.subjects, *subjects]) == list(range(40))
    assert set(test.events["subject"]) == set(test.at) == set(subjects)
    xr.testing.assert_allclose(
        test.predict(at=test.at, after=2), whole.predict(at=whole.at, after=2).sel(subject=subjects)
    )
    np.testing.assert_allclose(test.log_weight(subjects, 2, 7), whole.log_weight(subjects, 2, 7))


def test_the_world_and_not_the_seed_says_how_covariates_act():
    def first_odds(**options):
        simulation = datasets.semi_synthetic(ward(), step=1, **options)
        first = simulation.events.query("variable == 'y1' and time == 0")["value"].to_numpy(float)
        return logit(table(simulation, "a1", "probability")[0].to_numpy()) - 2.5 * first

    np.testing.assert_allclose(first_odds(seed=1), first_odds(seed=2), atol=1e-6)
    assert abs(first_odds(seed=1) - first_odds(seed=1, world=1)).max() > 0.1


def test_the_process_has_the_matern_covariance():
    path, distance = matern(np.random.default_rng(0), 40, 10_000), np.sqrt(5) * np.arange(40) / 25
    expected = (1 + distance + distance**2 / 3) * np.exp(-distance)
    np.testing.assert_allclose((path * path[0]).mean(axis=(1, 2)), expected, atol=0.03)
    assert path[-1].var() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: datasets.semi_synthetic(100), "needs a Cohort"),
        (lambda: datasets.semi_synthetic(ward(), covariates=["mapp"]), "Did you mean 'map'"),
        (lambda: datasets.semi_synthetic(ward(), covariates=[]), "Give `step`"),
        (lambda: datasets.semi_synthetic(ward(), step=0), "step=0"),
        (lambda: datasets.semi_synthetic(ward(), step=1e-6, steps=10**9), "Give fewer"),
        (lambda: datasets.semi_synthetic(ward()).predict(after=1e30), "Ask about an earlier time"),
        (lambda: datasets.semi_synthetic(ward()).intensity_at(0, 1, "map"), "not simulated"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(DataError, match=message):
        call()
