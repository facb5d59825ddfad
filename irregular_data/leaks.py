"""Features that give away when or why a record ends, as `los` and `died` do when they are repeated on every row."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.special import betainc

from irregular_data.clock import SECONDS
from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, require_known
from irregular_data.names import matches
from irregular_data.privacy import HANDFUL
from irregular_data.rows import changes
from irregular_data.scaling import leave_out

SAMPLE = 5000  # Persons.
EXPLAINED = 0.8  # No prognosis explains this much of the variance in how records end.
IN_STEP = 0.98  # A rank correlation with the length of the record.
CHANCE = 1e-6  # Of a pattern as strong in a feature that tells nothing.
MOST_GROUPS = 12
# Without a follow-up table only its name can show that a feature is the ending. Every word of it must be listed here.
ENDING = "died|deaths?|dead|deceased|expired?|mort(ality)?|surviv(ed|al)|los|futime|dod|lengthofstay|disch(arge)?d?"
QUALIFIER = (
    r"in|is|of|at|to|by|within|hosp(ital)?|icu|unit|flag|status|time|date|total|location|disposition|\d"
    "|d|days?|h|hours?|weeks?|m|months?|y|yrs?|years?"
)
NAMED = re.compile(f"(?:{QUALIFIER})*(?:{ENDING})(?:{QUALIFIER})*")
# These could also name a patient's present state, so they count only where they never change.
VAGUE = re.compile("(?:os|pfs|dfs|vital|final)?(?:status|event|outcome|censor(?:ed)?)")


def refuse_leaks(cohort: Cohort, known_in_advance: Sequence[str]) -> None:
    """Raise for the features that predict the end too well to have been known, except those `known_in_advance`."""
    exempt, names = list(map(str, np.ravel(known_in_advance))), [*cohort.names("covariate"), *map(str, cohort.static)]
    for name in exempt:
        if not matches(name, names):
            require_known("feature in known_in_advance", name, names)
    usable = np.flatnonzero(cohort.counts)
    usable = usable[np.sort(np.unique(cohort.persons[usable], return_index=True)[1])]  # One episode of each person.
    sample = cohort.take(usable[:: 1 + len(usable) // SAMPLE])
    checked = chain(_static_leaks(sample), _covariate_leaks(sample))
    leaks = {name: how for name, how in checked if how and not matches(name, exempt)}
    if leaks:
        found = "; ".join(f"{name!r} {how}" for name, how in leaks.items())
        option = "static" if any(name in cohort.static for name in leaks) else "covariates"
        raise DataError(
            f"A forecast would read the future: {found}. For each, {leave_out(option)}. An ending "
            "belongs in the follow_up table. If they really were known at the times they have, call "
            f"fit(cohort, known_in_advance={list(leaks)})."
        )


def _static_leaks(cohort: Cohort) -> Iterator[tuple[str, str | None]]:
    """Each feature's name, and how it gives away the end, if it does."""
    for name, column in cohort.static.items():
        is_number = pd.api.types.is_numeric_dtype(column)
        values = column.to_numpy(float) if is_number else column.cat.codes.where(column.notna()).to_numpy(float)
        yield str(name), _by_name(str(name), values, steady=True) or _predicts_end(cohort, values, is_number)


def _covariate_leaks(cohort: Cohort) -> Iterator[tuple[str, str | None]]:
    """A covariate is judged by its values at first visits, and by whether it waits for last ones."""
    measured = cohort.where(~cohort.is_treatment)
    owner, order = measured.owner, measured.variable.argsort(kind="stable")
    visit = changes(owner, measured.time).cumsum()
    is_first, is_last = visit == visit[measured.offsets[owner]], visit == visit[measured.offsets[owner + 1] - 1]
    is_opening = is_first if measured.reported is None else is_first & (measured.reported == measured.time)
    returned = np.unique(owner[~is_first])
    by_variable = np.split(order, measured.variable[order].searchsorted(np.arange(1, len(cohort.variables))))
    for variable, rows in zip(cohort.variables, by_variable, strict=True):
        if variable.role == "covariate":
            opening, early = np.full(len(cohort), np.nan), rows[is_opening[rows]]
            opening[owner[early]] = measured.value[early]
            steady = len(early) < len(rows) and (measured.value[rows] == opening[owner[rows]]).all()
            how = _by_name(variable.name, opening[returned], steady) or _predicts_end(
                cohort, opening, not variable.categories
            )
            yield variable.name, how or _marks_the_end(measured.value[rows], is_last[rows])


def _by_name(name: str, values: Float[np.ndarray, " subjects"], steady: bool) -> str | None:
    """`values` are those known from the start. If they are all alike, they tell nothing."""
    words = re.sub(r"[\W_]", "", name.lower())
    if (NAMED.fullmatch(words) or (steady and VAGUE.fullmatch(words))) and len(pd.unique(values)) > 1:
        return "is named for how the record ends, and is set from its start"
    return None


def _predicts_end(cohort: Cohort, values: Float[np.ndarray, " subjects"], is_number: bool) -> str | None:
    groups, levels = pd.factorize(values, use_na_sentinel=False)
    known = ~np.isnan(values)
    if is_number and len(levels) > HANDFUL and _is_the_length(cohort.take(np.flatnonzero(known)), values[known]):
        return "follows the length of the record"
    groups = groups if len(levels) <= MOST_GROUPS else known.astype(int)
    reasons = pd.factorize(cohort.reasons)[0]
    for reason in np.unique(reasons) if groups.any() else ():
        ended = pd.Series(1.0 * (reasons == reason))
        if HANDFUL <= ended.sum() <= len(ended) - HANDFUL:
            explained = ended.groupby(groups).transform("mean").var() / ended.var()
            if _is_too_good(explained, len(ended), groups.max()):
                return "tells why follow-up ends"
    return None


def _is_the_length(cohort: Cohort, values: Float[np.ndarray, " subjects"]) -> bool:
    """Age and year of entry can rank records by length quite well, so a feature must do it fully, or match in size."""
    lengths = cohort.ends - cohort.starts
    correlation = pd.DataFrame({"value": values, "length": lengths}).rank().corr().iat[0, 1]
    if correlation > IN_STEP and _is_too_good(correlation**2, len(values), 1):
        return True
    in_units = [values * seconds / SECONDS[cohort.time_unit] for seconds in SECONDS.values()]
    misses = (np.quantile(abs(guess - lengths), 0.8) for guess in (*in_units, values - cohort.starts))
    spread = np.quantile(abs(lengths - np.median(lengths)), 0.8)
    return len(values) >= 2 * HANDFUL and bool(min(misses) < spread / 2)


def _marks_the_end(values: Float[np.ndarray, " rows"], is_last: Bool[np.ndarray, " rows"]) -> str | None:
    """A flag that is only ever raised on a record's last visit stands for what happened after it."""
    levels = np.unique(values[~is_last])
    if len(levels) != 1 or len(np.unique(values)) != 2:
        return None
    raised = values != levels[0]
    by_chance = is_last.mean() ** raised.sum() < CHANCE and raised.sum() >= HANDFUL
    return "changes only on the last visit of a record" if by_chance else None


def _is_too_good(explained: float, subjects: int, terms: int) -> bool:
    """Whether this share of variance is beyond both prognosis and chance."""
    free = subjects - terms - 1
    return bool(explained >= EXPLAINED and free > 0 and betainc(free / 2, terms / 2, max(1 - explained, 0)) < CHANCE)
