"""Records from the systems of `unseen_systems.py`, and their expected outcomes by a particle filter."""

import numpy as np
import pandas as pd
from scipy.special import expit
from unseen_systems import Reading, System, Values

PARTICLES = 24_000
THINNING = 4  # One particle in so many is run on under the plans.
KERNEL = 0.2  # The width of the traits' jitter, in posterior standard deviations.


def initial(system: System, normal) -> Values:
    x = Values(**{name: normal() for name in (*system.traits, *system.wander)})
    zero = 0 * normal()
    rest = dict.fromkeys(system.treatments, 0) | system.start(x)
    return Values(**vars(x), **{name: zero + value for name, value in rest.items()})


def advance(system: System, x: Values, time, step, normal) -> None:
    state = vars(x)
    state |= {name: state[name] + step * slope for name, slope in system.drift(x, time).items()}
    for name, constant in system.wander.items():
        kept = np.e ** (-step / constant)
        state[name] = kept * state[name] + (1 - kept**2) ** 0.5 * normal()


def give(system: System, x: Values, name: str, amount) -> None:
    held = getattr(x, name)
    setattr(x, name, np.where(np.isnan(amount), held, amount + held * (system.treatments[name] == "bolus")))


def draw(reading: Reading, x: Values, rng: np.random.Generator) -> np.ndarray:
    mean = reading.mean(x)
    if reading.categories:
        return np.ceil(rng.logistic(mean, reading.noise)).clip(0, len(reading.categories) - 1)
    return mean * rng.lognormal(-(reading.noise**2) / 2, reading.noise, len(mean))


def log_likelihood(reading: Reading, x: Values, value: float) -> np.ndarray:
    mean = reading.mean(x)
    if reading.categories:
        cuts = [-np.inf, *range(len(reading.categories) - 1), np.inf]
        below, above = (expit((cuts[int(value) + side] - mean) / reading.noise) for side in (0, 1))
        return np.log(above - below + 1e-12)
    return -((np.log(value / mean) / reading.noise + reading.noise / 2) ** 2) / 2


