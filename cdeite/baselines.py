"""Discrete-time estimators, which bin a cohort themselves."""

from cdeite.estimators.baselines import CRN, GRU, MSM, RMSN, CausalTransformer, GNet, IteratedGComputation

__all__ = ["CRN", "GRU", "MSM", "RMSN", "CausalTransformer", "GNet", "IteratedGComputation"]
