"""Estimates over the time since a decision, with their intervals and flags."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from cdeite.plotting.style import ALERT, FAINT, colour, new_figure

MOST_NOTES = 8


def draw_effect(effect: xr.Dataset) -> Figure:
    """An effect on one outcome. A result of `graph_effects` has a line for each of its parts."""
    parts = effect.rename(effect="plan") if "effect" in effect.coords else effect.assign_coords(plan="effect")
    return _draw_panels({f"Effect on {effect['outcome'].item()}": parts})


def draw_survival(survival: xr.Dataset) -> Figure:
    """A panel for each event's cumulative incidence, and one for the probability of none."""
    risk, probability = "Risk", "Probability"
    if "plan" not in survival.coords:
        survival = survival.assign_coords(plan="effect")
        risk, probability = "Effect on the risk", "Effect on the probability"

    def curves(name: str) -> xr.Dataset:
        return survival.rename({name: "mean", f"{name}_lower": "lower", f"{name}_upper": "upper"})

    panels = {
        f"{risk} of {event}": curves("incidence").isel(event=index, missing_dims="ignore")
        for index, event in enumerate(np.ravel(survival["event"]))
    }
    return _draw_panels(panels | {f"{probability} of no event": curves("event_free")})


def _draw_panels(panels: Mapping[str, xr.Dataset]) -> Figure:
    figure, column = new_figure((9.5, 1.6 + 2.2 * len(panels)), rows=len(panels), sharex=True)
    for axes, (label, curves) in zip(column, panels.items(), strict=True):
        lines = draw_plans(axes, curves)
        axes.axhline(0, color=FAINT, linewidth=0.8, zorder=1)
        axes.set_ylabel(label)
    annotate(figure, curves, lines, "interval")  # The panels share their plans and flags.
    column[-1].set_xlabel(f"{curves.attrs['time_unit'].capitalize()}s from the decision")
    return figure


def draw_plans(axes: Axes, curves: xr.Dataset) -> list[Line2D]:
    """`mean`, `lower` and `upper` along `after`, for each plan."""
    curves = _by_plan(curves)
    return [_draw_plan(axes, curves.isel(plan=index), colour(index)) for index in range(curves.sizes["plan"])]


def annotate(figure: Figure, curves: xr.Dataset, lines: Sequence[Artist], interval: str) -> None:
    """Add a legend above the first panel, and the flags' reasons below the last. Those may be of several panels."""
    level = f"{curves.attrs['level']:.0%} " if "level" in curves.attrs else ""
    entries = [*lines, Patch(color=FAINT, alpha=0.3, linewidth=0, label=level + interval)]
    if notes := _notes(_by_plan(curves)):
        entries.append(Line2D([], [], color=FAINT, linestyle=":", marker="x", markeredgecolor=ALERT, label="flagged"))
        figure.supxlabel("\n".join(notes), x=0.01, ha="left", fontsize=9, color=ALERT, linespacing=1.4)
    labels = [str(entry.get_label()) for entry in entries]
    columns = max(1, 120 // (6 + max(map(len, labels))))
    figure.set_figheight(figure.get_figheight() + 0.2 * (len(notes) + len(entries) / columns))
    look: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "frameon": False, "fontsize": 9}
    legend = figure.axes[0].legend(entries, [" "] * len(entries), ncols=columns, **look)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # Afterwards, since a legend may leave out a name that starts with "_".


def _by_plan(curves: xr.Dataset) -> xr.Dataset:
    curves = curves[["mean", "lower", "upper", "flagged", "reason"]]
    curves = curves.expand_dims([name for name in ("plan", "after") if name not in curves.dims])
    return curves.sortby("after")


def _draw_plan(axes: Axes, curves: xr.Dataset, tint: str) -> Line2D:
    after, mean, lower, upper, flagged = (
        curves[name].values for name in ("after", "mean", "lower", "upper", "flagged")
    )
    # A stretch is dotted if either of its ends is flagged.
    dotted = np.convolve(flagged, [1, 1, 1])[1:-1] > 0
    axes.fill_between(after, lower, upper, where=~flagged, color=tint, alpha=0.1, linewidth=0)
    axes.plot(after, np.where(flagged, np.nan, [lower, upper]).T, color=tint, alpha=0.45, linewidth=0.6)
    axes.fill_between(
        after, lower, upper, where=dotted, facecolor="none", edgecolor=tint, hatch="///", alpha=0.3, linewidth=0
    )
    axes.plot(after, np.where(dotted, mean, np.nan), ":", color=tint, linewidth=1.8)
    every = 1 + int(flagged.sum()) // 10
    axes.plot(after[flagged], mean[flagged], "x", color=ALERT, markersize=4.5, markevery=every, zorder=4)
    if len(after) == 1:
        axes.vlines(after, lower, upper, color=tint, alpha=0.3, linewidth=6)
    look: dict[str, Any] = {"color": tint, "linewidth": 2.2, "marker": "o" if len(after) < 9 else "", "markersize": 4}
    return axes.plot(after, np.where(flagged, np.nan, mean), label=str(curves["plan"].item()), **look)[0]


def _notes(curves: xr.Dataset) -> list[str]:
    """Lines that give each reason, with the plans that it flags and when it first does."""
    time_unit = curves.attrs["time_unit"]
    table = curves[["flagged", "reason"]].to_dataframe().reset_index()
    table = table.iloc[np.lexsort((table["after"], table["plan"].factorize()[0]))]
    firsts = table[table["flagged"]].drop_duplicates(["plan", "reason"])
    notes = [
        f"Flagged from {time_unit} {after:.3g} under {', '.join(map('“{}”'.format, rows['plan']))}: {reason}."
        for (reason, after), rows in firsts.groupby(["reason", "after"], sort=False)
    ]
    if len(notes) > MOST_NOTES:
        notes[MOST_NOTES:] = [f"The result's `reason` holds {len(notes) - MOST_NOTES} more."]
    return [line for note in notes for line in textwrap.wrap(note, 135, subsequent_indent="    ")]
