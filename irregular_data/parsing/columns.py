"""Which columns of a source are read, and the one rule for those that are not.

A column that has an option's own name is used. One that is merely named like it is refused, unless
it is empty, another column has that role, or it is declared as a variable or in `ignore_columns`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Bool

from irregular_data.errors import DataError
from irregular_data.names import key, lookalike, matches, unit_key
from irregular_data.parsing.options import Options
from irregular_data.parsing.table import Table, distinct, fit, texts, trimmed

WHEN = r"(?:t|time|date|datetime|timestamp|at|dt|dtc|dtm|dttm|ts|h|hours?|days?|weeks?|min|minutes?)?"
STOPS = rf"(?:infusion|drug|dose|rate|rx)?{WHEN}(?:ends?|ended|ending|stops?|stopped|finish(?:ed)?|until){WHEN}"
TIME_OF_DAY = r"(?:[01]?\d|2[0-4]):\d\d[:.\d]*(?: ?[AaPp][Mm])?"
MEASURE = r"(?i)(?:mc|[mµμunkd])?(?:g|l|mol|eq)|cc|i?u|units?|mmhg|kpa|\w{1,5}/\w{1,4}(?:/\w+)?"


class Meaning(NamedTuple):
    """What a column probably holds, going by its name."""

    role: str  # Once a column has this role, the others may be anything.
    names: str  # A pattern for a name's letters and digits, in lower case.
    advice: str
    shows: Callable[[Table, str], Bool[np.ndarray, " rows"]] = Table.filled  # The rows that bear the guess out.


@dataclass(frozen=True)
class Wanted:
    """The columns to read, as mappings from the name they get to the name they have."""

    required: Mapping[str, str]
    optional: Mapping[str, str] = field(default_factory=dict)
    somewhere: Mapping[str, str] = field(default_factory=dict)  # Required of one source in a list, and not of each.
    others: bool = False  # Whether every other column comes too, under its own name after "=".
    units: bool = False  # Whether one of those, such as fluid_unit, comes instead as "unit of fluid".
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)  # Names to try where a role's own is absent.
    meanings: Sequence[Meaning] = ()  # Columns that have one of these come too, after "?", for `checked`.
    ignored: Sequence[str] = ()

    def find(self, header: list[str], source: str) -> dict[str, int]:
        ignored = set(map(key, self.ignored)) - set(map(key, [*self.required.values(), *self.somewhere.values()]))
        header = ["" if key(name) in ignored else name for name in header]
        found: dict[str, int] = {}
        for role, name in {**self.required, **self.somewhere, **self.optional}.items():
            free = [column for index, column in enumerate(header) if index not in found.values()]
            spellings = [matches(str(name), header), *(matches(alias, free) for alias in self.aliases.get(role, ()))]
            candidates = next(filter(None, spellings), [])
            if len(candidates) > 1:
                raise DataError(f"{source} has {len(candidates)} columns called {name!r}. Rename all but one.")
            if candidates:
                found[role] = header.index(candidates[0])
            elif role in self.required:
                raise no_column(source, name, header)
        rest = [(index, name) for index, name in enumerate(header) if name and index not in found.values()]
        variables = {key(role[1:]): header[index] for role, index in found.items() if role.startswith("=")}
        units = self._units(rest, [*variables, *(key(name) for _, name in rest)])
        found |= {role: index for index, role in units.items()}
        for index, name in (column for column in rest if column[0] not in units):
            if self._meanings(name, found):
                found[f"?{name}"] = index
            if self.others:
                if key(name) in variables:
                    raise DataError(
                        f"{source} has several columns called {variables[key(name)]!r} or {name!r}, and names ignore "
                        "letter case and spaces. Rename all but one."
                    )
                found[f"={name}"], variables[key(name)] = index, name
        return found

    def checked(self, table: Table) -> Table:
        """Refuse a column that seems to matter and would not be read."""
        suspects = [name for name in table.columns if name.startswith("?")]
        for suspect in suspects:
            name = suspect[1:]
            for meaning in self._meanings(name, table.columns):
                for row in np.flatnonzero(meaning.shows(table, suspect))[:1]:
                    variable = ", or list it in covariates= or static=" if self.others else ""
                    raise DataError(
                        f"{table.place(row)}: the column {name!r} holds {str(table.cell(suspect, row))!r}. "
                        f"{meaning.advice.format(name)} If it is something else, give "
                        f"ignore_columns={[*self.ignored, name]}{variable}."
                    )
        return table.only(*(name for name in table.columns if name not in suspects))

    def _units(self, columns: list[tuple[int, str]], variables: list[str]) -> dict[int, str]:
        """In a table of visits, the role of each column such as fluid_unit."""
        stems = {index: re.fullmatch(r"(.+?)[.-]?(?:units?|uom)", key(name)) for index, name in columns if self.units}
        return {index: f"unit of {stem[1]}" for index, stem in stems.items() if stem and stem[1] in variables}

    def _meanings(self, name: str, roles: Mapping[str, object]) -> list[Meaning]:
        return [one for one in self.meanings if one.role not in roles and re.fullmatch(one.names, _letters(name))]


def no_column(source: str, name: str, header: list[str]) -> DataError:
    close = lookalike(str(name), header)
    hint = f" Did you mean {close!r}?" if close else ""
    if len(header) == 1 and re.search("[,;\t]", header[0]):
        hint = ' Its columns did not come apart, so look for a cell that opens with a stray ".'
    return DataError(
        f"{source} has no column {name!r}; it has {header[:30]}.{hint} Rename the column, or give the reader its name."
    )


def record_columns(wanted: Wanted, options: Options, **roles: str | None) -> Wanted:
    """Add the columns that a record may have, such as `end`. A role given as None is read if a column has its name."""
    named = {role: name for role, name in roles.items() if name is not None}
    taken = set(map(key, [*wanted.required.values(), *wanted.somewhere.values(), *named.values()]))
    meanings = [DATE, CLOCK, *(MEANINGS[role] for role in roles)]
    if wanted.units:
        meanings.append(ROW_UNIT)
    if held := [_letters(name) for name, kind in options.treatments.items() if kind != "bolus"]:
        own = f"(?:{'|'.join(held)})"
        bare = "" if wanted.others else "?"  # At a visit, a bare duration is usually the disease's.
        meanings += [one._replace(names=f"{own}{bare}{one.names}") for one in (DURATION, MEANINGS["end"])]
    elif not wanted.others or options.covariates is not None:  # Nothing runs, and no end would become a covariate.
        meanings = [one for one in meanings if one is not MEANINGS["end"]]
    return replace(
        wanted,
        somewhere=named | dict(wanted.somewhere),
        optional={role: role for role in roles if role not in named and role not in taken},
        aliases={} if "unit" in named else {"unit": ("units", "uom", "valueuom", "value_unit")},
        meanings=meanings,
    )


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", key(name))


def _spelt(table: Table, column: str, pattern: str) -> Bool[np.ndarray, " rows"]:
    codes, values = distinct(table[column])
    return fit(trimmed(values), pattern)[codes]


def _times_of_day(table: Table, column: str) -> bool:
    """Whether the column holds nothing but times such as 08:30."""
    if column not in table:
        return False
    if pa.types.is_duration(table[column].type):
        return bool((table[column].drop_null().to_numpy() < np.timedelta64(1, "D")).all())
    return bool((_spelt(table, column, TIME_OF_DAY) == table.filled(column)).all())


def _beside_a_time_of_day(table: Table, column: str) -> Bool[np.ndarray, " rows"]:
    return table.filled(column) & table.filled("time") & _times_of_day(table, "time")


def _beside_a_date(table: Table, column: str) -> Bool[np.ndarray, " rows"]:
    if "time" not in table or not _times_of_day(table, column):
        return np.zeros(len(table), bool)
    dates = _spelt(table, "time", r"(?:\w+[-/. ]\w+[-/. ]\d+|\d{8}|\d+[A-Za-z]{3}\d+)(?: 00:00[0:.]*)?")
    return table.filled(column) & dates & (dates == table.filled("time")).all()


def _in_several_units(table: Table, column: str) -> Bool[np.ndarray, " rows"]:
    """A ward is a unit too, so the cells decide."""
    measures = _spelt(table, column, MEASURE)
    return measures & (len(set(map(unit_key, set(texts(table[column])[measures])))) > 1)


JOIN = "If a row's date and its time of day are in two columns, join them into one timestamp."
OF_ROW = "(?:visit|study|chart|event|sample|obs|start|clock)?"
DATE = Meaning("date", f"{OF_ROW}(?:date|day)", JOIN, _beside_a_time_of_day)
CLOCK = Meaning("clock", f"{OF_ROW}time|clock|hour|timeofday", JOIN, _beside_a_date)
DURATION = Meaning(
    "end",
    rf"(?:infusion)?(?:dur|duration){WHEN}",
    "If it says how long a rate runs, add it to the time, in a column 'end'.",
)
ROW_UNIT = Meaning(
    "unit",
    r"\w*(?:units?|uom)",
    "If it is the unit of a variable, name it after that, as in 'fluid_unit'.",
    _in_several_units,
)
MEANINGS = {
    "end": Meaning("end", STOPS, "If it says when a rate stops, give end={!r}, and that name in every source."),
    "reported": Meaning(
        "reported",
        rf"{WHEN}(?:reported|resulted){WHEN}|(?:report|result|store|available){WHEN[:-1]}",
        "If it says when a value became known, give reported={!r}, and that name in every source.",
    ),
    "person": Meaning(
        "person",
        "person(?:s|id|key|no|number)?",
        "If it groups a person's episodes, give person={!r}, and that name in every source.",
    ),
    "unit": Meaning(
        "unit",
        r"(?:value|dose|amount|rate|result|lab)?(?:units?|uom)(?:name|sourcevalue|ofmeasure(?:ment)?)?",
        "If it is each row's unit, give unit={!r}, and that name in every source.",
    ),
}
