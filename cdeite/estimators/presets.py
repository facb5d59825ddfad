"""The named methods, each an encoder and some heads."""

import datetime
from typing import Any

from cdeite import encoders, heads
from cdeite.estimators.estimator import Estimator


class GCDE(Estimator):
    """G-computation in continuous time, and the default choice.

    It learns each next measurement from the state just before it, which is unconfounded if every
    treatment decision rested on the recorded history. A forecast rolls that model forward under the plan.

    Args:
        linear: Blend the networks with the linear path, by their held-out errors.
        options: Those of `Estimator`, such as `seed` and `device`.
    """

    def __init__(self, horizon: float | datetime.timedelta, *, linear: bool = True, **options: Any) -> None:
        options.setdefault("encoder", encoders.CDE())
        super().__init__(heads=[heads.GComputation(linear)], horizon=horizon, **options)
