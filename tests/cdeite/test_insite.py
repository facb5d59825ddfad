"""INSITE. What every estimator promises is in test_contract.py."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

import cdeite
from cdeite import Plan
from cdeite.models.insite.trajectory import Recursion

simulate = cache(cdeite.datasets.one_compartment)


@cache
def fit(level, **options):
    return cdeite.INSITE(1, **options).fit(simulate(200, level=level).cohort)


def error(model, level):
    test = simulate(60, seed=1, level=level)
    query = {"at": 2.0, "after": [0.25, 1], "plans": {"unchanged": Plan()}}
    return cdeite.metrics.rmse(model.predict(test.cohort, **query), test.predict(**query))


def records(course, subjects=60, seed=0):
    """Irregular readings of `course(time, dose time, dose)`, with one dose between them."""
    rng, rows = np.random.default_rng(seed), []
    for subject in range(subjects):
        time, dosed, dose = np.append(0, rng.uniform(0, 20, 15)), rng.uniform(1, 10), rng.uniform(50, 150)
        rows += [(subject, dosed, "drug", dose)]
        rows += [(subject, when, "level", value) for when, value in zip(time, course(time, dosed, dose), strict=True)]
    return pd.DataFrame(rows, columns=["subject", "time", "variable", "value"])


def read(table, time_unit="hour"):
    return cdeite.read_events(table, outcomes=["level"], treatments={"drug": "bolus"}, time_unit=time_unit)


def injected(time, dosed, dose):
    return 10 * np.exp(-0.1 * time) + (time > dosed) * dose / 5 * np.exp(-0.1 * (time - dosed))


def swallowed(time, dosed, dose):
    since, absorption = np.maximum(time - dosed, 0), np.log(2) / 2
    return 10 * np.exp(-0.1 * time) + 0.05 * dose * (np.exp(-0.1 * since) - np.exp(-absorption * since)) / (
        absorption - 0.1
    )


@pytest.mark.parametrize(("level", "tolerance"), [("A", 1e-4), ("B", 5e-3), ("C", 5e-3)])
def test_it_recovers_the_one_compartment_model(level, tolerance):
    known = {"c0 * concentration": -1, "c0 * drug * concentration": 1, "c1 * drug * concentration": -1}
    known |= {"concentration": -0.05, "drug * concentration": -0.1} if level == "C" else {}
    assert fit(level).population["concentration"].to_dict() == pytest.approx(known, abs=tolerance)
    assert error(fit(level), level) < 0.01


@pytest.mark.parametrize("restart", ["smoothed", "latest", "first"])
def test_refinement_finds_what_the_features_miss(restart):
    assert error(fit("D", restart=restart), "D") < error(fit("D", restart=restart, refine=False), "D") / 10


def test_a_subject_has_its_own_rate_from_its_own_past():
    model, test = fit("D"), simulate(60, seed=1, level="D")
    own = model.coefficients(test.cohort, at=2.0)["concentration"]
    values = dict(test.cohort.static.reset_index(drop=True)) | {"concentration": 1}
    values["drug"] = treated = np.isin(own.index, test.events.query("variable == 'drug' and value > 0")["subject"]) * 1
    slope = sum(
        own[term].to_numpy() * np.prod([np.ones(60) * values[name] for name in term.split(" * ")], 0) for term in own
    )
    assert np.median(abs(slope + test.oracle.rates[treated, np.arange(60)])) < 0.005
    alone = test.cohort.where(test.cohort.time <= 2).subset([7])
    np.testing.assert_allclose(model.coefficients(alone, at=2.0).loc[7], own.loc[7], rtol=1e-8)
    np.testing.assert_allclose(model.coefficients(test.cohort, at=0).loc[7], model.population)


@pytest.mark.parametrize(
    ("course", "term"), [(injected, {"impulse(drug)": 0.2}), (swallowed, {"exposure(drug, 2)": 0.05})]
)
def test_doses_between_irregular_readings(course, term):
    model = cdeite.INSITE(6, half_lives=[2, 9]).fit(read(records(course)))
    found = model.population["level"]
    assert found[abs(found) > 1e-3].to_dict() == pytest.approx({"level": -0.1, **term}, rel=0.02)
    start = pd.DataFrame({"subject": [0], "time": 0.0, "variable": "level", "value": 10.0})
    after = np.array([0.3, 0.5, 0.7, 6])
    forecast = model.predict(read(start), at=0, after=after, plans=Plan().bolus("drug", 100, at=0.5))
    np.testing.assert_allclose(forecast["mean"].squeeze(), course(after, 0.5, 100), rtol=0.01)


def test_units_change_the_coefficients_and_not_the_terms():
    table = records(injected)
    table["value"] += (table["variable"] == "level") * np.random.default_rng(0).normal(0, 0.1, len(table))
    scaled = table.assign(
        time=60 * table["time"], value=table["value"] * np.where(table["variable"] == "level", 1e6, 1)
    )
    hours, minutes = cdeite.INSITE(1).fit(read(table)), cdeite.INSITE(60).fit(read(scaled, "minute"))
    expected = {"impulse(drug)": 1e6, "level": 1 / 60}
    assert (minutes.population / hours.population)["level"].to_dict() == pytest.approx(expected, rel=1e-4)


def test_a_covariate_carries_an_effect_to_the_outcome():
    """The drug enters a depot, which drains into the outcome."""
    rng, time, rows = np.random.default_rng(0), np.arange(0, 10, 0.1), []
    for subject in range(30):
        dosed, dose = rng.choice(time[:40]), rng.uniform(50, 150)
        depot, level = (time > dosed) * dose * np.exp(-np.log(2) / 2 * (time - dosed)), swallowed(time, dosed, dose)
        rows += [(subject, dosed, "drug", dose)]
        rows += [
            (subject, *row)
            for name, path in (("depot", depot), ("level", level))
            for row in zip(time, [name] * 100, path, strict=True)
        ]
    cohort = read(pd.DataFrame(rows, columns=["subject", "time", "variable", "value"]))
    model = cdeite.INSITE(4, half_lives=[]).fit(cohort)
    assert model.population["level", "depot"] == pytest.approx(0.05, rel=0.05)
    effect = model.effect(cohort.subset([0]), Plan().bolus("drug", 100), versus=Plan(), at=5, after=4)
    assert effect["mean"].item() == pytest.approx(swallowed(4, 0, 100) - swallowed(4, 0, 0), rel=0.05)


@pytest.mark.parametrize("gain", [0, 0.4, 1])
def test_slopes_match_finite_differences(gain):
    cohort = cdeite.datasets.icu(8).cohort
    system = cdeite.INSITE(1, refine=False, covariates=["lactate"]).fit(cohort).fitted.ensemble.members[0]
    record = system.basis.read(system.layout.record(cohort, cohort.last), system.bounds)
    rollout = Recursion(record, 0, terms := system.basis.terms(0))
    at, along = torch.from_numpy(np.random.default_rng(0).normal(0, 1e-4, (2, len(terms))))
    change = rollout.run(at - 1e-4 * along, gain).errors - rollout.run(at + 1e-4 * along, gain).errors
    torch.testing.assert_close(rollout.run(at, gain, slopes=True).slopes @ along, change / 2e-4, rtol=1e-3, atol=1e-6)


def test_a_file_keeps_the_equations(tmp_path):
    assert fit("A").equations == (
        "d concentration/dt = -1 * c0 * concentration + 1 * c0 * drug * concentration - 1 * c1 * drug * concentration"
    )
    fit("D").save(tmp_path / "model.cdeite")
    loaded, cohort = cdeite.load(tmp_path / "model.cdeite"), simulate(60, seed=1, level="D").cohort
    assert loaded.equations == fit("D").equations
    pd.testing.assert_frame_equal(loaded.coefficients(cohort, at=2), fit("D").coefficients(cohort, at=2))


@pytest.mark.parametrize("kind", [cdeite.INSITE, cdeite.LipCDE])
@pytest.mark.filterwarnings("ignore:A substitute")
def test_single_readings_and_empty_histories_give_finite_forecasts(kind):
    table = records(injected, 8)
    cohort = read(
        table[(table["time"] == 0) | (table["variable"] == "drug")].assign(time=lambda rows: rows["time"] + 1)
    )
    model = kind(2, epochs=1).fit(cohort)
    for at in (0, 1, 30):
        assert np.isfinite(model.predict(cohort, at=at, after=[0, 2])[["mean", "upper"]].to_array()).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"restart": "last"}, "Did you mean 'latest'"),
        ({"half_lives": [0]}, "half_lives=0"),
        ({"covariates": ["lactat"]}, "Did you mean 'lactate'"),
        ({"half_lives": range(1, 500)}, "limit is 1,500"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(cdeite.DataError, match=message):
        cdeite.INSITE(1, **options).fit(cdeite.datasets.icu(6).cohort)
