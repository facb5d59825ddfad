"""Which data item each column of a NONMEM or Monolix data set holds."""

import re
from collections.abc import Mapping, Sequence

from irregular_data.errors import DataError, require_known
from irregular_data.names import key, matches

Columns = str | Sequence[str] | Mapping[str, str] | None

DATES = {"DATE": "mdy", "DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}
NUMBERS = ("EVID", "MDV", "AMT", "RATE", "DUR", "ADDL", "II", "SS", "CENS", "BLQ", "IGNORED LINE")
ITEMS = ("ID", "TIME", "DV", "DVID", "CMT", "ADM", "OCC", "LIMIT", *NUMBERS, *DATES)
MONOLIX = {
    "AMT": ("AMOUNT",),
    "DV": ("OBSERVATION", "OBS", "Y"),
    "DVID": ("OBSERVATION ID", "OBSID", "YTYPE"),
    "ADM": ("ADMINISTRATION ID", "ADMID", "ADM"),
    "DUR": ("INFUSION DURATION", "TINF"),
    "RATE": ("INFUSION RATE",),
    "ADDL": ("ADDITIONAL DOSES",),
    "II": ("INTERDOSE INTERVAL",),
    "SS": ("STEADY STATE",),
    "EVID": ("EVENT ID",),
    "MDV": ("IGNORED OBSERVATION",),
    "CENS": ("CENSORING",),
    "OCC": ("OCCASION",),
}
CUSTOMARY = {"AMT": ("DOSE",), "DV": ("CONC", "CONCENTRATION"), "BLQ": ("BQL", "BLOQ"), "LLOQ": ("LOQ",)}
# As features, these would give the answer away: they restate the doses or DV, or were fitted to whole records.
DERIVED = r"dose|ldos|tad|tafd|(ln|log|l|o)dv"
RESULTS = r"[ceno]?i?(pred|w?res)[iv]?|ipre|iwre|npde?|eta\d+|eta\(.*\)"
PARAMETERS = r"y|(tv)?(cl|v[cp\d]?|q\d?|ka|k\d*|[fsrd]\d|alag\d)"


class Labels:
    """A header, with the `columns` option applied as $INPUT would be."""

    def __init__(
        self, header: Sequence[str], columns: Columns, occasion: str, ignored: Sequence[str], source: str
    ) -> None:
        self.source = source
        if isinstance(columns, Mapping):
            for name in columns:
                require_known("column in columns=", next(iter(matches(name, header)), name), header)
            renamed = {key(name): label for name, label in columns.items()}
            header = [renamed.get(key(name), name) for name in header]
        elif columns is not None:
            header = columns
        self.names = ["" if matches(item, ignored) else self._label(str(item)) for item in header]
        if self.names[-4:] == ["DV", "PRED", "RES", "WRES"]:  # $TABLE appends these, even where they were asked for.
            self.names[-4:] = ["" if name in self.names[:-4] else name for name in self.names[-4:]]

        self.items = self._items(occasion)
        taken = set(self.items.values())
        self.others = {name: index for index, name in enumerate(self.names) if name and index not in taken}

    def name(self, item: str) -> str:
        """What the file calls this item."""
        return self.names[self.items[item]]

    @property
    def are_monolix(self) -> bool:
        return any(matches(self.name(item), MONOLIX.get(item, ())) for item in self.items)

    @property
    def are_results(self) -> bool:
        return any(re.fullmatch(RESULTS, key(name)) for name in self.others)

    @property
    def revealing(self) -> list[str]:
        """The other columns that would give the answer away."""
        pattern = f"{DERIVED}|{RESULTS}|{PARAMETERS}" if self.are_results else DERIVED
        return [name for name in self.others if re.fullmatch(pattern, key(name))]

    def _label(self, item: str) -> str:
        """Of A=B, the reserved label. A dropped column has none, except that a dropped date still counts."""
        parts = [part.strip() for part in item.split("=")]
        reserved = [part for part in parts if matches(part, ITEMS) or matches(part, sum(MONOLIX.values(), ()))]
        if {"DROP", "SKIP"} & {part.upper() for part in parts}:
            return next((part for part in parts if part.upper() in DATES), "")
        return min(reserved, key=lambda part: not matches(part, ITEMS), default=item.strip())

    def _items(self, occasion: str) -> dict[str, int]:
        """Each item's position. Another name stands for an item only where its own is absent."""
        positions: dict[str, int] = {}
        for index, name in enumerate(self.names):
            if name and positions.setdefault(key(name), index) != index:
                raise DataError(
                    f"{self.source} has several columns called {name!r}. Name them by position with columns=[...]."
                )
        items = {}
        for item in (*ITEMS, "LLOQ"):
            names = (item, *MONOLIX.get(item, ()), *CUSTOMARY.get(item, ()))
            if item == "OCC" != occasion:
                require_known("column in occasion=", next(iter(matches(occasion, self.names)), occasion), self.names)
                names = (occasion,)
            if found := [positions[key(name)] for name in names if key(name) in positions]:
                items[item] = found[0]
            elif item in ("ID", "TIME", "DV"):
                raise DataError(
                    f"{self.source} has no column {item}; it has {self.names[:30]}. Say which it is with "
                    f"columns={{'its name': '{item}'}}, or name all by position, as $INPUT does, with columns=[...]."
                )
        return {item: index for item, index in items.items() if item != "LLOQ" or "BLQ" in items}
