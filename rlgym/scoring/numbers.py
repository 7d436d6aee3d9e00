"""Reads a number and its unit exactly, and says how near another must be to count as the same."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from rlgym.scoring.notation import plain
from rlgym.scoring.units import PERCENT, Unit, read_unit

SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_QUANTITY = re.compile(
    r"(?:[a-zA-Z] ?= ?)?(?P<sign>[-+]?) ?(?P<currency>[$€£¥₹]?) ?(?P<inner_sign>-?)"
    r"(?:\\frac\{(?P<above>-?\d+)\}\{(?P<below>\d+)\}"
    r"|(?P<digits>[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?|\d+/\d+|\d*\.\d+|\d+))"
    rf"(?:\\times 10\^\{{(?P<exponent>[-+]?\d{{1,3}})\}})?(?: (?P<scale>{'|'.join(SCALES)})s?\b)?(?P<unit>.*)"
)
_LONGEST_QUANTITY = 200
_FEWEST_ROUNDED_DIGITS, _UNROUNDED_DIGITS, _FLOAT_DIGITS = 5, 7, 12


@dataclass(frozen=True)
class Quantity:
    """An exact number with its unit."""

    value: Fraction
    unit: Unit
    digits: int | None
    """As `trusted_digits` gives them."""

    def matches(self, other: "Quantity") -> bool:
        digits = min(filter(None, (self.digits, other.digits)), default=None)
        if self.digits and other.digits and max(self.digits, other.digits) <= _UNROUNDED_DIGITS:
            digits = _UNROUNDED_DIGITS  # Both are short enough to be meant as written, as 1234.5 and 1234.56 are.
        pairs = [(self.value, other.value)]
        if self.unit == PERCENT and not other.unit:
            pairs.append((self.value / 100, other.value))
        if other.unit == PERCENT and not self.unit:
            pairs.append((self.value, other.value / 100))
        return self.unit.agrees_with(other.unit) and any(is_close(a, b, digits) for a, b in pairs)


def as_text(answer: object) -> str:
    """A float in plain digits, where str() would write 1e-05."""
    return format(Decimal(repr(answer)), "f") if isinstance(answer, float) else str(answer)


def read_quantity(text: str) -> Quantity | None:
    """A text that is one number, perhaps with a currency, a unit or markup. None for anything else."""
    found = _QUANTITY.fullmatch(plain(text).strip("'")) if len(text) <= _LONGEST_QUANTITY else None
    if not found or re.match(r"[a-zA-Z](?![a-zA-Z/])", found["unit"]):  # As in 2x, or 5m for five million.
        return None
    if (unit := read_unit(f"{found['currency']} {found['unit']}")) is None:
        return None
    number = found["digits"] or f"{found['above']}/{found['below']}"
    try:
        value = Fraction(number.replace(",", ""))
    except ZeroDivisionError:
        return None
    value *= Fraction(10) ** int(found["exponent"] or 0) * SCALES.get(found["scale"], 1)
    sign = -1 if (found["sign"] == "-") != (found["inner_sign"] == "-") else 1
    return Quantity(sign * value, unit, trusted_digits(number.replace(",", "")))


def trusted_digits(text: str) -> int | None:
    """To how many significant digits the decimals in a text are compared. None if it has none, and so is exact.

    A long decimal stands for whatever is rounded or cut to it. A short one does not, or 0.3 would pass for a third.
    """
    written = [len(decimal.replace(".", "").lstrip("0")) for decimal in re.findall(r"\d*\.\d+", text)]
    if not written:
        return None
    return min(max(written), _FLOAT_DIGITS) if max(written) >= _FEWEST_ROUNDED_DIGITS else _UNROUNDED_DIGITS


def is_close(a: Fraction, b: Fraction, digits: int | None) -> bool:
    """Whether two numbers differ by less than one unit of that significant digit. Whole numbers must be equal."""
    size = min(abs(a), abs(b))
    if digits is None or not size or (a.denominator == b.denominator == 1 and size < 10**_FLOAT_DIGITS):
        return a == b
    magnitude = math.floor(math.log10(size.numerator) - math.log10(size.denominator))
    return abs(a - b) < Fraction(10) ** (magnitude + 1 - digits)
