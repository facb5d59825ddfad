"""Simulators lay out their cohorts themselves, so check them against the reader."""

import numpy as np
import pandas as pd
import pytest

from cdeite import datasets
from irregular_data.readers import read_events


@pytest.mark.parametrize("name", ["icu", "outpatients", "feedback", "tumour", "cardiovascular"])
def test_reading_the_events_gives_the_same_cohort(name):
    simulation = getattr(datasets, name)(12)
    cohort = simulation.cohort
    kinds = {role: {v.name: v.kind for v in cohort.variables if v.role == role} for role in ("outcome", "treatment")}
    read = read_events(
        simulation.events,
        outcomes=kinds["outcome"],
        treatments=kinds["treatment"],
        units={variable.name: variable.unit for variable in cohort.variables if variable.unit},
        time_unit=cohort.time_unit,
        follow_up=cohort.follow_up[["start", "stop"]].assign(subject=cohort.subjects),
    )
    assert read.variables == cohort.variables
    for field in ("subjects", "offsets", "time", "variable", "value", "last"):
        np.testing.assert_array_equal(getattr(read, field), getattr(cohort, field), strict=True)
    pd.testing.assert_frame_equal(read.static, cohort.static, check_like=True)
    pd.testing.assert_frame_equal(read.follow_up, cohort.follow_up)
