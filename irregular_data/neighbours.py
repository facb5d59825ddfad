"""A subject's neighbours as further variables of its own record, so that any model can be driven by them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Float

from irregular_data.aggregation import Rows, aggregate
from irregular_data.cohort import Cohort
from irregular_data.cohort_data import if_any
from irregular_data.decision import Decision, Treatments
from irregular_data.errors import DataError
from irregular_data.graph import Graph
from irregular_data.scaling import Scale, Scaling, Static
from irregular_data.variables import Variable

LINKED = Static("having neighbours", Scale())
LIMIT = 6.0  # In standard units, so that one neighbour's artefact cannot swamp a mean.


@dataclass(frozen=True)
class Neighbours:
    """Weighted means of the neighbours' treatments, latest outcomes and static features.

    The first two act as treatments do. Doses are never negative, so an outcome comes as two rates: how far it lies
    above the training cohort's centre, and how far below.
    """

    own: Scaling

    @classmethod
    def within(cls, scaling: Scaling) -> Neighbours:
        """Recover the subject's own part of a scaling that the method `scaling` made."""
        count, static = (
            sum(not one.aggregates for one in scaling.variables),
            scaling.static[: scaling.static.index(LINKED)],
        )
        return cls(replace(scaling, variables=scaling.variables[:count], scales=scaling.scales[:count], static=static))

    def scaling(self, record: Cohort) -> Scaling:
        """The subject's own variables and static features, and then the neighbours', scaled as this record has them."""
        own, added = self.own, range(len(self.own.variables), len(record.variables))
        scales = (*own.scales, *(Scale.of_doses(record.value[record.variable == index]) for index in added))
        static = (*own.static, LINKED, *(Static(name, Scale()) for name in self._static_columns))
        return replace(own, variables=record.variables, scales=scales, static=static)

    def record(self, cohort: Cohort, ends: Float[np.ndarray, " subjects"]) -> Cohort:
        """An aligned cohort with its graph turned into rows. No row depends on a later one, or on a later edge."""
        assert cohort.graph is not None
        own, start = Rows(cohort.owner, cohort.time, cohort.variable, cohort.value), np.fmin(cohort.starts, ends)
        value = own.value.copy()
        for index in range(len(cohort.names("outcome"))):
            value[own.variable == index] = self.own.scales[index].apply(value[own.variable == index])
        rows = Rows.merged(own, self._receive(cohort.graph, own._replace(value=value), start, ends))
        sides = np.zeros(len(rows.time), np.int8)
        sides[rows.variable < len(self.own.variables)] = cohort.sides

        columns = self.own.encode_static(cohort)[:, list(self._static_columns.values())]
        means = cohort.graph.at(start).averaging(len(cohort)) @ np.column_stack([np.ones(len(cohort)), columns])
        static = pd.DataFrame(means, cohort.static.index, [LINKED.name, *self._static_columns])
        return replace(
            cohort,
            variables=(*self.own.variables, *(variable for _, _, variable in self._aggregated)),
            offsets=rows.offsets(len(cohort)),
            time=rows.time,
            variable=rows.variable,
            value=rows.value,
            static=pd.concat([cohort.static, static], axis=1),
            reported=None,
            censored=if_any(sides),
            graph=None,
        )

    def course(self, graph: Graph, own: Treatments, others: Treatments, *outcomes: Rows) -> Treatments:
        """Each subject's `own` course, with what it receives if its sources follow `others` and show these outcomes.

        The graph is fixed, and the outcomes are in standard units.
        """
        count = len(own.known_until)
        mine, theirs = (Rows(np.arange(count).repeat(np.diff(one.offsets)), *one[1:4]) for one in (own, others))
        received = self._receive(graph, Rows.merged(theirs, *outcomes), np.zeros(count), np.full(count, np.inf))
        rows = Rows.merged(mine, received)
        return Treatments(rows.offsets(count), *rows[1:], own.known_until)

    def _receive(self, graph: Graph, rows: Rows, start: np.ndarray, end: np.ndarray) -> Rows:
        sent = []
        for column, (index, part, variable) in enumerate(self._aggregated):
            owner, time, _, value = (array[rows.variable == index] for array in rows)
            if variable.aggregates == "outcome":
                value = (part * value).clip(0, LIMIT)
            elif self.own.variables[index].kind == "level":
                value = (part * value).clip(min=0)
            elif self.own.variables[index].categories:
                value = 1.0 * (value == part)
            sent.append(Rows(owner, time, np.full(len(owner), column), value))
        holds = np.array([variable.holds for _, _, variable in self._aggregated])
        received = aggregate(graph, Rows.merged(*sent), holds, start, end)
        return received._replace(variable=received.variable + len(self.own.variables))

    @cached_property
    def _aggregated(self) -> list[tuple[int, int, Variable]]:
        """For each new variable: the one that it averages, which side or category of that, and itself."""
        found = []
        for index, one in enumerate(self.own.variables):
            if one.role == "outcome":
                parts = {" above the usual": 1, " below the usual": -1}
            elif one.kind == "level":
                parts = {" above 0": 1, " below 0": -1}
            elif one.role == "treatment":
                parts = {f" = {name}": code for code, name in enumerate(one.categories)} or {"": 0}
            else:
                continue
            kind = "bolus" if one.kind == "bolus" else "rate"
            for suffix, part in parts.items():
                variable = Variable(f"neighbours' {one.name}{suffix}", "treatment", kind, aggregates=one.role)
                found.append((index, part, variable))
        return found

    @cached_property
    def _static_columns(self) -> dict[str, int]:
        """The encoded columns to average, by their new names. The marks of missing numbers are left out."""
        columns, first = dict[str, int](), 0
        for feature in self.own.static:
            labels = [""] if feature.scale else [f" = {name}" for name in feature.categories]
            columns |= {f"neighbours' {feature.name}{label}": first + index for index, label in enumerate(labels)}
            first += feature.width
        return columns


