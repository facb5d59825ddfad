import csv
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import cdeite
from cdeite import Plan
from cdeite.cli import main

GUIDE = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text()
SETTINGS = re.search(r"```toml\n(.*?)```", GUIDE, re.S)[1].replace("[model]", "[model]\nepochs = 2\nnetworks = 2")
ROLES = {"outcomes": ["map"], "treatments": {"norepinephrine": "rate", "fluid": "bolus"}, "time_unit": "hour"}
PLANS = {
    "none": Plan.stop(),
    "start": Plan().rate("norepinephrine", 0.12).bolus("fluid", 500, at=0.25).bolus("fluid", 250, at=3),
}
PREDICT = "predict model.cdeite events.csv"


def run(line):
    with pytest.raises(SystemExit) as stopped:
        main(line.split())
    return stopped.value.code


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    cdeite.datasets.icu(20).events.to_csv(folder / "events.csv", index=False)
    (folder / "cdeite.toml").write_text(SETTINGS)
    assert run(f"fit {folder}/events.csv -c {folder}/cdeite.toml -o {folder}/model.cdeite") == 0
    return folder


@pytest.fixture(autouse=True)
def folder(fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(fitted, tmp_path / "work"))


def edit(old, new):
    assert old in SETTINGS
    Path("cdeite.toml").write_text(SETTINGS.replace(old, new))


def test_the_documented_commands_run(capsys):
    for line in re.search(r"```sh\n(.*?)```", GUIDE, re.S)[1].splitlines():
        assert run(line.removeprefix("cdeite ")) == 0, capsys.readouterr().err
    printed = capsys.readouterr().out
    assert "Cohort of 20 subjects" in printed
    assert "Flags: " in printed
    assert "<html" in Path("report.html").read_text()
    cohort = cdeite.read_events("events.csv", **ROLES)
    effect = cdeite.load("model.cdeite").effect(cohort, PLANS["start"], versus=PLANS["none"], at=8, after=[0.5, 2, 6])
    np.testing.assert_array_equal(pd.read_parquet("effect.parquet")["mean"], effect["mean"].to_numpy().ravel())


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.nc"])
def test_each_format_holds_what_the_api_answers(name):
    assert run(f"{PREDICT} -o {name}") == 0
    cohort = cdeite.read_events("events.csv", **ROLES)
    expected = cdeite.load("model.cdeite").predict(cohort, at=12, after=[0.5, 2, 6], plans=PLANS)
    if name.endswith(".nc"):
        found = xr.load_dataset(name)
    else:
        rows = pd.read_csv(name, keep_default_na=False) if name.endswith(".csv") else pd.read_parquet(name)
        found = rows.set_index(list(expected["mean"].dims)).to_xarray()
    for variable in ("mean", "lower", "upper", "support"):
        np.testing.assert_allclose(found[variable], expected[variable], rtol=1e-12)
    for variable in ("flagged", "reason"):
        np.testing.assert_array_equal(found[variable], expected[variable])


def test_text_in_a_csv_is_never_a_formula():
    events = pd.read_csv("events.csv").query("subject < 7")
    events["subject"] = events["subject"].map(dict(enumerate(["=1+1", "+x", "-x", "@x", "a=b", "a\r=1", "a;=1"])))
    events.to_csv("events.csv", index=False, quoting=csv.QUOTE_ALL)
    edit("[plans.none]", '[plans."\\t=2"]')
    assert run(PREDICT) == 0
    rows = pd.read_csv("forecast.csv")
    assert set(rows["subject"]) == {"'=1+1", "'+x", "'-x", "'@x", "a=b", "a\n'=1", "a;'=1"}
    assert set(rows["plan"]) == {"'\t=2", "start"}


def test_timestamps_and_long_ids_survive():
    events = pd.read_csv("events.csv")
    events["time"] = (pd.Timestamp("2026-03-01") + pd.to_timedelta(events["time"], "h")).dt.round("s")
    events["subject"] += 2**60
    events.to_csv("events.csv", index=False)
    edit("at = 12", f"at = {{ {2**60 + 3} = 2026-03-01T12:30:00 }}")
    assert run(f"{PREDICT} -o out.nc") == 0
    found = xr.load_dataset("out.nc")
    assert found["subject"].item() == str(2**60 + 3)
    assert found["at"] == np.datetime64("2026-03-01T12:30")
    assert run(f"{PREDICT} --at 2026-03-01T09:00") == 0
    assert set(pd.read_csv("forecast.csv")["at"]) == {"2026-03-01 09:00:00"}


