"""What a date with no time of day means among timestamps. Where every time is a date, it is that day's midnight."""

from collections import defaultdict

import numpy as np

from irregular_data.errors import DataError
from irregular_data.parsing.parser import TableParser
from irregular_data.rows import column
from irregular_data.variables import RATES


def place_dates(parser: TableParser) -> None:
    """Once every row is in, move what is known only by its day to the day's end, so no forecast sees it early."""
    times, rule = parser.times, parser.options.date_only
    if rule == "midnight" or not times.clock.dated:
        return
    by_source = defaultdict(list)
    for rows, origin in zip(parser.timed, parser.origins, strict=True):
        by_source[origin].append(rows["time"])
    times.has_hours |= not all(times.at_midnight(rows["time"]).all() for rows in parser.timed)
    daily = {origin for origin, parts in by_source.items() if times.are_dates(parts)}
    treated = np.array([entry.name in parser.options.treatments for entry in parser.catalogue.entries])
    held = np.array([parser.catalogue.kind(entry.name) in RATES for entry in parser.catalogue.entries])
    for rows, ids, origin in zip(parser.timed, parser.ids, parser.origins, strict=True):
        dates = {
            name: rows.pop(f"{name} is a date", False) | (origin in daily and times.at_midnight(rows[name]))
            for name in ("time", "end", "reported")
            if name in rows
        }
        if not (times.has_hours and any(map(np.any, dates.values()))):
            continue
        given, running = treated[rows["variable"]], held[rows["variable"]]
        vague = {"time": given & dates["time"], "end": running & dates.get("end", False)}
        for name, which in vague.items() if rule == "measurements" else ():
            for row in np.flatnonzero(which)[:1]:
                raise DataError(
                    f"{parser.source}, subject {ids[rows['subject'][row]]}: the {name} of "
                    f"{parser.catalogue.entries[rows['variable'][row]].name!r} is the date "
                    f"{times.clock.labels(rows[name][row]).astype('M8[D]')}, but other rows have a time of day. "
                    "Add its time, or give date_only='day' if a treatment starts as its day begins and ends as it "
                    "ends, or date_only='midnight' if every date means 00:00."
                )
        late = {"reported": ~given & dates.get("reported", False), "end": vague["end"], "time": ~given & dates["time"]}
        for name in (name for name in late if name in rows):
            closing = times.next_day(rows[name])
            if name == "time":  # It was measured by the time it was reported.
                closing = np.fmin(closing, np.maximum(column(rows, "reported"), rows["time"]))
            rows[name] = np.where(late[name], closing, rows[name])
        parser.audit["dates with no time, moved to the day's end"] += int(np.any(list(late.values()), axis=0).sum())
