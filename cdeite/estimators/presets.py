"""The continuous-time methods by name. Each is an `Estimator` with its own encoder, heads and defaults."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

import pandas as pd
import torch
import xarray as xr

from cdeite import heads
from cdeite.encoders import CDE, ODE, Encoder, PathCDE
from cdeite.estimators.estimator import Estimator, Horizon
from cdeite.heads import Head
from cdeite.models.insite.encoder import SparseEquations
from cdeite.models.insite.system import System
from cdeite.models.lipcde.network import Lipschitz
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, lists_options, require_known
from solvers.choice import Solver

__all__ = ["CAGODE", "CFGODE", "CFODE", "GCDE", "INSITE", "TECDE", "TESARCDE", "LipCDE", "LipSCDE", "SCIPNet"]


@dataclass(eq=False, repr=False, kw_only=True)
class Preset(Estimator):
    """An estimator whose first argument is the horizon."""

    horizon: Horizon = field(kw_only=False)
    encoder: Encoder = field(default=CDE())
    heads: Sequence[Head] = ()


@dataclass(eq=False, repr=False, kw_only=True)
class GCDE(Preset):
    """G-computation in continuous time, and the default choice.

    It learns each next measurement from the state just before it, which is unconfounded if every treatment decision
    rested on the recorded history. A forecast rolls that model forward under the plan.

    Args:
        linear: Blend the networks with linear and nonlinear state space models, by their held-out errors.
        horizon: The furthest that forecasts will reach. This and the other arguments are those of `Estimator`.

    Example:
        >>> cdeite.GCDE(horizon=6, events=["death"])
        <GCDE(horizon=6, events=['death']), not fitted>
    """

    linear: bool = True

    def _own_heads(self) -> list[Head]:
        return [heads.GComputation(self.linear)]


@dataclass(eq=False, repr=False, kw_only=True)
class TECDE(Preset):
    """TE-CDE (Seedat and others, 2022): a regression on the plan, from a neural CDE whose state is balanced.

    It is unbiased only if the treatments within a horizon do not answer what happens within it.

    Args:
        strength: As in `heads.Balancing`.
        horizon: The furthest that forecasts will reach. This and the other arguments are those of `Estimator`.

    Example:
        >>> estimator = cdeite.TECDE(horizon=6, strength=0.5)
    """

    encoder: Encoder = field(default=PathCDE())
    strength: float = 1.0

    def _own_heads(self) -> list[Head]:
        return [heads.Balancing(self.strength)]


@dataclass(eq=False, repr=False, kw_only=True)
class SCIPNet(Preset):
    """SCIP-Net (Hess and Feuerriegel, 2025): a regression on the plan, weighted by the inverse propensity.

    It assumes that treatment rests on the recorded history, and that any history could be followed by any plan.

    Args:
        stabilised, truncate, floor: As in `heads.TreatmentWeights`.
        horizon: The furthest that forecasts will reach. This and the other arguments are those of `Estimator`.

    Example:
        >>> estimator = cdeite.SCIPNet(horizon=6, truncate=0.05)
    """

    stabilised: bool = True
    truncate: float = 0.01
    floor: float = 0.0

    def _own_heads(self) -> list[Head]:
        return [heads.TreatmentWeights(self.stabilised, self.truncate, self.floor)]


@dataclass(eq=False, repr=False, kw_only=True)
class TESARCDE(Preset):
    """TESAR-CDE (Vanderschueren and others, 2023): a regression on the plan, weighted by the inverse visit intensity.

    It assumes that measurement rests on the recorded history, and that treatment is not confounded.

    Args:
        multitask, floor: As in `heads.IntensityWeights`.
        horizon: The furthest that forecasts will reach. This and the other arguments are those of `Estimator`.

    Example:
        >>> estimator = cdeite.TESARCDE(horizon=6, multitask=True)
    """

    multitask: bool = False
    floor: float = 0.01

    def _own_heads(self) -> list[Head]:
        return [heads.IntensityWeights(self.multitask, self.floor)]


@dataclass(eq=False, repr=False, kw_only=True)
class CFODE(Preset):
    """CF-ODE (De Brouwer, Gonzalez and Hyland, 2022): a latent ODE with an SDE posterior over its forecasts.

    It is for one decision that rests on the recorded history. `cdeite.trim` keeps the subjects it is surest of.

    Args:
        divergence: As in `heads.Epistemic`.
        horizon: The furthest that forecasts will reach. This and the other arguments are those of `Estimator`.

    Example:
        >>> estimator = cdeite.CFODE(horizon=6)
    """

    encoder: Encoder = field(default=ODE())
    divergence: float = 1e-4

    def _own_heads(self) -> list[Head]:
        return [heads.Epistemic(self.divergence)]


@dataclass(eq=False, repr=False, kw_only=True)
class CFGODE(Preset):
    """After CF-GODE (Jiang and others, 2023): subjects on a fixed graph, who affect their neighbours.

    Args:
        training: "gcomputation", as in `GCDE`, or the papers' "balancing": a regression on the plan under
            `heads.Balancing` and `heads.InterferenceBalancing`, which stays confounded.
        strength: Of those two heads. The default barely balances, since real balance can reverse an effect.
        sweeps: The most edges that an effect travels; see `heads.GraphCoupling`.
        horizon: The furthest that forecasts will reach. This and the other arguments are those of `Estimator`.

    Example:
        >>> estimator = cdeite.CFGODE(horizon=5, sweeps=2)
    """

    evolving: ClassVar[bool] = False
    training: str = "gcomputation"
    strength: float = 0.005
    sweeps: int = 4

    def _own_heads(self) -> list[Head]:
        trainings: dict[str, list[Head]] = {
            "gcomputation": [heads.GComputation()],
            "balancing": [heads.Balancing(self.strength), heads.InterferenceBalancing(self.strength)],
        }
        require_known("training", self.training, trainings)
        return [heads.GraphCoupling(self.sweeps, self.evolving), *trainings[self.training]]


class CAGODE(CFGODE):
    """After CAG-ODE (Huang and others, 2024): `CFGODE`, with its arguments, on a graph whose edges may change.

    A forecast holds the edges of the decision time.

    Example:
        >>> estimator = cdeite.CAGODE(horizon=5)
    """

    evolving = True


@dataclass(eq=False, repr=False, kw_only=True)
class LipCDE(Preset):
    """After LipCDE (Cao and others, 2023): a weighted regression on the plan, which reads a substitute confounder.

    The substitute is computed from the record, and is a heuristic. It neither identifies nor bounds an effect under
    hidden confounding, the intervals ignore such confounding, and each hidden cause has to affect several treatments.

    Args:
        substitute: The substitute's dimensions. With 0 there is none, and the rest is the same.
        lipschitz: The bound on the branch that gives the substitute, and on each network in the fields.
        truncate: The share of the inverse-propensity weights that is clipped at each end.
        horizon: The furthest that forecasts will reach. This and the other arguments are those of `Estimator`.

    Example:
        >>> estimator = cdeite.LipCDE(horizon=5, substitute=3)
    """

    noisy: ClassVar[bool] = False
    encoder: Encoder = field(default=CDE(), init=False)
    networks: int = 2
    substitute: int = 2
    lipschitz: float = 4.0
    truncate: float = 0.01

    def _own_encoder(self) -> Encoder:
        return Lipschitz(self.substitute, self.lipschitz, self.noisy)

    def _own_heads(self) -> list[Head]:
        return [heads.TreatmentWeights(truncate=self.truncate)]

    @lists_options
    def confounders(self, cohort: Cohort, *, at: Any = None) -> xr.DataArray:
        """The first network's substitute at the decision time `at`, over (subject, unit). Its axes have no meaning."""
        if not self.substitute:
            raise DataError("This model was fitted with substitute=0, so it has none. Fit it with substitute=2.")
        return self.states(cohort, at=at)[:, -self.substitute :]