@pytest.mark.parametrize(
    ("line", "old", "new", "message"),
    [
        ("inspect events.csv", "[model]", "[modle]", "Did you mean 'model'"),
        ("inspect events.csv", "[model]", "[model", "not valid TOML"),
        ("inspect events.csv", "[data]", "[data]\nmax_hlod = 2", "Did you mean 'max_hold'"),
        ("inspect events.csv", "[data]", "[data]\nreader = 'csv'", "Choose from ['events', 'visits'"),
        ("inspect events.csv", 'time_unit = "hour"', "", "[data]: 'time_unit' is missing"),
        ("inspect events.csv", 'time_unit = "hour"', "time_unit = ['hour']", "Did you mean 'hour'"),
        ("inspect events.csv -c absent.toml", "", "", "no settings file 'absent.toml'"),
        ("inspect absent.csv", "", "", "absent.csv"),
        ("fit events.csv", "epochs", "epoch", "Did you mean 'epochs'"),
        ("fit events.csv", "horizon = 6", "", "[model]: 'horizon' is missing"),
        ("fit events.csv", "[model]", "[model]\nestimator = 'GDCE'", "Did you mean 'GCDE'"),
        ("fit events.csv", "[model]", "[model]\nsolver = 'rk5'", "[model]: Backend 'auto' has no method 'rk5'"),
        ("fit events.csv --checkpoint stays.csv", "", "", "Cannot write 'stays.csv'"),
        ("fit events.csv -o events.csv", "", "", "would overwrite the input"),
        ("fit . -o events.csv", "", "", "would overwrite the input"),
        ("fit events.csv -o absent/model", "", "", "a folder that exists"),
        (PREDICT, "value = 0.12", "dose = 0.12", "Choose from ['name', 'value', 'start', 'stop', 'grace']"),
        (PREDICT, 'base = "stop"', 'base = "none"', "[plans.none]: Unknown base"),
        (PREDICT, "after =", "aftre =", "Did you mean 'after'"),
        (PREDICT, "[0.5, 2, 6]", "[7]", "past the model's horizon"),
        (f"{PREDICT} --effect start nine", "", "", "Did you mean 'none'"),
        (f"{PREDICT} --at noon", "", "", "not a finite number"),
        (f"{PREDICT} -o out.xlsx", "", "", "Choose from ['.csv', '.parquet', '.nc']"),
        (f"{PREDICT} -o ../work/events.csv", "", "", "would overwrite the input"),
        (f"{PREDICT} -o stays.csv", "[data]", "[data]\nfollow_up = 'stays.csv'", "would overwrite the input"),
        ("predict events.csv events.csv", "", "", "events.csv"),
        ("report model.cdeite events.csv -o cdeite.toml", "", "", "would overwrite the input"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(line, old, new, message, capsys):
    edit(old, new)
    Path("stays.csv").write_text("subject,start,stop\n0,0,30\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert run(line) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.nc"])
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_full_disk_is_one_line_and_keeps_the_old_file(name, full_disk, capsys):
    Path(name).write_text("old")
    with full_disk():
        assert run(f"{PREDICT} -o {name}") == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert "Free some space" in error
    assert Path(name).read_text() == "old"


@pytest.mark.parametrize("command", ["", "demo", "inspect", "fit", "predict", "report"])
def test_help_is_shown_and_a_mistyped_option_named(command, capsys):
    assert (run(f"{command} --help"), run(f"{command} --nosuch")) == (0, 2)
    printed = capsys.readouterr()
    assert "Usage: cdeite" in printed.out
    assert "--nosuch" in printed.err


def test_inspect_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "cdeite", "inspect", "events.csv"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Cohort of 20 subjects" in done.stdout
    assert re.search(r"\| +typer$", done.stderr, re.M)
    assert not re.search(r"\| +torch$", done.stderr, re.M)


def test_the_demo_prints_effects_and_saves_a_plot(monkeypatch, capsys):
    monkeypatch.setattr(cdeite, "GCDE", partial(cdeite.GCDE, epochs=2, networks=2), raising=False)
    monkeypatch.setattr("cdeite.cli.demo.HELD_OUT", 10)
    assert run("demo --subjects 100 -o demo.png") == 0
    printed = capsys.readouterr().out
    assert re.search(r"pressure off it is -\d", printed)
    assert re.search(r"estimated +true", printed)
    assert Path("demo.png").read_bytes().startswith(b"\x89PNG")


def test_an_unforeseen_error_says_how_to_see_more(monkeypatch, capsys):
    monkeypatch.setattr("cdeite.cli.settings.SettingsFile.read", lambda path: [][0])
    with pytest.raises(SystemExit, match="1"):
        main(["inspect", "events.csv"])
    (error,) = capsys.readouterr().err.splitlines()
    assert "CDEITE_DEBUG" in error
