"""Graphs on cohorts, what neighbours pass on, and the simulators' oracles."""

import numpy as np
import pandas as pd
import pytest

import cdeite
from cdeite import DataError, Plan
from cdeite.training.checkpoints import fingerprint
from irregular_data.aggregation import Rows, aggregate
from irregular_data.graph import Graph
from irregular_data.neighbours import Neighbours
from irregular_data.scaling import Scaling


def edges(*rows):
    return pd.DataFrame(rows, columns=["source", "target", "weight", "time"][: len(rows[0])])


@pytest.fixture
def cohort():
    rows = [(name, time, "y", 1.0 + time) for name in "abcd" for time in (0, 4)]
    rows += [("a", 1, "shot", 8), ("b", 2.5, "shot", 4), ("a", 0.5, "drip", 2), ("b", 1, "diet", "low")]
    table = pd.DataFrame(rows, columns=["subject", "time", "variable", "value"])
    kinds = {"shot": "bolus", "drip": "rate", "diet": "choice"}
    return cdeite.read_events(table, outcomes=["y"], treatments=kinds, time_unit="day")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (edges(("a", "b"), ("a", "z")), "row 2: the target 'z' is not in the cohort"),
        (edges(("a", "b", -1)), "row 1: the weight is -1"),
        (edges(("a", "b", "heavy")), "the weight is 'heavy'"),
        (edges(("a", "b", 1), ("b", "a", 1), ("a", "b", 2)), "row 3: the edge from 'a' to 'b' is a duplicate"),
        (edges(("a", "a")), "'a' is joined to itself"),
        (edges(("a", "b", 1, "2026-01-01")), "the time is '2026-01-01', but the cohort's times"),
        (pd.DataFrame({"from": ["a"], "target": ["b"]}), "no column 'source'"),
    ],
)
def test_bad_edges_are_named(cohort, table, message):
    with pytest.raises(DataError, match=message):
        cohort.with_graph(table)


def test_a_graph_survives_subsets_and_files(cohort, tmp_path):
    edges(("a", "b", 1, 0), ("d", "b", 2, 0), ("d", "b", 3, 1)).to_csv(tmp_path / "edges.csv", index=False)
    cohort.with_graph(tmp_path / "edges.csv").subset(["b", "d"]).save(tmp_path / "cohort")
    loaded = cdeite.load_cohort(tmp_path / "cohort")
    np.testing.assert_array_equal(loaded.graph, [[1, 1], [0, 0], [2, 3], [0, 1]])
    assert "1 directed edges, changing in time" in repr(loaded)
    assert loaded.with_graph(None).graph is None


def test_a_checkpoint_is_for_one_graph(cohort):
    one, other = (fingerprint(cohort.with_graph(edges(("a", target))), "") for target in "bc")
    assert one != other


def test_neighbours_arrive_as_weighted_means(cohort):
    linked = cohort.with_graph(edges(("a", "c", 1, 0), ("b", "c", 3, 0), ("a", "c", 0, 3)))
    rows = Neighbours(Scaling.of(cohort)).record(linked, cohort.last).to_frame().dropna(subset="time")
    rows = rows[rows["variable"].str.startswith("neighbours'")]
    assert set(rows["subject"]) == {"c"}
    found = {name: part[["time", "value"]].values.tolist() for name, part in rows.groupby("variable", observed=True)}
    assert found["neighbours' shot"] == [[1, 2], [2.5, 3]]
    assert found["neighbours' drip"] == [[0.5, 0.5], [3, 0]]
    assert found["neighbours' diet = low"] == [[1, 0.75], [3, 1]]


def test_aggregated_levels_match_a_matrix_product():
    random, count = np.random.default_rng(0), 12
    source, target, time = np.unique(random.integers(count, size=(3, 150)), axis=1)
    graph = Graph.sorted(source, target, random.random(len(time)).round(1), time)
    sent = Rows.merged(Rows(random.integers(count, size=80), 12 * random.random(80), np.zeros(80), random.random(80)))
    received = aggregate(graph, sent, np.array([True]), np.full(count, 2.0), np.full(count, 12.0))

    def levels(rows, now):
        return np.array(
            [np.append(0, rows.value[(rows.owner == one) & (rows.time <= now)])[-1] for one in range(count)]
        )

    for now in (2, 3.5, 7, 12):
        expected = graph.at(np.full(count, now)).averaging(count) @ levels(sent, now)
        np.testing.assert_allclose(levels(received, now), expected, atol=1e-12)


def test_blocks_keep_neighbours_and_persons_together():
    graph = cdeite.datasets.vaccination(2000).cohort.graph
    blocks = graph.blocks(np.arange(2000))
    assert np.bincount(blocks).max() < 100
    assert (blocks[graph.source] == blocks[graph.target]).mean() > 10 / (blocks.max() + 1)  # Ten times chance.
    pairs = graph.blocks(np.arange(2000) // 2)
    np.testing.assert_array_equal(pairs[::2], pairs[1::2])


@pytest.mark.parametrize(("name", "options"), [("vaccination", {}), ("tumour_regions", {"drift": 1, "days": 20})])
def test_an_oracle_replays_the_record(name, options):
    simulation = getattr(cdeite.datasets, name)(40, **options)
    cohort = simulation.cohort
    replayed = simulation.predict(at=8, after=5, plans={"observed": Plan.observed()})["draw"]
    np.testing.assert_allclose(replayed.squeeze(), cohort.value[(cohort.time == 13) & (cohort.variable == 0)])


def test_true_effects_are_contrasts_of_plans():
    simulation, dose = cdeite.datasets.vaccination(40, spillover=3, contagion=0.1), Plan().bolus("vaccine", 1)
    question = {"at": {7: 4}, "after": [1, 4]}
    effects = simulation.graph_effects(dose, versus=Plan(), **question)["mean"]
    for name, plan, versus in (("direct", {7: dose}, Plan()), ("spillover", dose, {7: dose})):
        np.testing.assert_allclose(effects.sel(effect=name), simulation.effect(plan, versus=versus, **question)["mean"])
    assert (effects > 0).all()
    unlinked = cdeite.datasets.vaccination(40, spillover=0).graph_effects(dose, versus=Plan(), at=4, after=4)
    assert (unlinked["mean"].sel(effect="spillover") == 0).all()
