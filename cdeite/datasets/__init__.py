"""Simulated cohorts whose counterfactuals, propensities and observation intensities are known."""

from cdeite.datasets.feedback_loop import feedback
from cdeite.datasets.intensive_care import icu
from cdeite.datasets.rheumatology import outpatients
from cdeite.datasets.simulation import Simulation

__all__ = ["Simulation", "feedback", "icu", "outpatients"]
