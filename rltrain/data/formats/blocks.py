"""What a reader yields, and the limits that all readers share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TextIO, TypeVar

from rltrain.data.columns import spelling

MAX_ROW_SIZE = 2**28
"""In characters or bytes. A row may hold pictures, or a problem's test cases."""
BLOCK_ROWS, BLOCK_SIZE = 256, 2**20
"""A whole block is unpacked to get one row."""

_Record = TypeVar("_Record")


class RowError(Exception):
    """Its arguments are the row's number and the cause."""


class RowBlock(Protocol):
    """Some rows in a form that is quick to pickle."""

    @property
    def numbers(self) -> Sequence[int]:
        """As a user counts the file's rows."""

    def values(self, index: int) -> dict[str, Any]:
        """Raises RowError."""

    def kinds(self, columns: Sequence[str]) -> list[str]:
        """A text for each row, which differs where those columns do. Raises RowError for a row that is not one."""


@dataclass(frozen=True)
class Dicts:
    numbers: Sequence[int]
    rows: Sequence[Any]

    def values(self, index: int) -> dict[str, Any]:
        return dict(self.rows[index])

    def kinds(self, columns: Sequence[str]) -> list[str]:
        for number, row in zip(self.numbers, self.rows, strict=True):
            if not isinstance(row, dict):
                raise RowError(number, 'expected named columns, such as {"prompt": ...}')
        names = {keys: [spelling(column, keys) or column for column in columns] for keys in set(map(tuple, self.rows))}
        return [str([*map(row.get, names[tuple(row)])]) for row in self.rows]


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
