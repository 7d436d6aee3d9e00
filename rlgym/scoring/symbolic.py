"""Compares expressions, equations and sets of real numbers. latex2sympy parses them, and SymPy evaluates them."""

import functools
import random
import re
from collections.abc import Iterator
from fractions import Fraction
from itertools import accumulate
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy

from rlgym.scoring.numbers import is_close, trusted_digits

_MOST_BITS = 10**6
_LARGEST_FACTORIAL = 10**4
_DEEPEST_BRACKETS, _HIGHEST_TOWER = 10, 3
_DIGITS = 40
# latex2sympy 1.11 adds a whole number to any rational that follows it, as in a mixed number: it reads 2(3) as 5.
_IMPLIED_PRODUCT = re.compile(r"((?<![\w^{.])\d+|\)) ?(?=\((?:\d|\\frac)|\\(?:d?binom|lfloor|lceil|frac))|\)(?= ?\d)")
_FLIPPED = {">": "<", ">=": "<="}


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Any:
    """A SymPy object with exact numbers. None for text that is no mathematics, or too large to work out."""
    if re.search(r"\d \d|[\d)}] ?_", re.sub(r"[_^]\d", "", text)):  # The parser would add these, or drop a part.
        return None
    depths = accumulate((character in "({[") - (character in ")}]") for character in text)
    if max(*depths, text.count("|"), 0) > _DEEPEST_BRACKETS:  # The parser's time doubles with each level.
        return None
    text = _IMPLIED_PRODUCT.sub(r"\g<0> \\cdot ", text).replace("°", r"^\circ ").replace(r"\cr", r"\\")
    try:
        config = ConversionConfig(lowercase_symbols=False)
        tree = latex2sympy(
            text, is_real=True, convert_degrees=True, normalization_config=None, conversion_config=config
        )
        return _evaluated(tree)
    except Exception:  # The parser raises plain Exception, and SymPy nearly anything.
        return None


def _evaluated(node: Any) -> Any:
    if isinstance(node, sympy.MatrixBase):
        return node.applyfunc(_evaluated)
    if node.is_Float:
        return sympy.Rational(str(node))
    if node.is_Symbol:
        return {"i": sympy.I, "e": sympy.E}.get(node.name, node)
    if not node.args:
        return node
    if isinstance(node, sympy.Sum | sympy.Product | sympy.Integral | sympy.Limit | sympy.Derivative):
        return sympy.Symbol(str(node))  # Working it out would reward a response that only repeats the question.
    args = [_evaluated(arg) for arg in node.args]
    if _tower(node) > _HIGHEST_TOWER or _is_too_large(node, args):
        raise OverflowError
    return node.func(*args, evaluate=False) if node.is_Relational else node.func(*args).doit(deep=False)


def _tower(node: Any) -> int:
    """How many powers stand on each other, with a variable or another power on top."""
    if isinstance(node, sympy.Pow | sympy.exp) and not node.exp.is_Number:
        return 1 + _tower(node.exp)
    return max(map(_tower, node.args), default=1)


def _is_too_large(node: Any, args: list[Any]) -> bool:
    if not (args[-1].is_number and args[-1].is_finite):
        return False
    if node.is_Pow:
        bits = max([max(abs(n.p), n.q).bit_length() - 1 for n in args[0].atoms(sympy.Rational)], default=1)
        return bool(abs(args[1]) * bits > _MOST_BITS)
    is_product = isinstance(node, sympy.factorial | sympy.binomial | sympy.gamma)
    return is_product and bool(abs(args[-1]) > _LARGEST_FACTORIAL)


def constant(text: str) -> Any:
    """The value of an expression without variables, or None."""
    value = parse(text)
    return value if isinstance(value, sympy.Expr) and value.is_number else None


def same_mathematics(reference: str, given: str) -> bool:
    """A logarithm without a base may be the common or the natural one."""
    natural = [re.sub(r"\\log(?!_)", r"\\ln", text) for text in (reference, given)]
    return _same_parsed(reference, given) or (natural != [reference, given] and _same_parsed(*natural))


def _same_parsed(reference: str, given: str) -> bool:
    a, b = parse(reference), parse(given)
    digits = min(filter(None, map(trusted_digits, (reference, given))), default=None)
    try:
        return a is not None and b is not None and _same(a, b, digits)
    except Exception:
        return False


