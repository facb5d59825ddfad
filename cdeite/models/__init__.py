"""Forecasters: they carry a state along a history, and forecast from it under a plan."""
