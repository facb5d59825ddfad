"""Dosing records in NONMEM's or Monolix's layout: a row per dose or observation, in the order they happened."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Bool
from numpy.typing import NDArray

from irregular_data import first_rows
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, lists_options, require_known
from irregular_data.names import key, matches, spellings
from irregular_data.parsing.numbers import cells, numbers, values_of, with_bounds
from irregular_data.parsing.options import (
    Bounds,
    Censored,
    Conversions,
    DateOnly,
    Decimal,
    Hold,
    Missing,
    Names,
    Options,
    Outcomes,
    Repeats,
    Sheet,
    Ties,
    for_plain_table,
)
from irregular_data.parsing.parser import TableParser
from irregular_data.parsing.table import Table, texts
from irregular_data.ragged import spans
from irregular_data.readers.assemble import assemble
from irregular_data.readers.nonmem_labels import Columns
from irregular_data.readers.nonmem_records import Records
from irregular_data.readers.nonmem_text import records
from irregular_data.rows import changes

MAX_DOSES = 10_000_000


@lists_options
def read_nonmem(
    source: Any,
    *,
    time_unit: str = "hour",
    outcomes: Outcomes | None = None,
    treatments: Mapping[str, str] | None = None,
    columns: Columns = None,
    ignore: str = "#",
    occasion: str = "OCC",
    steady_state: int | None = None,
    dialect: str | None = None,
    covariates: Names = None,
    static: Names = None,
    categorical: Names = None,
    follow_up: Any = None,
    units: Mapping[str, str] | None = None,
    convert: Conversions | None = None,
    bounds: Bounds | None = None,
    ties: Ties | None = None,
    repeats: Repeats | None = None,
    date_only: DateOnly | None = None,
    max_hold: Hold = None,
    missing: Missing = None,
    censored: Censored = None,
    decimal: Decimal = None,
    dayfirst: bool | None = None,
    time_format: str | None = None,
    encoding: str = Options.encoding,
    sheet: Sheet = None,
    ignore_columns: Names = None,
) -> Cohort:
    """Read a NONMEM or Monolix data set as the outcome `dv` and the treatment `dose`. Tied rows keep their order.

    Several endpoints (DVID, or else CMT) become `dv_1`, `dv_2` and so on, and several routes (ADM, or
    else CMT) `dose_1`, `dose_2`. With both boluses and infusions, the latter are `infusion`. Other columns,
    in lower case, are static features if each subject's first row tells all, or else covariates.

    Args:
        source: A path or a frame.
        time_unit: The unit of TIME.
        outcomes: The endpoints to forecast; the others become covariates. By default, all.
        treatments: The doses' names and kinds, where a file must match another that had more of them.
        columns: The items of $INPUT, such as "ID TIME CONC=DV IPRED=DROP", or a mapping from header to item.
        ignore: The first character of comment lines, as in IGNORE=. "@" stands for any letter.
        occasion: The column whose change allows TIME to start again.
        steady_state: How many earlier doses stand for a steady-state (SS) row. Without it, such rows are refused.
        dialect: "nonmem" or "monolix", whose rules differ on the order of rows. By default, as the header shows.
        covariates, static: Columns to take as timed, or as static, whatever their rows show.
        ties: The order of rows at one time. By default, "row_order".
        categorical, follow_up, units, convert, bounds, repeats, date_only, max_hold, missing, censored, decimal,
            dayfirst, time_format, encoding, sheet, ignore_columns: As in `read_events`.

    Returns:
        The cohort. Print it to see what was merged or left out.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"ID": 1, "TIME": [0, 2, 6], "AMT": [100, 0, 0], "DV": [None, 4.1, 2.3]})
        >>> cdeite.read_nonmem(table).names("treatment")
        ['dose']
    """
    chosen = Options.of(for_plain_table(locals()) | {"outcomes": outcomes or "dv"}, ties="row_order")
    if steady_state is not None and (not isinstance(steady_state, int) or steady_state < 1):
        raise DataError(f"steady_state={steady_state!r} must be a whole number of doses, at least 1.")
    require_known("dialect", dialect, ("nonmem", "monolix", None))
    parser = TableParser(chosen)
    data = Records(*records(source, columns, ignore, occasion, parser), dialect, steady_state, parser)
    if treatments != {}:
        data.require_amounts()

    observations, doses = _observations(data), _doses(data)
    endpoints, given = (sorted(set(texts(table["variable"]))) for table in (observations, doses))
    kinds = dict(zip(texts(doses["variable"]), np.where(doses.filled("end"), "rate", "bolus").tolist(), strict=True))
    for name in chosen.outcomes if len(endpoints) > 1 and outcomes else ():
        require_known("outcome", name, endpoints)
    for name in given if treatments else ():
        if chosen.treatments.get(name) != kinds[name]:
            raise DataError(f"{doses.source} holds the {kinds[name]} {name!r}. Declare it so in treatments=.")
    features = list(_features(data, [*endpoints, *given]))
    parser.declare(
        replace(
            chosen,
            outcomes=chosen.outcomes if outcomes or not endpoints else endpoints,
            treatments=treatments or {name: kinds[name] for name in given},
        )
    )
    cohort = assemble([*features, observations, doses], parser)
    return replace(cohort, rules=cohort.rules | {first_rows.RULE: True})


def _names(data: Records, stem: Any, rows: Bool[np.ndarray, " rows"], *by: str) -> pa.Array:
    """The stem, with a suffix from the first of these columns that is used, if the rows or the options have several."""
    suffix = np.full(len(rows), "", object)
    for item in by:
        if item in data.table and not suffix[rows].any():
            suffix = _codes(data, item)
    names = np.where(suffix == "", stem, stem + np.full(len(rows), "_", object) + suffix)
    several = len(set(suffix[rows])) > 1 or set(names[rows]) & set(data.parser.options.declared)
    return pa.array(names if several else np.broadcast_to(stem, len(rows)).astype(object), pa.string())


def _codes(data: Records, item: str) -> NDArray[Any]:
    """A minus sign only turns a compartment off afterwards, and 0 is the default one, as an empty cell is."""
    read = cells(data.table, item, data.parser.options)
    found, which = np.unique(np.abs(read.number) if item == "CMT" else read.number, return_inverse=True)
    codes = np.array([f"{number:.15g}" for number in found], object)[which]
    codes = np.where(np.isnan(read.number), texts(data.table[item]), codes)
    return np.where(read.filled & ((codes != "0") | (item != "CMT")), codes, "")


def _observations(data: Records) -> Table:
    table, number, observed, options = data.table, data.number, data.is_observed, data.parser.options
    audit = data.parser.audit
    audit["DV values on rows that are no observation"] += int((data.has_value & ~observed).sum())
    audit["rows with neither a dose nor an observation"] += int((~data.has_value & ~observed & ~data.is_dose).sum())
    table.refuse(observed & ~np.isin(number["BLQ"], (0, 1)), "BLQ is {BLQ}. Mark values below the limit with 1.")
    below = observed & (number["BLQ"] == 1) & (number["CENS"] == 0)
    if below.any():  # Unlike CENS, BLQ does not promise that DV holds the limit.
        stated = below & ~np.isnan(numbers(table, "LLOQ", options))
        unknown = below & ~stated & ~(cells(table, "DV", options).number > 0)
        table.refuse(
            unknown & (options.censored != "omit"),
            "BLQ is 1 and DV is {DV!r}, so the limit is unknown. Add it as a column LLOQ, or leave such rows out "
            "with censored='omit'.",
        )
        limit = np.where(stated, texts(table["LLOQ"]) if "LLOQ" in table else "", texts(table["DV"]))
        table = table.with_columns(DV=pa.array(np.where(unknown, "0", limit), pa.string()))
    signs = np.array(["", "<", ">"], object)[np.sign(number["CENS"] + below).astype(int)]
    signs[~cells(table, "DV", options).filled] = ""
    names = _names(data, "dv", observed, "DVID", "CMT")
    return data.events(1, variable=names, value=with_bounds(table, "DV", signs)).where(observed)


def _doses(data: Records) -> Table:
    table, dosed, parser = data.table, data.is_dose, data.parser
    amount, rate, duration, more, gap, steady = (data.number[n] for n in ("AMT", "RATE", "DUR", "ADDL", "II", "SS"))
    rate = np.divide(amount, duration, out=rate.copy(), where=(duration > 0) & np.isin(rate, (0, -2)))
    earlier = np.where(dosed & (steady != 0), data.steady_state or 0, 0)
    for bad, problem in [
        (rate < 0, "RATE is {RATE}, which leaves the infusion's length to a model. Give its rate, or a column DUR."),
        (duration < 0, "the infusion lasts {DUR}. Give its length, or 0 for a bolus."),
        ((rate > 0) & (amount == 0), "an infusion has no AMT, so it has no length. Give the amount infused."),
        ((more < 0) | (more % 1 != 0), "ADDL is {ADDL}. Give the number of further doses."),
        (
            ~np.isin(steady, (0, 1, 2, 3)),
            "SS is {SS}, and NONMEM's codes are 0 to 3. If it means something else, give columns={{'SS': 'DROP'}}.",
        ),
        (((more > 0) | (steady != 0)) & (gap <= 0), "ADDL or SS needs the time between doses. Give II."),
        (
            (steady != 0) & (data.steady_state is None),
            "SS is {SS}, which implies earlier doses that are not listed. Say how many with steady_state=.",
        ),
        (
            (steady == 2) & data.reaches_back,
            "SS is 2, and its earlier doses would precede observations that they do not apply to. List the doses.",
        ),
    ]:
        table.refuse(dosed & bad, problem)
    counts = np.where(dosed, earlier + 1 + more, 0)
    table.refuse(
        counts.cumsum() > MAX_DOSES, f"ADDL and SS make over {MAX_DOSES:,} doses. Check ADDL, or split the file."
    )

    infused = rate > 0
    mixed = (dosed & ~infused).any() or any(name.startswith("infusion") for name in parser.options.treatments)
    names = _names(data, np.where(infused & mixed, "infusion", "dose").astype(object), dosed, "ADM", "CMT")
    row = np.repeat(np.arange(len(table)), counts.astype(np.int64))
    repeat = spans(-earlier, counts.astype(np.int64))
    # Rounded so that 3 times 0.1 ties with a row at 0.3, where an unlisted dose comes last.
    time = np.where(repeat == 0, data.time[row], np.round(data.time[row] + repeat * gap[row], 10))
    length = np.divide(amount, rate, out=np.full(len(table), np.nan), where=infused)
    end = np.round(time + length[row], 10)
    doses = data.events(2, variable=names, value=np.where(infused & (amount > 0), rate, amount)).take(row)
    doses.refuse(np.isinf(time) | np.isinf(end), "the dose has no finite time. Check II and RATE.")
    position = np.where(repeat == 0, doses["position"].to_numpy(), 3 * len(table))
    doses = doses.with_times(time=time, end=end).with_columns(position=position)
    parser.audit["doses added for ADDL and SS"] += int(np.count_nonzero(repeat))
    return parser.keep(doses, (repeat <= 0) | (time < data.reset[row]), "ADDL doses that a reset cancels")


def _features(data: Records, taken: list[str]) -> Iterator[Table]:
    """A column is repeated on every row, so only its changes are events. Only a first row's value can be static."""
    options, first, revealing = data.parser.options, changes(data.episode), data.labels.revealing
    time = np.where(first, data.starts, data.time)
    for column in data.labels.others:
        name = column.lower()
        if matches(name, taken) or re.fullmatch(r"(dv|dose|infusion)\d*", key(name)):
            name += "_column"
        if column in revealing and not matches(name, options.declared):
            data.parser.audit[f"values of {column}, which would give away doses or outcomes"] += len(data.table)
            continue
        events = data.events(0, variable=name, value=data.table[f"={column}"]).with_times(time=time)
        value = values_of(events, options)
        rows = np.flatnonzero(value.filled)
        spelt = [] if value.words is None else value.words.to_pylist()
        word = (
            np.zeros(len(rows))
            if value.word is None
            else np.array([*map(spellings(spelt).get, spelt), ""])[value.word[rows]]
        )
        rows = rows[changes(data.episode[rows], np.nan_to_num(value.number[rows]), word)]
        timed = matches(name, [*options.outcomes, *(options.covariates or [])])
        static = matches(name, options.static or []) or (first[rows].all() and not timed)
        if static:
            yield events.take(rows[first[rows]]).with_times(time=np.full(first[rows].sum(), np.nan))
        if timed or not static:
            yield events.take(rows)
        else:
            data.parser.audit["later values of a static feature"] += int((~first[rows]).sum())
