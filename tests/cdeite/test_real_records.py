"""Other people's records, where they are at hand."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cdeite
from cdeite import Plan

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "data"
DEMO, QUICK = DATA / "mimic_iv_demo", {"epochs": 2, "networks": 2}
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="needs the outside data")


def test_the_networks_alone_stay_stable_on_the_mimic_demo():
    train, test = cdeite.read_mimic(DEMO).split(0.8)
    model = cdeite.GCDE(horizon=4, epochs=4, networks=2, linear=False).fit(train)
    forecast = model.predict(test, at=pd.Timedelta("12h"), after=[1, 4])
    at_risk = test.ends > test.starts + 12
    assert forecast["mean"][~at_risk].isnull().all()
    forecast = forecast.isel(subject=at_risk)
    assert ((forecast["mean"] > 35) & (forecast["mean"] < 130)).all()
    assert np.isfinite(forecast["event_free"]).all()


def test_risks_from_a_table_of_periods_match_pygformulas():
    example = runpy.run_path(ROOT / "examples" / "person_periods.py")
    roles = {"subject": "id", "time": "t0", "treatments": {"A": "rate"}, "events": ["Y"], "static": ["L3"]}
    cohort = cdeite.read_periods(DATA / "periods_pygformula" / "basicdata_nocomp.csv.gz", **roles)
    model = cdeite.GCDE(horizon=7, events=["Y"], epochs=6, networks=2).fit(cohort)
    result = model.survival(cohort.subset(cohort.subjects[:100]), at=0, after=7, plans=example["PLANS"])
    np.testing.assert_allclose(result["incidence"].mean("subject").squeeze(), [0.733, 0.233, 0.609], atol=0.05)
    average = model.average(cohort, at=0, after=7, plans=example["PLANS"])
    np.testing.assert_allclose(average["incidence"].squeeze(), [0.733, 0.223, 0.609], atol=0.04)


@pytest.mark.parametrize("path", ["pk_warfarin/warfarin.csv", "pk_phenobarbital/pheno_sd.csv"])
def test_a_first_dose_is_the_plans_and_nobody_went_without_it(path):
    cohort = cdeite.read_nonmem(DATA / path)
    first = cohort.to_frame().query("variable == 'dose' and time == 0").set_index("subject")["value"]
    ordered = {subject: Plan().bolus("dose", dose) for subject, dose in first.items()}
    plans = {"none": Plan(), "ordered": ordered, "given": Plan.observed()}
    result = cdeite.GCDE(horizon=120, **QUICK).fit(cohort).predict(cohort, at=0, after=0.5, plans=plans)
    assert result["flagged"].sel(plan="none").all()
    np.testing.assert_allclose(result["mean"].sel(plan="ordered"), result["mean"].sel(plan="given"), rtol=1e-4)


def test_an_infusion_that_everybody_got_is_supported():
    roles = {"outcomes": ["conc"], "treatments": {"Rate": "rate"}, "covariates": [], "time_unit": "minute"}
    cohort = cdeite.read_visits(DATA / "pk_remifentanil" / "remifentanil.csv", subject="ID", time="Time", **roles)
    result = cdeite.GCDE(horizon=60, **QUICK).fit(cohort).predict(cohort, at=0, after=10, plans=Plan.observed())
    assert not any("almost never" in reason for reason in result["reason"].values.ravel())
