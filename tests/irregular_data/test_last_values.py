"""The last observation carried forward."""

import numpy as np
import pandas as pd

from irregular_data.last_values import last_values
from irregular_data.readers import read_events


def test_queries_in_any_order_see_only_their_own_past():
    rows = [(1, 0, "map", 60), (1, 1, "urea", 5), (1, 2, "map", 70), (2, 3, "map", 80)]
    table = pd.DataFrame(rows, columns=["subject", "time", "variable", "value"])
    cohort = read_events(table, outcomes=["map"], time_unit="hour")
    found = last_values(cohort, np.array([0, 0, 0, 1, 1]), np.array([1, 2, 0.5, 2, np.inf]))
    np.testing.assert_array_equal(found.value, [[60, 5], [70, 5], [60, np.nan], [np.nan, np.nan], [80, np.nan]])
    np.testing.assert_array_equal(found.time, [[0, 1], [2, 1], [0, np.nan], [np.nan, np.nan], [3, np.nan]])
