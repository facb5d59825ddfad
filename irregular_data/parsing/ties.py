"""Resolve ties: put the rows of whole subjects in a cohort's order, and merge those that share a time."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import NDArray

from irregular_data.clock import Clock
from irregular_data.errors import DataError
from irregular_data.parsing.options import Options
from irregular_data.parsing.repeats import copied_boluses
from irregular_data.ragged import spans
from irregular_data.rows import Rows, changes, column, join, moments, select
from irregular_data.variables import RATES, TREATMENT_KINDS, Variable

MAX_OVERLAPS = 20_000_000  # Pairs of an infusion and a change of rate during it, in one block of subjects.
DROPPED = "repeats of a dose, left out"


@dataclass(frozen=True)
class TieResolver:
    source: str
    subjects: NDArray[Any]
    variables: tuple[Variable, ...]
    clock: Clock
    options: Options
    audit: Counter[str]
    ended: set[str] = field(default_factory=set)  # The rates that have had a row with an end.

    def resolve(self, rows: Rows) -> Rows:
        """The rows as events in order, with each rate as its total level. Raises if tied rows contradict."""
        ends = rows.pop("end", None)
        if "reported" in rows:  # A treatment acts when it is given, whenever it is charted.
            given = np.array([variable.role == "treatment" for variable in self.variables])[rows["variable"]]
            rows["reported"] = np.where(given, rows["time"], np.fmax(rows["reported"], rows["time"]))
        if (ends is not None or self.options.max_hold) and (is_rate := self._is(rows, *RATES)).any():
            rates = select(rows if ends is None else rows | {"end": ends}, is_rate)
            rows = join([select(rows, ~is_rate), self._levels(rates)])
        rows = self._merged(rows)
        rows.pop("origin", None)
        if "position" in rows:
            rows = select(rows, np.lexsort((rows.pop("position"), moments(rows["subject"], rows["time"]))))
        return rows

    def _is(self, rows: Rows, *kinds: str) -> Bool[np.ndarray, " rows"]:
        return np.array([variable.kind in kinds for variable in self.variables])[rows["variable"]]

    def _merged(self, rows: Rows) -> Rows:
        """Sorted by subject, time, variable and report time, with one row for each."""
        first = [
            variable.role == "treatment" and self.options.ties == "treatments_first" for variable in self.variables
        ]
        rank = np.argsort(np.argsort(np.logical_not(first), kind="stable"))
        key = moments(rows["subject"], rows["time"]) * len(rank) + rank[rows["variable"]]
        if "position" in rows:  # A trough and a peak are two readings, though they share their dose's time.
            key = 2 * key + self._follows_a_treatment(rows, key // len(rank))
        if "censored" in rows and rows["censored"].any():
            keep = self._most_telling(rows, moments(key, rows["reported"]) if "reported" in rows else key)
            rows, key = select(rows, keep), key[keep]
        order = key.argsort(kind="stable")
        new = changes(key[order])
        if new.all():
            return select(rows, order)

        # Only the tied rows are sorted further. Summing them by value makes the sum ignore row order.
        tied = np.flatnonzero(~(new & np.append(new[1:], True)))
        for name in ("reported", "value"):
            if name in rows:
                within = moments(new[tied].cumsum(), rows[name][order[tied]])
                resorted = within.argsort(kind="stable")
                order[tied], unlike = order[tied][resorted], changes(within[resorted])
                new[tied] |= unlike & (name == "reported")
        ties, starts = select(rows, order[tied]), np.flatnonzero(new[tied])
        repeated = ~unlike & self._is(ties, "bolus") & (ties["value"] > 0)
        if "origin" in rows and repeated.any():
            is_bolus = (self._is(rows, "bolus") & (rows["value"] > 0))[order]
            copies = copied_boluses(tied[~unlike], is_bolus, rows["subject"][order], rows["origin"][order])
            self._refuse_repeats(rows, order[copies])
        dropped = repeated & (self.options.repeats == "drop")
        counts = np.diff(starts, append=len(tied))
        heads, highest = select(ties, starts), ties["value"][starts + counts - 1]
        differs = heads["value"] != highest
        for row in np.flatnonzero(differs & self._is(heads, *RATES, "choice", "category", "binary"))[:1]:
            raise self._conflict(heads, row, highest[row])
        total, is_bolus = np.add.reduceat(ties["value"] * ~dropped, starts), self._is(heads, "bolus")
        self.audit[DROPPED] += int(dropped.sum())
        self.audit["boluses added to another at the same time"] += int((counts - 1)[is_bolus].sum() - dropped.sum())
        self.audit["rows merged with another at the same time"] += int((counts - 1)[~is_bolus].sum())

        rows, merged = select(rows, order[new]), tied[starts] - (starts - np.arange(len(starts)))
        rows["value"][merged] = np.where(is_bolus, total, np.where(differs, total / counts, highest))
        if "position" in rows:
            rows["position"][merged] = np.minimum.reduceat(ties["position"], starts)
        return rows

    def _most_telling(self, rows: Rows, tie: Int[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        """The rows to keep: of each tie the exact values or, if it has none, the tightest bound."""
        side, keep = rows["censored"], rows["censored"] == 0
        for row in np.flatnonzero((side < 0) & np.isin(tie, tie[side > 0]))[:1]:
            raise DataError(f"{self._about(rows, row)} is both below a limit and above one. Keep one of the rows.")
        order = np.lexsort((-side * rows["value"], ~keep, tie))
        keep[order[changes(tie[order])]] = True
        self.audit["rows merged with another at the same time"] += int((~keep).sum())
        return keep

    def _follows_a_treatment(self, rows: Rows, moment: Int[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        """Which measurements are listed after a treatment of their own time."""
        given, moment = self._is(rows, *TREATMENT_KINDS), np.unique(moment, return_inverse=True)[1]
        first = np.full(len(moment), np.inf)
        np.minimum.at(first, moment[given], rows["position"][given])
        return np.asarray(~given & (rows["position"] > first[moment]))

    def _levels(self, rates: Rows) -> Rows:
        """Rows of rates as the total level from each start or end on."""
        held = np.isnan(column(rates, "end"))
        self.ended.update(self.variables[index].name for index in np.unique(rates["variable"][~held]))
        rates = join([self._merged(select(rates, held)), select(rates, ~held)])
        series = rates["subject"].astype(np.int64) * len(self.variables) + rates["variable"]
        order = np.lexsort((column(rates, "end"), rates["value"], moments(series, rates["time"])))
        order = order[self._unrepeated(select(rates, order), series[order])]
        rates, series = select(rates, order), series[order]
        start, end = rates["time"], column(rates, "end")
        rates.pop("end", None)
        self.audit["infusions that end as they start"] += int((end == start).sum())

        # A row with no end lasts until the next row of its series, or until its hold lapses.
        new = changes(series, start)
        following = np.append(np.flatnonzero(new)[1:], len(new))[new.cumsum() - 1]
        until = np.where(np.append(series, -1)[following] == series, np.append(start, np.inf)[following], np.inf)
        holds = np.array([self.options.max_hold.get(variable.name, np.inf) for variable in self.variables])
        lapse = start + np.where(rates["value"] != 0, holds[rates["variable"]], np.inf)
        on_time = np.isclose(lapse, until, rtol=1e-15, atol=0)  # Round-off must not open a gap.
        end = np.where(np.isnan(end), np.where(on_time, until, np.minimum(until, lapse)), end)

        stops = np.flatnonzero(np.isfinite(end))
        origin, time = np.concatenate([np.arange(len(start)), stops]), np.concatenate([start, end[stops]])
        _, first, knot = np.unique(moments(series[origin], time), return_index=True, return_inverse=True)
        levels = select(rates, origin[first]) | {"time": time[first]}
        if "position" in levels:  # A stop that has no row of its own comes after the rows of its time.
            levels["position"] = np.where(first < len(start), levels["position"], np.int64(2**53))
        last = np.searchsorted(series[origin[first]], series, side="right")
        last[stops] = knot[len(start) :]
        levels["value"] = self._totals(rates, knot[: len(start)], last, len(first))
        return levels | {"reported": levels["time"]} if "reported" in levels else levels

    def _unrepeated(self, rates: Rows, series: Int[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        """The sorted rows to keep. A row repeats the one before if it differs at most in having no end yet."""
        end = column(rates, "end")
        before = np.roll(end, 1)
        repeated = ~changes(series, rates["time"], rates["value"]) & ((end == before) | np.isnan(end))
        repeated &= (rates["value"] != 0) & (before > rates["time"])
        if self.options.repeats == "refuse":
            self._refuse_repeats(rates, np.flatnonzero(repeated))
        dropped = repeated & (self.options.repeats == "drop")
        self.audit[DROPPED] += int(dropped.sum())
        self.audit["infusions added to an equal one"] += int((repeated & ~dropped).sum())
        return ~dropped

    def _refuse_repeats(self, rows: Rows, repeats: Int[np.ndarray, " repeats"]) -> None:
        for row in repeats[:1]:
            raise DataError(
                f"{self._about(rows, row)} is {rows['value'][row]:.15g} in two rows, and one looks like a copy, which "
                "would double the dose. Give repeats='drop' to keep one of each, or repeats='add' if both were given."
            )

    def _totals(self, rates: Rows, first: Int[np.ndarray, " rows"], last: Int[np.ndarray, " rows"], knots: int) -> Any:
        """Each level is summed afresh from what runs then: a running sum would leave round-off in place of zero."""
        counts = last - first
        if counts.sum() > MAX_OVERLAPS:
            raise DataError(
                f"{self._about(rates, int(counts.argmax()))} runs through {counts.max():,} changes of its rate. "
                "Check that the end column holds each row's own end."
            )
        return np.bincount(spans(first, counts), np.repeat(rates["value"], counts), knots)

    def _about(self, rows: Rows, row: int) -> str:
        name, time = self.variables[rows["variable"][row]].name, self.clock.labels(rows["time"][row])
        return f"{self.source}, subject {self.subjects[rows['subject'][row]]}: {name!r} at {time}"

    def _conflict(self, rows: Rows, row: int, other: float) -> DataError:
        variable = self.variables[rows["variable"][row]]
        one, two = (shown(variable, value) for value in (rows["value"][row], other))
        fix = ", or give each an end so that they add up" if variable.is_rate else ""
        return DataError(f"{self._about(rows, row)} is both {one} and {two}. Keep one of the rows{fix}.")


def shown(variable: Variable, value: float) -> str:
    return repr(variable.categories[int(value)]) if variable.categories else f"{value:.15g}"
