"""A cohort: every subject's events, laid end to end with no bins and no padding."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray

from irregular_data.clock import Clock
from irregular_data.variables import Role, Variable


def offsets_of(counts: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " rows+1"]:
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def spans(first: Int[np.ndarray, " rows"], counts: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " total"]:
    """Concatenate the ranges that begin at `first` and have these lengths."""
    offsets = offsets_of(counts)
    return np.repeat(first - offsets[:-1], counts) + np.arange(offsets[-1])


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    """Validated records. Build one with a reader such as `read_events`, and never change its arrays.

    A subject's events are in time order. Those that share a time are in the order they act: by
    default measurements, then treatments, each in the order of `variables`. A rate's event is the
    total level from then on, with ends and overlaps already worked in.
    """

    subjects: NDArray[Any]  # Sorted and distinct: int64, or str objects.
    variables: tuple[Variable, ...]  # Outcomes, covariates, then treatments.
    clock: Clock
    offsets: Int[np.ndarray, " subjects+1"]
    time: Float[np.ndarray, " events"]  # float64, on the table's clock.
    variable: Int[np.ndarray, " events"]  # int16, indexing `variables`.
    value: Float[np.ndarray, " events"]  # float64.
    static: pd.DataFrame  # A row per subject. Columns are float64 or categorical, and may have gaps.
    last: Float[np.ndarray, " subjects"]  # The last time that a row names, NaN if none. A lapsed hold is no row.
    reported: Float[np.ndarray, " events"] | None = None  # When each became known; never before its time.
    follow_up: pd.DataFrame | None = None  # A row per subject: start, stop and reason. None is first row to last.
    person: NDArray[Any] | None = None  # Who each subject is an episode of.
    audit: dict[str, int] = field(default_factory=dict)  # Rows merged or left out on reading, counted by cause.

    def __len__(self) -> int:
        return len(self.subjects)

    @property
    def time_unit(self) -> str:
        return self.clock.unit

    def names(self, role: Role) -> list[str]:
        return [variable.name for variable in self.variables if variable.role == role]

    @cached_property
    def counts(self) -> Int[np.ndarray, " subjects"]:
        return np.diff(self.offsets)

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """Results derived from this cohort alone, such as its control paths."""
        return {}

    @property
    def owner(self) -> Int[np.ndarray, " events"]:
        """The position in `subjects` of each event's subject."""
        return np.repeat(np.arange(len(self)), self.counts)

    @property
    def is_treatment(self) -> Bool[np.ndarray, " events"]:
        return np.array([variable.role == "treatment" for variable in self.variables], bool)[self.variable]

    def control(self, interpolation: str = "rectilinear", at: Any = None) -> Any:
        """The causal control path of every subject, cut at the decision time `at` if one is given."""
        from irregular_data.paths import cohort_control  # Imports torch, which reading does not need.

        return cohort_control(self, interpolation, at)

    def take(self, positions: Int[np.ndarray, " kept"]) -> Cohort:
        """The subjects at these positions, which should rise."""
        events = spans(self.offsets[positions], self.counts[positions])
        return replace(
            self._with_events(events, self.counts[positions]),
            subjects=self.subjects[positions],
            static=self.static.iloc[positions].reset_index(drop=True),
            last=self.last[positions],
            follow_up=None if self.follow_up is None else self.follow_up.iloc[positions].reset_index(drop=True),
            person=None if self.person is None else self.person[positions],
        )

    def where(self, keep: Bool[np.ndarray, " events"]) -> Cohort:
        """The same subjects with only these events."""
        return self._with_events(np.flatnonzero(keep), np.diff(offsets_of(keep)[self.offsets]))

    def _with_events(self, events: Int[np.ndarray, " kept"], counts: Int[np.ndarray, " rows"]) -> Cohort:
        return replace(
            self,
            offsets=offsets_of(counts),
            time=self.time[events],
            variable=self.variable[events],
            value=self.value[events],
            reported=None if self.reported is None else self.reported[events],
        )
