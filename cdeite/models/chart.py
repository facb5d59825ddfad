"""An ensemble as one filter, which can be stepped through any course and asked what it expects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from cdeite.likelihoods.instants import LATEST_LIMIT
from cdeite.models.ensemble import Ensemble
from cdeite.models.forecast import LOG_SCALES, State
from cdeite.models.kinetics import Levels
from cdeite.models.state_space import LinearStateSpace, Parameters
from irregular_data.layout import Layout
from solvers.control import Control
from solvers.schedule import Kind

MEMORIES = (0.25, 2.0)  # Of the fading totals of each treatment, in horizons.
Readings = Float[Tensor, "lanes readings"]


class Chart(nn.Module):
    """Follows the latest readings, the running treatments, fading averages of the doses, and the record's age."""

    def __init__(self, layout: Layout, horizon: float) -> None:
        super().__init__()
        self.layout, self.horizon = layout, horizon
        self.settings: dict[str, Any] = {"horizon": horizon}
        self.boluses = [slot.column for slot in layout.slots if slot.kind == Kind.DOSE]
        self.sources = len(self.boluses) + layout.inputs

    def advance(self, state: State | None, control: Control) -> State:
        sizes = (self.layout.readings, self.layout.inputs, self.sources * len(MEMORIES), 1)
        latest, inputs, doses, age = state or tuple(torch.zeros(len(control), size) for size in sizes)
        readings, lanes = control.readings, torch.arange(len(control))
        latest = _last(latest.flatten(), control.lane[readings.step] * sizes[0] + readings.channel, readings.value)
        flows = control.durations > 0
        inputs = _last(inputs, control.lane[flows], control.inputs[flows])

        end, memory = control.knots[control.knot(lanes, control.lengths)], self.horizon * torch.tensor(MEMORIES)
        span, since, duration = (
            time.float()[:, None, None]
            for time in (end - control.start, end[control.lane] - control.clock, control.durations)
        )
        pulses = control.moves.dense(control.channels)[:, self.boluses, None].expand(-1, -1, len(MEMORIES))
        added = torch.cat([pulses, -control.inputs[..., None] * torch.expm1(-duration / memory)], 1)
        doses = doses.view(len(control), self.sources, len(MEMORIES)) * torch.exp(-span / memory)
        doses = doses.index_add(0, control.lane, added * torch.exp(-since / memory))
        return (
            latest.view(len(control), -1).clamp(-LATEST_LIMIT, LATEST_LIMIT),
            inputs,
            doses.flatten(1),
            age + span[:, 0],
        )


def _last(known: Tensor, place: Int[Tensor, " rows"], values: Tensor) -> Tensor:
    """`known`, with each place overwritten by the last of the values that go there."""
    rows = torch.arange(len(known)).scatter_reduce(0, place, len(known) + torch.arange(len(place)), "amax")
    return torch.cat([known, values])[rows]


class _Fitted(Parameters):
    """The linear path's fitted point, for every lane."""

    def __init__(self, path: LinearStateSpace, static: Tensor) -> None:
        super().__init__(path.shapes, path.points[0].expand(len(static), -1), static)
        self.one = Parameters(path.shapes, path.points[:1], static[:1])

    def stationary(self) -> Tensor:
        return self.one.stationary().expand(len(self.rate), -1, -1)


class Belief(NamedTuple):
    """The states of an ensemble's members and followers, a row per lane."""

    ensemble: Ensemble
    states: dict[int | str, State]  # A network's by its number, then "linear" and the followers by name.
    static: Float[Tensor, "lanes static"]

    @classmethod
    def of(cls, ensemble: Ensemble, states: Sequence[State], static: Tensor) -> Belief:
        """From the states that `Ensemble.advance` gives."""
        names = [*range(len(ensemble.networks)), *(["linear"] if ensemble.linear else []), *ensemble.followers]
        own: dict[int | str, State] = dict(zip(names, states, strict=True))
        if ensemble.linear:
            own["linear"] = tuple(part[:, 0] for part in own["linear"])
        return cls(ensemble, own, static)

    def take(self, lanes: Int[Tensor, " kept"]) -> Belief:
        states = {name: tuple(part[lanes.to(part.device)] for part in state) for name, state in self.states.items()}
        return Belief(self.ensemble, states, self.static[lanes])

    def only(self, *names: str) -> Belief:
        return self._replace(states={name: self.states[name] for name in names})

    def advance(self, control: Control) -> Belief:
        ensemble, states = self.ensemble, dict(self.states)
        for name, state in self.states.items():
            if isinstance(name, int):
                states[name] = ensemble.networks[name].advance(state, control)
            elif name == "linear" and ensemble.linear:
                states[name] = ensemble.linear.filter(_Fitted(ensemble.linear, self.static), control, state)[2]
            else:
                states[name] = ensemble.follower(name).advance(state, control)
        return self._replace(states=states)

    def expect(self) -> tuple[Readings, Readings]:
        """The mean and variance of a reading of each variable now, in standard units."""
        ensemble, parts = self.ensemble, []
        for index, network in enumerate(ensemble.networks):
            (paths,) = self.states[index]
            static = self.static.to(paths.device).repeat_interleave(paths.shape[1], 0)
            parts.append(network.jump.expect(paths.flatten(0, 1), static).unflatten(0, paths.shape[:2]).mean(1).cpu())
        mean, log_scale = torch.stack(parts).mean(0).unbind(-1)
        variance = torch.exp(2 * log_scale.clamp(*LOG_SCALES))
        if not ensemble.linear:
            return mean, variance
        (first, second, state, covariance), columns = self.states["linear"], ensemble.linear.columns
        lane, variable = torch.arange(len(state)).repeat_interleave(len(columns)), torch.arange(len(columns))
        observed = _Fitted(ensemble.linear, self.static).observe(
            Levels(first, second).take(lane), lane, variable.repeat(len(state))
        )
        offset, loading, noise = (part.unflatten(0, (len(state), -1)) for part in observed)
        # Shares are learned for the outcomes only, and a covariate takes their mean.
        shares = ensemble.linear_share.float()
        shares = torch.cat([shares, shares.mean().expand(len(columns) - len(shares))])
        spread = (loading @ covariance * loading).sum(2).clamp(min=0) + noise
        mean[:, columns] = mean[:, columns].lerp(offset + (loading * state[:, None]).sum(2), shares)
        variance[:, columns] = variance[:, columns].lerp(spread, shares)
        return mean, variance
