"""The noise of measurements that a course never took, jointly with that of those it did.

A filter is never told of an asked time, or asking would change the course. Yet a measurement then shares the filter's
error about the state with its neighbours, and with the next visit, which reveals that error. So each outcome's error
follows a scalar Kalman filter's, drawn backwards from the visits' innovations as in a simulation smoother. It is
standard normal and independent of the course so far, so no time's own distribution changes.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from cdeite.strategies.charting import Charting
from cdeite.strategies.rollout import Moment, Rollout
from irregular_data.policy import Policy, Times, reached

SOON = 0.25  # In usual gaps between visits. A network has seldom been asked about a shorter one.
LEAST = 0.02  # Of a variance, the least share that is the state's, and the least that is noise.


class Probe(Rollout):
    """A pair of lanes for each outcome, which read it one deviation high and one low, a usual gap from the decision."""

    def response(self) -> tuple[Float[np.ndarray, "rows outcomes"], ...]:
        """The variance of measurement noise, and the share of a change in the state that outlasts a usual gap."""
        lanes, outcome, sign = np.arange(len(self.row)), self.draw // 2, 1 - 2 * (self.draw % 2)
        self.doses = np.where(self.executor.holds, self.executor.latest, np.nan)
        self.states, before = self._advance(lanes, self.now + self.unit)
        self.now, variance = self.now + self.unit, before.variance[lanes, outcome]
        self.readings[lanes, outcome] = before.centre[lanes, outcome] + sign * np.sqrt(variance)
        soon, later = (
            (sign * self._advance(lanes, self.now + gap * self.unit)[1].centre[lanes, outcome]).reshape(-1, 2).mean(1)
            for gap in (SOON, 1 + SOON)
        )
        memory = np.nan_to_num(later / soon).clip(LEAST, 1)
        gain = (soon / np.sqrt(variance[::2]) / memory**SOON).clip(LEAST, 1 - LEAST)
        return tuple(part.reshape(-1, self.layout.outcomes) for part in ((1 - gain) * variance[::2], memory))


class Node(NamedTuple):
    """An asked time or a visit."""

    time: Float[np.ndarray, "*lanes 1"]
    variance: Float[np.ndarray, "*lanes outcomes"]
    noise: Float[np.ndarray, "*lanes outcomes"]  # At a visit, the innovation. Otherwise the measurement's own.
    seen: np.ndarray
    shock: Float[np.ndarray, "*lanes outcomes"]  # The part of the state's error that the next node does not share.


def innovations(rollout: Charting, moment: Moment, after: Times) -> Float[np.ndarray, "courses rows after outcomes"]:
    """Each asked measurement's distance from what its course expected, in standard deviations."""
    outcomes, visits = rollout.layout.outcomes, rollout.visits()
    fixed, pairs = rollout.executor.course.take(rollout.row.searchsorted(np.unique(rollout.row))), 2 * outcomes
    probe = Probe(rollout.ensemble, rollout.start, fixed, Policy(), rollout.unit, draws=np.arange(pairs)[None])
    noise_variance, memory = probe.response()

    def normals(stream: int, count: int) -> Float[np.ndarray, "courses 1 count readings"]:
        """The same for every row, however many visits the others have."""
        shape = (count, rollout.courses, 1, rollout.layout.readings)
        drawn = np.random.default_rng([rollout.seed, stream, 4]).normal(size=shape)
        return np.moveaxis(drawn @ rollout.ensemble.visits.mixing.numpy(), 0, 2)

    count = len(after)
    asked = Node(after[:, None], moment.expected.variance, normals(0, count), np.array([False]), normals(1, count))
    time = visits.time[..., None]
    for one in after:  # Round-off must not put a visit before the asked time that it falls on.
        time = np.where(reached(time, one) & reached(one, time), one, time)
    taken = Node(time, visits.variance, visits.noise, visits.seen, normals(2, time.shape[2]))
    both = zip(np.broadcast_arrays(*asked), np.broadcast_arrays(*taken), strict=True)
    nodes = Node(*(np.concatenate(pair, 2)[..., :outcomes] for pair in both))
    order = nodes.time.argsort(2, kind="stable")
    nodes = Node(*(np.moveaxis(np.take_along_axis(part, order, 2), 2, 0) for part in nodes))

    shares, drawn = (1 - noise_variance / nodes.variance).clip(LEAST, 1 - LEAST), np.empty(nodes.noise.shape)
    error = later = np.zeros(drawn.shape[1:])
    for index in reversed(range(len(drawn))):
        node, share, step = Node(*(part[index] for part in nodes)), shares[index], min(index + 1, len(drawn) - 1)
        following, gap = Node(*(part[step] for part in nodes)), nodes.time[step] - nodes.time[index]
        left = share * node.variance * np.where(node.seen, 1 - share, 1)
        kept = memory ** (gap / rollout.unit) * np.sqrt(left / (shares[step] * following.variance))
        kept = np.where(np.isfinite(gap), kept.clip(max=1), 0)
        error = kept * error + np.sqrt(1 - kept**2) * node.shock
        error = np.where(node.seen, np.sqrt(share) * node.noise + np.sqrt(1 - share) * error, error)
        own = np.sqrt(share) * error + np.sqrt(1 - share) * node.noise
        drawn[index] = later = np.where(node.seen, node.noise, np.where(following.seen & (gap == 0), later, own))
    return np.take_along_axis(np.moveaxis(drawn, 0, 2), order.argsort(2), 2)[:, :, :count]
