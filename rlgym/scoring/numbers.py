"""Finds a response's final answer, and reads it as an exact number."""

import re
from fractions import Fraction

_MARKER = re.compile(r"#{4,}|\\boxed\s*\{")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\s*\{\s*(-?\d+)\s*\}\s*\{\s*(\d+)\s*\}")
_DECORATION = re.compile(r"\\(?:text\w*|math\w+|[!,;()\[\]])|[\\{}$€£`\"']|(?<!\d)\*+|\*+(?![\d*])")
_NUMBER = re.compile(
    r"(?:(?:the\s+)?(?:final\s+)?answer(?:\s+is)?)?[\s:=]*"
    r"(?P<value>[-+]?(?:\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d+/\d+|\d*\.\d+|\d+))"
    r"(?P<unit>\s*%|\s+[^\W\d][^\d]*?)?[\s.!]*",
    re.IGNORECASE,
)
# Words after a number that change its value or take it back.
_NOT_A_UNIT = re.compile(r"\b(or|not|maybe|hundred|thousand|million|billion|k|pi|squared|cubed)\b", re.IGNORECASE)
_LONGEST_NUMBER = 200


def final_answer(text: str) -> str | None:
    """What the last `####` (up to the end of its line) or the last `\\boxed{}` holds, whichever comes later."""
    text = text.rstrip("# \t\r\n")  # A closing marker, as in "#### 42 ####", opens no new answer.
    markers = list(_MARKER.finditer(text))
    if not markers:
        return None
    rest = text[markers[-1].end() :]
    if markers[-1][0].startswith("#"):
        return rest.strip().partition("\n")[0].strip()
    depth = 1
    for index, character in enumerate(rest):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:index].strip()
    return None


def parse_number(text: str) -> Fraction | None:
    """The value of a text that is one number, perhaps with a currency, a unit or markup. None for anything else."""
    if len(text) > _LONGEST_NUMBER:
        return None
    text = _LATEX_FRACTION.sub(r"\1/\2", text.replace("\N{MINUS SIGN}", "-")).replace("\\text{", " ")
    match = _NUMBER.fullmatch(_DECORATION.sub("", text).strip())
    if not match or _NOT_A_UNIT.search(match["unit"] or ""):
        return None
    try:
        return Fraction(match["value"].replace(",", ""))
    except ZeroDivisionError:
        return None


def final_number(text: str) -> Fraction | None:
    answer = final_answer(text)
    return None if answer is None else parse_number(answer)
