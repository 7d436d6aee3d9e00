"""Arithmetic on exact fractions. Nothing is ever handed to `eval`."""

import ast
import math
import operator
import re
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

from rlgym.text.env import ToolError

Number = Fraction | float
"""A float is a value that has been rounded on the way."""

_MAX_CHARS = 1000
_MAX_BITS = 10_000  # Below the 4,300 digits that Python agrees to print.
_SPELLINGS = str.maketrans({"^": "**", "\u00d7": "*", "\u00f7": "/", "\u2212": "-", "\n": " ", "$": None})


def calculator(expression: str) -> str:
    """Evaluates arithmetic.

    Args:
        expression: Such as (3 + 4.5) * 2^3 / sqrt(16).
    """
    if len(expression) > _MAX_CHARS:
        raise ToolError(f"The expression has more than {_MAX_CHARS} characters.")
    source = expression.translate(_SPELLINGS).strip().removesuffix("=")
    try:
        if not re.fullmatch(r"[\w\s.,()+*/%-]+", source, re.ASCII):
            raise SyntaxError
        return _show(_evaluate(ast.parse(source, mode="eval").body, source))
    except SyntaxError:
        allowed = ", ".join([*_CONSTANTS, *_FUNCTIONS])
        raise ToolError(f"Use only numbers without commas or units, ( ) + - * / // % ^, and {allowed}.") from None
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except OverflowError:
        raise ToolError("A number has too many digits.") from None
    except (RecursionError, MemoryError):
        raise ToolError("The expression is nested too deeply.") from None


def _evaluate(node: ast.expr, source: str) -> Number:
    value: Number | int
    match node:
        case ast.Constant(value=int(whole)) if not isinstance(whole, bool):
            value = whole
        case ast.Constant(value=float()):
            written = source[node.col_offset : node.end_col_offset]
            _within_bounds(abs(int(written.lower().partition("e")[2] or 0)))
            value = Fraction(written)
        case ast.Name(id=name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(operand, source))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(left, source), _evaluate(right, source))
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS:
            numbers = [_evaluate(arg, source) for arg in args]
            try:
                value = _FUNCTIONS[name](*numbers)
            except (TypeError, ValueError):
                raise ToolError(f"{name}({', '.join(map(_show, numbers))}) is not defined.") from None
        case _:
            raise SyntaxError
    if isinstance(value, float):
        if not math.isfinite(value):
            raise OverflowError
        return value
    _within_bounds(_bits(Fraction(value)))
    return Fraction(value)


def _bits(number: Fraction) -> int:
    return max(abs(number.numerator), number.denominator).bit_length() - 1


def _within_bounds(bits: int) -> None:
    if bits > _MAX_BITS:
        raise OverflowError


def _power(base: Number, exponent: Number) -> Number:
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        _within_bounds(_bits(base) * abs(exponent.numerator))
        return base**exponent.numerator
    result = float(base) ** float(exponent)
    if isinstance(result, complex):
        raise ToolError("A fractional power of a negative number is not real.")
    return float(result)


def _sqrt(number: Number) -> Number:
    if isinstance(number, Fraction):
        root = Fraction(math.isqrt(number.numerator), math.isqrt(number.denominator))
        if root * root == number:
            return root
    return math.sqrt(number)


def _whole(number: Number, largest: float = math.inf) -> int:
    if number != int(number):
        raise ValueError
    if abs(int(number)) > largest:
        raise OverflowError
    return int(number)


def _round(number: Number, digits: Number = 0) -> Fraction:
    """Halves go away from zero, as at school."""
    scale = Fraction(10) ** _whole(digits, _MAX_BITS)
    return (-1 if number < 0 else 1) * math.floor(abs(Fraction(number)) * scale + Fraction(1, 2)) / scale


def _show(number: Number) -> str:
    if isinstance(number, float):
        return f"{number + 0:.12g}"
    if number.denominator == 1:
        return str(number)
    for digits in (30, 12):
        decimal = Context(prec=digits).divide(Decimal(number.numerator), Decimal(number.denominator))
        if decimal == number:
            return f"{decimal:f}"
    return f"{decimal:g} (exactly {number})" if _bits(number) < 64 else f"{decimal:g}"


_CONSTANTS = {"pi": math.pi, "e": math.e}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "min": min,
    "max": max,
    "round": _round,
    "sqrt": _sqrt,
    "factorial": lambda n: math.factorial(_whole(n, _MAX_BITS)),
    "comb": lambda n, k: math.comb(_whole(n, _MAX_BITS), _whole(k)),
    "gcd": lambda a, b: math.gcd(_whole(a), _whole(b)),
    "lcm": lambda a, b: math.lcm(_whole(a), _whole(b)),
    **{name: getattr(math, name) for name in ("floor", "ceil", "exp", "log", "log2", "log10", "sin", "cos", "tan")},
}
