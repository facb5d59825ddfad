"""The next visit of each simulated course."""

import numpy as np
import torch
from jaxtyping import Bool, Int
from scipy.special import ndtr
from torch import Tensor

from cdeite.likelihoods.random_numbers import VisitDraws, stratified_design, stratified_normals
from cdeite.models.ensemble import Ensemble, States
from cdeite.models.monitoring import Readings, after_visit, at_visit, on_the_day
from irregular_data.policy import Times


class Appointments:
    """When each lane's next visit is, in the model's time; which variables it reads; and with what standard noise."""

    def __init__(self, ensemble: Ensemble, draw: Int[np.ndarray, " lanes"], draws: int) -> None:
        """Lanes with the same `draw` get the same random numbers at their first visits, their second, and so on."""
        self.ensemble, self.draw, self.draws = ensemble, draw, draws
        self.time, self.count, shape = np.zeros(len(draw)), 0 * draw, (len(draw), ensemble.layout.readings)
        self.margins, self.noise = np.zeros(shape), np.zeros(shape)  # As in `Monitoring.margins`.
        self._draw_numbers(8)

    def book(self, lanes: Int[np.ndarray, " kept"], now: Times, states: States, static: Tensor) -> None:
        """From these lanes' charts, after this instant's orders. With no model of monitoring, the chart is ignored."""
        if self.count.max() >= self.normals.shape[1]:
            self._draw_numbers(2 * self.count.max())
        monitoring, place = self.ensemble.monitoring, (self.draw[lanes], self.count[lanes])
        wait, seen, self.noise[lanes] = self.ensemble.visits.pick(VisitDraws(*(part[place] for part in self.design)))
        margins = seen - 0.5
        if monitoring:
            attendance, normals = states["monitoring"], self.normals[place]
            rows = after_visit(states["chart"], attendance, static)
            elapsed = attendance.since.amin(1).numpy() * (self.count[lanes] == 0)  # A decision may fall between visits.
            gap, wait = monitoring.wait(rows, elapsed, ndtr(normals[:, 0]))
            rows = at_visit(rows, attendance, torch.from_numpy(gap), torch.from_numpy(wait))
            margins = monitoring.margins(rows, normals[:, 1:])
        self.time[lanes], self.margins[lanes] = now + wait, margins
        self.count[lanes] += 1

    def seen(self, values: Readings) -> Bool[np.ndarray, "lanes readings"]:
        """What each lane's visit measures, if its readings would have these values."""
        monitoring, chart, outcomes = self.ensemble.monitoring, self.ensemble.chart, self.ensemble.layout.outcomes
        if not (monitoring and chart):
            return self.margins > 0
        charted, first = torch.from_numpy(values).clamp(*chart.limits), torch.from_numpy(self.margins[:, :outcomes] > 0)
        reflex = on_the_day(charted[:, :outcomes].nan_to_num(), first) @ monitoring.reflex
        return np.asarray(self.margins + reflex.numpy() > 0)

    def _draw_numbers(self, visits: int) -> None:
        seed, readings = self.ensemble.members[0].seed, self.ensemble.layout.readings
        self.design = stratified_design(seed, self.draws, visits, readings)
        self.normals = stratified_normals(seed, self.draws, visits, 1 + readings)
