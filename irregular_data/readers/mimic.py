"""The ICU tables of MIMIC-IV, with one subject per stay."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from irregular_data.cohort import Cohort
from irregular_data.errors import DataError, lists_options, require_known
from irregular_data.parsing.columns import Wanted
from irregular_data.parsing.ids import id_texts
from irregular_data.parsing.numbers import numbers
from irregular_data.parsing.options import (
    Bounds,
    Censored,
    Conversions,
    DateOnly,
    Decimal,
    Hold,
    Missing,
    Names,
    Options,
    Outcomes,
    Repeats,
    Sheet,
    Ties,
    listed,
    names_by_code,
)
from irregular_data.parsing.parser import DOSES, TableParser
from irregular_data.parsing.sources import joined, locate, tables, whole
from irregular_data.parsing.table import Table, texts
from irregular_data.readers.assemble import assemble
from irregular_data.readers.codes import with_codes
from irregular_data.readers.episodes import as_table, during, static_table
from irregular_data.readers.mimic_doses import GIVEN, doses
from irregular_data.readers.mimic_items import (
    CHART,
    FAHRENHEIT,
    FIO2,
    INPUT,
    IRRIGANT,
    ITEMS,
    LAB,
    OUTPUT,
    VASOPRESSORS,
    VITALS,
    Item,
)

MEASURED = {"time": "charttime", "item": "itemid", "unit": "valueuom", "person": "subject_id"}
STORED = {"reported": "storetime"}
COLUMNS = {
    "icu/chartevents": MEASURED | {"subject": "stay_id", "value": "valuenum"},
    "icu/outputevents": MEASURED | {"subject": "stay_id", "value": "value"},
    "hosp/labevents": MEASURED | {"value": "valuenum"},
    "icu/inputevents": GIVEN
    | {name: name for name in ("amount", "amountuom", "rate", "rateuom", "patientweight", "statusdescription")}
    | {"category": "ordercategorydescription", "component": "ordercomponenttypedescription"},
}


@lists_options
def read_mimic(
    root: str | os.PathLike[str],
    *,
    outcomes: Outcomes = "map",
    treatments: Names | Mapping[str, str] = (*VASOPRESSORS, "fluid"),
    covariates: Names = VITALS,
    items: Mapping[str, tuple[Any, ...]] | None = None,
    reported: bool | None = None,
    time_unit: str = "hour",
    static: Names = None,
    categorical: Names = None,
    follow_up: Any = None,
    units: Mapping[str, str] | None = None,
    convert: Conversions | None = None,
    bounds: Bounds | None = None,
    ties: Ties | None = None,
    repeats: Repeats | None = None,
    date_only: DateOnly | None = None,
    max_hold: Hold = None,
    missing: Missing = None,
    censored: Censored = None,
    decimal: Decimal = None,
    dayfirst: bool | None = None,
    time_format: str | None = None,
    encoding: str = Options.encoding,
    sheet: Sheet = None,
    ignore_columns: Names = None,
) -> Cohort:
    r"""Read MIMIC-IV with a subject per ICU stay, the patient as its person, and age and sex as static features.

    Args:
        root: The folder that holds `icu/` and `hosp/`.
        outcomes, treatments, covariates: Names from the list in docs/formats.md, or from `items`.
        items: More variables, each as (table, item ids) or (table, item ids, unit), such as
            {"peep": ("icu/chartevents", [220339])}. Give a treatment's kind in `treatments`.
        reported: Whether a measurement becomes known only at its `storetime`. By default, only
            laboratory results do: the others can be seen at the bedside before they are entered.
        time_unit: The unit that the cohort counts time in.
        follow_up: A table, as in `read_events`. By default each stay, which ends in "death" or "discharge".
        date_only: Which rows may be dates among timestamps. By default, "midnight": a date means 00:00.
        static, categorical, units, convert, bounds, ties, repeats, max_hold, missing, censored, decimal, dayfirst,
            time_format, encoding, sheet, ignore_columns: As in `read_events`.

    Returns:
        The cohort. Print it to see what was merged or left out.

    Example:
        >>> from pathlib import Path
        >>> files = {
        ...     "hosp/patients": "subject_id,gender,anchor_age,anchor_year\n1,F,64,2150",
        ...     "icu/icustays": "subject_id,stay_id,intime,outtime\n1,7,2150-01-05 08:00,2150-01-06 08:00",
        ...     "icu/chartevents": "subject_id,stay_id,charttime,itemid,valuenum,valueuom\n"
        ...     "1,7,2150-01-05 09:00,220052,58,mmHg",
        ... }
        >>> for name, text in files.items():
        ...     Path("mimic", name).parent.mkdir(parents=True, exist_ok=True)
        ...     _ = Path(f"mimic/{name}.csv").write_text(text)
        >>> cdeite.read_mimic("mimic", treatments=[], covariates=[])
        Cohort of 1 subjects (1 persons) and 1 events, in hours...
    """
    known = ITEMS | {name: Item(*item) for name, item in (items or {}).items()}
    names = [listed(role) or [] for role in (outcomes, treatments, covariates)]
    asked = {}
    for name in (name for role in names for name in role):
        require_known("MIMIC variable", name, known)
        require_known(f"table of {name!r}:", known[name].table, COLUMNS)
        asked[name] = known[name]
        if (name in names[1]) != (known[name].table == "icu/inputevents"):
            raise DataError(
                f"{name!r} is in {known[name].table}. Treatments, and nothing else, are in icu/inputevents."
            )
    if not isinstance(treatments, Mapping):
        treatments = {name: asked[name].kind for name in names[1]}
    covariates = [name for name in names[2] if name not in names[0]]
    chosen = Options.of(locals(), repeats="refuse")
    for name, kind in chosen.treatments.items():
        require_known(f"kind of the drug {name!r}:", kind, ("bolus", "rate"))
    # A unit that the user chooses replaces the item's, and so do its conversions.
    usual = {name: item for name, item in asked.items() if item.unit and chosen.units.get(name, item.unit) == item.unit}
    chosen.units = {name: str(item.unit) for name, item in usual.items()} | dict(chosen.units)
    chosen.convert = dict(chosen.convert) | {
        name: {**item.convert, **chosen.convert.get(name, {})} for name, item in usual.items()
    }
    parser, folder = TableParser(chosen), Path(root).expanduser()
    stays = _stays(folder, parser)
    if chosen.follow_up is None:
        chosen.follow_up = as_table(stays[["subject", "start", "stop", "reason"]], "icustays")
    return assemble(_events(folder, asked, stays, reported, parser), parser)


def _path(root: Path, table: str, needed: bool = True) -> Any:
    folder, stem = root / Path(table).parent, Path(table).name
    # An extract of a table, such as chartevents_vitals.csv.gz, stands in for the whole.
    found = locate(folder, stem) or sorted(folder.glob(f"{stem}_*"))
    if needed and not found:
        raise DataError(f"{root} has no {table}.csv.gz, .csv or .parquet. Give the folder that holds icu/ and hosp/.")
    return found


def _stays(root: Path, parser: TableParser) -> pd.DataFrame:
    def read(table: str, *columns: str, **optional: str) -> Table:
        wanted = Wanted({name: name for name in ("subject_id", *columns)}, optional)
        return whole(_path(root, table), wanted, parser.options)

    table = read("icu/icustays", "stay_id", "intime", "outtime")
    stays = pd.DataFrame({"subject": id_texts(table, "stay_id"), "person": id_texts(table, "subject_id")})
    stays["start"], stays["stop"] = parser.times.read(table, "intime"), parser.times.read(table, "outtime")

    table = read("hosp/patients", "gender", "anchor_age", "anchor_year", dod="dod")
    born = numbers(table, "anchor_year", parser.options) - numbers(table, "anchor_age", parser.options)
    patients = pd.DataFrame({"born": born, "sex": texts(table["gender"])}, id_texts(table, "subject_id"))
    stays = stays.join(patients, on="person")
    stays["age"] = pd.DatetimeIndex(parser.times.clock.labels(stays["start"].to_numpy())).year - stays["born"]

    column = "dod"  # Only a date, so it stands in only where the admissions are absent.
    if _path(root, "hosp/admissions", needed=False):
        table, column = read("hosp/admissions", "deathtime"), "deathtime"
    died = pd.Series(parser.times.read(table, column)).groupby(id_texts(table, "subject_id")).min()
    stays["reason"] = np.where(stays["person"].map(died) <= stays["stop"], "death", "discharge")
    return stays


def _events(
    root: Path, asked: dict[str, Item], stays: pd.DataFrame, reported: bool | None, parser: TableParser
) -> Iterator[Table]:
    def batches(source: str, wanted: Wanted, names: Mapping[str, str]) -> Iterator[Table]:
        for table in tables(_path(root, source), wanted, parser.options) if names else ():
            yield parser.named(with_codes(table, "item", parser.options), "item", names.get)

    # One item may serve a bolus and a rate, since each row is one or the other.
    kinds = parser.options.treatments
    drugs = {kind: names_by_code({name: asked[name].ids for name in kinds if kinds[name] == kind}) for kind in DOSES}
    if items := drugs["bolus"] | drugs["rate"]:
        table = joined(list(batches(INPUT, Wanted(COLUMNS[INPUT], {"order": "orderid"}), items)))
        yield from doses(table, drugs, parser)
    yield from (static_table(stays, name, "patients") for name in ("age", "sex"))

    for source in CHART, OUTPUT, LAB:
        wanted = Wanted(
            COLUMNS[source] | (STORED if reported else {}), STORED if reported is None and source == LAB else {}
        )
        found = batches(
            source, wanted, names_by_code({name: item.ids for name, item in asked.items() if item.table == source})
        )
        if source == CHART:
            yield from (_charted(table, parser) for table in found)
        elif source == LAB:
            for table in found:
                stay = during(stays, id_texts(table, "person"), parser.times.read(table, "time"))
                yield parser.keep(table.with_columns(subject=stay), stay != "", "rows outside every episode")
        elif outputs := list(found):
            yield _volumes(joined(outputs), parser)


def _charted(table: Table, parser: TableParser) -> Table:
    """An item may imply a unit that its row leaves out, and FiO2 is charted both as a fraction and in percent."""
    item = id_texts(table, "item")
    if (unstated := (item == str(FAHRENHEIT)) & ~table.filled("unit")).any():
        table = table.with_columns(unit=pa.array(np.where(unstated, "°F", texts(table["unit"])), pa.string()))
    if not (oxygen := item == str(FIO2)).any():
        return table
    value = numbers(table, "value", parser.options)
    return table.with_columns(value=np.where(oxygen & (value >= 0.2) & (value <= 1), 100 * value, value))


def _volumes(table: Table, parser: TableParser) -> Table:
    """Outputs charted for one time add up, less any irrigant put in. Each report time has the total known by then."""
    value = numbers(table, "value", parser.options)
    value = np.where(id_texts(table, "item") == str(IRRIGANT), -np.abs(value), value)
    rows = pd.DataFrame({name: id_texts(table, name) for name in ("subject", "person")}).assign(
        variable=texts(table["variable"]),
        unit=pd.Series(texts(table["unit"]), dtype=str).str.lower().replace("", "ml"),
        time=parser.times.read(table, "time"),
    )
    moment = list(rows)
    if "reported" in table:
        rows["reported"] = np.fmax(parser.times.read(table, "reported"), rows["time"])
    keys, rows = list(rows), rows.assign(value=value).dropna(subset="value").sort_values("value")
    totals = rows.groupby(keys, dropna=False)["value"].sum().groupby(moment, dropna=False).cumsum()
    parser.audit["rows with no value"] += len(table) - len(rows)
    parser.audit["outputs added to another at the same time"] += len(rows) - len(totals)
    return as_table(totals.reset_index(), table.source)
