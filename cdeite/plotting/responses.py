"""One subject's score under each plan, and how it changes with the dose and with when that is given."""

import textwrap
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from cdeite.plotting.selection import select
from cdeite.plotting.style import ALERT, FAINT, INK, Destination, colour, finish, new_figure
from irregular_data.errors import DataError

__all__ = ["plot_dose_response", "plot_timing"]


def plot_dose_response(ranking: xr.Dataset, subject: Any = None, path: Destination = None) -> Figure:
    """Draw one subject's score against the dose, with a panel for each drug and a line for each start.

    Args:
        ranking: A whole result of `cdeite.search`.
        subject: By default, the result's first.
        path: A file to save to, whose suffix names the format, such as .png, .svg or .pdf.

    Returns:
        The figure.

    Example:
        >>> aim = cdeite.Aim.nearest("map", 80)
        >>> found = cdeite.search(model, cohort, {"fluid": [250, 500]}, aim=aim, at={3: 12}, after=4)
        >>> figure = cdeite.plot_dose_response(found, subject=3)
    """
    return _draw(ranking, subject, path, "amount")


def plot_timing(ranking: xr.Dataset, subject: Any = None, path: Destination = None) -> Figure:
    """Draw one subject's score against the start, with a panel for each drug and a line for each dose.

    Args:
        ranking: A whole result of `cdeite.search`.
        subject: By default, the result's first.
        path: A file to save to, whose suffix names the format, such as .png, .svg or .pdf.

    Returns:
        The figure.

    Example:
        >>> aim = cdeite.Aim.nearest("map", 80)
        >>> found = cdeite.search(model, cohort, {"fluid": [500]}, starts=[0, 2], aim=aim, at={3: 12}, after=4)
        >>> figure = cdeite.plot_timing(found, subject=3)
    """
    return _draw(ranking, subject, path, "start")


def draw_ranking(ranking: xr.Dataset) -> Figure:
    """One subject's score under each plan, from the best down, and why any plan is flagged or not allowed."""
    ranking = ranking if "plan" in ranking.dims else ranking.expand_dims("plan")
    table = ranking[["score", "lower", "upper", "allowed", "rank", "reason"]].to_dataframe().sort_values("rank")
    figure, (axes,) = new_figure((9.5, 1.4 + 0.3 * len(table)))
    place = -np.arange(len(table))
    tints = np.where(table["allowed"], colour(0), FAINT)
    axes.hlines(place, table["lower"], table["upper"], colors=tints.tolist())
    axes.scatter(table["score"], place, c=tints.tolist(), zorder=3)
    labels = [
        f"{row.Index} ({'flagged' if row.allowed else 'not allowed'}: {row.reason})" if row.reason else str(row.Index)
        for row in table.itertuples()
    ]
    axes.set_yticks(place, [textwrap.fill(label, 70) for label in labels])
    axes.set_ylim(0.5 - len(table), 0.5)
    axes.set_xlabel(f"Score, where the aim is the {ranking.attrs['aim']}")
    return figure


def _draw(ranking: xr.Dataset, subject: Any, path: Destination, along: str) -> Figure:
    if not isinstance(ranking, xr.Dataset) or "drug" not in ranking.coords or "subject" not in ranking.dims:
        raise DataError("This plot takes a whole result of `cdeite.search`. Choose the subject with subject=.")
    ranking = select(ranking, "subject", subject)
    table = ranking[["score", "lower", "upper", "allowed", "rank"]].to_dataframe()
    drugs = table[table[along].notna()].groupby("drug", sort=False)  # A combination has no one dose or start.
    lines = [name for name in ("amount", "start", "every", "count", "threshold") if name in table and name != along]
    figure, panels = new_figure((1.5 + 4 * max(len(drugs), 1), 4), columns=max(len(drugs), 1), sharey=True)
    for axes, (drug, rows) in zip(panels, drugs, strict=False):
        for index, (values, line) in enumerate(rows.sort_values(along).groupby(lines, dropna=False)):
            label = ", ".join(f"{name} {one:g}" for name, one in zip(lines, values, strict=True) if np.isfinite(one))
            axes.fill_between(line[along], line["lower"], line["upper"], color=colour(index), alpha=0.12, linewidth=0)
            axes.plot(line[along], line["score"], "o-", color=colour(index), markersize=4, label=label)
        for score in table["score"][table["drug"] == ""]:
            axes.axhline(score, color=FAINT, linestyle="--", linewidth=1, label="none")
        marks = {"not allowed": (~rows["allowed"], "x", ALERT), "best": (rows["rank"] == 1, "*", INK)}
        for label, (chosen, marker, tint) in marks.items():
            if np.any(chosen):
                axes.plot(rows[along][chosen], rows["score"][chosen], marker, color=tint, markersize=11, label=label)
        unit = ranking.attrs["time_unit"]
        axes.set_xlabel(f"Dose of {drug}" if along == "amount" else f"Start of {drug}, in {unit}s from the decision")
        axes.legend(frameon=False, fontsize=9)
    panels[0].set_ylabel(ranking.attrs["aim"].partition(" ")[2])
    best = ranking["best"].item()
    verdict = f"the best plan is “{best}”" if best else "no plan is allowed"
    return finish(figure, path, f"Subject {ranking['subject'].item()}: {verdict}")
