"""Whether an answer means what the reference does. Lists, choices, text, bases and units are each compared as such."""

import re
from collections.abc import Sequence

from rlgym.scoring import symbolic
from rlgym.scoring.notation import plain
from rlgym.scoring.numbers import SCALES, read_quantity
from rlgym.scoring.units import PERCENT, Unit, read_unit

_LONGEST_ANSWER = 1000
_SEPARATOR = r"(?:[,;] ?)?(?<![a-zA-Z\\])(?:and|or)(?![a-zA-Z])|[,;、或和]"
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d]|,\d)")
_CHOICE = re.compile(
    r"(?:(?i:option|choice) )?(?:\( ?([A-Ja-j]) ?\)[.:]?(?= |$)|\(([A-J])\)|([A-J])(?: ?[.:)]|$| (?=\d)))(.*)"
)
_ANOTHER_CHOICE = re.compile(r"\( ?[A-J] ?\)|(?<!\w)[A-J][.:)] |(?:,|\bor|\band) [A-J]\b|^ ?(?:or|and|,)|\bmaybe\b")
_NAME = re.compile(r"(?:\\?[^\W\d]+ ?)+(?:_\{?\w+\}?)?'*(?:\([\w, ]+\))?|\([a-z, ]+\)")
_IN_BASE = re.compile(r"\(?([\dA-Fa-f.]+)\)?(?:_\{?\(?(\d+|[a-z]{3,})\)?\}?| \(?(?:in )?base[ -](\w+)\)?)")
_PREFIXED = re.compile(r"0([box])([\dA-Fa-f]+)")
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_BASES = {"b": "2", "o": "8", "x": "16", "sixteen": "16"} | {word: str(n) for n, word in enumerate(_NUMBER_WORDS)}
_LITERAL = re.compile(r"\d+(?:-\d+)+|\d+([/.])\d+\1\d+|[A-Za-z\d]*[A-Z]\d[A-Za-z\d]*")
"""Such as a date, or a formula or a code in which a digit follows a capital."""
_TWO_LETTER_WORD = re.compile(r"\$?(?:\\(?:text\w*|mathrm|mbox)\{ ?[a-z]{2} ?\}|iv|vi|ix|xi|no|on)\$?")
_CLOCK = re.compile(r"\d\d?:[0-5]\d")
_VECTOR = re.compile(r"\\begin\{[pb]matrix\}([^&]*?)(?:\\cr ?)?\\end\{[pb]matrix\}")
_REAL_SET = re.compile(r"[<>]|\\(?:le|ge|ne|cup|setminus|mathbb)(?![a-z])")
_UNIT_START = re.compile(r"(?<=[^-+*/^_=({ ])(?: |(?=[°%])|(?<=[\d}])(?=[^\W\d_]))")


def equivalent(reference: Sequence[str], given: Sequence[str]) -> bool:
    """Each is the parts of one answer, such as the contents of boxes that stand together."""
    if not given or sum(map(len, given)) > _LONGEST_ANSWER + sum(map(len, reference)):
        return False
    expected, parts = ", ".join(dict.fromkeys(map(plain, reference))), list(map(plain, given))
    if all(map(_TWO_LETTER_WORD.fullmatch, reference)):
        expected = expected.upper()  # So that it is not read as a product.
    # Parts may each be the whole answer again, as in "1/2 or 0.5".
    return all(_same_answer(expected, part) for part in parts) or (
        len(parts) > 1 and _same_answer(expected, ", ".join(parts))
    )


def _same_answer(reference: str, given: str) -> bool:
    if _spelling(reference) == _spelling(given):
        return bool(given)
    (label, value), (given_label, given_value) = read_choice(reference), read_choice(given)
    if label and given_label:
        a, b = read_quantity(value), read_quantity(given_value)
        return label == given_label and (not a or not b or a.matches(b))
    if label or given_label:
        return bool(value and given_value) and _same_list(value, given_value)
    return _same_list(reference, given)


def _spelling(text: str) -> str:
    return re.sub(r"(?<![\d,]) | (?!\d)", "", text)


def read_choice(text: str) -> tuple[str | None, str]:
    """The letter of a multiple choice, if the text begins with one and names no other, and the rest."""
    found = _CHOICE.fullmatch(text.upper() if len(text) == 1 else text)
    if not found or _ANOTHER_CHOICE.search(found[4]):
        return None, text
    return (found[1] or found[2] or found[3]).upper(), found[4].strip() or text


