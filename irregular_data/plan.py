"""Treatment plans, written as orders."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Literal

from irregular_data.conditions import Condition, parse
from irregular_data.errors import DataError, require_known
from irregular_data.variables import Variable, dosed

MAX_DOSES = 100_000


@dataclass(frozen=True)
class Order:
    kind: str
    name: str
    value: float | str
    start: float
    stop: float | None = None
    every: float | None = None
    count: int | None = 1  # None repeats without end.


@dataclass(frozen=True)
class Rule:
    name: str
    when: str
    condition: Condition
    value: float
    otherwise: float | None
    every: float

    def require_possible(self, variables: Sequence[Variable]) -> None:
        require_known("rate or bolus", self.name, dosed(variables))
        _require_sign(next(one for one in variables if one.name == self.name), min(self.value, self.otherwise or 0))
        numbers = [one.name for one in variables if one.role != "treatment" and not one.categories]
        for name in self.condition.names:
            require_known(f"numeric measurement in when={self.when!r}:", name, numbers)


@dataclass(frozen=True, repr=False)
class Plan:
    """What is given from the decision time on. Times count from then, in the cohort's time unit.

    `Plan()` changes nothing: running rates and choices continue, and no bolus is given. Plans are
    immutable, and each order returns a new one.

    Attributes:
        base: What happens where nothing is ordered. `stop`, `observed` and `usual` set it.
        orders: The fixed doses that `rate`, `bolus` and `choice` added.
        rules: The conditional doses that `rule` added.

    Example:
        >>> Plan().rate("pressor", 0.1, stop=2).bolus("fluid", 500)
        Plan().rate('pressor', 0.1, start=0, stop=2).bolus('fluid', 500.0, at=0)
    """

    base: Literal["continue", "stop", "observed", "usual"] = "continue"
    orders: tuple[Order, ...] = ()
    rules: tuple[Rule, ...] = ()

    @classmethod
    def stop(cls) -> Plan:
        """End every running rate.

        Returns:
            A plan that gives nothing, to use as it is or to add orders to.

        Example:
            >>> Plan.stop().rate("pressor", 0.1, start=2)
            Plan.stop().rate('pressor', 0.1, start=2)
        """
        return cls("stop")

    @classmethod
    def observed(cls) -> Plan:
        """Give what the record shows after the decision.

        Returns:
            A plan to use as it is or to add orders to. A rate or choice ordered on top replaces the record's from
            its start.

        Example:
            >>> Plan.observed().bolus("fluid", 500)
            Plan.observed().bolus('fluid', 500.0, at=0)
        """
        return cls("observed")

    @classmethod
    def usual(cls) -> Plan:
        """Give care as in the training cohort.

        Returns:
            A plan to use as it is or to add orders to. A treatment that an order or a rule names is no longer left
            to usual care.

        Example:
            >>> Plan.usual().rate("pressor", 0)
            Plan.usual().rate('pressor', 0.0, start=0)
        """
        return cls("usual")

    def rate(self, name: str, value: float, start: float = 0, stop: float | None = None) -> Plan:
        """Run a treatment at a level. Of several orders for it, the one that started last is in force.

        Args:
            name: A treatment of the kind "rate", or "level" if it may be negative.
            value: The level, in the units of its rows.
            start: When it starts.
            stop: When it falls to zero. By default, never.

        Returns:
            A new plan, with this order added.

        Example:
            >>> Plan().rate("pressor", 0.2).rate("pressor", 0.1, start=2, stop=4)
            Plan().rate('pressor', 0.2, start=0).rate('pressor', 0.1, start=2, stop=4)
        """
        _require_numbers(name, value=value)
        _require_amounts(name, start=start, stop=start if stop is None else stop)
        if stop is not None and stop <= start:
            raise DataError(f"The rate of {name!r} stops at {stop} but starts at {start}. Give a later stop.")
        return self._with(Order("rate", name, float(value), float(start), None if stop is None else float(stop)))

    def bolus(
        self, name: str, amount: float, at: float = 0, every: float | None = None, count: int | None = None
    ) -> Plan:
        """Give an amount at once, and optionally repeat it.

        Args:
            name: A treatment of the kind "bolus".
            amount: Each dose, in the units of its rows.
            at: When the first dose is given.
            every: The time between doses. By default there is only one.
            count: How many doses are given in all. With `every`, the default is no end.

        Returns:
            A new plan, with this order added.

        Example:
            >>> Plan().bolus("fluid", 250, every=2, count=3)
            Plan().bolus('fluid', 250.0, at=0, every=2, count=3)
        """
        _require_amounts(name, amount=amount, at=at, every=0 if every is None else every)
        if count is not None and (not isinstance(count, Integral) or count < 1):
            raise DataError(f"The bolus of {name!r} has count={count!r}. Give a whole number of at least 1.")
        if every == 0 or (every is None and count not in (None, 1)):
            raise DataError(f"The bolus of {name!r} repeats with every={every}. Give the time between doses.")
        return self._with(Order("bolus", name, float(amount), float(at), None, every, count if every else 1))

    def choice(self, name: str, category: str | float, start: float = 0) -> Plan:
        """Switch a treatment to one of its categories.

        Args:
            name: A treatment of the kind "choice".
            category: As its rows spell it.
            start: When the switch is made.

        Returns:
            A new plan, with this order added.

        Example:
            >>> Plan().choice("ventilation", "invasive", start=1)
            Plan().choice('ventilation', 'invasive', start=1)
        """
        _require_amounts(name, start=start)
        label = f"{float(category):.15g}" if isinstance(category, Real) else str(category)
        return self._with(Order("choice", name, label, float(start)))

    def rule(self, name: str, when: str, value: float, otherwise: float | None = 0, every: float = 1) -> Plan:
        """Dose by what is measured, at reviews from the decision on.

        Args:
            name: A rate to set, or a bolus to give.
            when: Compares the latest measurements with numbers, as in "map < 65 and lactate > 2".
            value: The dose if the condition holds.
            otherwise: The dose if it does not. None leaves a rate as it is.
            every: The time between reviews.

        Returns:
            A new plan, with this rule added.

        Example:
            >>> Plan().rule("pressor", when="map < 65", value=0.1, every=0.5).adaptive
            True
        """
        _require_numbers(name, value=value, otherwise=0 if otherwise is None else otherwise)
        _require_amounts(name, every=every)
        if every == 0:
            raise DataError(f"The rule for {name!r} has every=0. Give the time between reviews.")
        rule = Rule(name, when, parse(when), float(value), otherwise and float(otherwise), float(every))
        return replace(self, rules=(*self.rules, rule))

    @property
    def adaptive(self) -> bool:
        """Whether its doses depend on measurements still to come."""
        return bool(self.rules) or self.base == "usual"

    @property
    def fixed(self) -> Plan:
        """The plan without its rules and usual care: the doses that are known in advance."""
        return Plan("continue" if self.base == "usual" else self.base, self.orders)

    def size(self, until: float) -> float:
        """About how many doses and reviews it holds up to `until`, without spelling them out."""
        return sum(_count(order, until) for order in self.orders) + sum(until / rule.every for rule in self.rules)

    def events(self, variables: Sequence[Variable], until: float) -> list[tuple[float, int, float]]:
        """The orders as (time, position in `variables`, value), in time order, up to `until`."""
        if self.adaptive:
            raise DataError(
                f"{self!r} depends on measurements still to come, and this estimator or simulator answers fixed "
                "schedules only. Use GCDE, or order the doses with Plan.rate and Plan.bolus."
            )
        positions = {variable.name: index for index, variable in enumerate(variables) if variable.role == "treatment"}
        events: dict[tuple[float, int], float] = {}
        orders = sorted(self.orders, key=lambda order: order.start)
        for rank, order in enumerate(orders):
            require_known("treatment", order.name, positions)
            position = positions[order.name]
            variable = variables[position]
            if (method := "rate" if variable.is_rate else variable.kind) != order.kind:
                raise DataError(f"{order.name!r} is a {variable.kind}, not a {order.kind}. Use Plan.{method}.")
            if order.kind == "choice":
                events[order.start, position] = variable.code(str(order.value))
            elif order.kind == "rate":
                _require_sign(variable, float(order.value))
                events[order.start, position] = float(order.value)
                if order.stop is not None and not any(
                    later.name == order.name and later.start <= order.stop for later in orders[rank + 1 :]
                ):
                    events[order.stop, position] = 0.0
            else:
                for time in _dose_times(order, until):
                    events[time, position] = events.get((time, position), 0.0) + float(order.value)
        return sorted((time, position, value) for (time, position), value in events.items() if time <= until)

    def __repr__(self) -> str:
        text = "Plan()" if self.base == "continue" else f"Plan.{self.base}()"
        for order in self.orders:
            when = f"{'at' if order.kind == 'bolus' else 'start'}={order.start:g}"
            stop = "" if order.stop is None else f", stop={order.stop:g}"
            repeat = "" if order.every is None else f", every={order.every:g}, count={order.count}"
            text += f".{order.kind}({order.name!r}, {order.value!r}, {when}{stop}{repeat})"
        for rule in self.rules:
            doses = f"value={rule.value!r}, otherwise={rule.otherwise!r}"
            text += f".rule({rule.name!r}, when={rule.when!r}, {doses}, every={rule.every:g})"
        return text

    def _with(self, order: Order) -> Plan:
        return replace(self, orders=(*self.orders, order))


def _count(order: Order, until: float) -> float:
    return 1 if order.every is None else max(min(order.count or math.inf, (until - order.start) // order.every + 2), 0)


def _dose_times(order: Order, until: float) -> list[float]:
    if (count := _count(order, until)) > MAX_DOSES:
        raise DataError(f"{order.name!r} every {order.every:g} is over {MAX_DOSES:,} doses. Order it as a rate.")
    return [order.start + index * (order.every or 0) for index in range(int(count))]


def _require_sign(variable: Variable, dose: float) -> None:
    if dose < 0 and variable.kind != "level":
        raise DataError(
            f"The order for {variable.name!r} has value={dose:g}, and a {variable.kind} cannot be negative. Give at "
            "least 0, or read the treatment as a 'level'."
        )


def _require_numbers(name: str, **numbers: object) -> None:
    for option, number in numbers.items():
        if not isinstance(number, Real) or not math.isfinite(number):
            raise DataError(f"The order for {name!r} has {option}={number!r}. Give a finite number.")


def _require_amounts(name: str, **numbers: object) -> None:
    for option, number in numbers.items():
        if not isinstance(number, Real) or not 0 <= float(number) < math.inf:
            raise DataError(f"The order for {name!r} has {option}={number!r}. Give a finite number of at least 0.")
