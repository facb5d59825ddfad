"""Integrate an ODE, CDE or SDE over a ragged batch. Nothing here knows of patients."""
