"""What a cohort prints: enough to see a wrong unit, an artefact or a drug that never occurs."""

import numpy as np
import pandas as pd

from irregular_data.cohort_data import CohortData

MAX_LINES = 40


def summary(cohort: CohortData) -> str:
    persons = "" if cohort.person is None else f" ({len(set(cohort.person)):,} persons)"
    clock = f"{cohort.time_unit}s" + (", from timestamps" if cohort.clock.dated else "")
    lines = [f"Cohort of {len(cohort):,} subjects{persons} and {len(cohort.time):,} events, in {clock}"]
    if (seen := cohort.counts > 0).any():
        lengths = cohort.last[seen] - cohort.time[cohort.offsets[:-1][seen]]
        lines.append(f"Per subject: {_spread(cohort.counts)} events over {_spread(lengths)} {cohort.time_unit}s")

    # With too many to list, the covariates are the ones to go.
    shown = sorted(range(len(cohort.variables)), key=lambda index: cohort.variables[index].role == "covariate")
    table = [("name", "role", "rows", "subjects", "median (range)")]
    for index in sorted(shown[:MAX_LINES]):
        variable, events = cohort.variables[index], np.flatnonzero(cohort.variable == index)
        role = variable.role if variable.kind == "auto" else f"{variable.role}, {variable.kind}"
        subjects = np.count_nonzero(np.diff(np.searchsorted(events, cohort.offsets)))
        values = _listed(variable.categories) or _spread(cohort.value[events])
        values = f"{values} {variable.unit or ''}".rstrip()
        values += f", {censored:,} censored" if (censored := np.count_nonzero(cohort.sides[events])) else ""
        table.append((variable.name, role, f"{len(events):,}", f"{subjects:,}", values))
    for name, column in list(cohort.static.items())[:MAX_LINES]:
        categorical = isinstance(column.dtype, pd.CategoricalDtype)
        values = _listed(tuple(column.cat.categories)) if categorical else _spread(column.dropna().to_numpy())
        table.append((str(name), "static", "", f"{column.count():,}", values))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>><", widths, strict=True))
        lines.append("  " + "  ".join(cells).rstrip())
    if hidden := len(cohort.variables) + cohort.static.shape[1] - len(table) + 1:
        lines.append(f"  and {hidden:,} more")

    if cohort.followed is not None and len(reasons := cohort.followed["reason"].value_counts()):
        lines.append("Follow-up ends: " + ", ".join(f"{reason} {count:,}" for reason, count in reasons[:8].items()))
    if cohort.graph is not None:
        change = ", changing in time" if cohort.graph.evolves else ""
        lines.append(f"Graph of {cohort.graph.pair.max(initial=-1) + 1:,} directed edges{change}")
    if cohort.audit:
        lines += ["On reading:", *(f"  {cause}: {count:,}" for cause, count in cohort.audit.items())]
    return "\n".join(lines)


def _spread(values: np.ndarray) -> str:
    if not len(values):
        return "none"
    median, low, high = (
        f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
        for value in (np.median(values), values.min(), values.max())
    )
    return f"{median} ({low} to {high})"


def _listed(categories: tuple[str, ...]) -> str:
    return ", ".join(categories[:6]) + (f" and {len(categories) - 6:,} more" if len(categories) > 6 else "")
