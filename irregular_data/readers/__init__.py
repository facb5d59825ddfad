"""Readers. Each one turns its format into tables of events, and `assemble` validates those into a cohort."""

from irregular_data.readers.datasets import read_xarray
from irregular_data.readers.events import read_events
from irregular_data.readers.meds import read_meds
from irregular_data.readers.mimic import read_mimic
from irregular_data.readers.nonmem import read_nonmem
from irregular_data.readers.omop import read_omop
from irregular_data.readers.periods import read_periods
from irregular_data.readers.saved import load_cohort
from irregular_data.readers.visits import read_visits

__all__ = [
    "load_cohort",
    "read_events",
    "read_meds",
    "read_mimic",
    "read_nonmem",
    "read_omop",
    "read_periods",
    "read_visits",
    "read_xarray",
]
