"""The three systems of CF-ODE (De Brouwer, Gonzalez and Hyland, 2022).

Each oracle conditions on the subject's hidden state and parameters, so `mean` is the noise-free outcome.
"""

import numpy as np
from scipy.special import expit

from cdeite.datasets.one_decision import DosedODE, State, Study
from cdeite.datasets.policy import Values
from cdeite.datasets.simulation import Simulation, generator
from irregular_data.variables import Variable


def pendulum(
    subjects: int, *, seed: int = 0, confounding: float = 8.0, noise: float = 0.0, irregular: bool = False
) -> Simulation:
    """The angle of a linear oscillator over 15 s, whose gravity a bolus shakes at 10 s.

    Args:
        subjects: How many to simulate.
        seed: The same seed gives the same cohort.
        confounding: How strongly a small first swing brings treatment. 0 randomises it.
        noise: The standard deviation of a measurement's error, in radians.
        irregular: Whether visits after the first follow a Poisson process, in place of a grid.

    Returns:
        A simulation whose oracle conditions on the hidden length and state.

    Example:
        >>> cdeite.datasets.pendulum(2).at
        {0: 10.0, 1: 10.0}
    """
    rng = generator(subjects, seed, confounding=confounding, noise=noise)
    length, angle = rng.uniform(0.5, 4.5, subjects), rng.uniform(0.5, 1.5, subjects)
    system = DosedODE(
        variables=(Variable("angle", "outcome", "auto", unit="rad"), Variable("shake", "treatment", "bolus")),
        start=np.stack([angle, np.zeros(subjects)]),
        parameters=length[None],
        field=lambda state, length, drive: [state[1], -9.81 / length[0] * (1 + drive) * state[0]],
        pulse=lambda since: 10 * np.exp(-since) * np.sin(since),
        noise=(noise,),
        seed=seed,
    )
    study = Study("second", visits=31, end=15.0, decision=10.0, horizon=2.5)
    return study.run(system, expit(-confounding * (angle - 1)), {}, irregular, rng)


def cardiovascular(
    subjects: int, *, seed: int = 0, confounding: float = 10.0, noise: float = 0.0, irregular: bool = False
) -> Simulation:
    """Venous and arterial pressure over 25 s, with a fluid bolus or none at 15 s.

    Args:
        subjects: How many to simulate.
        seed: The same seed gives the same cohort.
        confounding: How strongly the first arterial pressure, which sets the response, brings fluid. 0 randomises it.
        noise: The standard deviation of a measurement's error, in 10 mmHg (venous) and 100 mmHg (arterial).
        irregular: Whether visits after the first follow a Poisson process, in place of a grid.

    Returns:
        A simulation whose oracle conditions on the hidden compliance and state.

    Example:
        >>> cdeite.datasets.cardiovascular(2).cohort.names("outcome")
        ['venous']
    """
    rng = generator(subjects, seed, confounding=confounding, noise=noise)
    start = rng.uniform((3, 75, 0.15, 90), (7, 85, 0.25, 100), (subjects, 4)).T
    rank = (start[1] - 75) / 10
    inflow = 0.1 * (4.5 - rank) ** 4 * np.cos(5 * rank + 2.3) ** 2
    system = DosedODE(
        variables=(
            Variable("venous", "outcome", "auto", unit="mmHg"),
            Variable("arterial", "covariate", "auto", unit="mmHg"),
            Variable("fluid", "treatment", "bolus"),
        ),
        start=start,
        parameters=np.stack([rng.uniform(10, 110, subjects), inflow]),
        field=_circulation,
        pulse=lambda since: np.exp(-((since / 5 - 1) ** 2)),
        noise=(10 * noise, 100 * noise),
        seed=seed,
    )
    study = Study("second", visits=26, end=25.0, decision=15.0, horizon=10.0)
    return study.run(system, expit(confounding * (rank - 0.5)), {}, irregular, rng)


def dexamethasone(
    subjects: int,
    *,
    seed: int = 0,
    confounding: float = 10.0,
    noise: float = 0.0,
    irregular: bool = False,
    show_sensitivity: bool = False,
) -> Simulation:
    """The immune response to a virus over one day, under an infusion that a bolus starts at 0.5.

    Args:
        subjects: How many to simulate.
        seed: The same seed gives the same cohort.
        confounding: How strongly sensitivity to the drug prevents treatment. 0 randomises it.
        noise: The standard deviation of a measurement's error.
        irregular: Whether visits after the first follow a Poisson process, in place of a grid.
        show_sensitivity: Whether the sensitivity is a static feature. The history barely shows it, so otherwise it
            is a hidden confounder.

    Returns:
        A simulation whose oracle conditions on the hidden sensitivity and state.

    Example:
        >>> list(cdeite.datasets.dexamethasone(2, show_sensitivity=True).cohort.static)
        ['sensitivity']
    """
    rng = generator(subjects, seed, confounding=confounding, noise=noise)
    start = rng.exponential((10, 10, 0.01, 0.01, 10), (subjects, 5)).T
    start[4] = np.log(start[4])  # The viral load falls too steeply to integrate as it is.
    sensitivity = rng.uniform(1, 16, subjects)
    system = DosedODE(
        variables=(
            Variable("innate", "outcome", "auto"),
            Variable("adaptive", "covariate", "auto"),
            Variable("dexamethasone", "treatment", "bolus"),
        ),
        start=start,
        parameters=sensitivity[None],
        field=_immunity,
        pulse=lambda since: np.full_like(since, 10),
        noise=(noise, noise),
        seed=seed,
    )
    study = Study("day", visits=30, end=1.0, decision=0.5, horizon=0.35)
    static = {"sensitivity": sensitivity} if show_sensitivity else {}
    return study.run(system, expit(-confounding * ((sensitivity - 1) / 15 - 0.5)), static, irregular, rng)


def _circulation(state: State, parameters: State, drive: Values) -> list[Values]:
    (venous, arterial, tone, stroke), (compliance, inflow) = state, parameters
    heart_rate, resistance = 2 / 3 + tone * (3 - 2 / 3), 0.5335 + tone * (2.134 - 0.5335)
    flow, fluid = stroke * heart_rate - (arterial - venous) / resistance, inflow * drive
    return [(fluid - flow) / compliance, flow / 4, (expit(-0.1838 * (arterial - 70)) - tone) / 20, 0.1 * fluid]


def _immunity(state: State, parameters: State, drive: Values) -> list[Values]:
    (innate, adaptive, tissue, plasma, log_virus), (sensitivity,) = state, parameters
    activation = 0.2 * np.exp(log_virus) * (1 + innate) + innate**2 / (1 + innate**2)
    return [
        activation - innate * (1 + sensitivity * tissue),
        innate,
        plasma - tissue,
        drive - plasma,
        4 - 0.1 * innate - 0.1 * adaptive**8,
    ]
