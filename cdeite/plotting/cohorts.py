"""A cohort's standardised curves, or an effect on them, with a column of panels for each subgroup."""

import textwrap

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cdeite.estimators.model_averages import MODEL
from cdeite.estimators.results import weakest
from cdeite.plotting.curves import annotate, draw_plans
from cdeite.plotting.style import FAINT, INK, new_figure
from irregular_data.errors import DataError

MOST_SUBGROUPS = 12
OBSERVED = "observed (Aalen-Johansen)"


def is_cohort_result(result: xr.Dataset) -> bool:
    """A result of `average`, or one of `average_effect` with events or subgroups."""
    names = set(result.variables)
    if "subject" in names or "bases" in result.attrs or not names >= {"flagged", "reason", "after"}:
        return False
    has_means = names >= {"mean", "lower", "upper", "outcome"} and "mean_lower" not in names
    has_risks = any(
        names >= {"event", name, f"{name}_lower", f"{name}_upper", *more}
        for name, *more in (("risk_difference",), ("incidence", "observed_incidence", "plan"))
    )
    return has_risks or (has_means and ("plan" in names or result.attrs.get("by") in names))


def draw_cohort(result: xr.Dataset) -> Figure:
    by = result.attrs.get("by")
    groups = [result.isel({by: index}) for index in range(result.sizes[by])] if by in result.dims else [result]
    if len(groups) > MOST_SUBGROUPS:
        raise DataError(
            f"{by!r} has {len(groups)} subgroups, and a figure holds {MOST_SUBGROUPS}. Pick some with .sel."
        )
    columns = [_panels(group) for group in groups]
    size = (max(9.5, 3.2 * len(groups)), 1.6 + 2.2 * len(columns[0]))
    figure, grid = new_figure(size, len(columns[0]), len(groups), sharex=True, sharey="row")
    observed, marks = [], list[Line2D]()
    for index, (group, panels) in enumerate(zip(groups, columns, strict=True)):
        for axes, (label, curves) in zip(grid[index :: len(groups)], panels.items(), strict=True):
            lines = draw_plans(axes, curves)
            if "observed" in curves:
                after, risk = np.ravel(curves["after"]), np.ravel(curves["observed"])
                observed = axes.plot(np.sort(after), risk[after.argsort()], ".--", color=INK, label=OBSERVED)
            marks = _mark_modelled(axes, curves) or marks
            if "plan" not in result.coords:
                axes.axhline(0, color=FAINT, linewidth=0.8, zorder=1)
            axes.set_ylabel("" if index else textwrap.fill(label, 28, break_on_hyphens=False))
            if by in group.coords:
                axes.text(0.02, 0.98, f"{by} = {group[by].item()}", transform=axes.transAxes, va="top", fontsize=9)
        axes.set_xlabel(f"{result.attrs['time_unit'].capitalize()}s from the decision")
    first = next(name for name in ("mean", "incidence", "risk_difference") if name in result)
    annotate(figure, _named(result, first), [*lines, *observed, *marks], "interval")
    # The legend spans the columns, so the layout must not widen the first to hold it.
    legend = figure.axes[0].get_legend()
    assert legend
    legend.set_in_layout(False)
    figure.axes[0].set_title(" ", pad=legend.get_window_extent().height * 72 / figure.dpi)
    return figure


def _mark_modelled(axes: Axes, curves: xr.Dataset) -> list[Line2D]:
    """Where the follow-up gives no correction, so that a narrower band there is not read as better evidence."""
    if "method" not in curves or not (is_modelled := curves["method"] == MODEL).any():
        return []
    after, mean = (part.values.ravel() for part in xr.broadcast(curves["after"], curves["mean"].where(is_modelled)))
    return axes.plot(after, mean, "s", color=INK, fillstyle="none", label="rests on the model alone")


def _panels(result: xr.Dataset) -> dict[str, xr.Dataset]:
    """By its label, what each panel draws: the events, and then the outcomes."""
    prefix, name = ("Risk of", "incidence") if "plan" in result.coords else ("Risk difference for", "risk_difference")
    panels = {}
    if name in result:
        risks = _named(result, name)
        if "outcome" in result["flagged"].dims:  # Events rest on every outcome's course.
            flags = result["flagged"].transpose(..., "outcome")
            reason = weakest(0.0 * flags.values, result["reason"].transpose(*flags.dims).values, -1)[1]
            risks = risks.assign(flagged=flags.any("outcome"), reason=(flags.dims[:-1], reason)).drop_vars("outcome")
        risks = risks.assign(observed=result["observed_incidence"]) if "observed_incidence" in result else risks
        for index, event in enumerate(np.ravel(result["event"])):
            panels[f"{prefix} {event}"] = risks.isel(event=index, missing_dims="ignore")
    if "mean" in result:
        label, among = "Mean" if "plan" in result.coords else "Effect on", ", among the event-free" * bool(panels)
        for index, outcome in enumerate(np.ravel(result["outcome"])):
            panels[f"{label} {outcome}{among}"] = _named(result, "mean").isel(outcome=index, missing_dims="ignore")
    return panels


def _named(result: xr.Dataset, name: str) -> xr.Dataset:
    """This estimate as `mean`, `lower` and `upper`, with the flags."""
    prefix = "" if name == "mean" else f"{name}_"
    names = {name: "mean", f"{prefix}lower": "lower", f"{prefix}upper": "upper"}
    if (method := "method" if name == "mean" else "event_method") in result:
        names[method] = "method"
    curves = result[[*names, "flagged", "reason"]].rename(names)
    return curves if "plan" in curves.coords else curves.assign_coords(plan="effect")
