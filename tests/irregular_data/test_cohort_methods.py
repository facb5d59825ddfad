"""Splitting, saving, exporting and printing a cohort."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from irregular_data import export, storage
from irregular_data.errors import DataError
from irregular_data.files import atomic
from irregular_data.readers import load_cohort, read_xarray
from irregular_data.variables import Variable
from tests.irregular_data.tables import assert_same, read

TREATMENTS = {"pressor": "rate", "fluid": "bolus", "mode": "choice"}


@pytest.fixture(params=["numbers", "timestamps", "zoned"])
def cohort(request):
    def at(hour):
        zone = "Europe/Berlin" if request.param == "zoned" else None
        return hour if request.param == "numbers" else pd.Timestamp("2026-03-04", tz=zone) + pd.Timedelta(hours=hour)

    rows = [("01", 1, "pressor", 0.5, 1), ("01", 1, "map", 60, 2), ("01", 1, "map", 64, 3), ("01", 4, "mode", "b", 4)]
    rows += [("02", 0.25, "mode", 2, 0.25), ("02", 1, "rhythm", "af", 1), ("02", 2, "map", 801, 2)]
    rows = [(subject, at(time), name, value, at(known), 5) for subject, time, name, value, known in rows]
    rows += [("01", None, "age", 50, None, 5), ("03", None, "sex", "F", None, 6), ("03", None, "age", None, None, 6)]
    follow_up = pd.DataFrame({"subject": ["01"], "start": [at(0)], "stop": [at(9)], "reason": "death"})
    options = {"treatments": TREATMENTS, "units": {"map": "mmHg"}, "ties": "row_order", "follow_up": follow_up}
    return read(rows, ["reported", "person"], **options)


@pytest.fixture
def episodes():
    return read([(stay, 0, "map", stay, stay % 20) for stay in range(50)], ["person"])


def test_save_and_load(cohort, episodes, tmp_path):
    for one in (cohort, episodes):
        one.save(tmp_path / "saved")
        loaded = load_cohort(tmp_path / "saved")
        assert_same(loaded, one)
        assert loaded.audit == one.audit


@pytest.mark.parametrize("key", ["relays", "aggregates"])
def test_a_neighbours_mean_is_read_under_either_key(key):
    saved = {"name": "neighbours' map", "role": "treatment", "kind": "rate", "categories": [], key: "outcome"}
    assert Variable.from_dict(saved) == Variable("neighbours' map", "treatment", "rate", aggregates="outcome")


def test_a_damaged_or_newer_file_is_refused(episodes, tmp_path, monkeypatch):
    path = tmp_path / "saved"
    episodes.save(path)
    monkeypatch.setattr(storage, "VERSION", 0)
    with pytest.raises(DataError, match="format 2"):
        load_cohort(path)
    for content in (path.read_bytes()[:-8], path.read_bytes()[:40], b"", b"subject,time\n"):
        path.write_bytes(content)
        with pytest.raises(DataError, match="cut off"):
            load_cohort(path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def write(path):
        with atomic(path) as temporary:
            temporary.write_text("half")
            raise KeyboardInterrupt

    (path := tmp_path / "saved").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write(path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
    with pytest.raises(DataError, match="folder that exists"):
        write(tmp_path / "absent" / "saved")


def test_a_frame_reads_back(cohort):
    options = {"treatments": TREATMENTS, "units": {"map": "mmHg"}, "ties": "row_order"}
    back = read(cohort.to_frame(), ["reported", "person"], **options)
    assert_same(back, replace(cohort, followed=None))


def test_a_dataset_reads_back(cohort, episodes, tmp_path):
    dataset = cohort.to_xarray()
    assert dataset["map"].sel(subject="01").dropna("visit").values.tolist() == [60, 64]
    assert_same(read_xarray(dataset), cohort)
    episodes.to_xarray().to_netcdf(tmp_path / "cohort.nc", engine="scipy")
    assert_same(read_xarray(xr.load_dataset(tmp_path / "cohort.nc")), episodes)


def test_padding_has_a_limit(episodes, monkeypatch):
    monkeypatch.setattr(export, "MAX_CELLS", 100)
    with pytest.raises(DataError, match=r"150 cells.*to_frame"):
        episodes.to_xarray()


def test_splits_keep_persons_whole(episodes):
    train, test = episodes.split(0.8, seed=1)
    assert (len(set(train.person)), len(set(test.person)), len(train) + len(test)) == (16, 4, 50)
    assert set(train.person).isdisjoint(test.person)
    assert_same(episodes.subset(test.subjects[::-1]), episodes.split(0.8, seed=1)[1])
    assert set(episodes.split(0.8, seed=2)[1].person) != set(test.person)
    assert len(set(episodes.split(0.999)[1].person)) == 1


def test_folds_keep_persons_whole(episodes):
    fold = episodes.folds(3, seed=1)
    np.testing.assert_array_equal(fold, fold[episodes.person])
    assert np.bincount(fold[:20]).tolist() == [7, 7, 6]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cohort: cohort.split(80), "between 0 and 1"),
        (lambda cohort: cohort.folds(1), "at least 2"),
        (lambda cohort: cohort.folds(21), "the cohort has 20"),
        (lambda cohort: cohort.subset([1, 99]), "Subject 99"),
    ],
)
def test_impossible_parts(episodes, call, message):
    with pytest.raises(DataError, match=message):
        call(episodes)


def test_the_summary_shows_what_needs_checking(cohort):
    lines = [" ".join(line.split()) for line in repr(cohort).splitlines()]
    assert lines[0].startswith("Cohort of 3 subjects (2 persons) and 7 events, in hours")
    expected = {"map outcome 3 2 64 (60 to 801) mmHg", "fluid treatment, bolus 0 0 none", "sex static 1 F"}
    assert expected | {"Follow-up ends: death 1", "rows with no value: 1"} <= set(lines)
    assert repr(cohort.subset([])).startswith("Cohort of 0 subjects")
