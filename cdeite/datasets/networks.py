"""Simulators whose units affect their neighbours: vaccination on a network, and the regions of a tumour."""

from numbers import Integral

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import expit

from cdeite.datasets import tumour_care
from cdeite.datasets.network_days import Days, NetworkSimulation, State, both_ways
from cdeite.datasets.policy import Values
from cdeite.datasets.simulation import generator
from cdeite.datasets.tumour_growth import CAPACITY, MAX_DIAMETER, MAX_VOLUME, Tumours, diameter
from irregular_data.errors import DataError
from irregular_data.plan import Plan
from irregular_data.variables import Variable

VARIABLES = (Variable("immunity", "outcome", "auto"), Variable("vaccine", "treatment", "bolus"))
PLANS = {"none": Plan(), "once": Plan().bolus("vaccine", 1), "daily": Plan().bolus("vaccine", 1, every=1)}
TOPICS, COMMUNITY, INSIDE = 10, 25, 0.8  # Static features; a community's size; the share of links within it.
STAGES = np.array([(1.5, 0.1, 3), (4.5, 3, 6), (8, 6, 10)])  # The first outcome's centre and limits.
REGIONS, SHORTCUTS = 15, 3  # Of each tumour: a ring, and random links across it.


def vaccination(
    subjects: int,
    *,
    seed: int = 0,
    confounding: float = 0.3,
    spillover: float = 1.0,
    contagion: float = 0.0,
    degree: int = 6,
    observed: float = 1.0,
) -> NetworkSimulation:
    """Fourteen days on a network of communities, after Jiang and others (2023).

    Low recent immunity, a subject's own or its neighbours', brings doses (`confounding`). A dose raises immunity by
    3% a day, halving daily. `spillover` scales all that neighbours do: at 1 their doses count a third as much as a
    subject's own. `contagion` is a further daily pull, in logs, towards their mean immunity. `degree` is the mean
    number of neighbours, and `observed` the chance of a measurement on any day but the first.
    """
    rng = generator(subjects, seed, confounding=confounding, spillover=spillover, contagion=contagion, degree=degree)
    community = np.arange(subjects) // COMMUNITY
    one = rng.integers(subjects, size=int(subjects * degree / 2))
    near = (community[one] * COMMUNITY + rng.integers(COMMUNITY, size=len(one))) % subjects
    graph = both_ways(one, np.where(rng.random(len(one)) < INSIDE, near, rng.integers(subjects, size=len(one))))
    topics = rng.gamma(1 + 2.0 * (np.arange(TOPICS) == community[:, None] % TOPICS))
    topics /= topics.sum(1, keepdims=True)
    leaning, vigour = rng.uniform(-1, 1, (2, TOPICS)) @ topics.T
    centre, lowest, highest = STAGES[rng.integers(len(STAGES), size=subjects)].T

    def step(mean: csr_array, level: State, drug: State, doses: State, noise: State) -> tuple[State, State]:
        drug, around = drug / 2 + doses[0], _around(mean, level)
        own = 0.001 * (vigour[:, None] - np.log10(10 / level)) + 0.03 * drug
        theirs = 0.001 / 3 * (mean @ vigour[:, None] - np.log10(10 / around) * (mean.sum(1)[:, None] > 0))
        change = own + spillover * (theirs + 0.01 * (mean @ drug)) + contagion * np.log(around / level)
        return np.clip(level * (1 + change + noise), 0.1, 10), drug

    def urge(mean: csr_array, seen: State) -> Values:
        recent = seen[-6:].mean(0)
        return 10 - recent - _around(mean, recent[:, None])[:, 0] + leaning + mean @ leaning / 3

    days = Days(VARIABLES, graph, np.clip(rng.normal(centre), lowest, highest), step, seed)
    static = {f"topic{index}": column for index, column in enumerate(topics.T)}
    return days.run(rng, lambda *known: expit(confounding * urge(*known)), (1.0,), observed, 14, 9, static, PLANS)


def tumour_regions(
    subjects: int,
    *,
    seed: int = 0,
    confounding: float = 2.0,
    spillover: float = 0.3,
    contagion: float = 0.05,
    drift: float = 0.0,
    observed: float = 1.0,
    days: int = 60,
) -> NetworkSimulation:
    """Regions that each grow as a `tumour` does, 15 to a patient. This coupling is ours, and no paper's.

    A region also suffers the share `spillover` of its neighbours' mean kill, and is drawn to their mean volume
    (`contagion`). Large regions with large neighbours are treated more. With `drift`, each edge gets a new
    log-normal weight of that spread every ten days.
    """
    rng = generator(subjects, seed, confounding=confounding, spillover=spillover, contagion=contagion, drift=drift)
    if not isinstance(days, Integral) or days < 2:
        raise DataError(f"days={days!r} must be a whole number of at least 2.")
    tumours, patient = Tumours.draw(rng, subjects), np.arange(subjects) // REGIONS
    one = np.append(np.arange(subjects), rng.integers(subjects, size=subjects * SHORTCUTS // REGIONS))
    hop = np.where(np.arange(len(one)) < subjects, 1, rng.integers(2, REGIONS - 1, len(one)))
    graph = both_ways(one, patient[one] * REGIONS + (one + hop) % np.bincount(patient)[patient[one]])
    if drift:
        source, target, time = np.broadcast_arrays(graph.source, graph.target, np.arange(0.0, days, 10)[:, None])
        graph = graph.sorted(source.ravel(), target.ravel(), rng.lognormal(0, drift, time.size), time.ravel())

    def step(mean: csr_array, volume: State, drug: State, doses: State, noise: State) -> tuple[State, State]:
        drug, radio = drug / 2 + doses[0], doses[1]
        kill = tumours.chemo_kill[:, None] * drug + tumours.radio_kill[:, None] * (radio + radio**2 / 10)
        change = tumours.growth[:, None] * np.log(CAPACITY / volume) - kill - spillover * (mean @ kill)
        change += contagion * (_around(mean, volume) - volume) / MAX_VOLUME
        return np.clip(volume * (1 + change + noise), 1e-6, MAX_VOLUME), drug

    def chance(mean: csr_array, seen: State) -> Values:
        size = diameter(seen[-tumour_care.WINDOW :]).mean(0)[:, None]
        return expit(confounding * ((0.75 * size + 0.25 * _around(mean, size))[:, 0] / MAX_DIAMETER - 0.5))

    world = Days(tumour_care.VARIABLES, graph, tumours.first_volume, step, seed, patient)
    static = {"type": pd.Categorical.from_codes(tumours.kind, ["I", "II", "III"])}
    return world.run(rng, chance, tumour_care.DOSES, observed, days, min(days // 2, 10), static, tumour_care.PLANS)


def _around(mean: csr_array, values: State) -> State:
    """The neighbours' mean, or a unit's own value if it has none."""
    return np.where(mean.sum(1)[:, None] > 0, mean @ values, values)
