"""A cohort's mean course under a plan, from its own follow-up, with influence functions. See docs/cohorts.md."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cdeite.models.ensemble import Ensemble
from cdeite.strategies.doubly_robust.adherence import Adherence, with_orders
from cdeite.strategies.doubly_robust.balancing import LEAST_EFFECTIVE, balance
from cdeite.strategies.doubly_robust.basis import FeatureMap
from cdeite.strategies.doubly_robust.cross_fitting import FOLDS, with_prognosis
from cdeite.strategies.doubly_robust.curves import Curves
from cdeite.strategies.doubly_robust.follow_up import SAME, FollowUp, regular_grid
from cdeite.strategies.doubly_robust.model_view import ModelView
from cdeite.strategies.doubly_robust.selection import with_baseline, with_cut_offs, with_prognostic_past
from cdeite.strategies.doubly_robust.sequential import scores
from cdeite.strategies.doubly_robust.steps import Steps
from cdeite.strategies.doubly_robust.weights import Weights
from irregular_data import splitting
from irregular_data.decision import Decision, Plans
from irregular_data.endings import endings

LEAST_PERSONS, LATE = 60, 0.01


def can_correct(decision: Decision, events: Sequence[str]) -> bool:
    """It takes enough persons who are followed on from the decision. Any who entered later had to survive till then.

    A cohort in which an event never occurs may have been read without it.
    """
    cohort, recorded = decision.cohort, endings(decision.everyone or decision.cohort, events)
    if decision.whole or len(np.unique(cohort.persons[cohort.ends > decision.at])) < LEAST_PERSONS:
        return False
    return bool(np.isin(range(len(events)), recorded).all() and (cohort.entries > decision.at).mean() <= LATE)


@dataclass(frozen=True, eq=False)
class DoublyRobust:
    """The subjects must all be under follow-up at the decision. Times are in their cohort's unit."""

    ensemble: Ensemble
    decision: Decision
    horizon: float
    columns: list[int]  # The readings to adjust for.
    # By grid, which plans may share.
    _prepared: dict[bytes, tuple[ModelView, FeatureMap, FeatureMap]] = field(default_factory=dict)

    def follow(self, plans: Plans, until: float) -> tuple[FollowUp, Adherence, int] | None:
        """The real records beside the plan, and the steps that they may support. None, quickly, if they cannot."""
        if any(plan.base == "observed" for plan in self.decision.assign(plans)[0]):
            return None
        if (grid := with_orders(regular_grid(self.decision, self.horizon), self.decision, plans)) is None:
            return None
        real = FollowUp.of(self.decision, self.ensemble.regression.events, grid)
        plan = Adherence.of(real, self.decision, plans)
        possible = max(int((plan.followers(real) >= LEAST_EFFECTIVE).sum()), plan.regressible)
        steps = min(possible, max(int(grid.searchsorted(until - SAME * grid[-1])), 1))
        return (real, plan, steps) if steps else None

    def curves(self, real: FollowUp, plan: Adherence, most: int) -> Curves:
        events = len(self.ensemble.regression.events)
        folds = splitting.folds(real.cohort.persons, FOLDS, self.ensemble.members[0].seed)
        if (key := real.grid.tobytes()) not in self._prepared:
            view = ModelView.of(self.ensemble, self.decision, real, self.columns)
            basis = with_cut_offs(with_baseline(FeatureMap(self.ensemble.layout, real, self.columns, view.summary)))
            self._prepared[key] = view, basis, with_prognosis(with_prognostic_past(basis, events), events, folds)
        view, of_treatment, of_outcome = self._prepared[key]
        steps = Steps(of_outcome, plan, Weights.of(of_treatment, plan, folds), events)
        balanced = balance(steps, most)
        # Centred, since a weight's noise is multiplied by the value.
        is_there = (real.grid <= real.end[:, None])[..., None]
        centre = (view.outcomes * is_there).sum(0) / is_there.sum(0).clip(min=1)
        totals = scores(steps, balanced, view.outcomes - centre, folds)
        return Curves.of(real.grid, totals, balanced, view, centre)
