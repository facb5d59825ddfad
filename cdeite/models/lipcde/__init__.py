"""LipCDE and LipSCDE: forecasts that read a learned substitute for hidden confounders."""
