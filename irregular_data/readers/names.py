"""Names as people type them."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from difflib import get_close_matches

# A gap between two digits is kept, so that lab_1_12 and lab_11_2 stay apart.
GAPS = re.compile(r"(?<![\d\s_])[\s_]+|[\s_]+(?![\d\s_])")


def key(name: object) -> str:
    """What is left of a name without its letter case, spaces, underscores and a closing full stop."""
    return GAPS.sub("", unicodedata.normalize("NFKC", str(name)).casefold().rstrip(".\0")).replace(" ", "_")


def matches(name: str, candidates: Collection[str]) -> list[str]:
    """The candidates spelt exactly like `name`, or else those with its key."""
    wanted = key(name)
    return [other for other in candidates if other == name] or [other for other in candidates if key(other) == wanted]


def lookalike(name: str, candidates: Iterable[str]) -> str | None:
    """A candidate that is probably a slip for `name`. Names with different digits are different things."""
    wanted, digits = key(name), re.findall(r"\d", name)
    others = {key(other): other for other in sorted(candidates) if re.findall(r"\d", other) == digits}
    close = get_close_matches(wanted, others, n=1, cutoff=0.8) or [
        other for other in others if len(other) > 2 and sorted(other) == sorted(wanted)
    ]
    return others[close[0]] if close else None
