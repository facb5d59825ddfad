"""G-computation, which takes the place of the regression on a plan."""

from dataclasses import dataclass

from cdeite.heads.base import Head


@dataclass
class GComputation(Head):
    """Learn only each next measurement, and forecast by rolling that model forward under the plan.

    Args:
        linear: Also fit linear and nonlinear state space models, and blend them with the networks by held-out error.

    Example:
        >>> estimator = cdeite.Estimator(cdeite.encoders.PathCDE(), [cdeite.heads.GComputation()], horizon=6)
    """

    strategy = "g-formula"
    linear: bool = True