@dataclass(eq=False, repr=False, kw_only=True)
class LipSCDE(LipCDE):
    """After LipSCDE (Cao, Enouen and Liu, 2023): `LipCDE`, with its arguments, and with noise in its encoder.

    Example:
        >>> estimator = cdeite.LipSCDE(horizon=5)
    """

    noisy = True
    solver: str | Solver = "euler"


@dataclass(eq=False, repr=False, kw_only=True)
class INSITE(Preset):
    """After INSITE (Kacprzyk and others, 2024): sparse differential equations, refined on each patient's own past.

    It assumes that the measured variables are the whole state, and that their dynamics are nearly deterministic and
    sparse in its basis. It has no weights and no balancing, and `epochs` has no effect on its equations.

    Args:
        refine: Fit each patient's coefficients to their history. Otherwise everyone has the cohort's.
        restart: Forecast from the "first" reading, as in the paper, from the "latest", or from a "smoothed" state.
        covariates: The numeric covariates that get equations too. By default, the four that are measured most.
        half_lives: Of each bolus's exposures, in the cohort's time unit. By default, 1, 4 and 16 usual gaps.
        horizon: The furthest that forecasts will reach. This and the other arguments are those of `Estimator`.

    Example:
        >>> cdeite.INSITE(horizon=4).fit(cohort).equations
        'd map/dt = ...'
    """

    encoder: Encoder = field(default=CDE(), init=False)
    heads: Sequence[Head] = field(default=(), init=False)
    networks: int = 2
    refine: bool = True
    restart: str = "smoothed"
    covariates: Sequence[str] | None = None
    half_lives: Sequence[float] | None = None

    def _own_encoder(self) -> Encoder:
        return SparseEquations(self.refine, self.restart, self.covariates, self.half_lives)

    def _own_heads(self) -> list[Head]:
        return [heads.GComputation(linear=False)]

    @property
    def population(self) -> pd.Series:
        """The cohort's coefficients by (variable, term), in the training cohort's units."""
        rows = torch.stack([system.coefficients for system in self._systems])
        return self._systems[0].labelled(rows.mean(0, keepdim=True)).iloc[0].rename("coefficient")

    @property
    def equations(self) -> str:
        """The cohort's equations, one to a line. Time is in the training cohort's unit."""
        lines = []
        for variable, terms in self.population.groupby(level="variable", sort=False):
            parts = (f"{value:.4g}" + ("" if term == "1" else f" * {term}") for (_, term), value in terms.items())
            lines.append(f"d {variable}/dt = " + " + ".join(parts).replace("+ -", "- "))
        return "\n".join(lines)

    @lists_options
    def coefficients(self, cohort: Cohort, *, at: Any = None) -> pd.DataFrame:
        """Each subject's own coefficients from its history up to `at`: a row each, with `population`'s labels."""
        decision = self.fitted.decide(cohort, at)
        states = self.fitted.states(decision)
        rows = [state.coefficients for name, state in states.items() if name.startswith("networks")]
        table = self._systems[0].labelled(torch.stack(rows).mean(0))
        return table.set_axis(pd.Index(decision.cohort.subjects, name="subject"))

    @property
    def _systems(self) -> list[System]:
        return cast(list[System], self.fitted.ensemble.members)
