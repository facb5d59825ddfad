"""A value such as <0.5 keeps its mark through everything that a row goes through."""

import numpy as np
import pandas as pd
import pytest
import torch

from irregular_data import storage
from irregular_data.errors import DataError
from irregular_data.layout import Layout
from irregular_data.neighbours import Neighbours
from irregular_data.privacy import pool_rare
from irregular_data.readers import load_cohort, read_xarray
from irregular_data.scaling import Scaling
from tests.irregular_data.tables import assert_same, read

ROWS = [(1, 0, "map", "<0.5"), (1, 0, "lab", "≥ 9"), (1, 1, "fluid", 3), (1, 2, "map", 1 / 3), (2, 1, "map", 4)]
ROWS += [(3, 0, "lab", "<1e-7"), (3, 0, "map", 2)]


def spelt(cohort):
    return cohort.to_frame()["value"].tolist()


def test_bounds_are_marked_counted_and_follow_their_rows():
    cohort = read(ROWS)
    assert spelt(cohort) == ["<0.5", ">9.0", 3, 1 / 3, 4, 2, "<1e-07"]
    assert cohort.audit == {"values such as <0.5, kept as censored": 3}
    assert "2 censored" in repr(cohort)
    assert (cohort.subset([2]).censored, cohort.subset([3]).censored.tolist()) == (None, [0, -1])
    assert spelt(Scaling.of(read(ROWS, outcomes=["lab", "map"])).align(cohort))[:2] == [">9.0", "<0.5"]
    assert pool_rare(cohort).censored.tolist() == [-1, 0, 0, 0, 0, 0, 0]


def test_marks_are_exported_and_saved(tmp_path, monkeypatch):
    (cohort := read(ROWS)).save(tmp_path / "saved")
    cohort.to_frame().to_csv(tmp_path / "rows.csv", index=False)
    for again in read(tmp_path / "rows.csv"), read_xarray(cohort.to_xarray()), load_cohort(tmp_path / "saved"):
        assert_same(again, cohort)
    assert_same(storage.open_cohort(type(cohort), tmp_path / "saved", mapped=True), cohort)
    monkeypatch.setattr(storage, "VERSION", 2)
    with pytest.raises(DataError, match="Upgrade"):
        load_cohort(tmp_path / "saved")


@pytest.mark.parametrize(("tied", "kept"), [(["<5", 2, 4], 3), (["<5", "<2", "<2"], "<2.0"), ([">7", ">5"], ">7.0")])
def test_an_exact_value_wins_a_tie_and_otherwise_the_tightest_bound(tied, kept):
    for values in tied, tied[::-1]:
        assert spelt(read([(1, 0, "map", value) for value in values])) == [kept]


def test_a_conversion_that_reverses_the_order_reverses_the_bound():
    rows = [(1, 0, "map", "<2", "kPa"), (1, 1, "map", "<2", "gap")]
    convert = {"map": {"kPa": 7.5, "gap": lambda gap: 1 / gap}}
    assert spelt(read(rows, ["unit"], units={"map": "mmHg"}, convert=convert)) == ["<15.0", ">0.5"]


def test_bands_are_still_categories():
    cohort = read([(1, time, "cells", band) for time, band in enumerate(["<5", "5-10", ">10"])])
    assert (cohort.censored, spelt(cohort)) == (None, ["<5", "5-10", ">10"])


def test_controls_and_graphs_carry_the_marks():
    cohort = read(ROWS).with_graph(pd.DataFrame({"source": [1, 3], "target": [3, 1]}))
    neighbours = Neighbours(Scaling.of(cohort))
    record = neighbours.record(cohort, cohort.ends)
    control = Layout(neighbours.scaling(record)).record(record, cohort.ends).select(torch.tensor([2, 0]))
    assert control.repeat(2).to("cpu", torch.float64).readings.censored.tolist() == [0, -1, -1, 1, 0] * 2


def test_a_limit_is_no_bound():
    values = np.random.default_rng(0).normal(60, 5, 600).round()
    rows = [(n // 6, n, "map", "<58" if value < 58 else value) for n, value in enumerate(values)]
    assert Scaling.of(read(rows, censored="limit")).bounds["map"][0] == 58
    assert Scaling.of(read(rows)).bounds["map"] == (-np.inf, np.inf)
