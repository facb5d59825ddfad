"""The plans that a search tries: a grid of doses and of rules for each drug, and their combinations."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import combinations, product
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from cdeite.parts import require_whole
from irregular_data.errors import DataError, require_known
from irregular_data.plan import Plan

MOST_COMBINED = 1000  # Plans in a search of anything but single doses. Their axes multiply, and rules are slow.
BLANK = "{}"
RULE = {"when": None, "threshold": math.nan, "value": None, "otherwise": 0, "every": 1}  # With the defaults.


class Label(NamedTuple):
    """A plan's coordinates. Those of a combination name its drugs, and hold no number."""

    drug: str = ""
    amount: float = math.nan
    start: float = math.nan
    every: float = math.nan
    count: float = math.nan  # type: ignore[assignment]
    threshold: float = math.nan


class Option(NamedTuple):
    """One way to give one drug."""

    name: str
    label: Label
    add: Callable[[Plan], Plan]


@dataclass(frozen=True)
class Regimens:
    """Every way to give a drug that takes one value from each axis. It knows its size before it is spelt out."""

    drug: str
    option: Callable[..., Option]
    axes: Sequence[list[Any]]

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes))

    def options(self) -> list[Option]:
        return [self.option(self.drug, *values) for values in product(*self.axes)]


def dose_grids(
    kinds: Mapping[str, str], doses: Mapping[str, Any], starts: Any, every: Any, count: Any
) -> list[Regimens]:
    grids, repeats = [], every is not None or count is not None
    for drug, amounts in doses.items():
        require_known("rate or bolus", drug, kinds)
        is_bolus = kinds[drug] == "bolus"
        option, more = (_repeated, (every, count)) if repeats and is_bolus else (_once, (is_bolus,))
        grids.append(Regimens(drug, option, [_listed(axis) for axis in (amounts, starts, *more)]))
    if repeats and "bolus" not in map(kinds.get, doses):
        raise DataError(f"every= and count= repeat boluses, and none is among the doses of {list(doses)}. Omit them.")
    return grids


def rule_grids(kinds: Mapping[str, str], rules: Mapping[str, Any]) -> list[Regimens]:
    grids = []
    for drug, rule in rules.items():
        require_known("rate or bolus", drug, kinds)
        if not isinstance(rule, Mapping) or not isinstance(rule.get("when"), str) or "value" not in rule:
            raise DataError(
                f"The rule for {drug!r} is {rule!r:.200}. Give it as in "
                "{'when': 'map < {}', 'threshold': [60, 65], 'value': [0.05, 0.1]}."
            )
        for key in rule:
            require_known(f"setting of the rule for {drug!r}:", key, RULE)
        thresholds = _listed(rule.get("threshold", []))
        are_numbers = all(isinstance(one, Real) and math.isfinite(one) for one in thresholds)
        if (BLANK in rule["when"]) != bool(thresholds) or not are_numbers:
            raise DataError(
                f"The rule for {drug!r} has when={rule['when']!r:.200} and threshold={thresholds!r:.200}. To tune it, "
                "put {} in `when`, and give the finite numbers that are to stand there."
            )
        grids.append(Regimens(drug, _rule, [_listed(rule.get(key, default)) for key, default in RULE.items()]))
    return grids


def candidates(base: Plan, grids: Sequence[Regimens], combine: int) -> tuple[dict[str, Plan], list[Label]]:
    """`base`, and each way to add up to `combine` different drugs to it."""
    require_whole(1, combine=combine)
    drugs = list(dict.fromkeys(grid.drug for grid in grids))
    if combine > 1 or any(grid.option is not _once for grid in grids):
        _require_few([sum(grid.size for grid in grids if grid.drug == drug) for drug in drugs], combine)
    options = [[one for grid in grids if grid.drug == drug for one in grid.options()] for drug in drugs]
    plans, labels = {"none": base}, {"none": Label()}
    for size in range(1, min(combine, len(drugs)) + 1):
        for chosen in (each for some in combinations(options, size) for each in product(*some)):
            name = " + ".join(option.name for option in chosen)
            plans[name] = reduce(lambda plan, option: option.add(plan), chosen, base)
            labels[name] = chosen[0].label if size == 1 else Label(" + ".join(one.label.drug for one in chosen))
    return plans, list(labels.values())


def _require_few(sizes: Sequence[int], combine: int) -> None:
    counts = [1]  # Of the plans with no drug, with one, and so on.
    for size in sizes:
        counts = [without + size * fewer for without, fewer in zip([*counts, 0], [0, *counts], strict=True)]
    if (total := sum(counts[: combine + 1])) > MOST_COMBINED:
        raise DataError(
            f"This search has {total:,} plans, and the most with repeats, combinations or rules is {MOST_COMBINED:,}. "
            "Try fewer values or a lower `combine`, or search each drug with the last one's best plan as `base`."
        )


def _once(drug: str, amount: float, start: float, is_bolus: bool) -> Option:
    def add(plan: Plan) -> Plan:
        return (plan.bolus if is_bolus else plan.rate)(drug, amount, start)

    add(Plan())  # A bad value is refused before it is put in a name.
    return Option(f"{drug} {amount:.12g} at {start:.12g}", Label(drug, amount, start), add)


def _repeated(drug: str, amount: float, start: float, every: float | None, count: int | None) -> Option:
    add = partial(Plan.bolus, name=drug, amount=amount, at=start, every=every, count=count)
    once = _once(drug, amount, start, True)
    add(Plan())
    if every is None:
        return once
    name = f"{once.name} every {every:.12g}" + (f" x{count}" if count else "")
    return Option(name, once.label._replace(every=every, count=count or math.inf), add)


def _rule(drug: str, when: str, threshold: float, value: float, otherwise: float | None, every: float) -> Option:
    when = when.replace(BLANK, f"{float(threshold):.12g}")
    add = partial(Plan.rule, name=drug, when=when, value=value, otherwise=otherwise, every=every)
    add(Plan())
    rest = "" if otherwise == 0 else " else as it is" if otherwise is None else f" else {otherwise:.12g}"
    name = f"{drug} {value:.12g} if {when}{rest} every {every:.12g}"
    return Option(name, Label(drug, value, every=every, threshold=threshold), add)


def _listed(values: Any) -> list[Any]:
    return list(np.ravel(values).tolist())
