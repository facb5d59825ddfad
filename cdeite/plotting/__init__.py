"""A figure for any result of an estimator."""

from collections.abc import Callable
from functools import partial
from typing import Any

import xarray as xr
from matplotlib.figure import Figure

from cdeite.plotting.cohorts import draw_cohort, is_cohort_result
from cdeite.plotting.curves import draw_effect, draw_survival
from cdeite.plotting.forecast import draw_forecast
from cdeite.plotting.responses import draw_ranking
from cdeite.plotting.selection import select
from cdeite.plotting.style import Destination, finish
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, lists_options

__all__ = ["plot"]


@lists_options
def plot(
    cohort: Cohort, forecast: xr.Dataset, subject: Any = None, outcome: str | None = None, path: Destination = None
) -> Figure:
    """Draw one subject's part of a result, or an average.

    Args:
        cohort: The records that the result is about.
        forecast: A result of `predict`, which is drawn after the record, or of `effect`, `average`,
            `average_effect`, `graph_effects`, `survival`, `survival_effect`, `rank` or `search`.
        subject, outcome: By default, the result's first. Cohort curves show every outcome.
        path: A file to save to, whose suffix names the format, such as .png, .svg or .pdf.

    Returns:
        The figure. pyplot does not know of it.

    Example:
        >>> forecast = model.predict(cohort, at={3: 12}, after=[1, 2, 4], plans={"stop": Plan.stop()})
        >>> cdeite.plot(cohort, forecast, subject=3).get_suptitle()
        'Subject 3'
    """
    draw = _drawer(cohort, forecast)
    result = select(forecast, "subject", subject)
    result = result if draw is draw_cohort and outcome is None else select(result, "outcome", outcome)
    if "after" in result.dims:  # A subject's own times are unindexed, and may be padded.
        result = result.assign_coords(after=result["after"].values).isel(after=result["after"].notnull().values)
    figure = draw(result.assign_attrs({"time_unit": cohort.time_unit} | result.attrs))
    who = f"Subject {result['subject'].item()}" if "subject" in result.coords else "Average"
    among = f", among {result.attrs['among']}" if "among" in result.attrs and draw is not draw_cohort else ""
    return finish(figure, path, who + among)


def _drawer(cohort: Cohort, result: xr.Dataset) -> Callable[[xr.Dataset], Figure]:
    """The function that draws this kind of result, which its variables and labels tell."""
    is_pair = isinstance(cohort, Cohort) and isinstance(result, xr.Dataset)
    names = {*result.variables, *result.attrs} if is_pair else set()
    if is_pair and is_cohort_result(result):
        return draw_cohort
    estimates = {"mean", "lower", "upper", "flagged", "reason", "after", "outcome"}
    if names >= {*estimates, "plan", "subject", "at"}:
        return partial(draw_forecast, cohort)
    if names >= estimates and names.isdisjoint({"plan", "bases", "mean_lower"}):  # Which only forecasts have.
        return draw_effect
    bounds = {name + end for name in ("incidence", "event_free") for end in ("", "_lower", "_upper")}
    if names >= {*bounds, "flagged", "reason", "after", "event"}:
        return draw_survival
    if names >= {"score", "lower", "upper", "allowed", "reason", "plan", "subject", "aim"}:
        return draw_ranking
    raise DataError(
        f"`plot` got a {type(cohort).__name__} and a {type(result).__name__} that it cannot draw. Give a cohort, and "
        "then a result of `predict`, `effect`, `survival`, `rank` or their like, with all its variables and labels."
    )
