"""The public names of the data layer. They load without torch."""

from irregular_data.cohort import Cohort
from irregular_data.errors import DataError
from irregular_data.plan import Plan
from irregular_data.readers import (
    load_cohort,
    read_events,
    read_meds,
    read_mimic,
    read_nonmem,
    read_omop,
    read_periods,
    read_visits,
    read_xarray,
)
