"""One subject's history, doses and forecasts, with their flags."""

from __future__ import annotations

import os
import textwrap
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from cdeite.plotting.doses import dose_table, draw_doses, shown
from cdeite.plotting.style import ALERT, FAINT, INK, colour, finish, labelled, save
from irregular_data.clock import SECONDS
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision
from irregular_data.errors import DataError, require_known
from irregular_data.variables import Variable

__all__ = ["plot"]

LOOK_BACK = 1.5  # The most history shown, in lengths of the forecast.
MOST_NOTES = 8


def plot(
    cohort: Cohort,
    forecast: xr.Dataset,
    subject: Any = None,
    outcome: str | None = None,
    path: str | os.PathLike[str] | None = None,
) -> Figure:
    """Draw one subject's record and each plan's forecast, and save it if `path` is given.

    Args:
        forecast: A result of `predict` on `cohort`.
        subject, outcome: By default, the forecast's first.
        path: A file whose suffix names the format, such as .png, .svg or .pdf.
    """
    forecast = _select(forecast, subject, outcome)
    subject, outcome = forecast["subject"].item(), forecast["outcome"].item()
    record, time_unit = cohort.subset([subject]), forecast.attrs.get("time_unit", cohort.time_unit)
    decision, unit = _decision(record, forecast["at"].values), SECONDS[time_unit] / SECONDS[cohort.time_unit]
    time, until = (record.time - decision.at[0]) / unit, float(forecast["after"].max())
    index = {variable.name: index for index, variable in enumerate(record.variables)}.get(outcome)
    measured = record.variable == index
    past = measured & decision.is_past
    # However short the forecast, reach back to the last few measurements.
    since = max(time.min(initial=0), min(-LOOK_BACK * until, time[past][-5:].min(initial=0)))

    doses, notes = dose_table(decision, forecast, unit), _notes(forecast, time_unit)
    treatments = shown(doses, record, since)
    heights = [3.6, *[0.85] * len(treatments)]
    figure = Figure((9.5, sum(heights) + 0.8 + 0.2 * len(notes)), dpi=130, layout="constrained")
    top, *strips = panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]

    past, later = past & (time >= since), measured & ~past & (time <= until)
    legend = top.plot(time[past], record.value[past], "o-", color=INK, markersize=3.5, linewidth=0.6, label="measured")
    if later.any():
        look = {"color": FAINT, "markersize": 4, "fillstyle": "none", "label": "measured later (real care)"}
        legend += top.plot(time[later], record.value[later], "o", **look)
    for position in range(forecast.sizes["plan"]):
        legend.append(_draw_plan(top, forecast.isel(plan=position), colour(position)))
    level = f"{forecast.attrs['level']:.0%} " if "level" in forecast.attrs else ""
    legend.append(Patch(color=FAINT, alpha=0.3, linewidth=0, label=f"{level}interval for a measurement"))
    if notes:
        legend.append(Line2D([], [], color=FAINT, linestyle=":", marker="x", markeredgecolor=ALERT, label="flagged"))
        figure.supxlabel("\n".join(notes), x=0.01, ha="left", fontsize=9, color=ALERT, linespacing=1.4)
    columns = max(1, 120 // (6 + max(len(str(entry.get_label())) for entry in legend)))
    figure.set_figheight(figure.get_figheight() + 0.2 * len(legend) / columns)
    top.legend(handles=legend, loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, frameon=False, fontsize=9)
    top.set_ylabel(labelled(Variable(outcome, "outcome", "auto") if index is None else record.variables[index]))

    for axes, variable in zip(strips, treatments, strict=True):
        draw_doses(axes, variable, doses, since, until)
    for axes in panels:
        axes.axvline(0, color=FAINT, linewidth=0.8, zorder=1)
    margin = 0.015 * (until - since) or 1
    top.set_xlim(since - margin, until + margin)
    top.locator_params("x", steps=[1, 2, 5, 10])
    panels[-1].set_xlabel(f"{time_unit.capitalize()}s from the decision")
    among = f", among {forecast.attrs['among']}" if "among" in forecast.attrs else ""
    figure.suptitle(f"Subject {subject}{among}", x=0.01, ha="left", fontweight="bold")
    figure.align_ylabels(strips)
    return save(finish(figure), path)


def _select(forecast: xr.Dataset, subject: Any, outcome: str | None) -> xr.Dataset:
    if not isinstance(forecast, xr.Dataset) or not {"plan", "at"} <= set(forecast.coords):
        raise DataError(
            "`plot` takes a cohort and then a result of `predict`. For an effect, predict both of its plans."
        )
    forecast = forecast.expand_dims(
        [name for name in ("subject", "plan", "after", "outcome") if name not in forecast.dims]
    )
    for name, label in (("subject", subject), ("outcome", outcome)):
        labels = forecast[name].values.tolist()
        require_known(f"{name} of the forecast:", labels[0] if label is None else label, labels)
        forecast = forecast.isel({name: 0 if label is None else labels.index(label)})
    return forecast.sortby("after")


def _decision(record: Cohort, at: np.ndarray) -> Decision:
    if at.dtype.kind == "M":
        at = record.clock.from_microseconds(at.astype("datetime64[us]").astype(np.int64))
    time = np.array([at], float)
    return Decision(record, time, whole=bool(time[0] == record.last[0]))


def _draw_plan(axes: Axes, forecast: xr.Dataset, tint: str) -> Line2D:
    after, mean, lower, upper, flagged = (
        forecast[name].values for name in ("after", "mean", "lower", "upper", "flagged")
    )
    # A stretch is in doubt if either of its ends is.
    doubted = np.convolve(flagged, [1, 1, 1])[1:-1] > 0
    axes.fill_between(after, lower, upper, where=~flagged, color=tint, alpha=0.1, linewidth=0)
    axes.plot(after, np.where(flagged, np.nan, [lower, upper]).T, color=tint, alpha=0.45, linewidth=0.6)
    axes.fill_between(
        after, lower, upper, where=doubted, facecolor="none", edgecolor=tint, hatch="///", alpha=0.3, linewidth=0
    )
    axes.plot(after, np.where(doubted, mean, np.nan), ":", color=tint, linewidth=1.8)
    axes.plot(
        after[flagged],
        mean[flagged],
        "x",
        color=ALERT,
        markersize=4.5,
        markevery=1 + int(flagged.sum()) // 10,
        zorder=4,
    )
    if len(after) == 1:
        axes.vlines(after, lower, upper, color=tint, alpha=0.3, linewidth=6)
    look: dict[str, Any] = {"color": tint, "linewidth": 2.2, "marker": "o" if len(after) < 9 else "", "markersize": 4}
    return axes.plot(after, np.where(flagged, np.nan, mean), label=str(forecast["plan"].item()), **look)[0]


def _notes(forecast: xr.Dataset, time_unit: str) -> list[str]:
    """Lines that give each reason, with the plans that it flags and when it first does."""
    table = forecast[["flagged", "reason"]].to_dataframe(["plan", "after"]).reset_index()
    firsts = table[table["flagged"]].drop_duplicates(["plan", "reason"])
    notes = [
        f"Flagged from {time_unit} {after:.3g} under {', '.join(map('“{}”'.format, rows['plan']))}: {reason}."
        for (reason, after), rows in firsts.groupby(["reason", "after"], sort=False)
    ]
    if len(notes) > MOST_NOTES:
        notes[MOST_NOTES:] = [f"The forecast's `reason` holds {len(notes) - MOST_NOTES} more."]
    return [line for note in notes for line in textwrap.wrap(note, 135, subsequent_indent="    ")]
