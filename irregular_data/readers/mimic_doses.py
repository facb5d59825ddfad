"""The rows of MIMIC-IV's inputevents, as boluses and rates."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from jaxtyping import Float
from numpy.typing import NDArray

from irregular_data.clock import SECONDS
from irregular_data.parsing.numbers import numbers
from irregular_data.parsing.parser import TableParser
from irregular_data.parsing.table import Table, texts
from irregular_data.readers.exposures import trust_ids

GIVEN = {"time": "starttime", "end": "endtime", "item": "itemid", "person": "subject_id", "subject": "stay_id"}
MICROGRAMS = {"ng": 1e-3, "mcg": 1, "mg": 1e3, "grams": 1e6}
SIZES = MICROGRAMS | {"ml": 1, "l": 1e3, "units": 1, "meq": 1, "meq.": 1, "mmol": 1}
MINUTES = {"min": 1, "hour": 60}
TOLERANCE = 0.1  # Of an amount against its rate. In the demo the two agree to rounding.


def doses(table: Table, names: dict[str, dict[str, str]], parser: TableParser) -> Iterator[Table]:
    """`names` maps "bolus" and "rate" to the name of each item that is read as one."""
    table = parser.keep(table, texts(table["statusdescription"]) != "Rewritten", "rewritten orders")
    table = parser.keep(table, texts(table["component"]) != "Mixed solution", "fluids that carry a drug")
    trust_ids(table, parser, "order", "item")
    pushed = np.isin(texts(table["category"]), ["Bolus", "Drug Push"])
    boluses = parser.named(table.where(pushed), "item", names["bolus"].get, "boluses of a drug read as a rate")
    rates = parser.named(table.where(~pushed), "item", names["rate"].get, "infusions of a drug read as a bolus")
    for rows in boluses.with_columns(value=boluses["amount"], unit=boluses["amountuom"]), _rates(rates, parser):
        yield rows.only(*GIVEN, "variable", "value", "unit")


def _rates(table: Table, parser: TableParser) -> Table:
    options = parser.options
    rate, amount, weight = (numbers(table, name, options) for name in ("rate", "amount", "patientweight"))
    unit, amount_unit, uncharted = texts(table["rateuom"]), texts(table["amountuom"]), np.isnan(rate)
    minutes = (parser.times.read(table, "end") - parser.times.read(table, "time")) * SECONDS[options.time_unit] / 60
    weight, minutes = np.where(weight > 0, weight, np.nan), np.where(minutes > 0, minutes, np.nan)
    rate, unit = np.where(uncharted, 60 * amount / minutes, rate), np.where(uncharted, amount_unit + "/hour", unit)

    expected = rate * _factors(unit, weight, SIZES, 1) * minutes
    charted = amount * np.array([SIZES.get(one.lower(), np.nan) for one in amount_unit])
    parser.audit["infusions whose amount is not their rate times their length"] += int(
        (np.abs(charted - expected) > TOLERANCE * np.abs(expected)).sum()
    )

    by_weight = np.isin(texts(table["variable"]), [name for name, one in options.units.items() if one == "mcg/kg/min"])
    factor = _factors(unit, weight, MICROGRAMS, 0)
    factor[(unit == "mg/kg/min") & (weight == 1)] = 1  # Rates in mcg/kg/min that were charted under the wrong unit.
    converts = by_weight & ~np.isnan(factor)
    unit = pa.array(np.where(converts, "mcg/kg/min", unit), pa.string())
    return table.with_columns(value=np.where(converts, rate * factor, rate), unit=unit)


def _factors(
    units: NDArray[np.object_], weight: Float[np.ndarray, " rows"], sizes: dict[str, float], power: int
) -> Float[np.ndarray, " rows"]:
    """What turns each rate into `sizes` a minute, for a kilogram (power 0) or the patient (power 1). NaN if unknown."""
    factor = np.full(len(units), np.nan)
    for unit in set(units):
        what, *per = unit.lower().split("/")
        if per and per[:-1] in ([], ["kg"]):
            rows = units == unit
            factor[rows] = (
                sizes.get(what, np.nan) / MINUTES.get(per[-1], np.nan) * weight[rows] ** (len(per) + power - 2)
            )
    return factor
