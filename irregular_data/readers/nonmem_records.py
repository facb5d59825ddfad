"""What each row of a NONMEM or Monolix data set is, when it happened, and which episode it belongs to."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from irregular_data.errors import DataError
from irregular_data.names import key
from irregular_data.parsing.ids import id_texts
from irregular_data.parsing.numbers import cells, marks, numbers
from irregular_data.parsing.parser import TableParser
from irregular_data.parsing.table import Table, texts
from irregular_data.parsing.times import Times
from irregular_data.readers.nonmem_dates import hours
from irregular_data.readers.nonmem_labels import DATES, NUMBERS, Labels
from irregular_data.rows import changes


class Records:
    def __init__(
        self, table: Table, labels: Labels, dialect: str | None, steady_state: int | None, parser: TableParser
    ) -> None:
        self.labels, self.steady_state, self.parser = labels, steady_state, parser
        self.dialect = dialect or ("monolix" if labels.are_monolix else None)
        options = parser.options
        marks(table)
        table = table.without_blank_rows()
        table = parser.keep(table, ~(numbers(table, "IGNORED LINE", options) > 0), "rows marked as comments")
        self.table = self._timed(table)
        self.time = parser.times.read(self.table, "time")
        self.number = {name: np.nan_to_num(numbers(self.table, name, options)) for name in NUMBERS if name != "II"}
        self.number["II"] = np.nan_to_num(Times(options).read(self.table, "II"))  # A null is 0, and II may be 12:00.
        value = cells(self.table, "DV", options)
        self.has_value = value.filled & (value.number != 0)  # A 0 also stands for no value.
        self.is_dose = self._dose_rows()
        self.is_observed = self._observed_rows()
        self._cut_into_episodes()

    def events(self, turn: int, **columns: Any) -> Table:
        """Within one row, covariates come first, then the observation, then the dose."""
        table = self.table.only("subject", "person", "time", "time is a date")
        return table.with_columns(position=3 * np.arange(len(table)) + turn, **columns)

    def require_amounts(self) -> None:
        """With no AMT, a column that is named or filled as doses are must not pass for a covariate."""
        if self.labels.are_results and not {"AMT", "EVID", "MDV"} & self.table.columns.keys():
            raise DataError(
                f"{self.table.source} holds a model's results with no AMT, EVID or MDV, so a dose's row would pass for "
                "a DV of 0. Read the model's data set. If there are no doses, give treatments={}."
            )
        for name in self.labels.others if "AMT" not in self.table else ():
            given = np.nan_to_num(cells(self.table, f"={name}", self.parser.options).number) > 0
            apart = given.any() and self.has_value.any() and not (given & self.has_value).any()
            if apart or re.search("amt|amount|dos[ei]", key(name)):
                raise DataError(
                    f"{self.table.source} has no column AMT. If {name!r} holds the doses, give "
                    f"columns={{{name!r}: 'AMT'}}. If there are none, give treatments={{}}."
                )

    def _timed(self, table: Table) -> Table:
        """With TIME on the cohort's clock, and in the order of events."""
        time, is_date = self.parser.times.parse(table, "time")
        table = table.with_columns(**{"time is a date": is_date})
        table.refuse(np.isnan(time), "TIME is empty. If the row is a comment, give its first character as ignore=.")
        person = pd.factorize(id_texts(table, "subject"))[0]
        if self.dialect == "monolix":  # A subject's rows may lie anywhere.
            order = person.argsort(kind="stable")
            table, time, person = table.take(order), time[order], person[order]
        for item in [item for item in DATES if item in table][:1]:
            time = hours(table, item, changes(person).cumsum() - 1, self.parser)
        table = table.with_times(time=time)
        if self.dialect != "monolix":
            return table
        resets = np.isin(numbers(table, "EVID", self.parser.options), (3, 4))
        return table.take(np.lexsort((time, (changes(person) | _new_occasion(table) | resets).cumsum())))

    def _dose_rows(self) -> Bool[np.ndarray, " rows"]:
        table, evid, amount = self.table, self.number["EVID"], self.number["AMT"]
        # A column called DOSE may instead repeat the nominal dose on every row.
        nominal = "AMT" in table and key(self.labels.name("AMT")) == "dose"
        if "EVID" not in table:
            table.refuse(
                nominal & (amount != 0) & self.has_value & ("MDV" not in table or self.number["MDV"] == 0),
                "DOSE is {AMT} on an observation, and there is no AMT. If each such row is a dose, give "
                "columns={{'DOSE': 'AMT'}}. If not, add a row with an AMT for each dose.",
            )
            return (amount != 0) | (self.number["RATE"] != 0)
        # rxode2 writes a bolus into compartment n as n01.
        dosed = np.isin(evid, (1, 4)) | ((evid % 100 == 1) & (evid > 0) & (evid < 10_000))
        table.refuse(~dosed & ~np.isin(evid, (0, 2, 3)), "EVID is {EVID}. Use NONMEM's codes, 0 to 4.")
        table.refuse(
            dosed & np.isnan(numbers(table, "AMT", self.parser.options)) & (self.number["RATE"] == 0),
            "EVID is {EVID}, but there is no AMT. Give the amount, or 0 for a placebo. If another column holds it, "
            "give columns={{'its name': 'AMT'}}.",
        )
        stray = ~dosed & (amount != 0)
        table.refuse(
            stray & (not nominal and self.dialect != "monolix"),
            "AMT is {AMT}, but EVID is {EVID}. A dose has EVID 1 or 4.",
        )
        self.parser.audit["amounts on rows that are no dose"] += int(stray.sum())
        return dosed

    def _observed_rows(self) -> Bool[np.ndarray, " rows"]:
        """In Monolix a row may be a dose and an observation. In NONMEM it takes an MDV of 0 to suggest that."""
        lenient = self.dialect == "monolix" or (self.dialect is None and key(self.labels.name("DV")) != "dv")
        both = "MDV" in self.table or (lenient and "EVID" not in self.table)
        return (self.number["MDV"] == 0) & np.where(self.is_dose, self.has_value & both, self.number["EVID"] == 0)

    def _cut_into_episodes(self) -> None:
        """A reset, a new steady state, a restart of TIME or a return to an earlier ID opens another episode."""
        table, time, person = self.table, self.time, id_texts(self.table, "subject")
        arrives, falls = changes(person), np.diff(time, prepend=-np.inf) < 0
        if self.dialect is None:
            dosed = pd.Series(self.is_dose)
            table.refuse(
                (dosed.groupby(person).transform("any") & ~dosed.groupby(arrives.cumsum()).transform("any")).to_numpy(),
                "this ID's doses are elsewhere in the file, and NONMEM takes each run of rows for another subject. "
                "Give dialect='monolix' to join an ID's rows, or dialect='nonmem' to keep them apart.",
            )
        new = arrives | np.isin(self.number["EVID"], (3, 4)) | (falls & _new_occasion(table))
        table.refuse(
            falls & ~new,
            lambda row: (
                f"TIME falls to {self.parser.times.clock.labels(time[row])}. Sort the rows, mark a reset with EVID 3 "
                "or 4, or name the column of occasions with occasion=."
            ),
        )
        earlier_doses = pd.Series(self.is_dose).groupby(new.cumsum()).cumsum().to_numpy() - self.is_dose
        # A steady state's unlisted doses must not rewrite the history of an earlier observation.
        seen = pd.Series(np.where(self.is_observed, time, np.nan)).groupby(new.cumsum())
        seen = seen.ffill().groupby(new.cumsum()).shift().to_numpy()
        steady = self.is_dose & (self.number["SS"] != 0)
        since = np.where(steady, np.round(time - (self.steady_state or 0) * self.number["II"], 10), time)
        self.reaches_back = (since < seen) & (seen < time)
        new |= self.is_dose & np.isin(self.number["SS"], (1, 3)) & ((earlier_doses > 0) | self.reaches_back)

        self.episode = new.cumsum()
        self.starts = pd.Series(since).groupby(self.episode).transform("min").to_numpy()
        # When each row's episode gives way to the next on the same clock.
        self.reset = np.append(np.where(arrives | falls, np.inf, time)[new], np.inf)[self.episode]
        number = pd.Series(new).groupby(person).cumsum().to_numpy()
        if (number > 1).any():
            self.parser.audit["episodes that follow another with the same ID"] += int((new & (number > 1)).sum())
            self.table = table.with_columns(person=person, subject=person + "/" + number.astype(str).astype(object))


def _new_occasion(table: Table) -> Bool[np.ndarray, " rows"]:
    return changes(texts(table["OCC"])) if "OCC" in table else np.zeros(len(table), bool)
