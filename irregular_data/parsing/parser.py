"""Parse and check tables of events, one batch at a time, keeping only compact rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int

from irregular_data.errors import DataError
from irregular_data.names import matches, unit_key
from irregular_data.parsing.catalogue import Catalogue, two_spellings
from irregular_data.parsing.ids import read_ids
from irregular_data.parsing.numbers import BOUND, Cells, parse, values_of
from irregular_data.parsing.options import Options
from irregular_data.parsing.table import Table, fit, labels
from irregular_data.parsing.times import Times
from irregular_data.rows import Rows, column, select

DOSES = ("bolus", "rate")
NUMBERS = ("auto", "continuous", "positive", "count", "ordinal")  # The kinds that a result such as <0.5 can have.
GAUSSIAN = NUMBERS[:3]  # Those that can be modelled as censored.
STATIC = ("subject", "time", "variable", "value", "word")
NOT_ASKED = "rows of variables not asked for"


class TableParser:
    """Takes tables with a subject, time, variable and value, and maybe an end, reported, person and unit.

    A reader that makes several events of one row gives each a position, for `ties="row_order"`.
    """

    def __init__(self, options: Options, subject: str = "subject") -> None:
        self.options = options
        self.subject = subject  # What the sources call their ids, as the follow-up table may too.
        self.catalogue = Catalogue(options)
        self.times = Times(options)
        self.audit: Counter[str] = Counter()
        self.sources: dict[str, None] = {}
        # One of each for every batch. Its rows index its own ids, until all are known.
        self.ids: list[pa.Array] = []
        self.origins: list[int] = []
        self.timed: list[Rows] = []
        self.static: list[Rows] = []
        self.persons: list[tuple[pa.Array, pa.Array]] = []  # Pairs of a subject and its person.
        self._count = 0

    @property
    def source(self) -> str:
        """For errors that no single row is to blame for."""
        names = list(self.sources)
        return " and ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1} more"

    def declare(self, options: Options) -> None:
        """For a format whose rows show what the outcomes and treatments are. Call it before `add`."""
        self.options, self.catalogue = options, Catalogue(options)

    def keep(self, table: Table, rows: Bool[np.ndarray, " rows"], cause: str) -> Table:
        """The table with only these rows. The others are counted under `cause`."""
        self.audit[cause] += len(table) - int(np.count_nonzero(rows))
        return table.where(rows)

    def named(self, table: Table, column: str, name_of: Callable[[str], str | None], cause: str = NOT_ASKED) -> Table:
        """The rows whose code in `column` has a name, which becomes their variable."""
        codes, found = labels(table[column])
        names = [name_of(code) or "" for code in found]
        table = table.with_columns(variable=pa.DictionaryArray.from_arrays(codes, names))
        return self.keep(table, np.array([bool(name) for name in names])[codes], cause)

    def add(self, table: Table) -> None:
        self.sources[table.source] = None
        values = values_of(table, self.options)
        named = values.filled
        if not named.all():  # An empty cell still shows that its subject exists; a note below the table does not.
            named = named | np.all([table.filled(name) for name in ("subject", "time", "variable")], axis=0)
            table = self.keep(table, named, "rows with no value")
            values = Cells(values.number[named], None if values.word is None else values.word[named], values.words)
        subject, ids = read_ids(table, "subject")
        rows = {"subject": subject, "value": values.number} | self._times(table, "time")
        rows["variable"], keep = self._variables(table, rows, values.filled)
        kind = np.array([self.catalogue.kind(entry.name) for entry in self.catalogue.entries])
        if values.word is not None:
            rows["word"] = values.word
            keep &= self._censored(table, rows, values.words, keep, kind)
        if "unit" in table:
            keep &= self._units(table, rows, keep)
        if self.options.ties == "row_order":
            own = table["position"].to_numpy() if "position" in table else None
            rows["position"] = self._count + np.arange(len(table)) if own is None else own
            self._count += len(table)
        if "person" in table:
            person, persons = read_ids(table, "person")
            pairs = np.array(list(_firsts(subject.astype(np.int64) * len(persons) + person)), np.int64)
            self.persons.append((ids.take(subject[pairs]), persons.take(person[pairs])))

        table, rows = table.where(keep), select(rows, keep)
        rows |= self._times(table, "end") | self._times(table, "reported")
        if self.options.repeats == "refuse":
            rows["origin"] = np.broadcast_to(np.min_scalar_type(table.origin).type(table.origin), len(table))
        self._check(table, rows, kind)
        self._note(table, rows, kind, values.words)
        untimed = np.isnan(rows["time"])
        self.ids.append(ids)
        self.origins.append(table.origin)
        self.timed.append(select(rows, ~untimed))
        self.static.append(select({name: rows[name] for name in STATIC if name in rows}, untimed))

    def _times(self, table: Table, name: str) -> Rows:
        """A column of times and, if some are dates that `place_dates` may move, which those are."""
        if name != "time" and name not in table:
            return {}
        time, is_date = self.times.parse(table, name)
        return {name: time} | (
            {f"{name} is a date": is_date} if self.options.date_only != "midnight" and is_date.any() else {}
        )

    def _variables(
        self, table: Table, rows: Rows, filled: Bool[np.ndarray, " rows"]
    ) -> tuple[Int[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
        """Each row's entry in the catalogue, and whether the row is kept."""
        codes, names = labels(table["variable"])
        table.refuse_errors("variable", codes, pa.array(names))
        used = np.flatnonzero(np.bincount(codes))
        entry, keeps = np.zeros(len(names), np.int32), np.ones((len(names), 2), bool)
        for code in used:
            if not names[code]:
                table.refuse(codes == code, "the value {value!r} has no variable. Name it, or remove the row.")
            entry[code] = self.catalogue.enter(names[code])
            known = self.catalogue.entries[entry[code]]
            keeps[code] = self.catalogue.keeps(known.name)
            if names[code] not in known.spellings:
                known.spellings[names[code]] = table.place(int((codes == code).argmax()))
        for one, other in pairwise(used[entry[used].argsort(kind="stable")]):
            # One clash may be chance, where the name is declared and so expected in any spelling.
            least = 2 if entry[one] < len(self.options.declared) else 1
            cased = entry[one] == entry[other] and names[one] != names[other]  # Several codes may share one name.
            if cased and keeps[one, 0] and _disagree(rows, codes == one, codes == other, least):
                raise DataError(
                    f"{table.place(int((codes == other).argmax()))}: {two_spellings(names[one], names[other])}"
                )
        keep = filled if keeps.all() else filled & keeps[codes, np.isnan(rows["time"]).view(np.int8)]
        self.audit["rows with no value"] += len(filled) - int(np.count_nonzero(filled))
        self.audit[NOT_ASKED] += int(np.count_nonzero(filled) - np.count_nonzero(keep))
        return entry.astype(np.min_scalar_type(entry.max()))[codes], keep

    def _censored(
        self, table: Table, rows: Rows, words: pa.Array, keep: Bool[np.ndarray, " rows"], kind: np.ndarray
    ) -> Bool[np.ndarray, " rows"]:
        """Read results such as <0.5 as the `censored` option says. Returns the rows to keep."""
        rule, is_below = self.options.censored, fit(words, "[<≤].*")
        if not fit(words, f"{BOUND}.*").any():
            return keep
        measured = _of(kind, rows, *NUMBERS) if rule else _of(kind, rows, *GAUSSIAN) & ~np.isnan(rows["time"])
        word = np.where(keep & measured, rows["word"], -1)
        limit = parse(table, pc.replace_substring_regex(words, f"^{BOUND}", ""), word, self.options)
        limit[is_below] *= 0.5 if rule == "half" else 1
        value = np.append(limit, np.nan)[word]
        bounded = ~np.isnan(value)
        rows["value"] = np.where(bounded, value, rows["value"])
        if rule is None:  # The word stays, since later rows may show it to be a category, as in "<5", "5-10".
            rows["censored"] = (np.where(is_below, -1, 1)[word] * bounded).astype(np.int8)
            return keep
        rows["word"] = np.where(bounded, -1, rows["word"])
        self.audit[f"bounds such as <0.5 (censored={rule!r})"] += int(bounded.sum())
        return ~bounded | (rule != "omit")

    def _units(self, table: Table, rows: Rows, keep: Bool[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        """Convert what `convert` covers, and note every other unit. Returns the rows to keep."""
        codes, units = labels(table["unit"])
        pair = np.where(keep, rows["variable"].astype(np.int64) * len(units) + codes, -1)
        for row in _firsts(pair):
            entry, unit = self.catalogue.entries[rows["variable"][row]], units[codes[row]]
            if not (keep[row] and unit):
                continue
            rules = [self.options.convert[name] for name in matches(entry.name, self.options.convert)]
            factors = {unit_key(other): factor for rule in rules for other, factor in rule.items()}
            if unit_key(unit) not in factors:
                entry.units.setdefault(unit, table.place(row))
                continue
            these, factor = pair == pair[row], factors[unit_key(unit)]
            if factor is None:
                keep = keep & ~these
                self.audit["rows left out for their unit"] += int(these.sum())
            else:
                value = rows["value"] = rows["value"].copy()
                convert = factor if callable(factor) else partial(np.multiply, factor)
                if (limits := these & (column(rows, "censored") != 0)).any():  # As from pH, it may reverse the order.
                    nearby = value[limits] + 1e-6 * np.where(value[limits], abs(value[limits]), 1)
                    rows["censored"][limits] *= np.where(convert(nearby) < convert(value[limits]), -1, 1)
                value[these] = convert(value[these])
        return keep

    def _check(self, table: Table, rows: Rows, kind: np.ndarray) -> None:
        time, value = rows["time"], rows["value"]
        role = np.array([entry.name in self.options.kinds for entry in self.catalogue.entries])
        table.refuse(
            np.isnan(time) & role[rows["variable"]],
            "{variable!r} is {value!r} with no time. Outcomes and treatments need one: add it, or remove the row.",
        )
        infinite = np.isinf(value) | (np.isnan(value) & (column(rows, "word") < 0))
        table.refuse(infinite, "{variable!r} is {value!r}. Give a finite number, or leave the cell empty.")
        if (negative := value < 0).any():
            table.refuse(
                negative & _of(kind, rows, "bolus"),
                "the dose of {variable!r} is {value!r}. A dose cannot be negative: correct the row.",
            )
            table.refuse(
                negative & _of(kind, rows, "rate"),
                "the dose of {variable!r} is {value!r}. A dose cannot be negative: correct the row or, for an exposure "
                "that can be, declare it 'level'.",
            )
            table.refuse(
                negative & _of(kind, rows, "positive"),
                "{variable!r} is {value!r}, but is declared 'positive'. Correct it, or declare it 'continuous'.",
            )
        if "binary" in kind:
            table.refuse(
                _of(kind, rows, "binary") & (np.abs(value - 0.5) != 0.5) & ~np.isnan(value),
                "{variable!r} is {value!r}, but is declared 'binary'. Code it as 0 or 1.",
            )
        if "count" in kind:
            table.refuse(
                _of(kind, rows, "count") & (negative | (value % 1 > 0)),
                "{variable!r} is {value!r}, but is declared 'count'. Give 0, 1, 2 and so on, or declare it 'auto'.",
            )
        if self.options.bounds:
            bounds = [self.catalogue.bounds(entry.name) or (-np.inf, np.inf) for entry in self.catalogue.entries]
            low, high = np.transpose(bounds)[:, rows["variable"]]
            table.refuse(
                (value < low) | (value > high),
                lambda row: (
                    f"{table.cell('variable', row)!r} is {value[row]:.15g}, outside its bounds of {low[row]:g} to "
                    f"{high[row]:g}. Correct it, list it in missing=, or widen bounds=."
                ),
            )
        if "end" in rows:
            shown = self.times.clock.labels
            through = rows.get("end is a date", False) & (self.times.next_day(rows["end"]) > time)
            table.refuse(
                (rows["end"] < time) & ~through,
                lambda row: (
                    f"{table.cell('variable', row)!r} ends at {shown(rows['end'][row])}, before its start at "
                    f"{shown(time[row])}. Correct the row."
                ),
            )
            table.refuse(
                (rows["end"] > time) & _of(kind, rows, "choice"),
                "the choice {variable!r} ends at {end}, and what holds after that is unknown. Leave its end empty, and "
                "add a row for the category that follows.",
            )
        if "reported" in rows:
            through = rows.get("reported is a date", False) & (self.times.next_day(rows["reported"]) > time)
            self.audit["report times moved up to the measurement"] += int(((rows["reported"] < time) & ~through).sum())

    def _note(self, table: Table, rows: Rows, kind: np.ndarray, words: pa.Array | None) -> None:
        """Tell the catalogue what these rows show, and renumber their words as it does."""
        entries, variable = self.catalogue.entries, rows["variable"]
        untimed, numeric = np.isnan(rows["time"]), column(rows, "word") < 0
        for index in np.flatnonzero(np.bincount(variable[~untimed])):
            entries[index].timed = True
        for row in _firsts(variable, untimed):
            entries[variable[row]].untimed = entries[variable[row]].untimed or table.place(row)
        for index in np.flatnonzero(np.bincount(variable[numeric])):
            entries[index].has_numbers = True
            if kind[index] in ("choice", "category"):
                entries[index].numbers.update(np.unique(rows["value"][numeric & (variable == index)]).tolist())
        if words is not None:
            spelt, known = words.to_pylist(), self.catalogue.words
            renumbered = np.full(len(spelt) + 1, -1, np.int32)
            for row in _firsts(variable.astype(np.int64) * len(spelt) + rows["word"], ~numeric):
                word = spelt[rows["word"][row]]
                entries[variable[row]].words.setdefault(word, table.place(row))
                renumbered[rows["word"][row]] = known.setdefault(word, len(known))
            for row in _firsts(variable.astype(np.int64) * len(spelt) + rows["word"], column(rows, "censored") != 0):
                entries[variable[row]].limits.add(spelt[rows["word"][row]])
            rows["word"] = renumbered[rows["word"]]


def _of(kind: np.ndarray, rows: Rows, *kinds: str) -> Bool[np.ndarray, " rows"]:
    return np.isin(kind, kinds)[rows["variable"]]


def _disagree(rows: Rows, one: Bool[np.ndarray, " rows"], other: Bool[np.ndarray, " rows"], least: int) -> bool:
    """Whether two sets of rows mostly give different values at the same times, as two variables would."""
    series = [
        pd.Series(rows["value"][own]).groupby([rows["subject"][own], rows["time"][own]]).mean() for own in (one, other)
    ]
    clashes = ((series[0] - series[1]).abs() > 0).sum()
    return clashes >= least and 2 * clashes > min(map(len, series))


def _firsts(keys: Int[np.ndarray, " rows"], among: Bool[np.ndarray, " rows"] | None = None) -> Iterator[int]:
    """The first row with each key."""
    rows = np.arange(len(keys)) if among is None else np.flatnonzero(among)
    return iter(rows[np.unique(keys[rows], return_index=True)[1]].tolist())
