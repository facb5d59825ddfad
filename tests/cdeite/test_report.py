import html
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import cdeite
from cdeite import Plan, simple_forecasts
from cdeite.diagnostics.positivity import propensity
from cdeite.reporting import overlap
from cdeite.reporting.audit import audit
from cdeite.reporting.backtest import Backtest
from cdeite.reporting.effects import e_value, usual_contrasts

ODD = r"<script>x</script>$\no{$"
WINDOWS = np.array([[0, 45.0], [45, 90]])
SECTIONS = ["audit", "error", "calibration", "course", "overlap", "balance", "selection", "sensitivity", "examples"]


def clinic(subjects, seed):
    """Zoned timestamps, text ids, two outcomes, a choice, and a name that looks like markup."""
    events = cdeite.datasets.outpatients(subjects, seed=seed).events
    events = events.assign(
        subject=[f"mrn-{subject}" for subject in events["subject"]],
        time=(pd.Timestamp("2031-05-06", tz="UTC") + pd.to_timedelta(events["time"], "D")).dt.round("s"),
        variable=events["variable"].astype(str).replace("crp", ODD),
    )
    treatments = {"therapy": "choice", "steroid": "bolus"}
    return cdeite.read_events(events, outcomes=[ODD, "haemoglobin"], treatments=treatments, time_unit="day")


def series(*rows):
    table = pd.DataFrame(rows, columns=["subject", "time", "value"]).assign(variable="y")
    return cdeite.read_events(table, outcomes=["y"], time_unit="hour")


def words(path):
    return re.sub(r'src="data:[^"]*"', "", path.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def model():
    return cdeite.GCDE(horizon=90, networks=2, epochs=1, linear=False).fit(clinic(30, 0))


@pytest.fixture(scope="module")
def held_out():
    return clinic(25, 1)


@pytest.fixture(scope="module")
def page(model, held_out, tmp_path_factory):
    return cdeite.report(model, held_out, tmp_path_factory.mktemp("report") / "report.html")


def test_the_page_stands_alone_and_keeps_text_as_text(page):
    text = words(page)
    assert re.findall(r'<section id="(\w+)"', text) == SECTIONS
    assert "should be held out" in text
    assert html.escape(ODD) in text
    assert not re.search(r"<script|<link|src=|http:|https:", text)
    assert list(page.parent.iterdir()) == [page]


def test_ids_appear_only_on_request_and_one_subject_is_enough(page, model, held_out, tmp_path):
    assert not re.search(r"mrn-|203\d-", words(page))
    contrasts = {"my question": (Plan().bolus("steroid", 40), Plan())}
    one = cdeite.report(model, held_out.subset(["mrn-3"]), tmp_path / "one.html", contrasts=contrasts, show_ids=True)
    assert all(part in words(one) for part in ("subject mrn-3", "my question", "Not assessed"))


def test_a_baseline_gets_every_section(held_out, tmp_path):
    model = cdeite.baselines.MSM(horizon=90, bin_width=30, epochs=1).fit(held_out)
    page = cdeite.report(model, held_out.subset(["mrn-3"]), tmp_path / "baseline.html")
    assert re.findall(r'<section id="(\w+)"', words(page)) == SECTIONS


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_shows_every_image_and_runs_no_text(page, tmp_path):
    viewer = tmp_path / "viewer.html"
    viewer.write_text(f"""<iframe src="{page.as_uri()}" width="400" onload="
        const page = this.contentDocument, shown = [...page.images].filter(image => image.naturalWidth).length;
        document.title = [shown, page.scripts.length, page.documentElement.scrollWidth <= 400]"></iframe>""")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}", viewer.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    assert (images := words(page).count("<img")) > 10
    assert f"<title>{images},0,true</title>" in shown


def test_the_compared_forecasts_see_no_future_doses(model, held_out):
    backtest = Backtest(model, held_out, WINDOWS, 1)
    (decision,) = backtest.decisions
    blinded = Backtest(model, decision.cohort.where(decision.is_past | ~decision.cohort.is_treatment), WINDOWS, 1)
    pd.testing.assert_frame_equal(backtest.forecast(Plan()), blinded.forecast(Plan()))
    assert not np.allclose(backtest.forecast(Plan.observed())["mean"], blinded.forecast(Plan.observed())["mean"])


