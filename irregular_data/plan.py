"""Treatment plans, written as orders."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal

from irregular_data.conditions import parse
from irregular_data.errors import DataError
from irregular_data.orders import Order, Shift, label_of, schedule
from irregular_data.rules import Rule, Threshold, Titration
from irregular_data.variables import Variable


@dataclass(frozen=True, repr=False)
class Plan:
    """What is given from the decision time on. Times count from then, in the cohort's time unit.

    `Plan()` changes nothing: running rates and choices continue, and no bolus is given. Plans are
    immutable, and each order returns a new one.

    Attributes:
        base: What happens where nothing is ordered. `stop`, `observed` and `usual` set it.
        orders: The doses that `rate`, `bolus` and `choice` added.
        rules: The conditional doses that `rule` and `titrate` added.
        shifts: The changes to the base's doses that `shift` added.

    Example:
        >>> Plan().rate("pressor", 0.1, stop=2).bolus("fluid", 500)
        Plan().rate('pressor', 0.1, start=0, stop=2).bolus('fluid', 500.0, at=0)
    """

    base: Literal["continue", "stop", "observed", "usual"] = "continue"
    orders: tuple[Order, ...] = ()
    rules: tuple[Rule, ...] = ()
    shifts: tuple[Shift, ...] = ()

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

    def rate(self, name: str, value: float, start: float = 0, stop: float | None = None, grace: float = 0) -> Plan:
        """Run a treatment at a level. Of several orders for it, the one that started last is in force.

        Args:
            name: A treatment of the kind "rate", or "level" if it may be negative.
            value: The level, in the units of its rows.
            start: When it starts.
            stop: When it falls to zero. By default, never.
            grace: For this long from `start`, usual care decides when it starts. It needs `usual_care=True`.

        Returns:
            A new plan, with this order added.

        Example:
            >>> Plan().rate("pressor", 0.2).rate("pressor", 0.1, start=2, stop=4)
            Plan().rate('pressor', 0.2, start=0).rate('pressor', 0.1, start=2, stop=4)
        """
        _require_numbers(name, value=value)
        _require_amounts(name, start=start, stop=start if stop is None else stop, grace=grace)
        if stop is not None and stop <= start + grace:
            raise DataError(f"The rate of {name!r} stops at {stop} but starts at {start + grace}. Give a later stop.")
        return self._with(Order("rate", name, float(value), float(start), stop and float(stop), grace=float(grace)))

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

    def choice(self, name: str, category: str | float, start: float = 0, grace: float = 0) -> Plan:
        """Switch a treatment to one of its categories.

        Args:
            name: A treatment of the kind "choice".
            category: As its rows spell it.
            start: When the switch is made.
            grace: For this long from `start`, usual care decides when to make it. It needs `usual_care=True`.

        Returns:
            A new plan, with this order added.

        Example:
            >>> Plan().choice("ventilation", "invasive", start=1)
            Plan().choice('ventilation', 'invasive', start=1)
        """
        _require_amounts(name, start=start, grace=grace)
        return self._with(Order("choice", name, label_of(category), float(start), grace=float(grace)))

    def shift(
        self,
        name: str,
        *,
        times: float | None = None,
        plus: float | None = None,
        low: float | None = None,
        high: float | None = None,
    ) -> Plan:
        """Change a dose to `dose * times + plus`.

        On `Plan()` that is the running rate, once, at the decision. On `Plan.usual()` it is each dose that usual care
        would give, and on `Plan.observed()` each recorded one. A rate of 0 is shifted like any other and never goes
        below 0. A bolus that is not given stays not given.

        Args:
            name: A rate or a level, or on `Plan.usual()` and `Plan.observed()` a bolus.
            times: The factor.
            plus: What is then added, in the units of its rows.
            low: Where a shift downwards stops. A dose that is already below it goes no lower.
            high: Where a shift upwards stops. A dose that is already above it goes no higher.

        Returns:
            A new plan, with this shift added.

        Example:
            >>> Plan.usual().shift("pressor", times=1.2, high=0.5)
            Plan.usual().shift('pressor', times=1.2, high=0.5)
        """
        options = {"times": times, "plus": plus, "low": low, "high": high}
        stated = {option: number for option, number in options.items() if number is not None}
        if times is None and plus is None:
            raise DataError(f"The shift of {name!r} has no size. Give times= or plus=.")
        _require_numbers(name, **stated)
        _require_amounts(name, times=stated.get("times", 1))
        _require_range(name, low=low, high=high)
        numbers: dict[str, Any] = {option: float(number) for option, number in stated.items()}
        return replace(self, shifts=(*self.shifts, Shift(name, **numbers)))

    def rule(
        self, name: str, when: str, value: float | str, otherwise: float | str | None = 0, every: float = 1
    ) -> Plan:
        """Dose by what is known, at reviews from the decision on.

        Args:
            name: A rate or a choice to set, or a bolus to give.
            when: Compares the latest measurements, running treatments and static features with numbers or categories,
                as in "map < 65 and rhythm == 'af'".
            value: The dose or category if the condition holds.
            otherwise: The dose or category if it does not. None leaves the treatment as it is, and so does the default
                for a choice with no category 0.
            every: The time between reviews.

        Returns:
            A new plan, with this rule added.

        Example:
            >>> Plan().rule("pressor", when="map < 65", value=0.1, every=0.5).adaptive
            True
        """
        other = None if otherwise is None else _dose(name, "otherwise", otherwise)
        rule = Threshold(name, when, parse(when), _dose(name, "value", value), other, _period(name, every))
        return replace(self, rules=(*self.rules, rule))

    def titrate(
        self,
        name: str,
        target: str,
        low: float,
        high: float,
        step: float,
        every: float = 1,
        minimum: float = 0,
        maximum: float | None = None,
    ) -> Plan:
        """Step a rate up or down to keep a measurement in a range, at reviews from the decision on.

        It starts from the running rate, or from one ordered at 0.

        Args:
            name: A rate or a level.
            target: The measurement, whose last value each review reads.
            low: Below this, `step` is added.
            high: Above this, `step` is taken off.
            step: In the units of the rate's rows. It is negative for a drug that lowers its target.
            every: The time between reviews.
            minimum: The least rate that a review leaves running.
            maximum: The greatest. By default there is none.

        Returns:
            A new plan, with this titration added.

        Example:
            >>> Plan().titrate("pressor", "map", low=65, high=75, step=0.02, every=0.25, maximum=0.5).adaptive
            True
        """
        _require_numbers(name, low=low, high=high, step=step, minimum=minimum, maximum=maximum or 0)
        _require_range(name, low=low, high=high)
        _require_range(name, minimum=minimum, maximum=maximum)
        if step == 0:
            raise DataError(f"The titration of {name!r} has step=0. Give the change that one review makes.")
        steps = float(step), _period(name, every)
        rule = Titration(name, target, float(low), float(high), *steps, float(minimum), maximum and float(maximum))
        return replace(self, rules=(*self.rules, rule))

    @property
    def adaptive(self) -> bool:
        """Whether its doses depend on measurements still to come."""
        return bool(self.rules) or self.base == "usual" or any(order.grace for order in self.orders)

    @property
    def fixed(self) -> Plan:
        """The doses that are known in advance: no rules or usual care, and each order at the end of its grace."""
        orders = tuple(replace(order, start=order.deadline, grace=0) for order in self.orders)
        return Plan("continue", orders) if self.base == "usual" else Plan(self.base, orders, shifts=self.shifts)

    def size(self, until: float) -> float:
        """About how many doses and reviews it holds up to `until`, without spelling them out."""
        reviews = sum(until / rule.every for rule in self.rules)
        return sum(order.size(until) for order in self.orders) + reviews + len(self.shifts)

    def events(self, variables: Sequence[Variable], until: float) -> list[tuple[float, int, float]]:
        """The orders as (time, position in `variables`, value), in time order, up to `until`."""
        if self.adaptive:
            raise DataError(
                f"{self!r} depends on measurements still to come, and this estimator or simulator answers fixed "
                "schedules only. Use GCDE, or order the doses with Plan.rate and Plan.bolus."
            )
        return schedule(self.orders, variables, until)

    def __repr__(self) -> str:
        base = "Plan()" if self.base == "continue" else f"Plan.{self.base}()"
        return ".".join(map(str, [base, *self.shifts, *self.orders, *self.rules]))

    def _with(self, order: Order) -> Plan:
        return replace(self, orders=(*self.orders, order))


def _dose(name: str, option: str, dose: float | str) -> float | str:
    if isinstance(dose, str):
        return dose
    _require_numbers(name, **{option: dose})
    return float(dose)


def _period(name: str, every: float) -> float:
    _require_amounts(name, every=every)
    if every == 0:
        raise DataError(f"The rule for {name!r} has every=0. Give the time between reviews.")
    return float(every)


def _require_range(name: str, **ends: float | None) -> None:
    (first, low), (second, high) = ends.items()
    if low is not None and high is not None and low > high:
        raise DataError(f"The order for {name!r} has {first}={low} above {second}={high}. Give the lower one first.")


def _require_numbers(name: str, **numbers: object) -> None:
    for option, number in numbers.items():
        if not isinstance(number, Real) or not math.isfinite(number):
            raise DataError(f"The order for {name!r} has {option}={number!r}. Give a finite number.")


def _require_amounts(name: str, **numbers: object) -> None:
    for option, number in numbers.items():
        if not isinstance(number, Real) or not 0 <= float(number) < math.inf:
            raise DataError(f"The order for {name!r} has {option}={number!r}. Give a finite number of at least 0.")
