"""Simulators whose units affect their neighbours: vaccination on a network, and the regions of a tumour."""

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import expit

from cdeite.datasets import tumour_care
from cdeite.datasets.network_days import DailyNetwork, NetworkSimulation, State, both_ways
from cdeite.datasets.policy import Values
from cdeite.datasets.simulation import generator, require_whole
from cdeite.datasets.tumour_growth import MAX_DIAMETER, MAX_VOLUME, Tumours, diameter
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
    """Immunity over fourteen days on a network of communities, after Jiang and others (2023).

    A dose raises immunity by 3% a day, halving daily.

    Args:
        subjects: How many to simulate.
        seed: The same seed gives the same cohort.
        confounding: How strongly low recent immunity, a subject's own or its neighbours', brings doses.
        spillover: Scales all that neighbours do. At 1 their doses count a third as much as a subject's own.
        contagion: A further daily pull, in logs, towards the neighbours' mean immunity.
        degree: The mean number of neighbours.
        observed: The probability of a measurement on any day but the first.

    Returns:
        A simulation whose cohort has a graph, and which also has `graph_effects`. `mean` is the course from the true
        state with no noise after the decision.

    Example:
        >>> list(cdeite.datasets.vaccination(30, spillover=3).plans)
        ['none', 'once', 'daily']
    """
    rng = generator(subjects, seed, confounding=confounding, spillover=spillover, contagion=contagion, degree=degree)
    community = np.arange(subjects) // COMMUNITY
    one = rng.integers(subjects, size=int(subjects * degree / 2))
    near = (community[one] * COMMUNITY + rng.integers(COMMUNITY, size=len(one))) % subjects
    graph = both_ways(one, np.where(rng.random(len(one)) < INSIDE, near, rng.integers(subjects, size=len(one))))
    topics = rng.gamma(1 + 2.0 * (np.arange(TOPICS) == community[:, None] % TOPICS))
    topics /= topics.sum(1, keepdims=True)
    treatment_bias, growth = rng.uniform(-1, 1, (2, TOPICS)) @ topics.T
    centre, lowest, highest = STAGES[rng.integers(len(STAGES), size=subjects)].T

    def step(mean: csr_array, level: State, drug: State, doses: State, noise: State) -> tuple[State, State]:
        drug, around = drug / 2 + doses[0], _neighbour_mean(mean, level)
        own = 0.001 * (growth[:, None] - np.log10(10 / level)) + 0.03 * drug
        theirs = 0.001 / 3 * (mean @ growth[:, None] - np.log10(10 / around) * (mean.sum(1)[:, None] > 0))
        change = own + spillover * (theirs + 0.01 * (mean @ drug)) + contagion * np.log(around / level)
        return np.clip(level * (1 + change + noise), 0.1, 10), drug

    def propensity(mean: csr_array, seen: State) -> Values:
        recent = seen[-6:].mean(0)
        need = 10 - recent - _neighbour_mean(mean, recent[:, None])[:, 0]
        return expit(confounding * (need + treatment_bias + mean @ treatment_bias / 3))

    network = DailyNetwork(VARIABLES, graph, np.clip(rng.normal(centre), lowest, highest), step, seed)
    static = {f"topic{index}": column for index, column in enumerate(topics.T)}
    return network.run(rng, propensity, (1.0,), observed, 14, 9, static, PLANS)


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

    Args:
        subjects: How many regions to simulate.
        seed: The same seed gives the same cohort.
        confounding: How strongly large size, a region's own or its neighbours', brings treatment.
        spillover: The share of its neighbours' mean cell kill that a region also suffers.
        contagion: The daily pull towards the neighbours' mean volume.
        drift: If above 0, each edge gets a new log-normal weight of this spread every ten days.
        observed: The probability of a measurement on any day but the first.
        days: The length of follow-up.

    Returns:
        A simulation whose cohort has a graph, and which also has `graph_effects`. `mean` is the course from the true
        state with no noise after the decision.

    Example:
        >>> len(set(cdeite.datasets.tumour_regions(30, days=10).cohort.person))
        2
    """
    rng = generator(subjects, seed, confounding=confounding, spillover=spillover, contagion=contagion, drift=drift)
    require_whole(2, days=days)
    tumours, patient = Tumours.draw(rng, subjects), np.arange(subjects) // REGIONS
    one = np.append(np.arange(subjects), rng.integers(subjects, size=subjects * SHORTCUTS // REGIONS))
    hop = np.where(np.arange(len(one)) < subjects, 1, rng.integers(2, REGIONS - 1, len(one)))
    graph = both_ways(one, patient[one] * REGIONS + (one + hop) % np.bincount(patient)[patient[one]])
    if drift:
        source, target, time = np.broadcast_arrays(graph.source, graph.target, np.arange(0.0, days, 10)[:, None])
        graph = graph.sorted(source.ravel(), target.ravel(), rng.lognormal(0, drift, time.size), time.ravel())

    def step(mean: csr_array, volume: State, drug: State, doses: State, noise: State) -> tuple[State, State]:
        growth, kill, drug = tumours.rates(np.s_[:, None], volume, drug, doses)
        change = growth - kill - spillover * (mean @ kill)
        change += contagion * (_neighbour_mean(mean, volume) - volume) / MAX_VOLUME
        return np.clip(volume * (1 + change + noise), 1e-6, MAX_VOLUME), drug

    def propensity(mean: csr_array, seen: State) -> Values:
        size = diameter(seen[-tumour_care.WINDOW :]).mean(0)[:, None]
        return expit(confounding * ((0.75 * size + 0.25 * _neighbour_mean(mean, size))[:, 0] / MAX_DIAMETER - 0.5))

    network = DailyNetwork(tumour_care.VARIABLES, graph, tumours.first_volume, step, seed, patient)
    static = {"type": pd.Categorical.from_codes(tumours.kind, ["I", "II", "III"])}
    at = min(days // 2, 10)
    return network.run(rng, propensity, tumour_care.DOSES, observed, days, at, static, tumour_care.PLANS)


def _neighbour_mean(mean: csr_array, values: State) -> State:
    """The neighbours' mean, or a unit's own value if it has none."""
    return np.where(mean.sum(1)[:, None] > 0, mean @ values, values)
