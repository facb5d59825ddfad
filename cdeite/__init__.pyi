from . import (
    baselines as baselines,
    datasets as datasets,
    encoders as encoders,
    heads as heads,
    likelihoods as likelihoods,
    metrics as metrics,
    models as models,
    simple_forecasts as simple_forecasts,
)
from .choosing.aims import Aim as Aim
from .choosing.ranking import rank as rank, search as search
from .estimators.estimator import Estimator as Estimator
from .estimators.loading import load as load
from .estimators.presets import (
    CAGODE as CAGODE,
    CFGODE as CFGODE,
    CFODE as CFODE,
    GCDE as GCDE,
    INSITE as INSITE,
    TECDE as TECDE,
    TESARCDE as TESARCDE,
    LipCDE as LipCDE,
    LipSCDE as LipSCDE,
    SCIPNet as SCIPNet,
)
from .estimators.spillover import graph_effects as graph_effects
from .heads.epistemic import trim as trim
from .plotting import plot as plot
from .plotting.graph import plot_graph as plot_graph
from .plotting.responses import plot_dose_response as plot_dose_response, plot_timing as plot_timing
from .records import (
    Cohort as Cohort,
    DataError as DataError,
    Plan as Plan,
    load_cohort as load_cohort,
    read_events as read_events,
    read_meds as read_meds,
    read_mimic as read_mimic,
    read_nonmem as read_nonmem,
    read_omop as read_omop,
    read_periods as read_periods,
    read_visits as read_visits,
    read_xarray as read_xarray,
)
from .reporting import report as report
from .solving import (
    Brownian as Brownian,
    Control as Control,
    MLPField as MLPField,
    Solution as Solution,
    Solver as Solver,
    SolverError as SolverError,
    SurpriseJump as SurpriseJump,
    Terms as Terms,
    schedule as schedule,
    solve as solve,
)
from .streaming.stream import Stream as Stream
from .training.settings import TrainingSettings as TrainingSettings
