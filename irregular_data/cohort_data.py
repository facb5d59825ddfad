"""A cohort's arrays: every subject's events, laid end to end with no bins and no padding."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray

from irregular_data.clock import Clock
from irregular_data.errors import DataError
from irregular_data.graph import Graph
from irregular_data.ragged import offsets_of, spans
from irregular_data.variables import Role, Variable

Data = TypeVar("Data", bound="CohortData")


@dataclass(frozen=True, eq=False, repr=False)
class CohortData:
    """The data of a `Cohort`. Saving, exporting and control paths are built on this, and `Cohort` on them.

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
    followed: pd.DataFrame | None = None  # A row per subject: start, stop and reason. None is first row to last.
    person: NDArray[Any] | None = None  # Who each subject is an episode of.
    audit: dict[str, int] = field(default_factory=dict)  # Rows merged or left out on reading, counted by cause.
    # What a stream needs to merge further rows alike: `ties`, `max_hold`, and the rates whose rows had `ends`.
    # A table of periods adds the length of its `period`, and the reasons that are `events`.
    rules: dict[str, Any] = field(default_factory=dict)
    graph: Graph | None = None  # Who affects whom.
    # int8: -1 where the true value is at or below `value`, 1 at or above, 0 exact. None if every event is exact.
    censored: Int[np.ndarray, " events"] | None = None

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

    @property
    def follow_up(self) -> pd.DataFrame | None:
        """Each subject's start, stop and reason, with times as the table showed them."""
        if self.followed is None:
            return None
        return self.followed.assign(
            **{end: self.clock.shown(self.followed[end].to_numpy()) for end in ("start", "stop")}
        )

    @property
    def starts(self) -> Float[np.ndarray, " subjects"]:
        """When each record begins: at its first event, or at the start of its follow-up if that is earlier."""
        first = np.full(len(self), np.nan)
        first[self.counts > 0] = self.time[self.offsets[:-1][self.counts > 0]]
        return first if self.followed is None else np.fmin(first, self.followed["start"].to_numpy())

    @property
    def entries(self) -> Float[np.ndarray, " subjects"]:
        """When each subject's follow-up starts: as stated, or else with its record."""
        return self.starts if self.followed is None else np.fmax(self.starts, self.followed["start"].to_numpy())

    @property
    def ends(self) -> Float[np.ndarray, " subjects"]:
        """When each subject's follow-up stops: as stated, or else at its last row. 0 for one with no time at all."""
        return np.nan_to_num(self.last if self.followed is None else self.followed["stop"].to_numpy())

    @property
    def reasons(self) -> NDArray[Any]:
        """Why each subject's follow-up stopped, or None."""
        return np.full(len(self), None) if self.followed is None else self.followed["reason"].to_numpy(object)

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """Results derived from this cohort alone, such as its control paths."""
        return {}

    @property
    def owner(self) -> Int[np.ndarray, " events"]:
        """The position in `subjects` of each event's subject."""
        return np.repeat(np.arange(len(self)), self.counts)

    @cached_property
    def persons(self) -> Int[np.ndarray, " subjects"]:
        """A number for each subject's person."""
        return np.arange(len(self)) if self.person is None else np.unique(self.person, return_inverse=True)[1]

    @property
    def is_treatment(self) -> Bool[np.ndarray, " events"]:
        return np.array([variable.role == "treatment" for variable in self.variables], bool)[self.variable]

    @property
    def sides(self) -> Int[np.ndarray, " events"]:
        """`censored`, with zeros in place of None."""
        return np.broadcast_to(np.int8(0), len(self.time)) if self.censored is None else self.censored

    @cached_property
    def censored_shares(self) -> Float[np.ndarray, " variables"]:
        counts = np.bincount(self.variable, minlength=len(self.variables))
        return np.bincount(self.variable[self.sides != 0], minlength=len(counts)) / counts.clip(min=1)

    @property
    def is_informative(self) -> Bool[np.ndarray, " subjects"]:
        """Whether each subject has an outcome or, in a cohort that names none, any row."""
        outcomes = len(self.names("outcome")) or len(self.variables)
        return np.diff(np.flatnonzero(self.variable < outcomes).searchsorted(self.offsets)) > 0

    def past_limits(self) -> Self:
        """With each censored value just past its limit, so that "<50" meets the condition `load < 50`."""
        if self.censored is None:
            return self
        past = np.nextafter(self.value, np.copysign(np.inf, self.censored))
        return replace(self, value=np.where(self.censored, past, self.value))

    def take(self, positions: Int[np.ndarray, " kept"]) -> Self:
        """The subjects at these positions, which should rise."""
        if len(positions) == len(self) and np.array_equal(positions, np.arange(len(self))):
            return self
        events = spans(self.offsets[positions], self.counts[positions])
        return replace(
            self.with_events(events, self.counts[positions]),
            subjects=self.subjects[positions],
            static=self.static.iloc[positions].reset_index(drop=True),
            last=self.last[positions],
            followed=None if self.followed is None else self.followed.iloc[positions].reset_index(drop=True),
            person=None if self.person is None else self.person[positions],
            graph=self.graph and self.graph.among(positions, len(self)),
        )

    def where(self, keep: Bool[np.ndarray, " events"]) -> Self:
        """The same subjects with only these events."""
        return self.with_events(np.flatnonzero(keep), np.diff(offsets_of(keep)[self.offsets]))

    def with_events(self, events: Int[np.ndarray, " kept"], counts: Int[np.ndarray, " rows"]) -> Self:
        """The events at these positions, of which each subject owns so many."""
        return replace(
            self,
            offsets=offsets_of(counts),
            time=self.time[events],
            variable=self.variable[events],
            value=self.value[events],
            reported=None if self.reported is None else self.reported[events],
            censored=None if self.censored is None else if_any(self.censored[events]),
        )


