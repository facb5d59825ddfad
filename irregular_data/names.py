"""Names as people type them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches

# A gap between two digits is kept, so that lab_1_12 and lab_11_2 stay apart.
GAPS = re.compile(r"(?<![\d\s_])[\s_]+|[\s_]+(?![\d\s_])")
SAME_UNIT = {"μ": "u", "mcg": "ug", "hours": "h", "hour": "h", "hr": "h", "minute": "min", "units": "u", "unit": "u"}


def key(name: object) -> str:
    """What is left of a name without its letter case, spaces, underscores and a closing full stop."""
    return GAPS.sub("", unicodedata.normalize("NFKC", str(name)).casefold().rstrip(".\0")).replace(" ", "_")


def unit_key(unit: object) -> str:
    """`key`, which also takes µg, ug and mcg, or h, hr and hour, for one unit."""
    return re.sub("|".join(SAME_UNIT), lambda found: SAME_UNIT[found[0]], key(unit))


def label_key(word: str) -> str:
    """`key` for a category. Genotypes such as Aa and AA stay apart."""
    return word if re.fullmatch(r"(?i)([a-z])[/|]?\1", word) else key(word)


def spellings(words: Iterable[str]) -> dict[str, str]:
    """One spelling for all the words that share a key, in lower case if any is."""
    keys = {word: label_key(word) for word in sorted(words)}
    chosen = {own: word for word, own in keys.items()}
    return {word: chosen[own] for word, own in keys.items()}


def respelt(theirs: Collection[str], ours: Collection[str], by: Callable[[str], str] = key) -> dict[str, str]:
    """Our spelling of each of their names that we have, where only one of ours can be meant."""
    known, spare = set(ours), defaultdict(list)
    for name in known.difference(theirs):
        spare[by(name)].append(name)
    found = {name: [name] if name in known else spare[by(name)] for name in theirs}
    return {name: own[0] for name, own in found.items() if len(own) == 1}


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


def is_slip(name: str, other: str) -> bool:
    """Whether two names are one keystroke apart. It is stricter than `lookalike`, for names that both have rows.

    Digits, words of one letter and first letters tell things apart, as in drug_a, ldl_chol and hdl_chol. So does any
    letter of a short name, as in sbp and dbp.
    """
    short, long = sorted((key(name), key(other)), key=len)
    marks = [re.findall(r"\d|(?<![^\W_])[^\W_](?![^\W_])|(?<=[a-z])[A-Z]$", one) for one in (name, other)]
    if short == long or short[:1] != long[:1] or key(marks[0]) != key(marks[1]):
        return False
    if len(short) > 2 and long in (short + "s", short + short[-1]):
        return True
    start = next((index for index, letter in enumerate(short) if letter != long[index]), len(short))
    one, two = short[start:], long[start:]
    edited = two[1:] in (one, one[1:]) or two == one[1::-1] + one[2:]
    return edited and sum(map(str.isalpha, long)) >= 5