def _same_list(reference: str, given: str) -> bool:
    expected, items = _items(_without_thousands(reference)), _items(_without_thousands(given))
    # "100,200" is one number, unless the other side is plainly a list.
    if len(expected) > len(items):
        items = _items(given)
    elif len(expected) < len(items) and all(re.fullmatch(r"[1-9]\d*", item) for item in items):
        expected = _items(reference) if len(_items(reference)) == len(items) else expected
    if any(_REAL_SET.search(item) for item in (*expected, *items)):
        sides = ([_sides(item)[-1] if r"\in " in item else item for item in side] for side in (expected, items))
        if not re.search(r"\band\b", reference + " " + given) and symbolic.same_real_set(*sides):
            return True
    if len(expected) == 1 and all(_same_item(expected[0], item) for item in items):
        return True
    if len(expected) != len(items):
        # A pair may come with or without its brackets, in order.
        expected, items = (_in_parentheses(side[0]) if len(side) == 1 else _by_axis(side) for side in (expected, items))
        return len(expected) == len(items) > 1 and all(map(_same_item, expected, items))
    for wanted in expected:
        match = next((item for item in items if _same_item(wanted, item)), None)
        if match is None:
            return False
        items.remove(match)
    return True


def _without_thousands(text: str) -> str:
    def joined(found: re.Match[str]) -> str:
        before = text[: found.start()]
        in_brackets = len(re.findall(r"[(\[]|\\\{", before)) > len(re.findall(r"[)\]]|\\\}", before))
        return found[0] if in_brackets and ", " not in text else found[0].replace(",", "")

    return _THOUSANDS.sub(joined, text)


def _items(text: str) -> list[str]:
    """The members of a list or a set, with both values of each ±."""
    whole_set = re.fullmatch(r"(?:\w ?(?:=|\\in) ?)?\\?\{((?:(?!\\\}).)*?)\\?\}", text)
    if whole_set and "}" not in re.sub(r"\{(?:[^{}]|\{[^{}]*\})*\}", "", whole_set[1]):
        text = whole_set[1]
    items = []
    for item in _split(text, _SEPARATOR):
        signs = ("+-", "-+") if r"\pm" in item else ("+-",)
        items += [item.replace(r"\pm", plus).replace(r"\mp", minus) for plus, minus in map(tuple, signs)]
    return items


def _split(text: str, separator: str) -> list[str]:
    """Splits outside all brackets."""
    parts, start, depth = [], 0, 0
    for found in re.finditer(rf"(?P<opens>[(\[{{]|\\langle)|(?P<closes>[)\]}}]|\\rangle)|{separator}", text):
        depth += bool(found["opens"]) - bool(found["closes"])
        if depth == 0 and not found["closes"]:
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()]


def _bracketed(text: str) -> tuple[str, list[str]]:
    """The two brackets of a tuple, an interval or a vector, and its entries. No brackets for anything else."""
    if vector := _VECTOR.fullmatch(text):
        return "()", [entry.strip() for entry in vector[1].split(r"\cr")]
    text = re.sub(r"^\\langle(.*)\\rangle$", r"(\1)", text)
    if re.fullmatch(r"[(\[].*[)\]]", text) and len(_split(text, r"[^(\[]")) == 1:
        entries = _split(text[1:-1], "[,;]")
        if len(entries) > 1:
            return "()" if len(entries) > 2 else text[0] + text[-1], entries
    return "", [text]


def _in_parentheses(text: str) -> list[str]:
    brackets, entries = _bracketed(_sides(text)[-1])
    return entries if brackets == "()" else [text]


def _by_axis(items: list[str]) -> list[str]:
    """`y = 3, x = 2` is the point (2, 3)."""
    return sorted(items) if all(re.match("[xyz] ?=", item) for item in items) else items


def _sides(text: str) -> list[str]:
    return _split(text, r"=|\\approx|\\in(?![a-z])")


def _same_item(reference: str, given: str) -> bool:
    """Either may be an equation, or a chain such as `x = 1/3 ≈ 0.33`."""
    expected, sides = _sides(reference), _sides(given)
    if len(expected) == len(sides) == 1:
        return _same_value(reference, given)
    wanted, values = _values(reference), _values(given)
    is_named = bool(_NAME.fullmatch(expected[0])) or not expected[0] or symbolic.constant(expected[0]) is not None
    if len(expected) == 1 or (is_named and (len(sides) == 1 or _spelling(sides[0]) == _spelling(expected[0]))):
        return any(_same_value(a, b) for a in wanted for b in values)
    return symbolic.same_mathematics(f"{expected[0]}={expected[-1]}", f"{sides[0]}={sides[-1]}")


def _values(text: str) -> list[str]:
    """What a chain of equations says its value is. Nothing, if it equates numbers that differ."""
    sides = _sides(text)
    if len(sides) == 1:
        return sides
    numbers = {side: value for side in sides if (value := symbolic.constant(_measured(side, False)[0])) is not None}
    if not numbers or sides[-1] not in numbers:
        return sides[-1:]
    last = numbers[sides[-1]]
    if r"\approx" in text:
        return list(numbers) if all(abs(value - last) <= abs(last) / 20 for value in numbers.values()) else []
    same_unit = [side for side in numbers if _measured(side, False)[1] == _measured(sides[-1], False)[1]]
    return list(numbers) if all(_same_value(side, sides[-1]) for side in same_unit) else []


