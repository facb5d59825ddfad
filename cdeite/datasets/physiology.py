"""Patients whose hidden state is linear and Gaussian, so that a Kalman filter is their exact oracle."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtr

from cdeite.datasets.kinetics import SITE, Drugs, Kinetics, walk
from cdeite.datasets.simulation import After, Answer, shocks
from irregular_data.decision import Decision, Treatments
from irregular_data.variables import Variable

Factors = Float[np.ndarray, "*rows factors"]
Exposure = Float[np.ndarray, "*rows channels"]
Traits = Float[np.ndarray, "*rows traits"]
Readings = Float[np.ndarray, "*rows measured"]
Elapsed = Float[np.ndarray, "*rows"]
Covariance = Float[np.ndarray, "*rows factors factors"]
Unpacked = Float[np.ndarray, "parts *rows"]


@dataclass(frozen=True, eq=False)
class Physiology:
    """Independent standard Ornstein-Uhlenbeck factors, and the measurements that they drive.

    `signals(factors, exposure, traits)` gives each measured variable without its noise.
    It must be affine in the factors, and may be any function of drug exposure and recorded traits.
    """

    variables: tuple[Variable, ...]
    time_unit: str
    memory: tuple[float, ...]  # Each factor's correlation time. With infinity it is a fixed hidden trait.
    noise: tuple[float, ...]  # Each measured variable's standard deviation.
    in_logs: tuple[bool, ...]  # Whether its signal and noise are those of its logarithm.
    lags: dict[str, tuple[float, float]]
    signals: Callable[[Unpacked, Unpacked, Unpacked], Sequence[Float[np.ndarray, "*rows"]]]

    @cached_property
    def kinetics(self) -> Kinetics:
        return Kinetics(self.variables, self.lags)

    def kept(self, elapsed: Elapsed) -> Factors:
        return np.exp(-elapsed[..., None] / np.array(self.memory))

    def drift(self, factors: Factors, elapsed: Elapsed, shock: Factors) -> Factors:
        kept = self.kept(elapsed)
        return kept * factors + np.sqrt(1 - kept**2) * shock

    def forget(self, mean: Factors, covariance: Covariance, elapsed: Elapsed) -> tuple[Factors, Covariance]:
        """What `drift` does to a Gaussian belief."""
        kept, prior = self.kept(elapsed), np.eye(len(self.memory))
        return kept * mean, prior + kept[..., None] * kept[..., None, :] * (covariance - prior)

    def signal(self, factors: Factors, exposure: Exposure, traits: Traits) -> Readings:
        parts = self.signals(*(np.moveaxis(array, -1, 0) for array in (factors, exposure, traits)))
        return np.stack(np.broadcast_arrays(*parts), axis=-1)

    def loading(self, exposure: Exposure, traits: Traits) -> Float[np.ndarray, "*rows factors measured"]:
        """The slope of `signal` in each factor."""
        corners = np.eye(len(self.memory) + 1, len(self.memory))  # Each unit vector, then the origin.
        signal = self.signal(corners, exposure[..., None, :], traits[..., None, :])
        return signal[..., :-1, :] - signal[..., -1:, :]

    def reading(self, factors: Factors, exposure: Exposure, traits: Traits, shock: Readings) -> Readings:
        values = self.signal(factors, exposure, traits) + shock * self.noise
        return np.where(self.is_binary, values > 0, self.from_logs(values))

    @cached_property
    def is_binary(self) -> list[bool]:
        """Such a variable shows only whether its noisy signal is above zero."""
        return [variable.kind == "binary" for variable in self.variables[: len(self.noise)]]

    def expected(self, signal: Readings, variance: Readings) -> Readings:
        """The mean of a reading whose noisy signal is Gaussian."""
        chance = ndtr(signal / np.sqrt(variance))
        return np.where(self.is_binary, chance, self.from_logs(signal + variance / 2 * self.in_logs))

    def from_logs(self, values: Readings) -> Readings:
        return np.exp(values, out=values.copy(), where=self.in_logs)


@dataclass(frozen=True, eq=False)
class KalmanOracle:
    """`mean` conditions on the record alone. `draw` continues the subject's true hidden state."""

    physiology: Physiology
    traits: Float[np.ndarray, "subjects traits"]
    seed: int
    subject: Int[np.ndarray, " steps"]  # The true factors at each step of the simulation, in time order.
    time: Float[np.ndarray, " steps"]
    factors: Float[np.ndarray, "steps factors"]

    def __call__(self, decision: Decision, plans: Sequence[Treatments], after: After) -> list[Answer]:
        body, traits = self.physiology, self.traits[decision.cohort.subjects, None]
        mean, covariance, drugs = self.belief(decision)
        mean, covariance = body.forget(mean[:, None], covariance[:, None], after[None])
        shock = shocks(self.seed, decision, after, len(body.memory) + len(body.noise))
        step = self._last_step(decision)
        elapsed = (decision.at - self.time[step])[:, None] + after
        factors = body.drift(self.factors[step, None], elapsed, shock[..., : len(body.memory)])
        answers = []
        for plan in plans:
            exposure = body.kinetics.exposure(drugs, plan, after)
            loading = body.loading(exposure, traits)
            variance = (loading * (covariance @ loading)).sum(axis=-2) + np.square(body.noise)
            expected = body.expected(body.signal(mean, exposure, traits), variance)
            draw = body.reading(factors, exposure, traits, shock[..., len(body.memory) :])
            answers.append(np.stack([expected, draw])[..., : len(decision.cohort.names("outcome"))])
        return answers

    def belief(self, decision: Decision) -> tuple[Factors, Covariance, Drugs]:
        """The belief and the drugs at the decision time.

        Measurements and doses were timed by recorded values only, so their timing says nothing more.
        """
        body, history, size = self.physiology, decision.history, len(self.physiology.memory)
        mean, covariance = np.zeros((len(decision), size)), np.tile(np.eye(size), (len(decision), 1, 1))
        drugs, now = body.kinetics.untreated(len(decision)), np.zeros(len(decision))
        for rows, events in walk(history.offsets):
            variable, value, elapsed = history.variable[events], history.value[events], history.time[events] - now[rows]
            now[rows] = history.time[events]
            mean[rows], covariance[rows] = body.forget(mean[rows], covariance[rows], elapsed)
            drugs[rows] = body.kinetics.give(body.kinetics.flow(drugs[rows], elapsed), variable, value)

            # A binary reading would make the belief not Gaussian, so the oracle does without it.
            measured = np.isin(variable, np.flatnonzero(np.logical_not(body.is_binary)))
            rows, variable, value = rows[measured], variable[measured], value[measured]
            given, each = (drugs[rows, :, SITE], self.traits[history.subjects[rows]]), np.arange(len(rows))
            surprise = np.log(value, out=value, where=np.array(body.in_logs)[variable])
            surprise -= body.signal(mean[rows], *given)[each, variable]
            loading = body.loading(*given)[each, :, variable]
            shared = np.einsum("rij,rj->ri", covariance[rows], loading)
            gain = shared / ((shared * loading).sum(axis=1) + np.square(body.noise)[variable])[:, None]
            mean[rows] += gain * surprise[:, None]
            covariance[rows] -= gain[:, :, None] * shared[:, None, :]
        return *body.forget(mean, covariance, decision.at - now), body.kinetics.flow(drugs, decision.at - now)

    def _last_step(self, decision: Decision) -> Int[np.ndarray, " subjects"]:
        at, last = np.zeros(len(self.traits)), np.zeros(len(self.traits), np.int64)
        at[decision.cohort.subjects] = decision.at
        past = np.flatnonzero(self.time <= at[self.subject])
        np.maximum.at(last, self.subject[past], past)
        return last[decision.cohort.subjects]
