"""The named methods, each an encoder and some heads. Further options are those of `Estimator`, such as `seed`."""

from typing import Any, ClassVar

from cdeite import encoders, heads
from cdeite.estimators.estimator import Estimator
from cdeite.estimators.model import Horizon
from irregular_data.errors import require_known


class Preset(Estimator):
    """An estimator whose head is fixed, and is set up by keywords."""

    def __init__(self, head: heads.Head, horizon: Horizon, options: dict[str, Any]) -> None:
        self._require_options(options, Estimator)
        super().__init__(heads=[head], horizon=horizon, **options)


class GCDE(Preset):
    """G-computation in continuous time, and the default choice.

    It learns each next measurement from the state just before it, which is unconfounded if every
    treatment decision rested on the recorded history. A forecast rolls that model forward under the plan.

    Args:
        linear: Blend the networks with the linear path, by their held-out errors.
        options: Those of `Estimator`, such as `seed` and `device`.
    """

    def __init__(self, horizon: Horizon, *, linear: bool = True, **options: Any) -> None:
        super().__init__(heads.GComputation(linear), horizon, options)


class TECDE(Preset):
    """TE-CDE (Seedat and others, 2022): a regression on the plan, from a state that `heads.Balancing` balances.

    It is unbiased only if the treatments within a horizon do not answer what happens within it.
    """

    def __init__(self, horizon: Horizon, *, strength: float = 1.0, **options: Any) -> None:
        super().__init__(heads.Balancing(strength), horizon, options)


class SCIPNet(Preset):
    """SCIP-Net (Hess and Feuerriegel, 2025): a regression on the plan, weighted by `heads.TreatmentWeights`.

    It assumes that treatment rests on the recorded history, and that any history could be followed by any plan.
    """

    def __init__(
        self, horizon: Horizon, *, stabilised: bool = True, truncate: float = 0.01, floor: float = 0.0, **options: Any
    ) -> None:
        super().__init__(heads.TreatmentWeights(stabilised, truncate, floor), horizon, options)


class TESARCDE(Preset):
    """TESAR-CDE (Vanderschueren and others, 2023): a regression on the plan, weighted by `heads.IntensityWeights`.

    It assumes that measurement rests on the recorded history, and that treatment is not confounded.
    """

    def __init__(self, horizon: Horizon, *, multitask: bool = False, floor: float = 0.01, **options: Any) -> None:
        super().__init__(heads.IntensityWeights(multitask, floor), horizon, options)


class CFODE(Preset):
    """CF-ODE (De Brouwer, Gonzalez and Hyland, 2022): a latent ODE with the SDE posterior of `heads.Epistemic`.

    It is for one decision that rests on the recorded history. `cdeite.trim` keeps the subjects it is surest of.
    """

    def __init__(self, horizon: Horizon, *, divergence: float = 1e-4, **options: Any) -> None:
        super().__init__(heads.Epistemic(divergence), horizon, {"encoder": encoders.ODE(), **options})


class GraphPreset(Preset):
    """An estimator for a cohort with a graph.

    Args:
        training: "gcomputation", as in `GCDE`, or the papers' "balancing": a regression on the plan under
            `heads.Balancing` and `heads.InterferenceBalancing` of this `strength`, which stays confounded.
        sweeps: The most edges that an effect travels; see `heads.GraphCoupling`.
    """

    evolving: ClassVar[bool]

    def __init__(
        self,
        horizon: Horizon,
        *,
        training: str = "gcomputation",
        strength: float = 0.5,
        sweeps: int = 4,
        **options: Any,
    ) -> None:
        trainings: dict[str, list[heads.Head]] = {
            "gcomputation": [heads.GComputation()],
            "balancing": [heads.Balancing(strength), heads.InterferenceBalancing(strength)],
        }
        require_known("training", training, trainings)
        super().__init__(heads.GraphCoupling(sweeps, self.evolving), horizon, options)
        self.heads += trainings[training]


class CFGODE(GraphPreset):
    """After CF-GODE (Jiang and others, 2023): subjects on a fixed graph, who affect their neighbours."""

    evolving = False


class CAGODE(GraphPreset):
    """After CAG-ODE (Huang and others, 2024): edges may change. A forecast holds those of the decision time."""

    evolving = True
