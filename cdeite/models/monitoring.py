"""When the next visit is and what it measures, given the chart. Sicker patients are seen sooner, and tested more."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy.special import logit, ndtr
from torch import Tensor, nn

from cdeite.likelihoods import Ordinal
from cdeite.models.chart import ChartState, chart_sizes
from cdeite.models.state import take
from cdeite.models.state_regression import KNOTS, Features, bends
from cdeite.recurrences import recur, signed_log1p
from irregular_data.layout import Layout
from solvers.control import Control

QUANTILES = 128  # That are kept of the gaps in each bin.
PACE_MEMORY = 10.0  # In the model's time.

Gaps = Float[np.ndarray, " lanes"]
Readings = Float[np.ndarray, "lanes readings"]


class Attendance(NamedTuple):
    since: Float[Tensor, "lanes readings"]  # The time since each was last taken. In float64, to keep to any grid.
    pace: Float[Tensor, "lanes 1"]  # A fading count of the outcomes' readings.


class Monitoring(nn.Module):
    """A proportional odds regression picks a bin of the cohort's gaps, and a logistic one each variable to measure."""

    gaps: Float[Tensor, "bins quantiles"]  # In rising order throughout.
    index: Float[Tensor, " features"]
    timing: Float[Tensor, "features+knots bins-1"]
    choosing: Float[Tensor, "features+1+readings readings"]  # For the log odds of measuring each.
    reflex: Float[Tensor, "2*outcomes readings"]  # Adds to those log odds: an abnormal outcome prompts a test at once.
    mixing: Float[Tensor, "readings readings"]  # Correlates the choices, so that a panel is drawn whole.

    def __init__(self, layout: Layout, bins: int) -> None:
        super().__init__()
        self.layout, self.shape, readings = layout, {"bins": bins}, layout.readings
        features = 3 * readings + 2 + layout.static + sum(chart_sizes(layout)[1:])
        self.register_buffer("gaps", torch.ones(bins, QUANTILES, dtype=torch.float64))
        self.register_buffer("index", torch.zeros(features))
        self.register_buffer("timing", torch.zeros(features + len(KNOTS), bins - 1))
        self.register_buffer("choosing", torch.zeros(readings + 1 + features, readings))
        self.register_buffer("reflex", torch.zeros(2 * layout.outcomes, readings))
        self.register_buffer("mixing", torch.eye(readings, dtype=torch.float64))

    def advance(self, state: Attendance | None, control: Control) -> Attendance:
        return take(attendance_at_knots(self.layout, state, control), control.last_knot)

    def wait(self, rows: Features, elapsed: Gaps, uniform: Gaps) -> tuple[Gaps, Gaps]:
        """A gap that is longer than has `elapsed` since the last visit, and how much of it is left."""
        gaps, (lanes, bins) = self.gaps.numpy().ravel(), (len(rows), len(self.gaps))
        chances = np.ones((lanes, 1))
        if bins > 1:
            scores = (torch.cat([rows, bends(rows @ self.index)], 1) @ self.timing).double().nan_to_num()
            levels = torch.arange(bins).double().expand(lanes, -1)
            chances = Ordinal(range(bins)).log_prob(scores[:, None].expand(-1, bins, -1), levels).exp().numpy() + 1e-12
        # Someone who is later than anyone was starts afresh.
        elapsed = np.where(elapsed * (1 + 1e-6) < gaps[-1], elapsed, 0)
        passed = gaps.searchsorted(elapsed * (1 + 1e-6), "right")
        left = (np.arange(1, bins + 1) - passed[:, None] / QUANTILES).clip(0, 1)  # The share of each bin.
        below, lane = np.pad((chances * left).cumsum(1), ((0, 0), (1, 0))), np.arange(lanes)
        level = uniform * below[:, -1]
        chosen = (below[:, 1:-1] < level[:, None]).sum(1)
        to_end = (below[lane, chosen + 1] - level) / chances[lane, chosen]
        gap = gaps[((chosen + 1 - to_end) * QUANTILES).astype(int).clip(passed, len(gaps) - 1)]
        return gap, gap - elapsed

    def margins(self, rows: Float[Tensor, "lanes columns"], noise: Readings) -> Readings:
        """From `at_visit`'s rows and standard normal noise. A variable is measured if its margin is positive."""
        return np.asarray((rows @ self.choosing).double().numpy() - logit(ndtr(noise @ self.mixing.numpy())))


def on_the_day(values: Float[Tensor, "lanes outcomes"], seen: Bool[Tensor, "lanes outcomes"]) -> Features:
    """What a visit's own outcomes show, for `Monitoring.reflex`."""
    values = values.where(seen, 0).float()
    return torch.cat([values, values.abs()], 1)


def attendance_at_knots(layout: Layout, state: Attendance | None, control: Control) -> Attendance:
    lanes, duration = len(control), control.durations[:, None]
    state = state or Attendance(torch.zeros(lanes, layout.readings, dtype=torch.float64), torch.zeros(lanes, 1))
    unread = control.readings.dense(layout.readings, torch.nan).isnan()
    outcomes = (~unread[:, : layout.outcomes]).sum(1, keepdim=True).float()
    return Attendance(
        recur(control, state.since, unread.double(), unread * duration),
        recur(control, state.pace, torch.exp(-duration.float() / PACE_MEMORY), outcomes),
    )


def after_visit(chart: ChartState, attendance: Attendance, static: Tensor) -> Features:
    """What the next visit is booked from."""
    own = torch.stack([chart.latest, chart.latest.abs(), attendance.since.float().log1p()], 2).flatten(1)
    rising = signed_log1p(torch.cat([chart.running, chart.doses, chart.age, attendance.pace], 1))
    return torch.cat([torch.ones_like(chart.age), own, static, rising], 1)


def own_columns(reading: int) -> range:
    """Where those rows have its last value, that value's size and its age."""
    return range(1 + 3 * reading, 4 + 3 * reading)


def at_visit(rows: Features, attendance: Attendance, gap: Tensor, wait: Tensor) -> Float[Tensor, "lanes columns"]:
    """Those rows, the gap, and how long each variable will then have gone unmeasured."""
    return torch.cat([rows, torch.cat([gap[:, None], attendance.since + wait[:, None]], 1).log1p().float()], 1)
