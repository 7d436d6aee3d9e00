"""Finds a response's final answer, and reads it as an exact number."""

import re
from decimal import Decimal
from fractions import Fraction

_MARKER = re.compile(r"#{4,}|\\boxed\s*\{")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\s*\{\s*(-?\d+)\s*\}\s*\{\s*(\d+)\s*\}")
_DECORATION = re.compile(r"\\(?:text\w*|math\w+|[!,;()\[\]])|[\\{}$€£`\"']|(?<!\d)\*+|\*+(?![\d*])")
_LEAD_IN = re.compile(r"(?:(?:the\s+)?(?:final\s+)?answer(?:\s+is)?)?[\s:=]*", re.IGNORECASE)
_NUMBER = re.compile(
    r"(?P<value>[-+]?(?:\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d+/\d+|\d*\.\d+|\d+))"
    r"(?P<unit>\s*%|(?:\s+\(?[^\W\d]|[^\W\d]{2})[^\d]*?)?[\s.!]*"
)
# Words after a number that change its value or take it back.
_NOT_A_UNIT = re.compile(
    r"\b(or|not|maybe|wrong|incorrect|plus|minus|k|pi|squared|cubed|half"
    r"|(third|quarter|dozen|hundred|thousand|million|billion|trillion)s?)\b",
    re.IGNORECASE,
)
_WORD = re.compile(r"[*\s]*[^\W\d]{2}")
_LONGEST_NUMBER = 200


def final_answer(text: str) -> str | None:
    """What the last `####` (up to the end of its line) or the last `\\boxed{}` holds, whichever comes later."""
    text = text.rstrip("# \t\r\n")  # A closing marker, as in "#### 42 ####", opens no new answer.
    for marker in reversed(list(_MARKER.finditer(text))):
        rest = text[marker.end() :]
        if not marker[0].startswith("#"):
            return _inside_braces(rest)
        line, _, below = rest.strip().partition("\n")
        is_heading = below and _WORD.match(line) and parse_number(line) is None
        if not is_heading:
            return _without_lead_in(line)
    return None


def _inside_braces(rest: str) -> str | None:
    depth = 1
    for index, character in enumerate(rest):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:index].strip()
    return None


def _without_lead_in(text: str) -> str:
    return _LEAD_IN.sub("", text.strip(), count=1)


def as_text(answer: object) -> str:
    """A float in plain digits, where str() would write 1e-05."""
    return format(Decimal(repr(answer)), "f") if isinstance(answer, float) else str(answer)


def parse_number(text: str) -> Fraction | None:
    """The value of a text that is one number, perhaps with a currency, a unit or markup. None for anything else."""
    if len(text) > _LONGEST_NUMBER:
        return None
    text = _LATEX_FRACTION.sub(r"\1/\2", text.replace("\N{MINUS SIGN}", "-")).replace("\\text{", " ")
    match = _NUMBER.fullmatch(_without_lead_in(_DECORATION.sub("", text)))
    if not match or _NOT_A_UNIT.search(match["unit"] or ""):
        return None
    try:
        return Fraction(match["value"].replace(",", ""))
    except ZeroDivisionError:
        return None


def final_number(text: str) -> Fraction | None:
    answer = final_answer(text)
    return None if answer is None else parse_number(answer)
