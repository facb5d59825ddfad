"""A strip per treatment: what was given before the decision, and what each plan gives after it."""

import json
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from cdeite.plotting.style import INK, colour, labelled
from irregular_data.cohort import Cohort
from irregular_data.decision import Decision, Treatments
from irregular_data.plan import Plan
from irregular_data.variables import Variable

PAST = -1  # In place of a plan's position.


def dose_table(decision: Decision, forecast: xr.Dataset, unit: float) -> pd.DataFrame:
    """The `plan`, `time`, `name` and `value` of one subject's doses. `unit` is the forecast's, in the cohort's."""
    cohort, until = decision.cohort, float(forecast["after"].max())

    def rows(plan: int, events: Cohort | Treatments, origin: float = 0) -> list[tuple[int, float, str, Any]]:
        variables = [cohort.variables[index] for index in events.variable]
        return [
            (plan, (time - origin) / unit, one.name, one.categories[int(value)] if one.categories else value)
            for time, one, value in zip(events.time, variables, events.value, strict=True)
        ]

    table = rows(PAST, decision.history.where(decision.history.is_treatment), decision.at[0])
    orders, bases = (json.loads(forecast.attrs.get(key, "{}")) for key in ("doses", "bases"))
    held = {variable.name for variable in cohort.variables if variable.holds}
    for plan, label in enumerate(map(str, np.ravel(forecast["plan"]))):
        if label not in bases:
            continue
        own = [(plan, time, name, value) for time, name, value in orders.get(label, []) if time <= until]
        base = rows(plan, decision.treatments(Plan(bases[label]), until * unit))
        table += [(plan, 0.0, variable.name, 0.0) for variable in cohort.variables if variable.is_rate]
        table += [
            row
            for row in base
            if not any(row[2] == name and name in held and time <= row[1] for _, time, name, _ in own)
        ]
        table += own
    frame = pd.DataFrame(table, columns=["plan", "time", "name", "value"]).sort_values("time", kind="stable")
    return frame[~(frame["name"].isin(held) & frame.duplicated(["plan", "time", "name"], keep="last"))]


def shown(doses: pd.DataFrame, cohort: Cohort, since: float) -> list[Variable]:
    """The treatments with something to see from `since` on."""
    known = {variable.name: variable for variable in cohort.variables}
    result = []
    for name, rows in doses.groupby("name", sort=False):
        variable = known.get(name, Variable(name, "treatment", "bolus"))
        visible, earlier = rows["value"][rows["time"] >= since], rows["value"][rows["time"] < since]
        if (visible != 0).any() or (variable.holds and (earlier.tail(1) != 0).any()):
            result.append(variable)
    return sorted(result, key=lambda variable: (not variable.holds, variable.name))


def draw_doses(axes: Axes, variable: Variable, doses: pd.DataFrame, since: float, until: float) -> None:
    rows = doses[doses["name"] == variable.name]
    rows = rows.iloc[max((rows["time"] < since).sum() - 1, 0) :] if variable.holds else rows[rows["time"] >= since]
    if levels := sorted({value for value in rows["value"] if isinstance(value, str)}):
        rows = rows.assign(value=rows["value"].map(levels.index))
        axes.set_yticks(range(len(levels)), levels)
    plans = sorted(set(rows["plan"]) - {PAST})
    for plan, part in rows.groupby("plan"):
        time, value = part["time"].to_numpy(float), part["value"].to_numpy(float)
        tint = INK if plan == PAST else colour(plan)
        # Later plans are thinner, so that plans which agree all stay visible.
        width = 1.4 + (0 if plan == PAST else plans[::-1].index(plan) * min(0.9, 3 / len(plans)))
        if variable.holds:
            time, value = np.append(time, 0 if plan == PAST else until), np.append(value, value[-1])
            if plan == PAST and not levels:
                time, value = np.append(min(since, time[0]), time), np.append(0, value)
                axes.fill_between(time, value, step="post", color=INK, alpha=0.08, linewidth=0)
            axes.step(time, value, where="post", color=tint, linewidth=width, solid_capstyle="butt")
        else:
            axes.vlines(time, 0, value, color=tint, linewidth=width)
            axes.plot(time, value, "o", color=tint, markersize=3 + width)
    low, high = min(float(rows["value"].min()), 0), max(float(rows["value"].max()), 0)
    span = high - low
    axes.set_ylim((-0.5, len(levels) - 0.5) if levels else (low - 0.08 * span, high + 0.2 * span))
    axes.set_ylabel(labelled(variable, "\n"), rotation=0, ha="right", va="center", fontsize=9)
