"""Whether an answer only copies an expression from the question. "2 + 3" is worth 5, but does not work that out."""

import math
import re
from collections.abc import Sequence

from rlgym.scoring.equivalence import read_choice
from rlgym.scoring.notation import plain
from rlgym.scoring.numbers import read_quantity

_OPERATION = re.compile(r"[\w)!][-+*/^]|\\(?:times|cdot|div|frac|sqrt|binom|sin|cos|tan|log|ln)|\d!|[\w)]\(")
_FRACTION = re.compile(r"\\frac\{([^{}]*)\}\{([^{}]*)\}")
_SIMPLE_FRACTION = re.compile(r"-?(\d{1,30})/(\d{1,30})")
_JOINED_BEFORE = re.compile(r"(?:[A-Za-z\d)]|\d\.|(?:[-+*/^_=(]|\\[a-z]+|\([A-J]\)|\b[A-J][.:)]) *)\Z")
"""The start of a longer expression, the left side of an equation, or an option's letter."""
_JOINED_AFTER = re.compile(r"[A-Za-z\d(]|\.\d| *(?:[-+*/^_)]|\\[a-z])")
_LONGEST_QUESTION, _LONGEST_COMMAND = 10_000, 16


def is_restated(reference: Sequence[str], given: Sequence[str], question: str) -> bool:
    """For an answer that has the reference's value. Not where the reference is itself in the question."""
    expected = [_bare(part) for part in reference]
    unworked = [_bare(part) for part in given if _is_unworked(part)]
    if not (others := [part for part in unworked if not any(sorted(part) == sorted(own) for own in expected)]):
        return False
    asked = _without_braces(question[-_LONGEST_QUESTION:])
    is_among_options = any(_OPERATION.search(own) and own in asked.replace(" ", "") for own in expected)
    return not is_among_options and any(_stands_alone(part, asked) for part in others)


def _without_braces(text: str) -> str:
    return re.sub("[{}]", "", _FRACTION.sub(r"\1/\2", plain(text)))


def _bare(text: str) -> str:
    return _without_braces(text).replace(" ", "")


def _is_unworked(answer: str) -> bool:
    """A question may well mention an option, a measure such as 60 km/h, or a fraction in its lowest terms."""
    if read_choice(plain(answer))[0] or ((quantity := read_quantity(answer)) and quantity.unit):
        return False
    if fraction := _SIMPLE_FRACTION.fullmatch(text := _bare(answer)):
        return math.gcd(int(fraction[1]), int(fraction[2])) > 1
    return bool(_OPERATION.search(text))


def _stands_alone(expression: str, question: str) -> bool:
    """As `2^10` does in "Compute 2^10", and not in "Compute 12^10 / 6^10"."""
    return any(
        not _JOINED_BEFORE.search(question, max(0, found.start() - _LONGEST_COMMAND), found.start())
        and not _JOINED_AFTER.match(question, found.end())
        for found in re.finditer(" *".join(map(re.escape, expression)), question)
    )
