"""Cut a person's record into episodes, such as stays in intensive care."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import NDArray

from irregular_data.parsing.table import Table, to_arrow


def during(episodes: pd.DataFrame, person: NDArray[Any], time: Float[np.ndarray, " rows"]) -> NDArray[Any]:
    """The episode that each person was in at each time, or the empty text.

    `episodes` has a row for each, with its subject, person, start and stop.
    """
    rows = pd.DataFrame({"person": pd.array(person, "string"), "time": time}).dropna().sort_values("time")
    known = episodes.dropna(subset="start").astype({"person": "string"}).sort_values(["start", "subject"])
    latest = pd.merge_asof(rows, known, left_on="time", right_on="start", by="person")
    inside = (latest["subject"].notna() & ~(latest["time"] > latest["stop"])).to_numpy()
    found = np.full(len(time), "", object)
    found[rows.index[inside]] = latest["subject"].to_numpy(object)[inside]
    return found


def as_table(frame: pd.DataFrame, source: str) -> Table:
    """A frame that a reader has made, whose times are on the cohort's clock."""
    columns = {str(name): to_arrow(column) for name, column in frame.items()}
    return Table(source, columns, np.arange(len(frame)) + 1, clocked=("time", "end", "reported", "start", "stop"))


def static_table(episodes: pd.DataFrame, name: str, source: str) -> Table:
    """The episodes' column `name` as a static feature."""
    return as_table(episodes[["subject", "person"]].assign(time=np.nan, variable=name, value=episodes[name]), source)
