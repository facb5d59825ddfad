"""The variables met while reading: their names, whether they hold numbers or words, and their units."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float, Int

from irregular_data.errors import DataError, require_known
from irregular_data.names import is_slip, key, lookalike, matches, spellings, unit_key
from irregular_data.parsing.numbers import BOUND
from irregular_data.parsing.options import Options
from irregular_data.parsing.table import RECALCULATE, SHEET_ERROR
from irregular_data.rows import Rows, column
from irregular_data.variables import Role, Variable

MAX_VARIABLES = 30_000  # Events index them with int16.


@dataclass
class Entry:
    """What the rows have shown of one variable."""

    name: str
    spellings: dict[str, str] = field(default_factory=dict)  # Each with the place of a row that has it.
    timed: bool = False
    untimed: str | None = None  # The place of a row with no time.
    has_numbers: bool = False
    words: dict[str, str] = field(default_factory=dict)  # Each with the place of a row that holds it.
    limits: set[str] = field(default_factory=set)  # The words that can be read as censored numbers.
    numbers: set[float] = field(default_factory=set)  # Kept only where they name categories.
    units: dict[str, str] = field(default_factory=dict)  # Each with the place of a row that is in it.


class Catalogue:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.entries = [Entry(name) for name in options.declared]
        self.words: dict[str, int] = {}  # Every word among the values, numbered for `Rows`.
        self._declared = {name: index for index, name in enumerate(options.declared)}
        self._by_key: defaultdict[str, list[int]] = defaultdict(list)
        for name, index in self._declared.items():
            self._by_key[key(name)].append(index)
        self._categorical = {key(name) for name in options.categorical}

    def enter(self, name: str) -> int:
        """The position of this name's entry. Spellings that differ only in case or spacing share one."""
        if name in self._declared:
            return self._declared[name]
        known = self._by_key[key(name)]
        if len(known) > 1:
            raise DataError(
                f"The variable {name!r} could be any of {[self.entries[i].name for i in known]}. Respell it."
            )
        if not known:
            known.append(len(self.entries))
            self.entries.append(Entry(name))
        entry = self.entries[known[0]]
        if entry.name not in self._declared:
            entry.name = max(entry.name, name)  # Whichever came first, and lower case before upper.
        return known[0]

    def keeps(self, name: str) -> tuple[bool, bool]:
        """Whether the options keep this variable's timed rows, and its rows with no time."""
        options = self.options
        if name in self._declared:
            only_static = name in (options.static or []) and name not in (options.covariates or [])
            return options.covariates is None or not only_static, True
        return options.covariates is None, options.static is None

    def kind(self, name: str) -> str:
        """The kind that the options give."""
        return self.options.kinds.get(name) or ("category" if key(name) in self._categorical else "auto")

    def bounds(self, name: str) -> tuple[float, float] | None:
        return next((self.options.bounds[own] for own in matches(name, self.options.bounds)), None)

    def variables(self) -> tuple[tuple[Variable, ...], tuple[Variable, ...]]:
        """The timed variables in a cohort's order, and the static features. Call it once every row is in."""
        options, entries = self.options, {entry.name: entry for entry in self.entries}
        self._check_names()
        timed = sorted(name for name, entry in entries.items() if entry.timed and name not in options.kinds)
        listed = [name for name in options.covariates or [] if entries[name].timed or not entries[name].untimed]
        static = sorted(name for name, entry in entries.items() if entry.untimed or name in (options.static or []))
        for name in set(timed) & set(static) - set(options.static or []):
            raise DataError(
                f"{entries[name].untimed}: {name!r} has no time, though it has in other rows. Give the row a time, or "
                f"list {name!r} in static= to have it as a static feature too."
            )
        roles: dict[str, Role] = dict.fromkeys(options.outcomes, "outcome")
        roles |= dict.fromkeys([*listed, *timed], "covariate")
        roles |= dict.fromkeys(options.treatments, "treatment")
        if len(roles) > MAX_VARIABLES:
            raise DataError(f"There are {len(roles):,} variables, over {MAX_VARIABLES:,}. Choose with covariates=.")
        return (
            tuple(self._describe(entries[name], role, entries[name].limits) for name, role in roles.items()),
            tuple(self._describe(entries[name], "covariate", set()) for name in static),
        )

    def positions(self, variables: tuple[Variable, ...]) -> Int[np.ndarray, " entries"]:
        """Where each entry is among `variables`."""
        index = {variable.name: position for position, variable in enumerate(variables)}
        return np.array([index.get(entry.name, -1) for entry in self.entries], np.int16)

    def coded(self, rows: Rows, variables: tuple[Variable, ...]) -> Float[np.ndarray, " rows"]:
        """The rows' values, with each category as its position in the variable's."""
        categorical = [position for position, variable in enumerate(variables) if variable.categories]
        if not categorical:
            return rows["value"]
        value, word, words = rows["value"].copy(), column(rows, "word"), list(self.words)
        for position in categorical:
            index = {label: code for code, label in enumerate(variables[position].categories)}
            entry = self.entries[self.enter(variables[position].name)]
            index |= {spelling: index[label] for spelling, label in spellings(entry.words).items()}
            own = np.flatnonzero(rows["variable"] == position)
            spelt, numeric = own[word[own] >= 0], own[word[own] < 0]
            found, which = np.unique(word[spelt], return_inverse=True)
            value[spelt] = np.array([index[words[one]] for one in found])[which]
            found, which = np.unique(value[numeric], return_inverse=True)
            value[numeric] = np.array([index[_label(one)] for one in found])[which]
        return value

    def refuse_slips(self, names: Iterable[tuple[str, str]], fix: str) -> None:
        """Refuse a name, given with its place, that is an outcome's or a treatment's but for a keystroke."""
        for name, place in names:
            for meant in self.options.kinds:
                if is_slip(meant, name):
                    raise DataError(
                        f"{place}: {name!r} looks like a slip for {meant!r}, which would lose this row. Spell the two "
                        f"alike, or {fix} if it is something else."
                    )

    def refuse_stray_rows(self) -> None:
        """For tables whose names people type."""
        strangers = [entry for entry in self.entries[len(self._declared) :] if entry.timed or not entry.untimed]
        self.refuse_slips((pair for entry in strangers for pair in entry.spellings.items()), "list it in covariates=")

    def _check_names(self) -> None:
        options = self.options
        for entry in self.entries:
            # An abbreviation and an element's symbol, such as CO and Co, unless a third spelling is declared.
            upper, symbol = entry.name.upper(), entry.name.title()
            both = len(upper) == 2 and upper != symbol and {upper, symbol} <= entry.spellings.keys()
            if both and (entry.name in (upper, symbol) or entry.name not in self._declared):
                raise DataError(f"{entry.spellings[symbol]}: {two_spellings(upper, symbol)}")
        strangers = [entry.name for entry in self.entries if entry.name not in self._declared]
        for entry in self.entries[: len(self._declared)]:
            if not (entry.timed or entry.untimed) and (close := lookalike(entry.name, strangers)):
                raise DataError(
                    f"No row holds {entry.name!r}, but some hold {close!r}. Spell the two alike, or list {close!r} in "
                    "covariates= if it is something else."
                )
        # One patient may lack a variable, so a name that is merely absent passes.
        names = [entry.name for entry in self.entries]
        for option in ("units", "categorical", "bounds"):
            listed = getattr(options, option)
            for name in listed:
                if not matches(name, names) and lookalike(name, set(names) - set(listed)):
                    require_known(f"variable in {option}", name, names)

    def _describe(self, entry: Entry, role: Role, limits: set[str]) -> Variable:
        kind = self.kind(entry.name)
        for word in sorted(word for word in entry.words if re.fullmatch(SHEET_ERROR, word)):
            raise DataError(f"{entry.words[word]}: {entry.name!r} is {word}, {RECALCULATE} Or list it in missing=.")
        bounds = sorted(word for word in entry.words if word in entry.limits or re.match(rf"{BOUND}[-+.,\d]+$", word))
        if role == "covariate" and not entry.has_numbers and len(entry.words) > len(bounds):
            kind = "category"
        if (unread := entry.words.keys() - limits) and kind not in ("choice", "category"):
            word = min(unread.intersection(bounds) or unread)
            fix = "Correct it, or list it in missing=."
            if word in bounds and role != "treatment":
                fix = "Only a timed, continuous measurement can be censored. "
                fix += "Say how to read this bound with censored='limit', 'half' or 'omit'."
            if role == "covariate":
                fix += f" If its values are categories, list {entry.name!r} in categorical=."
            raise DataError(f"{entry.words[word]}: {entry.name!r} is {word!r}, which is not a number. {fix}")
        words = spellings(entry.words).values() if kind in ("choice", "category") else ()
        categories = tuple(sorted({*words, *map(_label, entry.numbers)}))
        if self.bounds(entry.name) and (role == "treatment" or kind == "category"):
            raise DataError(f"bounds= names {entry.name!r}, which is a {kind}. Give bounds only for measured numbers.")
        return Variable(entry.name, role, kind, categories, self._unit(entry), bounds=self.bounds(entry.name))

    def _unit(self, entry: Entry) -> str | None:
        stated = [self.options.units[name] for name in matches(entry.name, self.options.units)]
        unit = stated[0] if stated else max(entry.units, default=None)
        for other, place in entry.units.items():
            if unit_key(other) != unit_key(unit):
                raise DataError(
                    f"{place}: {entry.name!r} is in {other!r} here, and otherwise in {unit!r}. Give "
                    f"units={{{entry.name!r}: {unit!r}}} and convert={{{entry.name!r}: {{{other!r}: factor}}}}, "
                    "or, if that column holds no units, ignore_columns= or unit=None."
                )
        return unit


def two_spellings(one: str, other: str) -> str:
    return (
        f"{one!r} and {other!r} seem to be two variables, but names ignore letter case. If they are one, spell them "
        "alike. If they are two, rename one, or declare both, as in covariates=."
    )


def _label(number: float) -> str:
    """A numeric category's name, as `Plan.choice` writes it."""
    return f"{number + 0.0:.15g}"
