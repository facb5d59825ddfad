"""Doses as databases record them: by the day, renewed before they end, and under ids of their own."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from irregular_data.clock import SECONDS, Clock
from irregular_data.parsing.ids import id_texts
from irregular_data.parsing.parser import TableParser
from irregular_data.parsing.table import Table, texts
from irregular_data.readers.episodes import as_table

Instants = Float[np.ndarray, " rows"]


def days_later(time: Instants, days: Instants | int, clock: Clock) -> Instants:
    """Through whole seconds, so that it equals that day's own timestamp to the last bit."""
    return clock.from_microseconds((np.round(time * SECONDS[clock.unit]) + days * SECONDS["day"]) * 1e6)


def trust_ids(doses: Table, parser: TableParser, *ids: str) -> None:
    """Equal doses are no copies if the database gives each its own id. Call it before `parser` takes any row."""
    keys = pd.DataFrame({name: id_texts(doses, name) for name in ids})
    if parser.options.repeats == "refuse" and (keys != "").all(axis=None) and not keys.duplicated().any():
        parser.options.repeats = "add"


def highest(exposures: Table, parser: TableParser) -> Table:
    """Rates with ends, of which only the highest counts where they overlap: a renewal is no second course."""
    series = ["subject", "person", "variable"]
    rows = pd.DataFrame({name: id_texts(exposures, name) for name in series[:2]})
    rows = rows.assign(variable=texts(exposures["variable"]), value=exposures["value"].to_numpy(zero_copy_only=False))
    start, end = (parser.times.read(exposures, name) for name in ("time", "end"))
    exposures.refuse(end < start, "the exposure to {variable!r} ends before it starts. Correct the row.")
    parser.audit["infusions that end as they start"] += int((end == start).sum())
    edges = pd.concat([rows.assign(time=start, step=1), rows.assign(time=end, step=-1)])
    # Each series' steps sum to 0, so one running total serves for all.
    running = edges.pivot_table("step", [*series, "time"], "value", "sum", fill_value=0).cumsum() > 0
    level = (running * running.columns.to_numpy()).max(axis=1)
    levels = level[level.diff() != 0].rename("value").reset_index()
    levels = levels.assign(end=levels["time"].shift(-1))[levels["value"] > 0]
    parser.audit["exposures joined to one that they overlap"] += max(int((end > start).sum()) - len(levels), 0)
    return as_table(levels, exposures.source)
