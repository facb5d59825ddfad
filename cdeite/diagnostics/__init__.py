"""How far an answer can be trusted: positivity and calibration."""
