"""What the oracles of discrete-time simulators share: the step that a time falls in, and the doses in each step."""

import numpy as np
from jaxtyping import Float, Int

from cdeite.datasets.simulation import whole_course
from irregular_data.decision import Decision, Treatments


def step_of(time: Float[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
    # The margin keeps a sum such as 0.1 + 2.9 in its intended step.
    return np.floor(time + 1e-9).astype(np.int64)


def doses_by_step(
    decision: Decision, plan: Treatments, steps: int, length: float = 1
) -> Float[np.ndarray, "steps subjects treatments"]:
    """The total of each bolus in each step of this `length`: recorded before the decision, and planned after it."""
    course, treatments = whole_course(decision, plan), len(decision.cohort.names("treatment"))
    doses = np.zeros((steps + 1, len(decision), treatments))  # Round-off may put the last dose a step late.
    column = course["variable"] - (len(decision.cohort.variables) - treatments)
    np.add.at(doses, (step_of(course["time"].to_numpy() / length), course["row"], column), course["value"])
    return doses[:steps]
