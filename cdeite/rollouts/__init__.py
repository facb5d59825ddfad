"""Forecasts that need whole simulated courses: rules, usual care, binary outcomes and events."""
