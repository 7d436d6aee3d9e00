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

# The widest chunk of x: 16 such rows stay in the first-level cache, and a block of rows in the second.
_CHUNK, _BLOCK_ROWS = 640, 128


def linear(
    begin: int, end: int, x: Floats, weight: Floats, bias: Floats, addend: Floats, output: Floats,
    rows: int, width: int, outputs: int, scale: float,
) -> None:  # fmt: skip
    """output = (x @ weight.T + bias) * scale + addend. A task is one of the weight's rows.

    `addend` may be the output. Up to a block of rows, the weight is read from memory once.
    """
    chunks = (width + _CHUNK - 1) // _CHUNK
    chunk_width = (width + chunks * LINE - 1) // (chunks * LINE) * LINE
    for row in range(0, rows, _BLOCK_ROWS):
        own_output = at(output, row * outputs)
        own_addend = at(addend, row * outputs) if is_given(addend) else addend
        for chunk in range(chunks):
            first = chunk * chunk_width
            _multiply(
                begin, end, at(x, row * width + first), at(weight, first), bias, chunk == 0 and is_given(bias),
                own_output if chunk else own_addend, own_output, min(_BLOCK_ROWS, rows - row),
                min(chunk_width, width - first), width, outputs, scale,
            )  # fmt: skip


@inlined
def _multiply(
    begin: int, end: int, x: Floats, weight: Floats, bias: Floats, adds_bias: bool, addend: Floats, output: Floats,
    rows: int, size: int, stride: int, outputs: int, scale: float,
) -> None:  # fmt: skip
    """The same for `size` values of each row of x and of the weight, whose rows are `stride` apart.

    A tile of the weight meets all the rows, in passes. Each pass prefetches its share of the next tile, so that memory
    and arithmetic are busy together. Every other tile takes the passes backwards, to begin with rows that are cached.
    """
    whole, passes = size // LANES * LANES, (rows + ROWS - 1) // ROWS
    share = (COLUMNS + passes - 1) // passes
    # Memory is a sixth faster as one stream, which a share is where the rows are whole.
    pace, apart = (share, LANES) if size == stride else (1, stride)
    for column in range(begin, end, COLUMNS):
        columns = column_pointers(at(weight, column * stride), stride, end - column)
        for turn in range(passes):
            row = ROWS * (turn if column // COLUMNS % 2 else passes - 1 - turn)
            ahead = at(weight, (column + COLUMNS + min(turn * share, COLUMNS - share)) * stride)
            inputs, tile = row_pointers(at(x, row * stride), stride, rows - row), zero_tile()
            for index in range(0, whole, LANES):
                prefetch(at(ahead, index * pace))
                if share > 1:
                    prefetch(at(ahead, index * pace + apart))
                    if share > 2:
                        for later in range(2, COLUMNS):
                            prefetch(at(ahead, index * pace + later * apart))
                tile = add_products(tile, inputs, columns, index)
            if whole < size:
                tile = add_last_products(tile, inputs, columns, whole, size - whole)
            sums = totals(tile)
            for i in range(ROWS):
                for j in range(COLUMNS):
                    if row + i < rows and column + j < end:
                        place, result = (row + i) * outputs + column + j, sums[i * COLUMNS + j]
                        result = (result + bias[column + j] if adds_bias else result) * scale
                        output[place] = result + addend[place] if is_given(addend) else result