def test_each_target_gets_its_own_forecast(model, held_out):
    backtest = Backtest(model, held_out, WINDOWS, 2)
    for row in backtest.forecast(Plan()).join(backtest.references(held_out)).iloc[::30].itertuples():
        at = {row.subject: backtest.times[row.round][row.subject]}
        direct = model.predict(held_out, at=at, after=[row.after])["mean"].sel(outcome=row.outcome).item()
        assert row.mean == pytest.approx(direct, rel=0.05)
        assert row[-2] == simple_forecasts.last_value(held_out, row.outcome, at).item()


def test_bad_input_leaves_the_old_file(model, held_out, tmp_path):
    (path := tmp_path / "report.html").write_text("old")
    with pytest.raises(cdeite.DataError, match="no forecast can be checked"):
        cdeite.report(model, held_out.where(held_out.is_treatment), path)
    with pytest.raises(cdeite.DataError, match="pair of plans"):
        cdeite.report(model, held_out, path, contrasts={"one": Plan()})
    with pytest.raises(cdeite.DataError, match="not fitted"):
        cdeite.report(cdeite.GCDE(horizon=90), held_out, path)
    assert path.read_text() == "old"


def test_the_audit_finds_an_artefact_and_a_mistyped_time():
    rows = [(subject, time, 70 + (subject + time) % 9) for subject in range(40) for time in range(8)]
    findings = audit(series(*rows, (3, 9, 801), (5, 9000, 70)), show_ids=True)[1].table
    assert findings[["Rows", "Such as"]].values.tolist() == [[1, "3"], [1, "5"]]
    assert audit(series(*rows), show_ids=True)[1].table.empty


def test_the_probe_tells_a_telling_state_from_noise():
    random = np.random.default_rng(0)
    histories, noise = random.normal(size=(2, 600, 3))
    given = histories[:, 0] > random.logistic(size=600) / 2
    decisions = overlap.StartDecisions("drug", given, np.arange(600) // 2, histories, noise)
    state, history = map(
        float, re.findall(r"\d\.\d\d", overlap._balance(decisions, decisions.cross_fit(histories)).text)
    )
    assert state < 0.58
    assert history > 0.8


def test_a_persons_propensity_comes_from_a_model_that_never_saw_them():
    persons = np.arange(400) // 10
    given, identity = persons % 2 == 0, np.eye(40)[persons]
    assert propensity.probability(propensity.fit(identity, given), identity)[given].min() > 0.75
    held_out = overlap.StartDecisions("drug", given, persons, identity, identity).cross_fit(identity)
    np.testing.assert_allclose(held_out, 0.5, atol=0.02)


def test_a_table_of_weights_is_shown_without_its_ids():
    class Weighted:
        weights_ = pd.DataFrame({"subject": [90001, 90002], "at": [3.0, 4.0], "raw": [1.0, 1000.0]})

    table = overlap.training_weights(Weighted()).table
    assert table[["weight", "max"]].values.tolist() == [["raw", 1000]]


def test_e_values():
    assert e_value(1) == 1
    assert e_value(2) == e_value(0.5) == pytest.approx(2 + 2**0.5)


def test_the_usual_contrasts_cover_doses_and_choices(held_out):
    assert {label.split(":")[0] for label in usual_contrasts(held_out)} == {"steroid", "therapy"}


def test_simple_forecasts_use_only_the_past():
    cohort = series((1, 0, 10), (1, 2, 20), (1, 5, 99), (2, 4, 7))
    np.testing.assert_array_equal(simple_forecasts.last_value(cohort, "y", at=3), [20, np.nan])
    expected = (20 + 10 / np.e) / (1 + 1 / np.e)
    np.testing.assert_allclose(simple_forecasts.smoothed(cohort, "y", 2, at=3), [expected, np.nan])


def test_noise_is_smoothed_and_a_random_walk_is_not():
    steps = np.random.default_rng(0).normal(size=(50, 40))
    noise = series(*[(*place, value) for place, value in np.ndenumerate(steps)])
    walk = replace(noise, value=steps.cumsum(1).ravel())
    assert simple_forecasts.best_time_constant(walk, "y", 4) <= 1
    assert simple_forecasts.best_time_constant(noise, "y", 4) >= 8
