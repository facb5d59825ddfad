"""Known treatments and outcomes laid over real covariates, after Melnychuk et al. (2022)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from cdeite.datasets.overlay_outcomes import Outcomes, covariate_terms, require_room
from cdeite.datasets.policy import Fixed, Policy, Values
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
    """Two outcomes and three treatments, once a `step`, beside the real measurements at their own times.

    Subject i is `cohort.subjects[i]`, its time counts from the start of its record, and it is followed for at most
    `steps`. Real outcomes become covariates, and real treatments are left out. Covariates are standardised over
    `cohort`, so simulate once and take training and test subjects with `Simulation.split`.

    `mean` is the true outcome given the subject's whole course: its trend, its Gaussian process and its real
    covariates, those after the decision too. `draw` adds the subject's own measurement error.
    A time within a step reads that step's outcome, and a dose within a step first shows on the next.

    Args:
        seed: Draws each subject's trend, process, errors and doses.
        world: Draws the functions through which covariates move outcomes and treatment.
        confounding: Multiplies the log odds of treatment, which read recorded values only.
        covariates: Those that drive the simulation; by default the six most often measured.
        step: In the cohort's time unit; by default the median gap between measurements of a driving covariate.
        missing: The chance that an outcome goes unmeasured at a step after the first.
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
        raise DataError(f"Got step={step:g} and missing={missing}. Give a step above 0, and a chance below 1.")
    real = snapped(real, step)
    end = np.minimum(real.last, steps * step)
    require_room(end.max() / step, len(real), "Give fewer `steps` or subjects.")
    real = real.where(known_at(real) <= end[real.owner])
    grid = step * np.arange(np.ceil(end.max() / step) + 1)
    outcomes = Outcomes(covariate_terms(carried_forward(real, driving, grid), world), step, seed)

    recorder = Recorder(OUTCOMES + real.variables + TREATMENTS, real.time_unit)
    order = np.lexsort((real.variable, real.time, real.owner))
    # One range for all, since a range set by a subject's own length would look ahead.
    at = step * rng.integers(1, max(2, int(np.median(end) / step) - HORIZON + 1), len(real))
    recorded = _measure_and_treat(outcomes, grid, end, confounding, missing, rng)
    # Rows that share a time stay in the order they are added.
    for now, (values, _, _) in enumerate(recorded):
        rows = np.flatnonzero(grid[now] <= end)
        for index, value in enumerate(values[rows].T):
            recorder.measure(rows, grid[max(now - 1, 0)], grid[now], index, value, (1 - missing) / step)
    recorder.events.add(
        subject=real.owner[order],
        time=real.time[order],
        variable=real.variable[order] + len(OUTCOMES),
        value=real.value[order],
    )
    for time, (_, chances, doses) in zip(grid, recorded, strict=True):
        rows = np.flatnonzero(time < end)
        for index in range(len(TREATMENTS)):
            policy, variable = Policy(chances[rows, index], Fixed(1.0)), len(OUTCOMES + real.variables) + index
            recorder.treat(rows, None, time, variable, doses[rows, index], policy, Policy(0.5, policy.dose))

    plans = {"none": Plan()} | {one.name: Plan().bolus(one.name, 1) for one in TREATMENTS}
    simulation = recorder.finish(dict(real.static.items()), end, at, HORIZON * step, plans, outcomes)
    made, reported = simulation.cohort, None
    if real.reported is not None:
        reported = made.time.copy()
        reported[~made.is_treatment & (made.variable >= len(OUTCOMES))] = real.reported[order]
    return replace(simulation, cohort=replace(made, reported=reported, person=real.person))


def _measure_and_treat(
    outcomes: Outcomes,
    grid: Float[np.ndarray, " steps"],
    end: Values,
    confounding: float,
    missing: float,
    rng: np.random.Generator,
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each step's measurements, chances of treatment and doses, by subject. NaN is none."""
    subjects, (path, errors) = np.arange(len(end)), outcomes.untreated(len(grid))
    latest, recorded = np.empty_like(path), []  # Decisions read `latest`, never `path`.
    for now, time in enumerate(grid):
        unseen = (rng.random(path[now].shape) < missing) & (now > 0)
        values = np.where(unseen, np.nan, path[now] + errors[now])
        latest[now] = np.where(unseen, latest[now - 1], values)
        chances = expit(confounding * outcomes.need(subjects, latest, now))
        given = (rng.random(chances.shape) < chances) & (time < end)[:, None]
        outcomes.give(subjects, path, now, given)
        recorded.append((values, chances, np.where(given, 1.0, np.nan)))
    return recorded
