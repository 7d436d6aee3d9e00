"""A tile of a matrix product: `ROWS` by `COLUMNS` sums, each a vector, that stay in registers."""

from typing import Any

from numba import types
from numba.core import cgutils

from rltrain.models.kernels.cpu.source.vectors import (
    FLOAT,
    FLOATS,
    INT32,
    INT64,
    LANES,
    TARGET,
    Floats,
    Ints,
    emit_fma,
    emit_load,
    emit_splat,
    emits,
    shuffle,
    vector,
)

ROWS = 4
COLUMNS = 4 if TARGET.registers == 32 else 3

Tile = Any
_tile = types.UniTuple(vector, ROWS * COLUMNS)
_rows, _columns = types.UniTuple(Floats, ROWS), types.UniTuple(Floats, COLUMNS)


def _clamped(builder: Any, size: int, count: Any) -> list[Any]:
    """0 to `size`, with the last of `count` repeated. At an edge, a tile computes copies that nobody stores."""
    last = builder.sub(count, INT64(1))
    return [builder.select(builder.icmp_signed("<", INT64(i), count), INT64(i), last) for i in range(size)]


def _pointers(builder: Any, first: Any, stride: Any, indices: list[Any]) -> Any:
    return cgutils.pack_array(builder, [builder.gep(first, [builder.mul(index, stride)]) for index in indices])


@emits(_rows, Floats, types.int64, types.int64)
def row_pointers(builder: Any, first: Any, stride: Any, count: Any) -> Any:
    return _pointers(builder, first, stride, _clamped(builder, ROWS, count))


@emits(_columns, Floats, types.int64, types.int64)
def column_pointers(builder: Any, first: Any, stride: Any, count: Any) -> Any:
    return _pointers(builder, first, stride, _clamped(builder, COLUMNS, count))


@emits(_columns, Floats, types.int64, Ints, types.int64)
def gathered_pointers(builder: Any, first: Any, stride: Any, indices: Any, count: Any) -> Any:
    chosen = [builder.load(builder.gep(indices, [i])) for i in _clamped(builder, COLUMNS, count)]
    return _pointers(builder, first, stride, [builder.sext(index, INT64) for index in chosen])


@emits(_tile)
def zero_tile(builder: Any) -> Any:
    return cgutils.pack_array(builder, [FLOATS(None)] * (ROWS * COLUMNS))


def _each_at(builder: Any, pointers: Any, index: Any) -> list[Any]:
    return [builder.gep(pointer, [index]) for pointer in cgutils.unpack_tuple(builder, pointers)]


def _add_outer(builder: Any, tile: Any, rows: Any, columns: list[Any]) -> Any:
    sums = iter(cgutils.unpack_tuple(builder, tile))
    return cgutils.pack_array(builder, [emit_fma(builder, a, b, next(sums)) for a in rows for b in columns])


def _emit_add_products(builder: Any, tile: Any, rows: Any, columns: Any, index: Any, count: Any = None) -> Any:
    """Adds the product of each row's vector at `index` with each column's."""
    loaded = [emit_load(builder, pointer, count) for pointer in _each_at(builder, columns, index)]
    one_at_a_time = (emit_load(builder, pointer, count) for pointer in _each_at(builder, rows, index))
    return _add_outer(builder, tile, one_at_a_time, loaded)


add_products = emits(_tile, _tile, _rows, _columns, types.int64)(_emit_add_products)
add_last_products = emits(_tile, _tile, _rows, _columns, types.int64, types.int64)(_emit_add_products)


def _emit_add_weighted(builder: Any, tile: Any, rows: Any, index: Any, values: Any, count: Any = None) -> Any:
    """Adds each row's number at `index` times each of the vectors that `values` begins with."""
    starts = [INT64(column * LANES) for column in range(COLUMNS)]
    loaded = [emit_load(builder, builder.gep(values, [i]), count and builder.sub(count, i)) for i in starts]
    weights = (emit_splat(builder, builder.load(pointer)) for pointer in _each_at(builder, rows, index))
    return _add_outer(builder, tile, weights, loaded)


add_weighted = emits(_tile, _tile, _rows, types.int64, Floats)(_emit_add_weighted)
add_last_weighted = emits(_tile, _tile, _rows, types.int64, Floats, types.int64)(_emit_add_weighted)


def _emit_spill(builder: Any, values: Any) -> Any:
    """Indexing a tuple could raise. LLVM keeps these in registers wherever it unrolls the loop that reads them."""
    return builder.bitcast(cgutils.alloca_once_value(builder, values), FLOAT.as_pointer())


spill = emits(Floats, _tile)(_emit_spill)


@emits(Floats, _tile)
def totals(builder: Any, tile: Any) -> Any:
    """The sum of each vector's lanes. Two vectors at a time are halved and packed into one."""
    packed, size = cgutils.unpack_tuple(builder, tile), LANES
    while size := size // 2:
        low, high = ([i for i in range(2 * LANES) if i // size % 2 == half] for half in (0, 1))
        pairs = zip(packed[::2], [*packed[1::2], FLOATS(None)], strict=False)
        packed = [builder.fadd(shuffle(builder, a, b, low), shuffle(builder, a, b, high)) for a, b in pairs]
    sums = [builder.extract_element(packed[i // LANES], INT32(i % LANES)) for i in range(ROWS * COLUMNS)]
    return _emit_spill(builder, cgutils.pack_array(builder, sums))