def simulate(system: System, subjects: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The time and each variable over (step, subject), NaN where unrecorded. Uneven steps keep visits off any grid."""
    steps = system.step * rng.uniform(0.5, 1.5, (round(system.duration / system.step), subjects))
    names, x = [*system.readings, *system.treatments], initial(system, lambda: rng.normal(size=subjects))
    record = {name: np.full(steps.shape, np.nan) for name in names}
    last, age = (Values(**{name: np.full(subjects, value) for name in names}) for value in (0.0, np.inf))
    times, outcome = steps.cumsum(0) - steps, names[0]

    def note(k, name, value):
        seen = ~np.isnan(value)
        record[name][k], getattr(last, name)[seen], getattr(age, name)[seen] = value, value[seen], 0

    for k, step in enumerate(steps):
        for name, reading in system.readings.items():
            seen = (k == 0) | (rng.random(subjects) < reading.rate(last) * system.step)
            note(k, name, np.where(seen, draw(reading, x, rng), np.nan))
        decides = (getattr(age, outcome) == 0) | (rng.random(subjects) < system.rounds * system.step)
        for name, amount in system.care(last, age, rng).items():
            note(k, name, np.where(decides, amount, np.nan))
            give(system, x, name, record[name][k])
        advance(system, x, times[k], step, lambda: rng.normal(size=subjects))
        age = Values(**{name: value + step for name, value in vars(age).items()})
    return record | {"time": times, "static": getattr(x, system.traits[0])}


def table(system: System, record: dict[str, np.ndarray], rng: np.random.Generator) -> pd.DataFrame:
    """The record as `read_events` takes it, with the irrelevant variables added."""
    times, (name, mean, spread) = record["time"], system.static
    subjects = np.arange(times.shape[1])
    parts = [pd.DataFrame({"subject": subjects, "variable": name, "value": mean + spread * record["static"]})]

    def add(name, seen, values, categories=()):
        values = np.array(categories, object)[values.astype(int)] if categories else values
        parts.append(pd.DataFrame({"subject": seen[1], "time": times[seen], "variable": name, "value": values}))

    for name in (*system.readings, *system.treatments):
        seen = np.nonzero(~np.isnan(record[name]))
        add(name, seen, record[name][seen], system.readings[name].categories if name in system.readings else ())
    # Panels of ten share their times and a slow wave. Some are drawn less often than the laboratory value, most more.
    for panel, draws in enumerate(np.linspace(2, 9, system.irrelevant // 10)):
        seen = np.nonzero(rng.random(times.shape) < draws / len(times))
        angle = rng.uniform(4, 20, len(subjects))[seen[1]] * times[seen] / system.duration
        wave = np.sin(angle + rng.uniform(0, 2 * np.pi, len(subjects))[seen[1]])
        for member in range(10):
            z = 0.7 * rng.normal(size=len(subjects))[seen[1]] + rng.normal(0.1 * member * wave, 0.4)
            kinds = [(np.digitize(z, [0, 1]), ("low", "middle", "high")), (20 * np.exp(z),), (50 + 8 * z,)]
            add(f"test_{panel}{member}", seen, *kinds[(member > 0) + (member > 4)])
    return pd.concat(parts, ignore_index=True)


def expected(system: System, record: dict[str, np.ndarray], subject: int, decision: int, rng) -> np.ndarray:
    """The mean outcome over (plan, after), given the readings up to step `decision` and the doses before it.

    Visits and doses depend on recorded values alone, so they add nothing to the weights.
    """
    pool = rng.standard_normal(8 * PARTICLES, np.float32)  # Slices of it cost far less than fresh draws.

    def normal(size=PARTICLES):
        return pool[(first := rng.integers(len(pool) - size)) : first + size]

    def fresh():
        return rng.standard_normal(PARTICLES, np.float32)

    def resampled(weight, size):
        counts = np.diff(
            np.floor(weight.cumsum(dtype=float) / weight.sum(dtype=float) * size + rng.random()), prepend=0
        )
        chosen = np.repeat(np.arange(PARTICLES), counts.astype(int))
        return Values(**{name: value[chosen] for name, value in vars(x).items()})

    own = {name: record[name][:, subject].tolist() for name in ("time", *system.readings, *system.treatments)}
    known, *hidden = system.traits
    x, log_weight, times = initial(system, fresh), np.zeros(PARTICLES, np.float32), own["time"]
    getattr(x, known)[:] = record["static"][subject]
    for k in range(decision + 1):
        seen = [name for name in system.readings if not np.isnan(own[name][k])]
        if seen:
            log_weight += sum(log_likelihood(system.readings[name], x, own[name][k]) for name in seen)
            weight = np.exp(log_weight - log_weight.max())
        if k == decision:
            break
        if seen and weight.sum() ** 2 < 0.4 * PARTICLES * (weight**2).sum():
            x, log_weight = resampled(weight, PARTICLES), 0 * log_weight
            # Liu and West's kernel renews the traits, and keeps their mean and covariance.
            traits = np.array([getattr(x, name) for name in hidden])
            centred = traits - traits.mean(1, keepdims=True)
            covariance = centred @ centred.T / PARTICLES + np.eye(len(hidden), dtype=np.float32) / 1e4
            jitter = np.linalg.cholesky(covariance) @ np.array([normal() for _ in hidden])
            vars(x).update(zip(hidden, traits + ((1 - KERNEL**2) ** 0.5 - 1) * centred + KERNEL * jitter, strict=True))
        for name in system.treatments:
            if not np.isnan(own[name][k]):
                give(system, x, name, own[name][k])
        advance(system, x, times[k], times[k + 1] - times[k], normal)

    size, outcome = PARTICLES // THINNING, next(iter(system.readings.values()))
    x = Values(
        **{name: np.tile(value, (len(system.plans), 1)) for name, value in vars(resampled(weight, size)).items()}
    )
    for name, kind in system.treatments.items():
        getattr(x, name)[:] *= kind == "bolus"
    means = []
    for k in range(round(max(system.after) / system.step)):
        for row, orders in enumerate(system.plans.values()):
            for name, amount, when in orders:
                if round(when / system.step) == k:
                    give(
                        system,
                        x,
                        name,
                        np.where(np.arange(len(system.plans)) == row, amount, np.nan).astype("f4")[:, None],
                    )
        advance(system, x, times[decision] + k * system.step, system.step, lambda: normal(size))  # Plans share noise.
        means.append(outcome.mean(x).mean(1, dtype=float))
    return np.transpose([means[round(after / system.step) - 1] for after in system.after])
