"""Which event, if any, a reason for ending follow-up stands for."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int

from irregular_data.cohort import Cohort
from irregular_data.names import key

DEATH, DISCHARGE = "death", "discharge"
DEATH_WORDS, DENIALS = {"death", "died", "dead", "deceased", "mortality"}, {"no", "not", "without", "free", "alive"}


def endings(cohort: Cohort, events: Sequence[str]) -> Int[np.ndarray, " subjects"]:
    """The position among `events` of each subject's reason, or -1. "death" takes every death that no other names."""
    codes, reasons = pd.factorize(cohort.reasons)
    places = {key(event): place for place, event in enumerate(events)}
    found = [places.get(key(reason), places.get(DEATH, -1) if _is_death(reason) else -1) for reason in reasons]
    return np.array([*found, -1])[codes]


def _is_death(reason: str) -> bool:
    words = set(re.findall(r"[a-z]+", reason.lower()))
    return words == {"expired"} or bool(words & DEATH_WORDS and not words & DENIALS)
