"""Known treatments and outcomes laid over real covariates, after Melnychuk et al. (2022)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from cdeite.datasets.overlay_outcomes import SyntheticOutcomes, covariate_terms, require_room
from cdeite.datasets.policy import DosingPolicy, FixedDose, Values
from cdeite.datasets.real_covariates import as_covariates, carried_forward, drivers, known_at, snapped, usual_gap
from cdeite.datasets.recorder import Recorder
from cdeite.datasets.simulation import Simulation, generator, require_whole
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError
from irregular_data.plan import Plan
from irregular_data.variables import Variable

OUTCOMES = tuple(Variable(name, "outcome", "continuous") for name in ("y1", "y2"))
TREATMENTS = tuple(Variable(name, "treatment", "bolus") for name in ("a1", "a2", "a3"))
HORIZON = 5  # Steps.


def semi_synthetic(
    cohort: Cohort,
    *,
    seed: int = 0,
    world: int = 0,
    confounding: float = 1.0,
    covariates: Sequence[str] | None = None,
    step: float | None = None,
    steps: int = 100,
    missing: float = 0.0,
) -> Simulation:
    """Two outcomes and three treatments, once a `step`, beside a real cohort's measurements at their own times.

    Subject i is `cohort.subjects[i]`, and its time counts from the start of its record. Real outcomes become
    covariates, and real treatments are left out. Covariates are standardised over `cohort`, so simulate once and take
    training and test subjects with `Simulation.split`.
    A time within a step reads that step's outcome, and a dose within a step first shows on the next.

    Args:
        cohort: The real records.
        seed: Draws each subject's trend, process, errors and doses.
        world: Draws the functions through which covariates move outcomes and treatment.
        confounding: Multiplies the log odds of treatment, which read recorded values only.
        covariates: Those that drive the simulation; by default the six most often measured.
        step: In the cohort's time unit; by default the median gap between measurements of a driving covariate.
        steps: Records are cut after this many steps.
        missing: The probability that an outcome goes unmeasured at a step after the first.

    Returns:
        A simulation whose `mean` is the true outcome given the subject's trend, Gaussian process and real covariates,
        those after the decision too. `draw` adds the subject's own measurement error.

    Example:
        >>> train, test = cdeite.datasets.semi_synthetic(cohort, step=1).split(0.75)
        >>> train.cohort.names("outcome")
        ['y1', 'y2']
    """
    if not isinstance(cohort, Cohort):
        raise DataError(f"semi_synthetic needs a Cohort, not a {type(cohort).__name__}. Read one with read_events.")
    rng = generator(len(cohort), seed, confounding=confounding, missing=missing)
    require_whole(0, world=world)
    require_whole(1, steps=steps)
    real = as_covariates(cohort, [variable.name for variable in OUTCOMES + TREATMENTS])
    driving = drivers(real, covariates)
    step = usual_gap(real, driving) if step is None else real.clock.duration(step, "step")
    if step == 0 or missing >= 1:
        raise DataError(f"Got step={step:g} and missing={missing}. Give a step above 0, and a probability below 1.")
    real = snapped(real, step)
    end = np.minimum(real.last, steps * step)
    require_room(end.max() / step, len(real), "Give fewer `steps` or subjects.")
    real = real.where(known_at(real) <= end[real.owner])
    grid = step * np.arange(np.ceil(end.max() / step) + 1)
    outcomes = SyntheticOutcomes(covariate_terms(carried_forward(real, driving, grid), world), step, seed)

    recorder = Recorder(OUTCOMES + real.variables + TREATMENTS, real.time_unit)
    # One range for all, since a range set by a subject's own length would look ahead.
    at = step * rng.integers(1, max(2, int(np.median(end) / step) - HORIZON + 1), len(real))
    recorder.events.add(subject=real.owner, time=real.time, variable=real.variable + len(OUTCOMES), value=real.value)
    _measure_and_treat(recorder, outcomes, grid, end, confounding, missing, rng)

    plans = {"none": Plan()} | {one.name: Plan().bolus(one.name, 1) for one in TREATMENTS}
    simulation = recorder.finish(dict(real.static.items()), end, at, HORIZON * step, plans, outcomes)
    made, reported = simulation.cohort, None
    if real.reported is not None:
        reported, order = made.time.copy(), np.lexsort((real.variable, real.time, real.owner))
        reported[~made.is_treatment & (made.variable >= len(OUTCOMES))] = real.reported[order]
    return replace(simulation, cohort=replace(made, reported=reported, person=real.person))


def _measure_and_treat(
    recorder: Recorder,
    outcomes: SyntheticOutcomes,
    grid: Float[np.ndarray, " steps"],
    end: Values,
    confounding: float,
    missing: float,
    rng: np.random.Generator,
) -> None:
    subjects, (path, errors) = np.arange(len(end)), outcomes.untreated(len(grid))
    latest = np.empty_like(path)  # Decisions read the latest measurements, never the true `path`.
    first_treatment = len(recorder.variables) - len(TREATMENTS)
    for now, time in enumerate(grid):
        unseen = (rng.random(path[now].shape) < missing) & (now > 0)
        values, rows = np.where(unseen, np.nan, path[now] + errors[now]), subjects[time <= end]
        for variable, value in enumerate(values[rows].T):
            recorder.measure(rows, grid[max(now - 1, 0)], time, variable, value, (1 - missing) / outcomes.step)
        latest[now] = np.where(unseen, latest[now - 1], values)
        propensity, rows = expit(confounding * outcomes.log_odds(subjects, latest, now)), subjects[time < end]
        given = (rng.random(propensity.shape) < propensity) & (time < end)[:, None]
        outcomes.give(subjects, path, now, given)
        for index, dose in enumerate(np.where(given[rows], 1.0, np.nan).T):
            policy, variable = DosingPolicy(propensity[rows, index], FixedDose(1.0)), first_treatment + index
            recorder.treat(rows, None, time, variable, dose, policy, DosingPolicy(0.5, policy.dose))
