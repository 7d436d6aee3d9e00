"""A vector register as a Numba type, with arithmetic, loads and stores.

Numba's own vectoriser keeps too few sums in registers, and may reorder them. These functions emit LLVM's vector
instructions directly, which LLVM lowers to AVX-512, AVX2 or NEON.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_jitable, register_model

from rltrain.models.kernels.cpu.target import host_target

TARGET = host_target()
LANES = TARGET.lanes
LINE = 16
"""Floats in a cache line."""

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS = ir.VectorType(FLOAT, LANES)
_INTS = ir.VectorType(INT32, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    """`LANES` floats."""


vector = _VectorType("rltrain_vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))

# For annotations, from which a kernel's signature is read.
Vector = Any
Floats: Any = types.CPointer(types.float32)
Doubles: Any = types.CPointer(types.float64)
Ints: Any = types.CPointer(types.int32)
Longs: Any = types.CPointer(types.int64)

inlined = register_jitable(forceinline=True, error_model="numpy", _nrt=False)
"""Decorates a function that kernels call."""


def emits(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *values)` a function that compiled code calls. A parameter of None takes any type."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def typer(context: Any, *given: Any) -> Any:
            (given,) = given if len(given) == 1 and isinstance(given[0], types.StarArgTuple) else (given,)
            kinds = [wanted or kind for wanted, kind in zip(parameters, given, strict=True)]

            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                value = emit(builder, *cgutils.unpack_tuple(builder, values[0], len(kinds)))
                return context.get_dummy_value() if value is None else value

            return (result or kinds[0])(types.StarArgTuple.from_types(kinds)), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return decorate


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values)


def shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(INT32, len(lanes)), lanes))


def emit_splat(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, INT32(0))
    return shuffle(builder, one, one, [0] * LANES)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"fmuladd.v{LANES}f32", FLOATS, a, b, c)


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _INTS(list(range(LANES))), emit_splat(builder, builder.trunc(count, INT32)))


def emit_load(builder: Any, pointer: Any, count: Any = None) -> Any:
    """With a count, the lanes from there on are zero, and their memory is not touched."""
    address = builder.bitcast(pointer, FLOATS.as_pointer())
    if count is None:
        return builder.load(address, align=4)
    mask = _first_lanes(builder, count)
    return call(builder, f"masked.load.v{LANES}f32.p0", FLOATS, address, INT32(4), mask, FLOATS(None))


@emits(None, None, types.int64)
def at(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.gep(pointer, [offset])


@emits(types.boolean, None)
def is_given(builder: Any, pointer: Any) -> Any:
    return cgutils.is_not_null(builder, pointer)


@emits(types.none, Floats)
def prefetch(builder: Any, pointer: Any) -> None:
    """Any address will do: it never faults."""
    read, locality, data = INT32(0), INT32(3), INT32(1)
    call(builder, "prefetch.p0", ir.VoidType(), pointer, read, locality, data)


splat = emits(vector, types.float32)(emit_splat)
fma = emits(vector, vector, vector, vector)(emit_fma)
_load_all = emits(vector, Floats)(emit_load)
_load_some = emits(vector, Floats, types.int64)(emit_load)


@emits(types.none, Floats, vector)
def _store_all(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, FLOATS.as_pointer()), align=4)


@emits(types.none, Floats, vector, types.int64)
def _store_some(builder: Any, pointer: Any, value: Any, count: Any) -> None:
    address, mask = builder.bitcast(pointer, FLOATS.as_pointer()), _first_lanes(builder, count)
    call(builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), value, address, INT32(4), mask)


@inlined
def load(row: Floats, index: int, size: int) -> Vector:
    """The vector at `index` of a row of that size, padded with zeros."""
    return _load_all(at(row, index)) if index + LANES <= size else _load_some(at(row, index), size - index)


@inlined
def store(row: Floats, index: int, size: int, value: Vector) -> None:
    if index + LANES <= size:
        _store_all(at(row, index), value)
    else:
        _store_some(at(row, index), value, size - index)


@inlined
def copy(source: Floats, destination: Floats, size: int) -> None:
    for index in range(0, size, LANES):
        store(destination, index, size, load(source, index, size))


def on_stack(size: int) -> Any:
    """A function that gives its caller room for so many floats."""
    return emits(Floats)(lambda builder: cgutils.alloca_once(builder, FLOAT, size))


@emits(vector, vector, types.int64, types.float32)
def pad(builder: Any, value: Any, count: Any, filler: Any) -> Any:
    """Replaces the lanes from `count` on."""
    return builder.select(_first_lanes(builder, count), value, emit_splat(builder, filler))


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    """Gives `b` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