def if_any(sides: Int[np.ndarray, " events"] | None) -> Int[np.ndarray, " events"] | None:
    return sides if sides is not None and sides.any() else None


def locate(cohort: CohortData, subjects: list[Any], where: str) -> Int[np.ndarray, " asked"]:
    """The positions of these ids. An error says that they were given in `where`."""
    positions = pd.Index(cohort.subjects).get_indexer(pd.Index(subjects))
    if (positions < 0).any():
        missing, examples = subjects[int(positions.argmin())], cohort.subjects[:3].tolist()
        raise DataError(f"Subject {missing!r} in {where} is not in the cohort, whose ids are like {examples}.")
    return positions


def chosen(cohort: CohortData, ids: Iterable[Any]) -> Int[np.ndarray, " kept"]:
    """The positions that a list of ids or a mask of booleans picks."""
    asked = [ids] if np.isscalar(ids) else np.asarray(ids).tolist() if hasattr(ids, "dtype") else list(ids)
    # A 0 or a 1 for every subject is a mask too, since as ids they would repeat.
    if pd.api.types.infer_dtype(asked) == "boolean" or (len(asked) == len(cohort) > 2 and set(asked) <= {0, 1}):
        return _masked(cohort, ids if hasattr(ids, "dtype") else asked)
    return locate(cohort, asked, "subset")


def _masked(cohort: CohortData, mask: Any) -> Int[np.ndarray, " kept"]:
    """A mask is in the order of `subjects`, unless it is labelled with them."""
    mask = mask.to_series() if hasattr(mask, "to_series") else pd.Series(mask)
    if not mask.index.equals(pd.RangeIndex(len(mask))) or set(mask.index) == set(cohort.subjects.tolist()):
        return locate(cohort, mask.index[mask.to_numpy(bool)].tolist(), "the mask")
    if len(mask) != len(cohort):
        raise DataError(f"The mask has {len(mask):,} values, and the cohort {len(cohort):,} subjects. Give one each.")
    return np.flatnonzero(mask)
