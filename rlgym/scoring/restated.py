"""Whether an answer only copies an expression from the question. "2 + 3" is worth 5, but does not work that out."""

import math
import re
from collections.abc import Sequence

from rlgym.scoring.notation import plain

_OPERATION = re.compile(r"[\w)!][-+*/^]|\\(?:times|cdot|div|frac|sqrt|binom|sin|cos|tan|log|ln)|\d!|[\w)]\(")
_FRACTION = re.compile(r"\\frac\{([^{}]*)\}\{([^{}]*)\}")
_SIMPLE_FRACTION = re.compile(r"-?(\d{1,30})/(\d{1,30})")
_LONGEST_QUESTION = 10_000


def is_restated(reference: Sequence[str], given: Sequence[str], question: str) -> bool:
    """For an answer that has the reference's value. Not where the reference is itself in the question."""
    expected = [_bare(part) for part in reference]
    others = [part for part in map(_bare, given) if not any(sorted(part) == sorted(own) for own in expected)]
    if not (unworked := list(filter(_is_unworked, others))):
        return False
    asked = _bare(question[-_LONGEST_QUESTION:])
    is_among_options = any(_OPERATION.search(own) and own in asked for own in expected)
    return not is_among_options and any(part in asked for part in unworked)


def _bare(text: str) -> str:
    return re.sub(r"[\s{}]", "", _FRACTION.sub(r"\1/\2", plain(text)))


def _is_unworked(text: str) -> bool:
    """A fraction in its lowest terms is a number like any other, which a question may mention by chance."""
    if fraction := _SIMPLE_FRACTION.fullmatch(text):
        return math.gcd(int(fraction[1]), int(fraction[2])) > 1
    return bool(_OPERATION.search(text))