def same_real_set(reference: list[str], given: list[str]) -> bool:
    """Each is the union of some intervals, sets and inequalities in one variable."""
    digits = min(filter(None, map(trusted_digits, (*reference, *given))), default=None)
    try:
        a, b = (sympy.Union(*(_real_set(parse(text)) for text in side)) for side in (reference, given))
        return _same(a, b, digits)
    except Exception:
        return False


def _real_set(value: Any) -> Any:
    if isinstance(value, sympy.Set):
        return value
    if isinstance(value, sympy.And):
        return sympy.Intersection(*map(_real_set, value.args))
    return sympy.FiniteSet(value) if isinstance(value, sympy.Expr) else value.as_set()


def _same(a: Any, b: Any, digits: int | None) -> bool:
    if a == b:
        return not a.has(sympy.nan, sympy.zoo)
    if isinstance(a, sympy.MatrixBase) and isinstance(b, sympy.MatrixBase):
        return a.shape == b.shape and all(_same(x, y, digits) for x, y in zip(a, b, strict=True))
    if isinstance(a, sympy.Expr) and isinstance(b, sympy.Expr):
        return _same_function(a, b, digits)
    if isinstance(a, sympy.Rel) and isinstance(b, sympy.Rel):
        return _same_relation(a, b)
    if isinstance(a, sympy.Set | sympy.And) and a.func == b.func and len(a.args) == len(b.args) > 0:
        if isinstance(a, sympy.Interval | sympy.Complement):
            return all(_same(x, y, digits) for x, y in zip(a.args, b.args, strict=True))
        return all(any(_same(x, y, digits) for y in other.args) for one, other in ((a, b), (b, a)) for x in one.args)
    return False


def _same_relation(a: Any, b: Any) -> bool:
    """Whether one is the other times a constant, which for an inequality is positive."""
    a, b = (relation.reversed if relation.rel_op in _FLIPPED else relation for relation in (a, b))
    ratio = sympy.simplify((a.lhs - a.rhs) / (b.lhs - b.rhs))
    if a.rel_op != b.rel_op or not a.free_symbols or not (ratio.is_number and ratio.is_finite):
        return False
    return bool(ratio != 0 if a.rel_op in ("==", "!=") else ratio > 0)


def _same_function(a: Any, b: Any, digits: int | None) -> bool:
    """Compares values at a few points, which is quicker and surer than simplifying the difference."""
    unknown = {call: sympy.Symbol(str(call)) for call in (a - b).atoms(sympy.core.function.AppliedUndef)}
    a, b = a.xreplace(unknown), b.xreplace(unknown)
    if (a - b).has(sympy.factorial) and sympy.combsimp(a - b) == 0:
        return True
    real, other = list[bool](), list[bool]()
    for point in _points(sorted(a.free_symbols | b.free_symbols, key=str)):
        x, y = a.evalf(_DIGITS, subs=point), b.evalf(_DIGITS, subs=point)
        if x.is_finite and y.is_finite:
            agree = _is_zero(a - b, point) or all(
                is_close(_fraction(p), _fraction(q), digits) and digits is not None
                for p, q in zip(x.as_real_imag(), y.as_real_imag(), strict=True)
            )
            (real if x.is_real and y.is_real else other).append(agree)
    # Where both are real, since identities of roots and logarithms hold only there.
    checked = real if real and not (a - b).has(sympy.I) else real + other
    return bool(checked) and all(checked)


def _points(symbols: list[Any]) -> Iterator[dict[Any, Any]]:
    """Small and large, of both signs, and whole too, for the sake of (-1)^n and floors."""
    draw = random.Random(0)
    for size, denominator, signs in [(1, 997, [1]), (9, 991, [1]), (9, 983, [-1]), (40, 1, [1]), (40, 977, [1, -1])]:
        for parity in (0, 1):
            numerators = (2 * draw.randint(1, size * denominator // 2) + parity for _ in symbols)
            values = (sympy.Rational(draw.choice(signs) * numerator, denominator) for numerator in numerators)
            yield dict(zip(symbols, values, strict=True))
            if not symbols:
                return


def _is_zero(difference: Any, point: dict[Any, Any]) -> bool:
    """However small a true difference is, it stays as the precision rises. A rounding error shrinks."""
    rough, fine = (sympy.N(abs(difference.evalf(n, subs=point, maxn=n)), 15) for n in (_DIGITS, 5 * _DIGITS))
    return bool(fine == 0 or fine < rough / 10**10)


def _fraction(value: Any) -> Fraction:
    if value and abs(sympy.log(abs(value), 2)) > _MOST_BITS:
        raise OverflowError
    exact = sympy.Rational(value)
    return Fraction(exact.p, exact.q)