maximum = emits(vector, vector, vector)(_emit_maximum)


@emits(vector, vector)
def sqrt(builder: Any, value: Any) -> Any:
    return call(builder, f"sqrt.v{LANES}f32", FLOATS, value)


@emits(vector, vector, vector, vector, vector)
def _where_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


def _reduce(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while half := value.type.count // 2:
        value = combine(*(shuffle(builder, value, value, list(range(first, first + half))) for first in (0, half)))
    return builder.extract_element(value, INT32(0))


@emits(types.float32, vector)
def total(builder: Any, value: Any) -> Any:
    return _reduce(builder, value, builder.fadd)


@emits(types.float32, vector)
def largest(builder: Any, value: Any) -> Any:
    return _reduce(builder, value, lambda a, b: _emit_maximum(builder, a, b))


@emits(types.float32, vector, types.int64)
def lane(builder: Any, value: Any, index: Any) -> Any:
    return builder.extract_element(value, index)


def _define(operation: Any, instruction: str) -> None:
    compute = emits(vector, vector, vector)(lambda builder, a, b: getattr(builder, instruction)(a, b))

    @overload(operation, jit_options={"forceinline": True, "_nrt": False})
    def implement(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202  # Numba compares the signatures.
        return (lambda a, b: compute(a, b)) if a == b == vector else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")

# Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits. 127 is the bias of an exponent.
_ROUNDER = 1.5 * 2**23 + 127
_LN2_HIGH = 355 / 512
_LN2_LOW = float(np.log(2)) - _LN2_HIGH
_EXP_RANGE = -87.0, 88.0


@emits(vector, vector)
def _exp_minus_one_near_zero(builder: Any, x: Any) -> Any:
    """Taylor's series, which is exact to rounding within ln(2) / 2."""
    series = FLOATS([1 / 5040] * LANES)
    for factorial in (720, 120, 24, 6, 2, 1):
        series = emit_fma(builder, series, x, FLOATS([1 / factorial] * LANES))
    return builder.fmul(series, x)


@emits(vector, vector)
def _power_of_two(builder: Any, rounded: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(rounded, _INTS), _INTS([23] * LANES)), FLOATS)


@inlined
def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """(p, r) with exp(x) = p (1 + r), where p is a power of two. NaN stays NaN."""
    least, most = splat(_EXP_RANGE[0]), splat(_EXP_RANGE[1])
    bounded = _where_less(most, x, most, maximum(least, x))
    rounded = fma(bounded, splat(1 / (_LN2_HIGH + _LN2_LOW)), splat(_ROUNDER))
    exponent = rounded - splat(_ROUNDER)
    rest = fma(exponent, splat(-_LN2_LOW), fma(exponent, splat(-_LN2_HIGH), bounded))
    return _where_less(x, least, splat(0), _power_of_two(rounded)), _exp_minus_one_near_zero(rest)


@inlined
def exp(x: Vector) -> Vector:
    """Zero below -87, and constant above 88."""
    power, rest = _split_exp(x)
    return fma(power, rest, power)


@inlined
def tanh(x: Vector) -> Vector:
    power, rest = _split_exp(x + x)
    exp_minus_one = fma(power, rest, power - splat(1))
    return exp_minus_one / (exp_minus_one + splat(2))
