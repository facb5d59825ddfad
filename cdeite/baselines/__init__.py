"""Discrete-time estimators, which bin a cohort themselves."""

__all__: list[str] = []
