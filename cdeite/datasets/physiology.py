"""Patients whose hidden state is linear and Gaussian, so that a Kalman filter is their exact oracle."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtr

from cdeite.datasets.kinetics import SITE, DepotKinetics, Drugs, events_by_rank
from cdeite.datasets.simulation import After, Answer, common_noise
from irregular_data.decision import Decision, Treatments
from irregular_data.variables import Variable

Factors = Float[np.ndarray, "*rows factors"]
Exposure = Float[np.ndarray, "*rows channels"]
Traits = Float[np.ndarray, "*rows traits"]
Readings = Float[np.ndarray, "*rows measured"]
Elapsed = Float[np.ndarray, "*rows"]
Covariance = Float[np.ndarray, "*rows factors factors"]
Unpacked = Float[np.ndarray, "parts *rows"]  # With the last axis first, so that its parts can be named.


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
    def kinetics(self) -> DepotKinetics:
        return DepotKinetics(self.variables, self.lags)

    def decay(self, elapsed: Elapsed) -> Factors:
        return np.exp(-elapsed[..., None] / np.array(self.memory))

    def drift(self, factors: Factors, elapsed: Elapsed, normals: Factors) -> Factors:
        decay = self.decay(elapsed)
        return decay * factors + np.sqrt(1 - decay**2) * normals

    def propagate(self, mean: Factors, covariance: Covariance, elapsed: Elapsed) -> tuple[Factors, Covariance]:
        """What `drift` does to a Gaussian distribution of the factors."""
        decay, prior = self.decay(elapsed), np.eye(len(self.memory))
        return decay * mean, prior + decay[..., None] * decay[..., None, :] * (covariance - prior)

    def signal(self, factors: Factors, exposure: Exposure, traits: Traits) -> Readings:
        parts = self.signals(*(np.moveaxis(array, -1, 0) for array in (factors, exposure, traits)))
        return np.stack(np.broadcast_arrays(*parts), axis=-1)

    def loading(self, exposure: Exposure, traits: Traits) -> Float[np.ndarray, "*rows factors measured"]:
        """The slope of `signal` in each factor."""
        corners = np.eye(len(self.memory) + 1, len(self.memory))  # Each unit vector, then the origin.
        signal = self.signal(corners, exposure[..., None, :], traits[..., None, :])
        return signal[..., :-1, :] - signal[..., -1:, :]

    def reading(self, factors: Factors, exposure: Exposure, traits: Traits, normals: Readings) -> Readings:
        values = self.signal(factors, exposure, traits) + normals * self.noise
        return np.where(self.is_binary, values > 0, self.from_logs(values))

    @cached_property
    def is_binary(self) -> list[bool]:
        """Such a variable shows only whether its noisy signal is above zero."""
        return [variable.kind == "binary" for variable in self.variables[: len(self.noise)]]

    def expected(self, signal: Readings, variance: Readings) -> Readings:
        """The mean of a reading whose noisy signal is Gaussian."""
        probability = ndtr(signal / np.sqrt(variance))
        return np.where(self.is_binary, probability, self.from_logs(signal + variance / 2 * self.in_logs))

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

    def __call__(self, decision: Decision, plans: Sequence[Treatments], after: After) -> Iterator[Answer]:
        physiology, traits = self.physiology, self.traits[decision.cohort.subjects, None]
        mean, covariance, drugs = self.posterior(decision)
        mean, covariance = physiology.propagate(mean[:, None], covariance[:, None], after[None])
        normals = common_noise(self.seed, decision, after, len(physiology.memory) + len(physiology.noise))
        step = self._last_step(decision)
        elapsed = (decision.at - self.time[step])[:, None] + after
        factors = physiology.drift(self.factors[step, None], elapsed, normals[..., : len(physiology.memory)])
        for plan in plans:
            exposure = physiology.kinetics.exposure(drugs, plan, after)
            loading = physiology.loading(exposure, traits)
            variance = (loading * (covariance @ loading)).sum(axis=-2) + np.square(physiology.noise)
            expected = physiology.expected(physiology.signal(mean, exposure, traits), variance)
            draw = physiology.reading(factors, exposure, traits, normals[..., len(physiology.memory) :])
            yield np.stack([expected, draw])[..., : len(decision.cohort.names("outcome"))]

    def posterior(self, decision: Decision) -> tuple[Factors, Covariance, Drugs]:
        """The factors' posterior mean and covariance, and the drug levels, at the decision time.

        Measurements and doses were timed by recorded values only, so their timing says nothing more.
        """
        physiology, history, size = self.physiology, decision.history, len(self.physiology.memory)
        mean, covariance = np.zeros((len(decision), size)), np.tile(np.eye(size), (len(decision), 1, 1))
        drugs, now = physiology.kinetics.untreated(len(decision)), np.zeros(len(decision))
        for rows, events in events_by_rank(history.offsets):
            variable, value, elapsed = history.variable[events], history.value[events], history.time[events] - now[rows]
            now[rows] = history.time[events]
            mean[rows], covariance[rows] = physiology.propagate(mean[rows], covariance[rows], elapsed)
            drugs[rows] = physiology.kinetics.give(physiology.kinetics.flow(drugs[rows], elapsed), variable, value)

            # A binary reading would make the posterior not Gaussian, so the oracle does without it.
            measured = np.isin(variable, np.flatnonzero(np.logical_not(physiology.is_binary)))
            rows, variable, value = rows[measured], variable[measured], value[measured]
            given, each = (drugs[rows, :, SITE], self.traits[history.subjects[rows]]), np.arange(len(rows))
            innovation = np.log(value, out=value, where=np.array(physiology.in_logs)[variable])
            innovation -= physiology.signal(mean[rows], *given)[each, variable]
            loading = physiology.loading(*given)[each, :, variable]
            cross_covariance = np.einsum("rij,rj->ri", covariance[rows], loading)
            gain = (
                cross_covariance
                / ((cross_covariance * loading).sum(axis=1) + np.square(physiology.noise)[variable])[:, None]
            )
            mean[rows] += gain * innovation[:, None]
            covariance[rows] -= gain[:, :, None] * cross_covariance[:, None, :]
        return *physiology.propagate(mean, covariance, decision.at - now), physiology.kinetics.flow(
            drugs, decision.at - now
        )

    def _last_step(self, decision: Decision) -> Int[np.ndarray, " subjects"]:
        at, last = np.zeros(len(self.traits)), np.zeros(len(self.traits), np.int64)
        at[decision.cohort.subjects] = decision.at
        past = np.flatnonzero(self.time <= at[self.subject])
        np.maximum.at(last, self.subject[past], past)
        return last[decision.cohort.subjects]
