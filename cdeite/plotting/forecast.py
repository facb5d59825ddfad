"""One subject's history, doses and forecasts."""

from typing import Any

import xarray as xr
from matplotlib.figure import Figure

from cdeite.plotting.curves import annotate, draw_plans
from cdeite.plotting.doses import dose_table, draw_doses, shown
from cdeite.plotting.selection import decision_times
from cdeite.plotting.style import FAINT, INK, labelled, new_figure
from irregular_data.clock import SECONDS
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision
from irregular_data.variables import Variable

LOOK_BACK = 1.5  # The most history shown, in lengths of the forecast.


def draw_forecast(cohort: Cohort, forecast: xr.Dataset) -> Figure:
    """`forecast` is of one subject and one outcome."""
    subject, outcome = forecast["subject"].item(), forecast["outcome"].item()
    record, time_unit = cohort.subset([subject]), forecast.attrs["time_unit"]
    at, unit = decision_times(forecast, cohort.clock), SECONDS[time_unit] / SECONDS[cohort.time_unit]
    decision = Decision(record, at, whole=bool(at[0] == record.last[0]))
    time, until = (record.time - decision.at[0]) / unit, float(forecast["after"].max())
    index = {variable.name: index for index, variable in enumerate(record.variables)}.get(outcome)
    measured = record.variable == index
    past = measured & decision.is_past
    # However short the forecast, reach back to the last few measurements.
    since = max(time.min(initial=0), min(-LOOK_BACK * until, time[past][-5:].min(initial=0)))

    doses = dose_table(decision, forecast, unit)
    treatments = shown(doses, record, since)
    heights = [3.6, *[0.85] * len(treatments)]
    figure, panels = new_figure((9.5, sum(heights) + 0.8), rows=len(heights), sharex=True, height_ratios=heights)
    top, *strips = panels

    past, later = past & (time >= since), measured & ~past & (time <= until)
    exact = record.sides == 0
    style: dict[str, Any] = {
        "color": INK,
        "markersize": 3.5,
        "linewidth": 0.6,
        "markevery": None if exact.all() else exact[past],
    }
    legend: list[Any] = top.plot(time[past], record.value[past], "o-", label="measured", **style)
    if (rows := later & exact).any():
        label = "measured later (real care)"
        legend += top.plot(time[rows], record.value[rows], "o", color=FAINT, ms=4, fillstyle="none", label=label)
    for side, marker, label in (-1, "v", "below this limit"), (1, "^", "above this limit"):
        if (rows := (past | later) & (record.sides == side)).any():
            colours = [INK if is_past else FAINT for is_past in past[rows]]
            legend.append(
                top.scatter(time[rows], record.value[rows], 25, "none", marker=marker, edgecolors=colours, label=label)
            )
    annotate(figure, forecast, [*legend, *draw_plans(top, forecast)], "interval for a measurement")
    top.set_ylabel(labelled(Variable(outcome, "outcome", "auto") if index is None else record.variables[index]))

    for axes, variable in zip(strips, treatments, strict=True):
        draw_doses(axes, variable, doses, since, until)
    for axes in panels:
        axes.axvline(0, color=FAINT, linewidth=0.8, zorder=1)
    margin = 0.015 * (until - since) or 1
    top.set_xlim(since - margin, until + margin)
    top.locator_params("x", steps=[1, 2, 5, 10])
    panels[-1].set_xlabel(f"{time_unit.capitalize()}s from the decision")
    figure.align_ylabels(strips)
    return figure