def _same_value(reference: str, given: str) -> bool:
    if _spelling(reference) == _spelling(given):
        return bool(given)
    if (a := read_quantity(reference)) and (b := read_quantity(given)):
        return a.matches(b)
    (brackets, expected), (given_brackets, entries) = _bracketed(reference), _bracketed(given)
    if brackets and given_brackets:
        return brackets == given_brackets and len(expected) == len(entries) and all(map(_same_item, expected, entries))
    if reference.startswith(r"\{") and given.startswith(r"\{") and _items(reference) != [reference]:
        return _same_list(reference, given)
    (digits, base), (given_digits, given_base) = _in_base(reference), _in_base(given)
    if base or given_base:
        same_digits = digits.upper().lstrip("0") == given_digits.upper().lstrip("0")
        return same_digits and (base == given_base or not base or not given_base)
    if _is_text(reference, given):
        return _words(reference) == _words(given)
    return _same_measure(reference, given) or _same_expression(reference, given)


def _in_base(text: str) -> tuple[str, str | None]:
    if found := _PREFIXED.fullmatch(text):
        return found[2], _BASES[found[1]]
    if (found := _IN_BASE.fullmatch(text)) and not re.fullmatch("[A-Fa-f]", found[1]):  # That is a subscript.
        return found[1], _BASES.get(found[2] or found[3], found[2] or found[3])
    return text, None


def _is_text(reference: str, given: str) -> bool:
    """Letters alone are a word, whose order counts, unless they are a short product such as xy."""
    letters = [re.sub(r"[ '.]|(?<=\w\w)-(?=\w\w)", "", text) for text in (reference, given)]
    if not all(text.isalpha() for text in letters):
        return bool(_LITERAL.fullmatch(reference))
    return any(len(text) > 2 or (len(text) == 2 and not text.islower()) for text in letters)


def _words(text: str) -> str:
    return re.sub(r"^(?:the|an?) (?=\w\w)|[ '_{}]|(?<!\d)[-.]", "", text.casefold())


def _same_measure(reference: str, given: str) -> bool:
    (a, unit), (b, given_unit) = _measured(reference, False), _measured(given, False)
    if unit and not given_unit and (glued := _measured(given, True))[1]:
        b, given_unit = glued
    elif given_unit and not unit and (glued := _measured(reference, True))[1]:
        a, unit = glued
    if (a, b) == (reference, given) or not unit.agrees_with(given_unit):
        return False
    if unit == PERCENT and not given_unit and _same_expression(rf"\frac{{{a}}}{{100}}", b):
        return True
    if given_unit == PERCENT and not unit and _same_expression(a, rf"\frac{{{b}}}{{100}}"):
        return True
    return _same_value(a, b)


def _measured(text: str, glued: bool) -> tuple[str, Unit]:
    """A value and its unit. The m of `2m` is a variable unless `glued`, and so is any symbol after other variables."""
    currency = "".join(re.findall("[$€£¥₹]", text)[:1])
    text = text.replace(currency, "", 1).strip()
    text = re.sub(rf"(?<=\d) ({'|'.join(SCALES)})\b", lambda found: rf"\cdot {SCALES[found[1]]}", text)
    for start in _UNIT_START.finditer(text):
        value, rest = text[: start.start()], text[start.end() :]
        unit = read_unit(f"{currency} {rest}")
        if not unit or re.search(r"\\(?:sin|cos|tan|cot|sec|csc|times|cdot)[^a-z]*$(?<![\d}])", value):
            continue
        if rest.startswith("°") and re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", value):
            continue
        is_word = re.match(r"[^\W\d]{3}|[°%]|[^\x00-\x7f]", rest)
        is_glued = not start[0] and rest[0].isascii() and rest[0].isalpha()
        if is_glued and (unit.words or not (glued or re.match(r"[a-zA-Z]{2}", rest))):
            continue
        if is_word or not re.search("[a-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", value)):
            return value, unit
    return text, read_unit(currency) or Unit()


def _same_expression(reference: str, given: str) -> bool:
    expected, terms = _split(reference, ":"), _split(given, ":")
    if max(len(expected), len(terms)) > 2 or (_CLOCK.match(reference) and _CLOCK.match(given)):
        return len(expected) == len(terms) and all(map(_same_value, expected, terms))
    reference, given = (
        str(_NUMBER_WORDS.index(text.lower())) if text.lower() in _NUMBER_WORDS else text for text in (reference, given)
    )
    return symbolic.same_mathematics(reference, given)
