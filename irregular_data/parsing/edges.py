"""Read a table of edges between a cohort's subjects."""

from typing import Any

import numpy as np

from irregular_data.cohort_data import CohortData
from irregular_data.graph import Graph
from irregular_data.parsing.columns import STOPS, WHEN, Meaning, Wanted
from irregular_data.parsing.ids import as_text, find
from irregular_data.parsing.numbers import cells
from irregular_data.parsing.options import Options
from irregular_data.parsing.sources import whole
from irregular_data.parsing.times import Times

COLUMNS = Wanted(
    {"source": "source", "target": "target"},
    {"weight": "weight", "time": "time"},
    meanings=[
        Meaning(
            "weight",
            r"(?:edge)?(?:weights?|w|wt|wgt|strength|value)",
            "If it is the edge's weight, rename it 'weight'.",
        ),
        Meaning(
            "time",
            rf"(?:start|since|from)?{WHEN}(?:start)?|times",
            "If it says when a weight starts, rename it 'time'.",
        ),
        Meaning("end", STOPS, "If it says when an edge ends, add a row with that time and a weight of 0 instead."),
    ],
)


def read_edges(edges: Any, cohort: CohortData, options: Options) -> Graph:
    table = whole(edges, COLUMNS, options, "edges").without_blank_rows()
    source, target = (find(table, end, as_text(cohort.subjects)) for end in ("source", "target"))
    for end, found in (("source", source), ("target", target)):
        table.refuse(found < 0, f"the {end} {{{end}!r}} is not in the cohort. Correct the id, or remove the row.")
    table.refuse(source == target, "{source!r} is joined to itself. Its own record already counts, so remove the row.")
    weight = cells(table, "weight", options)[0] if "weight" in table else np.ones(len(table))
    table.refuse(~np.isfinite(weight) | (weight < 0), "the weight is {weight!r}. Give a finite number of at least 0.")

    times = Times(options)
    times.keep_to(cohort.clock, f"the cohort's times are like {cohort.clock.labels(cohort.time[:1]).astype(str)}")
    time = times.read(table, "time")
    time = np.where(np.isnan(time), -np.inf, time)
    keys, repeated = np.column_stack([source, target, time]), np.ones(len(table), bool)
    repeated[np.unique(keys, axis=0, return_index=True)[1]] = False
    table.refuse(
        repeated, "the edge from {source!r} to {target!r} is a duplicate. Keep one row, or add up the weights."
    )
    return Graph.sorted(source, target, weight, time)
