"""The one path from tables of events to a cohort."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
from jaxtyping import Int

from irregular_data.cohort import Cohort
from irregular_data.cohort_data import if_any
from irregular_data.errors import DataError
from irregular_data.parsing.dates import place_dates
from irregular_data.parsing.ids import refuse_respelt, unite
from irregular_data.parsing.parser import TableParser
from irregular_data.parsing.table import Table
from irregular_data.parsing.ties import TieResolver
from irregular_data.ragged import offsets_of
from irregular_data.readers.subjects import persons, static_features, with_follow_up
from irregular_data.rows import Rows, changes, join, select
from irregular_data.variables import Variable

BLOCK_ROWS = 1 << 17  # Sorted at once: few enough to stay in cache, and to keep scratch memory small.


def assemble(tables: Iterable[Table], parser: TableParser) -> Cohort:
    """Whatever makes the tables shares `parser`, to read times on its clock and count what it leaves out."""
    options = parser.options
    for table in tables:
        parser.add(table)
    if not any(map(len, parser.ids)):
        raise DataError(f"{parser.source or 'The source'} has no row with a value. Check the file and the names given.")
    place_dates(parser)
    refuse_respelt(parser.ids, parser.origins, parser.source)
    subjects, positions = unite(parser.ids)
    variables, features = parser.catalogue.variables()
    for timed, static, position in zip(parser.timed, parser.static, positions, strict=True):
        timed["subject"], static["subject"] = position[timed["subject"]], position[static["subject"]]
    del timed, table  # Each batch is freed as soon as its subjects' ties are resolved.

    resolver = TieResolver(parser.source, subjects, variables, parser.times.clock, options, parser.audit)
    events, counts, last = _events(parser, resolver)
    dates = {"date_only": options.date_only} if parser.times.has_hours else {}
    cohort = Cohort(
        subjects=subjects,
        variables=variables,
        clock=parser.times.clock,
        offsets=offsets_of(counts),
        time=events["time"],
        variable=events["variable"],
        value=events["value"],
        static=static_features(_recoded(join(parser.static), features, parser), features, subjects, parser),
        last=last,
        reported=events.get("reported"),
        censored=if_any(events.get("censored")),
        person=persons(subjects, parser),
        rules={"ties": options.ties, "max_hold": options.max_hold, "ends": sorted(resolver.ended)} | dates,
    )
    if options.follow_up is not None:
        cohort = with_follow_up(cohort, parser)
    parser.audit["values such as <0.5, kept as censored"] = int(np.count_nonzero(cohort.sides))
    return replace(cohort, audit={cause: count for cause, count in sorted(parser.audit.items()) if count})


def _recoded(rows: Rows, variables: tuple[Variable, ...], parser: TableParser) -> Rows:
    rows["variable"] = parser.catalogue.positions(variables)[rows["variable"]]
    rows["value"] = parser.catalogue.coded(rows, variables) + 0.0  # Turns -0.0 into 0.0, which it ties with.
    if "censored" in rows:
        rows["censored"] = rows["censored"] * np.array([not one.categories for one in variables])[rows["variable"]]
    rows.pop("word", None)
    return rows


def _events(parser: TableParser, resolver: TieResolver) -> tuple[Rows, Int[np.ndarray, " subjects"], np.ndarray]:
    """Every event in order, each subject's count of them, and its last time."""
    size = len(resolver.subjects)
    counts, last = np.zeros(size, np.int64), np.full(size, np.nan)
    # A row gives at most a start and a stop. Pages that are never written take no memory.
    stops = parser.options.max_hold or any("end" in rows for rows in parser.timed)
    room = sum(len(rows["time"]) for rows in parser.timed) * (2 if stops else 1)
    events: Rows = {"time": np.empty(room), "variable": np.empty(room, np.int16), "value": np.empty(room)}
    if any("reported" in rows for rows in parser.timed):
        events["reported"] = np.empty(room)
    if any("censored" in rows for rows in parser.timed):
        events["censored"] = np.empty(room, np.int8)
    filled = 0
    for rows in _blocks(parser.timed, size):
        rows["time"] += 0.0
        runs = np.flatnonzero(changes(rows["subject"]))  # Far fewer than rows, in most files.
        for name in rows.keys() & {"time", "end", "reported"}:
            np.fmax.at(last, rows["subject"][runs], np.fmax.reduceat(rows[name], runs))
        rows = resolver.resolve(_recoded(rows, resolver.variables, parser))
        counts += np.bincount(rows["subject"], minlength=size)
        for name, array in events.items():
            array[filled : filled + len(rows["time"])] = rows.get(name, 0 if name == "censored" else rows["time"])
        filled += len(rows["time"])
    return select(events, slice(filled)), counts, last


def _blocks(batches: list[Rows], subjects: int) -> Iterator[Rows]:
    """The rows again, in blocks of whole subjects in order. Empties `batches` to free them on the way."""
    counts = sum((np.bincount(rows["subject"], minlength=subjects) for rows in batches), np.zeros(subjects, np.int64))
    found, block_of = np.unique(offsets_of(counts)[:-1] // BLOCK_ROWS, return_inverse=True)
    block_of = block_of.astype(np.min_scalar_type(len(found)))  # NumPy sorts small integers in linear time.
    pieces: list[list[Rows]] = [[] for _ in found]
    while batches:
        rows = batches.pop(0)
        block = block_of[rows["subject"]]
        if (block[1:] < block[:-1]).any():
            rows = select(rows, block.argsort(kind="stable"))
        for piece, (first, end) in zip(pieces, pairwise(offsets_of(np.bincount(block))), strict=False):
            if end > first:
                piece.append(select(rows, slice(first, end)))
    while pieces:
        if piece := pieces.pop(0):
            yield join(piece)
