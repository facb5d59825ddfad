"""G-computation, which takes the place of the regression on a plan."""

from dataclasses import dataclass

from cdeite.heads.base import Head


@dataclass
class GComputation(Head):
    """Learn only each next measurement, and forecast by rolling that model forward under the plan.

    Args:
        linear: Also fit the linear path, and blend it with the networks by their held-out errors.
    """

    linear: bool = True
