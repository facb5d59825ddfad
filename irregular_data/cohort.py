"""The cohort that users hold: its data, and everything that they can do with it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Int

from irregular_data import export, splitting
from irregular_data.cohort_data import CohortData, chosen
from irregular_data.errors import lists_options
from irregular_data.parsing.edges import read_edges
from irregular_data.parsing.options import Decimal, Missing, Names, Options, Sheet
from irregular_data.ragged import offsets_of, spans
from irregular_data.storage import save_cohort
from irregular_data.summary import summary

if TYPE_CHECKING:
    import xarray as xr

    from solvers.control import Control

__all__ = ["Cohort", "offsets_of", "spans"]


@dataclass(frozen=True, eq=False, repr=False)
class Cohort(CohortData):
    """Validated records: every subject's events at their own times.

    Build one with a reader such as `read_events`, and never change its arrays. Print it to see what was read.

    Attributes:
        subjects: The ids, sorted.
        variables: The name, role, kind and unit of each outcome, covariate and treatment.
        clock: The unit of time, and whether the table held timestamps.
        offsets: Subject i owns the events from `offsets[i]` up to `offsets[i + 1]`.
        time, variable, value: Each event's time, position in `variables` and value.
        reported: When each event became known, if the table said.
        censored: For each event, -1 if its true value is at or below `value`, 1 if at or above, and 0 if it is exact.
            None if all are exact.
        static: A frame of static features, with a row per subject.
        last: The time of each subject's last row.
        followed: Each subject's start, stop and reason, if stated. `follow_up` shows them on the table's clock.
        person: Who each subject is an episode of, if stated.
        audit: How many rows were merged or left out on reading, by cause.
        rules: The options that a stream needs to read further rows alike.
        graph: Who affects whom, from `with_graph`.

    Example:
        >>> len(cohort), cohort.time_unit, cohort.names("outcome")
        (16, 'hour', ['map'])
    """

    def subset(self, ids: Iterable[Any]) -> Cohort:
        """Keep some of the subjects.

        Args:
            ids: Their ids, or a mask of booleans that is in the order of `subjects` or labelled with them.

        Returns:
            A cohort of those subjects, in their usual order.

        Example:
            >>> len(cohort.subset(cohort.subjects[:3]))
            3
        """
        return self.take(np.unique(chosen(self, ids)))

    def split(self, fraction: float, seed: int = 0) -> tuple[Cohort, Cohort]:
        """Split the persons at random, keeping each one's episodes together.

        Args:
            fraction: The share of the persons in the first part. Each part gets at least one.
            seed: With the ids, all that the split depends on.

        Returns:
            The first part, and the rest.

        Example:
            >>> train, test = cohort.split(0.75)
            >>> len(train), len(test)
            (12, 4)
        """
        first = splitting.choose(self.persons, fraction, seed)
        return self.take(np.flatnonzero(first)), self.take(np.flatnonzero(~first))

    def folds(self, count: int, seed: int = 0) -> Int[np.ndarray, " subjects"]:
        """Assign the persons to folds at random, keeping each one's episodes together.

        Args:
            count: How many folds, at least 2.
            seed: With the ids, all that the folds depend on.

        Returns:
            A fold from 0 to `count` - 1 for each of `subjects`.

        Example:
            >>> len(cohort.subset(cohort.folds(4) == 0))
            4
        """
        return splitting.folds(self.persons, count, seed)

    @lists_options
    def with_graph(
        self,
        edges: Any,
        *,
        missing: Missing = None,
        decimal: Decimal = None,
        dayfirst: bool | None = None,
        time_format: str | None = None,
        encoding: str = Options.encoding,
        sheet: Sheet = None,
        ignore_columns: Names = None,
    ) -> Cohort:
        """Say which subjects affect which.

        Args:
            edges: A path or frame with the columns `source`, `target` and optionally `weight` and `time`. A source
                affects its target. A weight with a time holds until that pair's next row. None removes the graph.
            missing, decimal, dayfirst, time_format, encoding, sheet, ignore_columns: As in `read_events`.

        Returns:
            The cohort with this graph.

        Example:
            >>> import pandas as pd
            >>> edges = pd.DataFrame({"source": cohort.subjects[:-1], "target": cohort.subjects[1:]})
            >>> len(cohort.with_graph(edges).graph.source)
            15
        """
        options = Options.of(locals(), outcomes=self.names("outcome"), time_unit=self.time_unit)
        return replace(self, graph=None if edges is None else read_edges(edges, self, options))

    def control(
        self, interpolation: Literal["rectilinear", "linear", "hermite"] = "rectilinear", at: Any = None
    ) -> Control:
        """Lay out the records as a control path for `solve`, in the table's own units.

        Args:
            interpolation: The path between measurements. "linear" and "hermite" show each value before it is
                measured, so they need `at`.
            at: A decision time, or a mapping from subject to time. The path then holds only what was known by then.

        Returns:
            A control whose channels are time and then, for each variable: a number's value and its count of
            measurements, a count per level of a category, a dose's total, or the time on each level of a choice.
            A censored value is its limit.

        Example:
            >>> cohort.control("linear", at=12)
            Control(16 subjects, ... steps, ... channels)
        """
        from irregular_data.paths import cohort_control  # Imports torch, which reading does not need.

        return cohort_control(self, interpolation, at)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file for `load_cohort`. It holds the patients' rows and ids, so guard it like the source.

        Args:
            path: The file. One that is there already is replaced only once the new one is complete.

        Example:
            >>> cohort.save("icu.cohort")
        """
        save_cohort(self, path)

    def to_frame(self) -> pd.DataFrame:
        """Export the records as `read_events` takes them.

        Returns:
            A row per event or static value. A rate is its total level after each change, and a censored value is
            text such as "<0.5".

        Example:
            >>> list(cohort.to_frame())
            ['subject', 'time', 'variable', 'value']
        """
        return export.to_frame(self)

    def to_xarray(self) -> xr.Dataset:
        """Export the records as `read_xarray` takes them.

        Returns:
            A variable per name over (subject, visit), padded with NaN to the longest record. One that has
            censored values is text.

        Example:
            >>> cohort.to_xarray()["map"].dims
            ('subject', 'visit')
        """
        return export.to_xarray(self)

    def __repr__(self) -> str:
        return summary(self)
