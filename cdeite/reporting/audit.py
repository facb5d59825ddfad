"""What the cohort holds, and what in it looks wrong."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from cdeite.diagnostics.positivity.limits import highest
from cdeite.plotting.style import labelled
from cdeite.reporting.page import Block, number
from irregular_data.cohort import Cohort
from irregular_data.privacy import HANDFUL, pool_rare
from irregular_data.scaling import Scaling
from irregular_data.variables import RARE

FAR = 6  # Standard deviations, or typical doses.
LONG = 20  # Times the median record.
MOST_IDS = 5


def audit(cohort: Cohort, show_ids: bool) -> list[Block]:
    cohort, unit, variables, oddities = pool_rare(cohort), f"{cohort.time_unit}s", [], {}
    owner, persons = cohort.owner, cohort.persons
    for index, (variable, scale) in enumerate(zip(cohort.variables, Scaling.of(cohort).scales, strict=True)):
        own = cohort.variable == index
        values, person, follows = cohort.value[own], persons[owner[own]], np.diff(owner[own]) == 0
        typical = f"{len(np.unique(values))} categories" if variable.categories else _spread(values, person)
        typical += (
            f", with {count:,} censored at their limits" if (count := np.count_nonzero(cohort.sides[own])) else ""
        )
        gaps = _spread(np.diff(cohort.time[own])[follows], person[1:][follows])
        variables.append([labelled(variable), variable.role, len(values), len(np.unique(owner[own])), typical, gaps])
        if not variable.categories:
            far = np.flatnonzero(own)[np.abs(scale.apply(values)) > FAR]
            oddities[f"{variable.name} far from its usual range"] = far
    for name, column in cohort.static.drop(columns=RARE, errors="ignore").items():
        numeric = pd.api.types.is_numeric_dtype(column)
        typical = (
            _spread(column.dropna().to_numpy(), persons[column.notna()])
            if numeric
            else f"{column.nunique()} categories"
        )
        variables.append([name, "static", "", int(column.count()), typical, ""])
    columns = ["Variable", "Role", "Rows", "Subjects", "Median (range)", f"Gaps in {unit}: median (range)"]

    lengths = (cohort.last - cohort.starts)[cohort.counts > 0]
    oddities |= {name: np.flatnonzero(rows) for name, rows in _odd_times(cohort, lengths).items()}
    found = pd.DataFrame(
        [
            (name, len(rows), len(ids := np.unique(cohort.subjects[owner[rows]])), ", ".join(map(str, ids[:MOST_IDS])))
            for name, rows in oddities.items()
            if len(rows)
        ],
        columns=["Finding", "Rows", "Subjects", "Such as"],
    )
    rule = f"A value is far if it lies over {FAR} standard deviations from the mean, or is over {FAR} typical doses."
    ranges = f"A range is what {HANDFUL} persons reached, and {RARE} pools the variables that fewer have."
    merged = (
        "Measurements that repeat a time are averaged, even if they disagree. Rates, choices and static values that "
        "conflict are refused."
    )
    return [
        Block(
            f"Records last {_spread(lengths, persons[cohort.counts > 0])} {unit}. {ranges}",
            table=pd.DataFrame(variables, columns=columns),
        ),
        Block(
            f"{'Check these at the source: they were not removed.' if len(found) else 'None found.'} {rule}",
            table=found if show_ids else found.drop(columns="Such as"),
            title="Implausible values and times",
        ),
        Block(
            f"{'These counts are for the whole source, before any split.' if cohort.audit else 'None.'} {merged}",
            table=pd.DataFrame(cohort.audit.items(), columns=["On reading", "Rows"]),
            title="Duplicates and rows left out",
        ),
    ]


def _odd_times(cohort: Cohort, lengths: Float[np.ndarray, " subjects"]) -> dict[str, Bool[np.ndarray, " events"]]:
    owner, usual = cohort.owner, np.median(lengths) or np.inf
    gaps = np.diff(cohort.time, prepend=0) * (np.diff(owner, prepend=-1) == 0)
    found = {f"rows after a gap of over {LONG} times the median record": gaps > LONG * usual}
    if cohort.followed is not None:
        start, stop = (cohort.followed[name].to_numpy()[owner] for name in ("start", "stop"))
        found |= {"rows before follow-up starts": cohort.time < start, "rows after follow-up ends": cohort.time > stop}
    return found


def _spread(values: np.ndarray, person: Int[np.ndarray, " values"]) -> str:
    """The extremes are left out, since each is one person's."""
    if len(np.unique(person)) < HANDFUL:
        return "too few to show" if len(values) else "none"
    low, high = np.sort([-highest(-values, person), highest(values, person)])
    return f"{number(np.median(values))} ({number(low)} to {number(high)})"
