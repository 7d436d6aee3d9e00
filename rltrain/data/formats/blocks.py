"""`RowBlock`, which every reader yields, and the limits that all readers share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TextIO, TypeVar

import pyarrow

from rltrain.data.columns import spelling
from rltrain.errors import describe

MAX_ROW_SIZE = 2**28
"""In characters or bytes. A row may hold images, or a problem's test cases."""
BLOCK_ROWS, BLOCK_SIZE = 256, 2**20
"""A whole block is unpacked to get one row."""

_Record = TypeVar("_Record")


class RowError(Exception):
    """A row of a file is not usable. The arguments are the row's number and the cause."""


@dataclass(frozen=True)
class RowBlock:
    """Some consecutive rows of a file, as the columns of an Arrow record batch."""

    numbers: Sequence[int]
    """As a user counts the file's rows."""
    batch: Any
    is_padded: ClassVar[bool] = True
    """As `DataRow.padded`."""

    def values(self, index: int) -> Any:
        """One row, as a dict. Raises RowError."""
        try:
            return self.batch.slice(index, 1).to_pylist(maps_as_pydicts="strict")[0]
        except (pyarrow.ArrowException, ValueError, OverflowError, KeyError) as error:  # Such as a date out of range.
            raise RowError(self.numbers[index], describe(error)) from None

    def kinds(self, columns: Sequence[str]) -> list[str]:
        """A text for each row, which differs where those columns do. Raises RowError for a row that is not one."""
        return kinds_of_batch(self.batch, columns)


def kinds_of_batch(batch: Any, columns: Sequence[str]) -> list[str]:
    found = [batch.column(name).to_pylist() for column in columns if (name := spelling(column, batch.schema.names))]
    return list(map(str, zip(*found, strict=True))) if found else [""] * batch.num_rows


def batched(
    rows: Iterable[tuple[int, _Record]], size: Callable[[_Record], int]
) -> Iterator[tuple[list[int], list[_Record]]]:
    """The numbers and the records of each block."""
    numbers, records, total = [], [], 0
    for number, record in rows:
        numbers.append(number)
        records.append(record)
        total += size(record)
        if len(records) == BLOCK_ROWS or total > BLOCK_SIZE:
            yield numbers, records
            numbers, records, total = [], [], 0
    if records:
        yield numbers, records


def lines(file: TextIO) -> Iterator[str]:
    number = 0
    while line := file.readline(MAX_ROW_SIZE + 1):
        number += 1
        if len(line) > MAX_ROW_SIZE:
            raise RowError(number, f"it is over the limit of {MAX_ROW_SIZE:,} characters")
        yield line
