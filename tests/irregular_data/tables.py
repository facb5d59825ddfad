"""Small tables, and the comparisons that the readers' tests share."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from irregular_data.readers import read_events

ROLES = {"outcomes": ["map"], "treatments": {"pressor": "rate", "fluid": "bolus"}, "time_unit": "hour"}
DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not in ../shared/data")


def frame(rows, extra=()):
    return pd.DataFrame(rows, columns=["subject", "time", "variable", "value", *extra])


def read(source, extra=(), **options):
    """Rows may be given as tuples, with the `extra` columns named after their roles."""
    if isinstance(source, list) and source and isinstance(source[0], tuple):
        source = frame(source, extra)
    return read_events(source, **ROLES | {name: name for name in extra} | options)


def series(cohort, name, subject=None):
    """One variable's events as (time, value)."""
    keep = cohort.variable == [variable.name for variable in cohort.variables].index(name)
    if subject is not None:
        keep &= cohort.subjects[cohort.owner] == subject
    return list(zip(cohort.time[keep].tolist(), cohort.value[keep].tolist(), strict=True))


def order(cohort):
    return [cohort.variables[index].name for index in cohort.variable]


def assert_same(one, other):
    assert (one.variables, one.clock) == (other.variables, other.clock)
    for name in ("subjects", "offsets", "time", "variable", "value", "last", "reported", "censored", "person"):
        np.testing.assert_array_equal(getattr(one, name), getattr(other, name), strict=True, err_msg=name)
    pd.testing.assert_frame_equal(one.static, other.static, check_exact=True)
    assert (one.follow_up is None) == (other.follow_up is None)
    if one.follow_up is not None:
        pd.testing.assert_frame_equal(one.follow_up, other.follow_up, check_exact=True)