def without_outcomes(cohort: Cohort, after: Float[np.ndarray, " subjects"] | None = None) -> Cohort:
    """The cohort without its neighbours' outcomes, or without those later than each subject's time."""
    dropped = np.array([variable.aggregates == "outcome" for variable in cohort.variables])[cohort.variable]
    if after is not None:
        dropped &= cohort.time > after.repeat(cohort.counts)
    return cohort.where(~dropped) if dropped.any() else cohort


def decide_together(cohort: Cohort, at: object) -> tuple[Decision, np.ndarray]:
    """One decision time for each component that is asked about, and the positions of the subjects asked about."""
    assert cohort.graph is not None
    if at is None:
        asked, times = cohort.subjects, cohort.last
    else:
        decision = Decision.of(cohort, at)
        asked, times = decision.cohort.subjects, decision.at
    if not np.isfinite(times).any():
        raise DataError("No subject with a time to decide at is asked about. Give an `at` for at least one.")
    known = cohort.graph.rows(cohort.graph.time <= np.nanmax(times))
    component, positions = known.components(len(cohort)), cohort.subjects.searchsorted(asked)
    shared = np.full(len(cohort), np.nan)
    np.fmax.at(shared, component[positions], times)
    shared = shared[component]
    if at is None:
        Decision.of(replace(cohort, last=shared))  # It refuses a component with no timed row.
    elif (differs := times != shared[positions]).any():
        early = differs.argmax()
        late = (~differs & (component[positions] == component[positions[early]])).argmax()
        (one, other), (first, second) = asked[[early, late]].tolist(), cohort.clock.labels(times[[early, late]])
        raise DataError(
            f"Subjects {one!r} and {other!r} are connected, but `at` is {first} for one and {second} for the other. "
            "Give connected subjects one decision time."
        )
    kept = np.flatnonzero(~np.isnan(shared))
    return Decision(cohort.take(kept), shared[kept], at is None, cohort), kept.searchsorted(positions)
