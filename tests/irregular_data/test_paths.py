"""Control paths and scaling."""

import numpy as np
import pandas as pd
import pytest
import torch
import torchcde

from cdeite import DataError, read_events, solve
from irregular_data.scaling import Scale


def cohort_of(rows, treatments=None):
    table = pd.DataFrame([(1, *row) for row in rows], columns=["subject", "time", "variable", "value"])
    return read_events(table, outcomes=["y"], treatments=treatments or {}, time_unit="hour")


def path(control, times):
    identity = torch.eye(control.channels)[None]
    return solve(lambda z: identity.expand(len(z), -1, -1), torch.zeros(1, control.channels), control, at=times).at[0]


def test_the_rectilinear_path_holds_values_and_never_fills_backwards():
    cohort = cohort_of([(0, "y", 70), (2, "lactate", 4), (12, "y", 90)])
    # Time, y and its count, lactate and its count.
    assert path(cohort.control(), [1, 6, 12]).tolist() == [[1, 70, 1, 0, 0], [6, 70, 1, 4, 1], [12, 90, 2, 4, 1]]
    assert cohort.control() is cohort.control()


def test_treatments_are_running_totals():
    rows = [
        (0, "y", 0),
        (1, "drip", 10),
        (3, "drip", 0),
        (1, "shot", 5),
        (2, "shot", 5),
        (0, "arm", "b"),
        (3, "arm", "a"),
    ]
    control = cohort_of([*rows, (4, "y", 0)], {"drip": "rate", "shot": "bolus", "arm": "choice"}).control()
    assert path(control, [1.5, 4])[:, 3:].tolist() == [[5, 5, 0, 1.5], [20, 10, 1, 3]]


@pytest.mark.parametrize("interpolation", ["linear", "hermite"])
def test_smooth_paths_equal_torchcde_and_see_only_the_history(interpolation):
    times, values = torch.tensor([0.0, 1, 3, 4]), torch.tensor([[1.0], [4], [2], [7]])
    cohort = cohort_of(
        [*((time, "y", value) for time, (value,) in zip(times.tolist(), values.tolist(), strict=True)), (9, "y", 99)]
    )
    spline = torchcde.LinearInterpolation(values, times)
    if interpolation == "hermite":
        spline = torchcde.CubicSpline(
            torchcde.hermite_cubic_coefficients_with_backward_differences(values, times), times
        )
    ours = path(cohort.control(interpolation, at=6), [0.5, 1.5, 2.5, 3.25, 6])[:, 1]
    np.testing.assert_allclose(ours, [*spline.evaluate(torch.tensor([0.5, 1.5, 2.5, 3.25]))[:, 0], 7], rtol=1e-5)
    with pytest.raises(DataError, match="Give `at`"):
        cohort.control(interpolation)


def test_scales_take_logs_only_where_they_help_and_ignore_artefacts():
    random, owner = np.random.default_rng(0), np.arange(2000) // 20
    signal = random.normal(size=100)[owner] + 0.3 * random.normal(size=2000)
    assert Scale.of_measurements(np.exp(signal), owner).shift == 0
    clean = Scale.of_measurements(75 + 10 * signal, owner)
    spoiled = Scale.of_measurements(np.where(np.arange(2000) % 400, 75 + 10 * signal, 801), owner)
    assert clean.shift is spoiled.shift is None
    assert spoiled.spread == pytest.approx(clean.spread, rel=0.03)
