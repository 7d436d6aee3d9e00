"""The product of a few rows with a weight, as it lies in a linear layer."""

from rltrain.models.kernels.cpu.source.tiles import (
    COLUMNS,
    ROWS,
    add_last_products,
    add_products,
    column_pointers,
    row_pointers,
    totals,
    zero_tile,
)
from rltrain.models.kernels.cpu.source.vectors import LANES, LINE, Floats, at, inlined, is_given, prefetch

# A block of rows fits the second-level cache, unless it would be too short to be worth a pass over the weight.
_BLOCK_VALUES, _LEAST_ROWS = 2**16, 32


def linear(
    begin: int, end: int, x: Floats, weight: Floats, bias: Floats, addend: Floats, output: Floats,
    rows: int, width: int, outputs: int, scale: float,
) -> None:  # fmt: skip
    """output = (x @ weight.T + bias) * scale + addend. A task is one of the weight's rows."""
    block = max(_LEAST_ROWS, _BLOCK_VALUES // width // ROWS * ROWS)
    for index in range((rows + block - 1) // block):
        row = index * block
        own_addend = at(addend, row * outputs) if is_given(addend) else addend
        own_x, own_output, count = at(x, row * width), at(output, row * outputs), min(block, rows - row)
        _multiply(begin, end, own_x, weight, bias, own_addend, own_output, count, width, outputs, scale)


@inlined
def _multiply(
    begin: int, end: int, x: Floats, weight: Floats, bias: Floats, addend: Floats, output: Floats,
    rows: int, width: int, outputs: int, scale: float,
) -> None:  # fmt: skip
    """Reads the weight from memory once, a tile at a time.

    While a tile meets every row, the next is prefetched at an even pace, so that memory and arithmetic are both busy.
    """
    whole = width // LANES * LANES
    passes = (rows + ROWS - 1) // ROWS
    pace = (COLUMNS * LANES + passes - 1) // passes
    for column in range(begin, end, COLUMNS):
        columns = column_pointers(at(weight, column * width), width, end - column)
        ahead = at(weight, (column + COLUMNS) * width)
        for row in range(0, rows, ROWS):
            inputs, tile = row_pointers(at(x, row * width), width, rows - row), zero_tile()
            for index in range(0, whole, LANES):
                prefetch(ahead)
                if pace > LINE:
                    prefetch(at(ahead, LINE))
                    if pace > 2 * LINE:
                        prefetch(at(ahead, 2 * LINE))
                        prefetch(at(ahead, 3 * LINE))
                ahead = at(ahead, pace)
                tile = add_products(tile, inputs, columns, index)
            if whole < width:
                tile = add_last_products(tile, inputs, columns, whole, width - whole)
            sums = totals(tile)
            for i in range(ROWS):
                for j in range(COLUMNS):
                    if row + i < rows and column + j < end:
                        place, result = (row + i) * outputs + column + j, sums[i * COLUMNS + j]
                        result = (result + bias[column + j] if is_given(bias) else result) * scale
                        output[place] = result + addend[place] if is_given(addend) else result
