"""Questions that make no sense whatever the training cohort was."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from jaxtyping import Bool, Float

from irregular_data.conditions import is_missing
from irregular_data.decision import Decision, Plans
from irregular_data.endings import DEATH
from irregular_data.orders import Order
from irregular_data.plan import Plan

Times = Float[np.ndarray, "subjects after"]
Flags = dict[str, Bool[np.ndarray, "#subjects #plans #after"]]


def unanswerable(decision: Decision, events: Sequence[str], after: Times) -> Flags:
    """Where there is no number to give. Death ends the time at risk, whether or not it is modelled."""
    events = list(dict.fromkeys([DEATH, *events]))
    ended = zip(events, decision.ended_in(events).T, strict=True)
    flags = {f"follow-up had ended in {event}": own[:, None, None] for event, own in ended}
    return flags | {"this subject was asked about fewer times": np.isnan(after)[:, None]}


def doubtful(decision: Decision, plans: Sequence[Plans], unstated: Sequence[str], after: Times) -> Flags:
    """Where there is a number, but it may mislead.

    `unstated` are the reasons for ending follow-up that the fit took as censoring without being told to.
    """
    flags = {
        "the record has not begun by the decision time": ~(decision.cohort.starts <= decision.at)[:, None, None],
        "follow-up had ended, for a reason that may be an event": decision.ended_in(unstated).any(1).reshape(-1, 1, 1),
    }
    for name, reads in _by_name(decision, plans, _read).items():
        # A choice that was never made is known to be none of its categories.
        blind = (
            (reads > 0) & is_missing(decision.known[name])[:, None] & (name not in decision.cohort.names("treatment"))
        )
        flags[f"a rule reads {name}, which was never measured"] = blind[..., None] & (after > 0)[:, None]
    return flags


def too_late(decision: Decision, plans: Sequence[Plans], after: Times) -> Flags:
    """A course that has begun may well go on past the times asked, so only a treatment's first order counts.

    Orders that all the plans share are set aside first, since they cannot make a difference between them.
    """
    orders = [set(plan.orders) if isinstance(plan, Plan) else set() for plan in plans]
    shared = set.intersection(*orders) if len(plans) > 1 else set()
    reason = "the order for {} starts too late to act by any time asked; its times count from the decision"
    return {
        reason.format(name): ((first >= np.nanmax(after, 1)[:, None]) & (first > 0))[..., None]
        for name, first in _by_name(decision, plans, partial(_first_orders, shared)).items()
    }


def _by_name(
    decision: Decision, plans: Sequence[Plans], describe: Callable[[Plan], dict[str, float]]
) -> dict[str, Float[np.ndarray, "subjects plans"]]:
    """What `describe` says of each subject's plans, with 0 for a name that it leaves out."""
    tables: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((len(decision), len(plans))))
    for column, (distinct, which) in enumerate(map(decision.assign, plans)):
        described = [describe(plan) for plan in distinct]
        for name in sorted({name for one in described for name in one}):
            tables[name][:, column] = np.array([one.get(name, 0) for one in described])[which]
    return tables


def _first_orders(shared: set[Order], plan: Plan) -> dict[str, float]:
    """When each treatment's first order starts: the first that is not shared, if it has one."""
    ranked = sorted(plan.orders, key=lambda order: (order not in shared, -order.start))
    return {order.name: order.start for order in ranked}


def _read(plan: Plan) -> dict[str, float]:
    return {name: 1 for rule in plan.rules for name in rule.reads}
