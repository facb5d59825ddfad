"""Effects drawn over the graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.sparse.csgraph import shortest_path

from cdeite.plotting.selection import decision_times, select
from cdeite.plotting.style import FAINT, INK, Destination, finish, new_figure
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, lists_options
from irregular_data.graph import Graph

__all__ = ["plot_graph"]

MOST_PLACED, ROUNDS = 1500, 100  # The automatic layout takes the square of the number of subjects.

Positions = Mapping[Any, ArrayLike]


@lists_options
def plot_graph(
    cohort: Cohort,
    effects: xr.Dataset,
    *,
    after: float | None = None,
    outcome: str | None = None,
    positions: Positions | None = None,
    path: Destination = None,
) -> Figure:
    """Colour each subject by its effect, over the edges of the decision time. A flagged subject is crossed.

    Args:
        cohort: Records with a graph.
        effects: A result of `graph_effects`, which gives three panels, or of `effect`.
        after, outcome: By default, the last time and the first outcome.
        positions: A mapping from subject to (x, y). By default, distances follow those in the graph.
        path: A file to save to, whose suffix names the format, such as .png, .svg or .pdf.

    Returns:
        The figure.

    Example:
        >>> import pandas as pd
        >>> effect = model.effect(cohort, Plan().bolus("fluid", 500), versus=Plan(), at=12, after=2)
        >>> linked = cohort.with_graph(pd.DataFrame({"source": [0, 1], "target": [1, 2]}))
        >>> figure = cdeite.plot_graph(linked, effect)
    """
    if getattr(cohort, "graph", None) is None:
        raise DataError("The cohort has no graph to draw. Use cohort.with_graph(edges).")
    if not isinstance(effects, xr.Dataset) or not {"at", "outcome"} <= set(effects.coords) or "plan" in effects.dims:
        raise DataError("plot_graph draws each subject's effect. Give it a result of `graph_effects` or `effect`.")
    effects = select(select(effects, "after", after, default=-1), "outcome", outcome)
    if "effect" not in effects.dims:  # A plain effect, or one part of `graph_effects`.
        effects = effects.expand_dims("effect" if "effect" in effects.coords else {"effect": ["effect"]})
    cohort = cohort.subset(effects["subject"].values.tolist())
    effects = effects.sel(subject=cohort.subjects)
    assert cohort.graph is not None
    graph = cohort.graph.at(decision_times(effects, cohort.clock))
    places = _layout(graph, len(cohort)) if positions is None else _given(positions, cohort.subjects.tolist())

    count, reach = effects.sizes["effect"], float(np.nanmax(abs(effects["mean"].values), initial=1e-12))
    figure, panels = new_figure((4.2 * count + 1, 4.6), columns=count)
    (x, y), size = places.T, min(9000 / len(cohort), 150)
    lines, widths = places[np.column_stack([graph.source, graph.target])], graph.weight / graph.weight.max(initial=0)
    for index, axes in enumerate(panels):
        effect = effects.isel(effect=index)
        flagged = effect["flagged"].values
        axes.add_collection(LineCollection(list(lines), colors=FAINT, linewidths=0.5 * np.sqrt(widths), zorder=0))
        look: dict[str, Any] = {"cmap": "PuOr_r", "vmin": -reach, "vmax": reach, "edgecolors": INK, "linewidths": 0.3}
        dots = axes.scatter(x, y, s=size, c=effect["mean"].values, **look)
        axes.scatter(x[flagged], y[flagged], s=size / 3, marker="x", color=INK, linewidths=0.6)
        axes.set_title(f"{effect['effect'].item()}: mean {float(effect['mean'].mean()):+.3g}", fontsize=10)
        axes.set_axis_off()
    when = f"{effects['after'].item():g} {cohort.time_unit}s"
    figure.colorbar(dots, ax=panels, shrink=0.8, label=f"effect on {effects['outcome'].item()} after {when}")
    figure.supxlabel("× flagged" if effects["flagged"].any() else "", fontsize=9)
    return finish(figure, path)


def _given(positions: Positions, subjects: list[Any]) -> Float[np.ndarray, "subjects 2"]:
    table = pd.DataFrame.from_dict(dict(positions), orient="index").reindex(subjects)
    if (missing := table.isna().any(axis=1) | (table.shape[1] != 2)).any():
        raise DataError(f"positions has no (x, y) for subject {subjects[missing.argmax()]!r}. Give one for each.")
    return table.to_numpy(float)


def _layout(graph: Graph, subjects: int) -> Float[np.ndarray, "subjects 2"]:
    """Stress majorisation on the number of edges between subjects."""
    if subjects > MOST_PLACED:
        raise DataError(f"{subjects:,} subjects are over the {MOST_PLACED:,} that can be laid out. Give `positions`.")
    hops = shortest_path(graph.averaging(subjects), directed=False, unweighted=True)
    hops = np.minimum(hops, hops[np.isfinite(hops)].max() + 1)
    pull, random = np.where(hops > 0, hops, np.inf) ** -2.0, np.random.default_rng(0)
    points = random.normal(size=subjects) + 1j * random.normal(size=subjects)
    for _ in range(ROUNDS if subjects > 1 else 0):
        apart = points[:, None] - points
        points = (pull * (points + hops * apart / (abs(apart) + 1e-9))).sum(1) / pull.sum(1)
    return np.column_stack([points.real, points.imag])
