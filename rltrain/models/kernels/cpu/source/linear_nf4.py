"""The product of a few rows with a weight in NF4, which is dequantised a tile at a time, within the cache."""

from typing import Any

from llvmlite import ir
from numba import types

from rltrain.models.kernels.cpu.source.tiles import (
    COLUMNS,
    ROWS,
    add_products,
    column_pointers,
    row_pointers,
    totals,
    zero_tile,
)
from rltrain.models.kernels.cpu.source.vectors import (
    FLOATS,
    INT32,
    INT64,
    LANES,
    Floats,
    at,
    emits,
    inlined,
    is_given,
    on_stack,
    splat,
    store,
    vector,
)

Bytes: Any = types.CPointer(types.uint8)
_BLOCK = 64
_CHUNK = 10 * _BLOCK
_tile_room = on_stack(COLUMNS * _CHUNK)


def linear_nf4(
    begin: int, end: int, x: Floats, codes: Bytes, absmax: Floats, byte_values: Floats, bias: Floats, addend: Floats,
    output: Floats, rows: int, width: int, outputs: int,
) -> None:  # fmt: skip
    """output = x @ weight.T + bias + addend. A task is one of the weight's rows, which are whole blocks of 64 values.

    `addend` may be the output.
    """
    weights = _tile_room()
    for first in range(0, width, _CHUNK):
        size, adds_bias = min(_CHUNK, width - first), first == 0 and is_given(bias)
        earlier = output if first else addend
        for column in range(begin, end, COLUMNS):
            count = min(COLUMNS, end - column)
            for j in range(count):
                start, into = (column + j) * width + first, at(weights, j * _CHUNK)
                _dequantize(at(codes, start // 2), at(absmax, start // _BLOCK), byte_values, into, size)
            columns = column_pointers(weights, _CHUNK, count)
            for row in range(0, rows, ROWS):
                inputs, tile = row_pointers(at(x, row * width + first), width, rows - row), zero_tile()
                for index in range(0, size, LANES):
                    tile = add_products(tile, inputs, columns, index)
                sums = totals(tile)
                for i in range(ROWS):
                    for j in range(COLUMNS):
                        if row + i < rows and j < count:
                            place, result = (row + i) * outputs + column + j, sums[i * COLUMNS + j]
                            result = result + bias[column + j] if adds_bias else result
                            output[place] = result + earlier[place] if is_given(earlier) else result


@inlined
def _dequantize(codes: Bytes, absmax: Floats, byte_values: Floats, into: Floats, size: int) -> None:
    for block in range(size // _BLOCK):
        scale, own, values = splat(absmax[block]), at(codes, block * (_BLOCK // 2)), at(into, block * _BLOCK)
        for index in range(0, _BLOCK, LANES):
            store(values, index, _BLOCK, _look_up(at(own, index // 2), byte_values) * scale)


@emits(vector, Bytes, Floats)
def _look_up(builder: Any, codes: Any, byte_values: Any) -> Any:
    """One load gives both of a byte's values."""
    table, pairs = builder.bitcast(byte_values, INT64.as_pointer()), ir.VectorType(INT64, LANES // 2)(None)
    for index in range(LANES // 2):
        byte = builder.zext(builder.load(builder.gep(codes, [INT64(index)])), INT64)
        pairs = builder.insert_element(pairs, builder.load(builder.gep(table, [byte]), align=4), INT32(index))
    return builder.bitcast(pairs, FLOATS)
