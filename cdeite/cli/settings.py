"""The TOML file. Its keys are the API's own arguments, so the API checks their values."""

from __future__ import annotations

import inspect
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cdeite
from irregular_data.errors import DataError, require_known
from irregular_data.plan import Plan

if TYPE_CHECKING:
    from cdeite.estimators.estimator import Estimator
    from irregular_data.cohort import Cohort

# Each section's keys. None leaves them to the function that the section is for.
SECTIONS = {"data": None, "model": None, "forecast": ("at", "after", "level"), "plans": None}
READERS = {name: f"read_{name}" for name in ("events", "visits", "periods", "nonmem", "mimic", "meds", "omop")}
READERS["cohort"] = "load_cohort"
BASES = ("continue", "stop", "observed", "usual")
ORDERS = ("rate", "bolus", "choice", "shift", "rule", "titrate")


@dataclass(frozen=True)
class SettingsFile:
    path: Path
    data: dict[str, Any]
    model: dict[str, Any]
    forecast: dict[str, Any]
    plans: dict[str, Plan]

    @classmethod
    def read(cls, path: Path) -> SettingsFile:
        if not path.is_file():
            raise DataError(f"There is no settings file {str(path)!r}. Write one, or name it with --config.")
        try:
            document = tomllib.loads(path.read_text("utf-8-sig"))
        except ValueError as error:
            raise DataError(f"{path} is not valid TOML in UTF-8: {error}.") from None
        with _inside(path):
            _table(document, SECTIONS)
        sections = {}
        for name, keys in SECTIONS.items():
            with _inside(path, name):
                sections[name] = _table(document.get(name, {}), keys)
        for name, table in sections["plans"].items():
            with _inside(path, f"plans.{name}"):
                sections["plans"][name] = _plan(table)
        if isinstance(follow_up := sections["data"].get("follow_up"), str):
            sections["data"]["follow_up"] = path.parent / follow_up
        return cls(path, **sections)

    @property
    def files(self) -> list[Path]:
        """This file, and those that it names."""
        return [self.path, *(value for value in self.data.values() if isinstance(value, Path))]

    def cohort(self, sources: Sequence[Path]) -> Cohort:
        options = dict(self.data)
        with _inside(self.path, "data"):
            require_known("reader", name := options.pop("reader", "events"), list(READERS))
            _require_arguments(reader := getattr(cdeite, READERS[name]), options, skip=1)
        if len(sources) > 1 and name not in ("events", "visits", "periods"):
            raise DataError(f"The {name} reader takes one path, but got {len(sources)}.")
        return reader(list(sources) if len(sources) > 1 else sources[0], **options)

    def estimator(self) -> Estimator:
        from cdeite.estimators.catalogue import CATALOGUE

        options = dict(self.model)
        options.pop("known_in_advance", None)  # It is an argument of `fit`.
        with _inside(self.path, "model"):
            require_known("estimator", name := options.pop("estimator", "GCDE"), CATALOGUE)
            _require_arguments(preset := CATALOGUE[name], options)
            if "settings" in options:
                options["settings"] = cdeite.TrainingSettings(**_table(options["settings"]))
            return preset(**options)

    def plan(self, name: str) -> Plan:
        with _inside(self.path, "plans"):
            require_known("plan", name, self.plans)
        return self.plans[name]

    def question(self, cohort: Cohort) -> dict[str, Any]:
        """The arguments that `predict` and `effect` share."""
        if "after" not in self.forecast:
            raise DataError(f"{self.path}, [forecast]: 'after' is missing. Give the times, as in after = [1, 4].")
        if not isinstance(at := self.forecast.get("at"), dict):
            return self.forecast | {"at": parse_time(at) if isinstance(at, str) else at}
        ids = {str(subject): subject for subject in cohort.subjects.tolist()}  # A TOML key is always text.
        return self.forecast | {"at": {ids.get(subject, subject): time for subject, time in at.items()}}


def parse_time(text: str) -> float | str | timedelta:
    """A number, or a time into each record such as 12h. A timestamp is left to the cohort's clock."""
    with suppress(ValueError):
        return float(text)
    if not (found := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(min|h|d)", text)):
        return text
    return timedelta(**{{"min": "minutes", "h": "hours", "d": "days"}[found[2]]: float(found[1])})


def _plan(table: Any) -> Plan:
    orders = dict(_table(table, ("base", *ORDERS)))
    require_known("base", base := orders.pop("base", "continue"), BASES)
    plan = Plan(base)
    for kind, given in orders.items():
        for order in given if isinstance(given, list) else [given]:
            _require_arguments(getattr(plan, kind), _table(order))
            plan = getattr(plan, kind)(**order)
    return plan


def _table(table: Any, keys: Collection[str] | None = None) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise DataError(f"Expected a table of keys and values, but got {table!r}.")
    for key in table:
        require_known("key", key, keys or table)
    return table


def _require_arguments(function: Callable[..., Any], given: dict[str, Any], skip: int = 0) -> None:
    named = dict(list(inspect.signature(function).parameters.items())[skip:])
    missing = [name for name, parameter in named.items() if parameter.default is parameter.empty and name not in given]
    for key in given:
        require_known("key", key, named)
    if missing:
        raise DataError(f"{missing[0]!r} is missing. The keys given are {list(given)}.")


@contextmanager
def _inside(path: Path, section: str | None = None) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # A DataError, or the solvers' refusal of a setting.
        raise DataError(f"{path}{f', [{section}]' if section else ''}: {error}") from None
