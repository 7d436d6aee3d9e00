"""Reads the unit that follows a number, and tells whether two are the same. Nothing is converted."""

import re
import string
from collections import Counter
from dataclasses import dataclass

_PREFIXES = {"": "", "p": "pico", "n": "nano", "μ": "micro", "m": "milli", "c": "centi", "d": "deci"}
_PREFIXES |= {"k": "kilo", "M": "mega", "G": "giga", "T": "tera"}
# Each entry is a symbol, and then its other names.
_METRIC_UNITS = """
    m meter metre, g gram gramme, s second, L liter litre, mol mole, Hz hertz, N newton, J joule, W watt, V volt,
    A ampere amp, Pa pascal, Ω ohm, eV electronvolt, cal calorie, B byte, K kelvin, C coulomb celsius,
    F farad fahrenheit, T tesla, Wh watthour, M molar
"""
_OTHER_UNITS = """
    s sec, min minute, h hour hr, day, week wk, month, year yr, in inch inches, ft foot feet, yd yard, mi mile, acre,
    ha hectare, lb pound, oz ounce, ton tonne, gal gallon, quart qt, pint, cup, tsp teaspoon, tbsp tablespoon, L l,
    mL ml, kg kilo, km, cm, kW kw, kWh kwh, atm atmosphere, mmHg, dB decibel, rpm, bpm, ppm, rad radian,
    ° degree deg, % percent pct, $ dollar usd, € euro eur, £ gbp, ¥ yen yuan, ₹ rupee, ¢ cent, a.m, p.m
"""
_METRIC, _OTHER = (
    {symbol: names for symbol, *names in map(str.split, units.split(","))} for units in (_METRIC_UNITS, _OTHER_UNITS)
)
_SYMBOLS = {prefix + symbol for prefix in _PREFIXES for symbol in _METRIC} - {"pm"} | set(_OTHER)
_NAMES = {name: symbol for symbol, names in _OTHER.items() for name in (symbol, *names)}
_NAMES |= {
    long + name: short + symbol
    for short, long in _PREFIXES.items()
    for symbol, names in _METRIC.items()
    for name in names
}
_SPELLINGS = [
    (r"\\mu\s*", "μ"),
    (r"\\Omega", "Ω"),
    (r"\\cdot|\*", " "),
    (r"\\frac\{([^{}]*)\}\{(.*)\}", r"\1/\2"),
    (r"(?i)\bmph\b", "mi/h"),
    (r"(?i)\bkm?ph\b", "km/h"),
    (r"(?i)\b([ap])\.?m\b\.?", lambda found: f"{found[1].lower()}.m"),
    (r"(?i)\bper cent\b", "%"),
    (r"(?i)(?:°|\bdegrees?)\s*(?=[CFK]\b|celsius|fahrenheit)", ""),
    (r"(?i)\b(?:square|sq\.?) (\w+)|(\w+) squared", r"\1\2^{2}"),
    (r"(?i)\b(?:cubic|cu\.?) (\w+)|(\w+) cubed", r"\1\2^{3}"),
]
_TOKEN = re.compile(r"([ap]\.m|[^\W\d_]+(?:['-][^\W\d_]+)*|[°%$€£¥₹¢/])(?:\s?\^\{(-?\d)\})?|[\s().]")
# Words after a number that change its value or take it back.
_NOT_A_UNIT = re.compile(
    r"\b(or|not|maybe|perhaps|possibly|wrong|incorrect|plus|minus|least|most|k|pi|squared|cubed|half|factorial"
    r"|halves|(four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths|to (two|three|four|five|six|seven|eight|nine|ten)"
    r"|(third|quarter|dozen|hundred|thousand|million|billion|trillion)s?)\b|或",
    re.ASCII,
)


@dataclass(frozen=True)
class Unit:
    """A number's unit. False where it has none."""

    measures: frozenset[tuple[str, int]] = frozenset()
    """Symbols and their powers."""
    words: frozenset[str] = frozenset()
    """Whatever else is named, such as what is counted."""

    def __bool__(self) -> bool:
        return bool(self.measures or self.words)

    def agrees_with(self, other: "Unit") -> bool:
        """A unit may be left out, since the question usually names it."""
        if not self or not other:
            return True
        if self.measures or other.measures:
            return self.measures == other.measures
        return self.words <= other.words or other.words <= self.words


PERCENT = Unit(frozenset({("%", 1)}))


def read_unit(text: str) -> Unit | None:
    """None for text that is no unit, such as a variable, more mathematics or a doubt."""
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    if _NOT_A_UNIT.search(re.sub(r"\w\w+", lambda word: word[0].lower(), text)) or _TOKEN.sub("", text):
        return None
    tokens = [(name, int(power or 1)) for name, power in _TOKEN.findall(text) if name]
    powers, words, sign = Counter[str](), set(), 1
    for place, (name, power) in enumerate(tokens):
        is_preposition = name == "in" and place + 1 < len(tokens) and tokens[place + 1][0] != "/"
        if name in ("/", "per"):
            sign = -1
        elif not is_preposition and (symbol := _symbol(name)):
            powers[symbol] += sign * power
        elif place == 0 and len(tokens) == 1 and _is_product(name):
            return None
        else:
            words.add(name.casefold().removesuffix("s").removesuffix("e"))
    if words and not powers and all(len(name) == 1 and name.isascii() for name, _ in tokens):
        return None
    return Unit(frozenset(powers.items()), frozenset(words))


def leading_unit(text: str) -> str:
    """The unit of measure with which a text begins, or nothing."""
    words = re.split(r"[,;:]|\. ", text, maxsplit=1)[0].split()
    for count in range(min(len(words), 4), 0, -1):
        unit = read_unit(start := " ".join(words[:count]))
        is_prose = words[count - 1] in ("in", "A", "per") and count < len(words)
        if unit and not unit.words and not is_prose and "$" not in start:
            return start
    return ""


def _is_product(name: str) -> bool:
    """Whether letters are more likely variables than a word, as ab, xyz and mgh are."""
    in_a_row = "".join(sorted(name.lower())) in string.ascii_lowercase
    return name.isascii() and (len(name) <= 2 or in_a_row or not re.search("[aeiouy]|s$", name.lower()))


def _symbol(name: str) -> str | None:
    if name in _SYMBOLS:
        return name
    word = name.lower() if len(name) > 1 else name
    return _NAMES.get(word) or (_NAMES.get(word.removesuffix("s")) if len(word) > 2 else None)
