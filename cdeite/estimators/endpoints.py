"""Decide which reasons for ending follow-up are events, and which are censoring."""

import warnings
from collections.abc import Sequence

import pandas as pd

from irregular_data.cohort import Cohort
from irregular_data.endings import DEATH, DISCHARGE, endings
from irregular_data.errors import DataError, require_known
from irregular_data.names import key, matches
from irregular_data.privacy import shared
from irregular_data.variables import RARE

EVENTS = (DEATH, DISCHARGE)  # The reasons that the readers give. Any other could mean censoring.
RESERVED = ("event_free", "event_free_time")


def choose_events(cohort: Cohort, named: Sequence[str] | None, can_model: bool) -> tuple[list[str], list[str]]:
    """The reasons for ending follow-up that are events, and those taken for censoring without the user's word."""
    reasons = sorted(set(cohort.reasons[pd.notna(cohort.reasons)]))
    usual = cohort.rules.get("events", EVENTS)
    events = [event for event in usual if can_model and matches(event, reasons)] if named is None else list(named)
    if len(set(map(key, events))) < len(events):
        raise DataError(f"events={events} names one reason twice, letter case and spaces aside. Keep one spelling.")
    ending = endings(cohort, events)
    for place, event in enumerate(events):
        if place not in ending:
            require_known("reason for ending follow-up", event, reasons)
        if event in (*RESERVED, *cohort.names("outcome")):
            raise DataError(f"The event {event!r} has the name of an outcome or of a result. Rename the reason.")
    if not events and not cohort.names("outcome"):
        raise DataError(
            "This cohort has no outcome, and this fit no event. Read it with outcomes=, or else with a follow_up table "
            "that has a `reason` column, and fit GCDE with the reasons that are events, as in events=['death']."
        )
    unstated = sorted(set(cohort.reasons[ending < 0]) & set(reasons)) if named is None else []
    if unstated:
        advice = f"Name any events, as in events={events + unstated[:1]}" if can_model else "Use GCDE to model them"
        warnings.warn(
            f"Follow-up that ends in {unstated[:10]} is taken as censored. {advice}, or confirm it with "
            f"events={events}.",
            stacklevel=5,
        )
    # The model keeps these reasons, and a rare one could be a note about somebody.
    common = shared(cohort.reasons, cohort.persons)
    return events, list(dict.fromkeys(reason if reason in common else RARE for reason in unstated))
