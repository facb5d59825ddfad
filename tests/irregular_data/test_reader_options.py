"""Every reader shows the shared options, and takes their defaults from one place."""

import inspect
from dataclasses import fields

import pytest

from irregular_data import readers
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError
from irregular_data.parsing.options import FILE_OPTIONS, Options

ROLES = {"outcomes", "treatments", "time_unit", "covariates"}  # A format may have its own defaults for these.
SHARED = {field.name for field in fields(Options)}
FIXED = {readers.read_periods: {"follow_up", "ties", "repeats", "date_only"}}  # The layout of the table settles these.
READERS = [getattr(readers, name) for name in readers.__all__ if name.startswith("read_")]


@pytest.mark.parametrize(
    ("function", "options"),
    [*((reader, SHARED - FIXED.get(reader, set())) for reader in READERS), (Cohort.with_graph, set(FILE_OPTIONS))],
)
def test_a_signature_has_each_option_and_no_default_of_its_own(function, options):
    parameters = inspect.signature(function).parameters
    assert options == SHARED & parameters.keys()
    stated = {name: default for name in options - ROLES if (default := parameters[name].default) is not None}
    assert stated == {"encoding": Options.encoding}


@pytest.mark.parametrize("reader", READERS)
def test_a_misspelt_option_lists_every_valid_one(reader):
    with pytest.raises(DataError, match="Did you mean 'max_hold'") as error:
        reader("records", maxhold=4)
    assert [name for name in SHARED - FIXED.get(reader, set()) if repr(name) not in str(error.value)] == []
