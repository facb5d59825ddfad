"""The settings of the training loop."""

import math
from dataclasses import dataclass

from cdeite.parts import Part, require_between, require_whole


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Part):
    """How every network of a fit is trained. Give it to an estimator as `settings`.

    Args:
        learning_rate: The peak of a rate that rises and falls once. The baselines take a share of it, and
            the nonlinear state space models half as much again.
        weight_decay: The decoupled decay of the networks' weight matrices.
        sparsity: The lasso penalty, times the square root of the number of events.
        batch_size: Subjects in an update. By default 32, or fewer for a small cohort or long records.
        checks: How often in a fit the held-out loss is measured.
        patience: In the second half of a fit, it stops once this many checks in a row were clearly worse than the best.

    Example:
        >>> estimator = cdeite.GCDE(horizon=6, settings=cdeite.TrainingSettings(learning_rate=0.01))
    """

    learning_rate: float = 0.02
    weight_decay: float = 0.1
    sparsity: float = 0.04
    batch_size: int | None = None
    checks: int = 10
    patience: int = 3

    def __post_init__(self) -> None:
        require_between(1e-9, math.inf, learning_rate=self.learning_rate)
        require_between(0, math.inf, weight_decay=self.weight_decay, sparsity=self.sparsity)
        require_whole(1, checks=self.checks, patience=self.patience)
        require_whole(1, batch_size=1 if self.batch_size is None else self.batch_size)
