"""The MIMIC-IV items behind each name that `read_mimic` knows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Item(NamedTuple):
    table: str
    ids: Sequence[int]
    unit: str | None = None
    convert: Mapping[str, Any] = {}  # From other units that its rows are charted in.
    kind: str | None = None


CHART, LAB, INPUT = "icu/chartevents", "hosp/labevents", "icu/inputevents"
BY_WEIGHT = ("mcg/kg/min", {"mg/kg/min": 1000}, "rate")
CRYSTALLOIDS = (225158, 225828)  # Normal saline and lactated Ringer's.

ITEMS = {
    "map": Item(CHART, (220052, 220181, 225312), "mmHg"),
    "map_arterial": Item(CHART, (220052, 225312), "mmHg"),
    "map_cuff": Item(CHART, (220181,), "mmHg"),
    "systolic": Item(CHART, (220050, 220179), "mmHg"),
    "diastolic": Item(CHART, (220051, 220180), "mmHg"),
    "heart_rate": Item(CHART, (220045,), "bpm"),
    "respiratory_rate": Item(CHART, (220210,), "insp/min"),
    "spo2": Item(CHART, (220277,), "%"),
    "temperature": Item(CHART, (223761, 223762), "°C", {"°F": lambda degrees: (degrees - 32) / 1.8}),
    "fio2": Item(CHART, (223835,), "%"),
    "weight": Item(CHART, (226512, 224639), "kg"),
    "urine": Item("icu/outputevents", (226559, 226560), "mL"),
    "lactate": Item(LAB, (50813,), "mmol/L"),
    "creatinine": Item(LAB, (50912,), "mg/dL"),
    "norepinephrine": Item(INPUT, (221906,), *BY_WEIGHT),
    "phenylephrine": Item(INPUT, (221749,), *BY_WEIGHT),
    "epinephrine": Item(INPUT, (221289,), *BY_WEIGHT),
    "dopamine": Item(INPUT, (221662,), *BY_WEIGHT),
    "dobutamine": Item(INPUT, (221653,), *BY_WEIGHT),
    "vasopressin": Item(INPUT, (222315,), "units/hour", {"units/min": 60}, "rate"),
    "fluid": Item(INPUT, CRYSTALLOIDS, "mL", {"L": 1000}, "bolus"),
    "fluid_rate": Item(INPUT, CRYSTALLOIDS, "mL/hour", {"mL/min": 60, "L/hour": 1000}, "rate"),
}
VITALS = ("heart_rate", "respiratory_rate", "spo2", "temperature")
VASOPRESSORS = ("norepinephrine", "phenylephrine", "vasopressin", "epinephrine", "dopamine")
