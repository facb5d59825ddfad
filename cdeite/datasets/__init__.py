"""Simulated cohorts whose counterfactuals, propensities and observation intensities are known."""

from cdeite.datasets.autoregression import hidden_confounder
from cdeite.datasets.elimination import one_compartment
from cdeite.datasets.feedback_loop import feedback
from cdeite.datasets.intensive_care import icu
from cdeite.datasets.networks import tumour_regions, vaccination
from cdeite.datasets.ode_systems import cardiovascular, dexamethasone, pendulum
from cdeite.datasets.rheumatology import outpatients
from cdeite.datasets.simulation import Simulation
from cdeite.datasets.tumour_care import tumour
from cdeite.datasets.tumour_growth import MAX_VOLUME

__all__ = [
    "MAX_VOLUME",
    "Simulation",
    "cardiovascular",
    "dexamethasone",
    "feedback",
    "hidden_confounder",
    "icu",
    "one_compartment",
    "outpatients",
    "pendulum",
    "tumour",
    "tumour_regions",
    "vaccination",
]
