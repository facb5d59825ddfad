"""Any text gives a result or a DataError, and soon."""

import time

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from irregular_data.conditions import parse
from irregular_data.errors import DataError
from tests.irregular_data.tables import read

FUZZ = settings(max_examples=150, deadline=None, derandomize=True, database=None)
DIGITS = ["0", "1", "03", "12", "24", "31", "2026", "9999", "46085", "20260131", "9" * 19, "9" * 400, "٣"]
SIGNS = [*"-+.,:/ eE<>\N{MINUS SIGN}\0\n", "inf"]


def texts(*pieces):
    return st.lists(st.sampled_from([*DIGITS, *SIGNS, *pieces]), max_size=9).map("".join) | st.text(max_size=9)


def attempt(function, *arguments, **options):
    start = time.process_time()
    try:
        return function(*arguments, **options)
    except DataError:
        return None
    finally:
        assert time.process_time() - start < 2


@FUZZ
@given(
    st.lists(texts("2026-03-04", "04/03/26", "Mar", "T", "Z", "GMT", " days ", "24:00", "PM"), min_size=1, max_size=2),
    st.sampled_from([None, None, None, "excel", "number", "%Y%m%d", "%Q", "%d%d"]),
)
def test_times(times, pattern):
    cohort = attempt(read, [(1, one, "map", 1) for one in times], time_format=pattern)
    assert cohort is None or np.isfinite(cohort.time).all()


@FUZZ
@given(texts("E+", "000", "'"), st.sampled_from([None, ".", ","]), st.sampled_from([None, "half"]))
def test_numbers_and_ids(text, decimal, censored):
    cohort = attempt(read, [(1, 0, "map", text)], decimal=decimal, censored=censored)
    assert cohort is None or np.isfinite(cohort.value).all()
    cohort = attempt(read, [(text, 0, "map", 1)])
    assert cohort is None or len(cohort) == 1


@FUZZ
@given(texts("map", "map < 1", " and ", " or ", "(", ")", "`", "="))
def test_conditions(text):
    condition = attempt(parse, text)
    assert condition is None or condition.holds(dict.fromkeys(condition.names, np.zeros(2))).shape == (2,)


@pytest.mark.parametrize("piece", [" ", "1", "1:", "(", "a ", "a<1 or ", "1,", "Mar "])
def test_long_input(piece):
    text = piece * (90_000 // len(piece)) + "x"
    for start in ("", "map", "map < "):
        assert attempt(parse, start + text) is None
    for start in ("", "2026-03-04 "):
        assert attempt(read, [(1, start + text, "map", 1)]) is None
        assert attempt(read, [(1, 0, "map", start + text)]) is None
