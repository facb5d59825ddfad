"""Number a cohort's variables and categories as a model does, however the cohort spells them."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from irregular_data.cohort import Cohort
from irregular_data.cohort_data import if_any
from irregular_data.errors import DataError, require_known
from irregular_data.names import label_key, lookalike, respelt, unit_key
from irregular_data.variables import RARE, Variable

UNMEASURED = "(unmeasured)"  # The stand-in reading of a cohort that has none.


def _require_rare(what: str, name: str, ours: Collection[str], present: Collection[str]) -> None:
    """A name that we lack passes if we have a pool of rare ones, unless it looks like a slip for one not `present`."""
    if RARE not in ours or lookalike(name, set(ours) - {RARE, *present}):
        require_known(what, name, [other for other in ours if other != RARE])


def renumbered(cohort: Cohort, variables: Sequence[Variable]) -> Cohort:
    """The cohort with these variables. A choice lists as `rare` the categories of this cohort that it pools."""
    if cohort.variables == variables:
        return cohort
    positions, ours = {one.name: index for index, one in enumerate(variables)}, list(variables)
    spelt = respelt([one.name for one in cohort.variables], positions)
    occurs = np.bincount(cohort.variable, minlength=len(cohort.variables)) > 0
    place, value = np.zeros(len(occurs), np.int16), cohort.value.copy()
    for index, theirs in enumerate(cohort.variables):
        if theirs.name in spelt:
            own = variables[position := positions[spelt[theirs.name]]]
            labels = respelt(theirs.categories, own.categories, label_key)
            if own.kind == "choice" and RARE in own.categories:
                ours[position] = replace(own, rare=tuple(set(theirs.categories) - set(labels)))
            if occurs[index]:
                _require_alike(own, theirs)
                place[index] = position
            if occurs[index] and own.categories:
                rows = cohort.variable == index
                codes, which = np.unique(value[rows].astype(int), return_inverse=True)
                found = (theirs.categories[code] for code in codes)
                value[rows] = np.array([own.code(labels.get(label, label), pooled=True) for label in found])[which]
        elif occurs[index]:
            known = [name for name in positions if name != RARE or theirs.role == "covariate"]
            _require_rare("variable", theirs.name, known, spelt.values())
            place[index], value[cohort.variable == index] = positions[RARE], 0
    cohort = replace(cohort, variables=tuple(ours), variable=place[cohort.variable], value=value)
    if cohort.censored is not None:  # What was pooled is no longer a number.
        is_number = np.array([not one.categories for one in ours])[cohort.variable]
        cohort = replace(cohort, censored=if_any(cohort.censored * is_number))
    return cohort if (np.diff(place[occurs]) >= 0).all() else _in_order(cohort)


def with_a_measurement(cohort: Cohort) -> Cohort:
    """A model needs something to read, so a cohort of treatments alone gets a covariate that has no rows."""
    if any(variable.role != "treatment" for variable in cohort.variables):
        return cohort
    return renumbered(cohort, (Variable(UNMEASURED, "covariate", "auto"), *cohort.variables))


def renamed(static: pd.DataFrame, features: dict[str, tuple[str, ...]]) -> pd.DataFrame:
    """Static features and their categories under these names, without those that were too rare to keep."""
    spelt, columns = respelt(list(static), features), {}
    for name, column in static.items():
        if name not in spelt:
            _require_rare("static feature", str(name), features, spelt.values())
        elif isinstance(column.dtype, pd.CategoricalDtype):
            labels = respelt(column.cat.categories, features[spelt[name]], label_key)
            columns[spelt[name]] = column.map(lambda label, labels=labels: labels.get(label, label)).astype("category")
        else:
            columns[spelt[name]] = column
    return with_features(pd.DataFrame(columns, static.index), features)


def with_features(static: pd.DataFrame, features: dict[str, tuple[str, ...]]) -> pd.DataFrame:
    """With each of these features and categories, so that what a rule may name does not depend on who is asked."""
    static = static.reindex(columns=list(features))
    for name, labels in features.items():
        if labels and static[name].dtype.kind not in "biuf":
            column = static[name].astype("category")
            static[name] = column.cat.add_categories([label for label in labels if label not in column.cat.categories])
    return static


def _in_order(cohort: Cohort) -> Cohort:
    """Measurements made together must stay in the order of the variables, as must treatments."""
    changes = (np.diff(cohort.owner) != 0) | (np.diff(cohort.time) != 0) | np.diff(cohort.is_treatment)
    order = np.lexsort((cohort.variable, np.append(0, changes.cumsum())[: len(cohort.variable)]))
    return cohort.with_events(order, cohort.counts)


def _require_alike(ours: Variable, theirs: Variable) -> None:
    def meaning(variable: Variable) -> str:
        return variable.kind if variable.role == "treatment" or variable.kind == "category" else "number"

    if meaning(ours) != meaning(theirs):
        raise DataError(
            f"{ours.name!r} was a {meaning(ours)} in training but is a {meaning(theirs)} here. Read both alike."
        )
    if ours.unit and theirs.unit and unit_key(ours.unit) != unit_key(theirs.unit):
        raise DataError(f"{ours.name!r} was in {ours.unit} in training but is in {theirs.unit} here. Convert it first.")
