"""Estimators: fitting, forecasting, calibration and saving, each written once for every method."""
