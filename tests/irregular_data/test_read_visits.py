import numpy as np
import pandas as pd
import pytest
import xarray as xr

from irregular_data.errors import DataError
from irregular_data.readers import read_visits, read_xarray
from tests.irregular_data.tables import ROLES, assert_same, order, read

VISITS = pd.DataFrame(
    {
        "subject": [1, 1, 2],
        "time": [0, 2, 0],
        "pressor": [0.1, None, 0],
        "fluid": [None, 500, None],
        "MAP": [60, 65, None],
        "lab": [None, 3, None],
        "age": [50, 50, 70],
    }
)
EVENTS = [(1, 0, "pressor", 0.1), (1, 0, "map", 60), (1, 2, "fluid", 500), (1, 2, "map", 65), (1, 2, "lab", 3)]
EVENTS += [(2, 0, "pressor", 0), (1, None, "age", 50), (2, None, "age", 70)]


def test_visits_equal_their_events():
    assert_same(read_visits(VISITS, static=["age"], **ROLES), read(EVENTS))


def test_static_features_may_have_a_table_of_their_own():
    tables = [VISITS.drop(columns="age"), pd.DataFrame({"subject": [2, 1], "age": [70, 50]})]
    assert_same(read_visits(tables, static=["age"], **ROLES), read(EVENTS))
    with pytest.raises(DataError, match="Frame 2 has no time column for 'age'"):
        read_visits(tables, **ROLES)


def test_columns_left_out_are_counted():
    cohort = read_visits(VISITS, covariates=["lab"], **ROLES)
    assert (cohort.names("covariate"), cohort.audit) == (["lab"], {"rows of variables not asked for": 3})


def test_row_order_puts_a_visit_before_the_next_at_the_same_time():
    cohort = read_visits(VISITS[:2].assign(time=0, MAP=[None, 65]), static="age", ties="row_order", **ROLES)
    assert order(cohort) == ["pressor", "map", "lab", "fluid"]


def test_one_column_settles_how_another_is_read():
    text = VISITS[:2].assign(time=["03/04/2026", "13/04/2026"], MAP=["1,250", None], lab=[None, "0,5"])
    cohort = read_visits(text, static="age", **ROLES)
    assert (cohort.time[0], cohort.value[0]) == (cohort.clock.instant("2026-04-03"), 1.25)


def test_a_declared_column_must_exist():
    with pytest.raises(DataError, match=r"no column 'pressor'.*Did you mean 'presor'"):
        read_visits(VISITS.rename(columns={"pressor": "presor"}), **ROLES)


def test_a_dataset_on_a_shared_time_axis():
    dataset = VISITS.drop(columns="age").set_index(["time", "subject"]).to_xarray().assign(age=("subject", [50, 70]))
    assert_same(read_xarray(dataset, **ROLES), read(EVENTS))
    with pytest.raises(DataError, match="'image' has the dimension 'pixel'"):
        read_xarray(dataset.assign(image=xr.DataArray(np.zeros(3), dims="pixel")), **ROLES)
