"""`RowSource`, the numbered rows of one data set, wherever they come from."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

_MAX_KINDS = 1000
_SPLIT_SYNONYMS = {"test": ("test", "validation", "val", "dev")}


class DataRow(NamedTuple):
    """One row of a data set, with its columns as they were given."""

    place: str
    """Where a user finds it, such as `train.csv row 14`."""
    values: dict[str, Any]
    folder: Path | None = None
    """That of its file, where the paths in it start from."""
    padded: bool = False
    """Whether it comes from Arrow's columns, where an object has the keys of every other row's too, as nulls."""


class RowSource(Sequence[DataRow]):
    """The rows of a file, a folder, a Hub data set or a Python object. Indexing makes one, or raises InputError."""

    def __init__(self) -> None:
        self.first_of_kind: dict[str, int] = {}
        """An index for each combination of values in the columns `ColumnKeys.kinds`."""

    @abstractmethod
    def _row(self, index: int) -> DataRow: ...

    @abstractmethod
    def digest(self) -> bytes:
        """Changes when the source does."""

    @overload
    def __getitem__(self, index: int) -> DataRow: ...
    @overload
    def __getitem__(self, index: slice) -> list[DataRow]: ...
    def __getitem__(self, index: int | slice) -> DataRow | list[DataRow]:
        chosen = range(len(self))[index]
        return self._row(chosen) if isinstance(chosen, int) else list(map(self._row, chosen))

    def _note_kinds(self, start: int, kinds: list[str]) -> None:
        for kind in dict.fromkeys(kinds):
            if kind not in self.first_of_kind and len(self.first_of_kind) < _MAX_KINDS:
                self.first_of_kind[kind] = start + kinds.index(kind)


def split_names(split: str) -> tuple[str, ...]:
    """The names that a split may go by, best first."""
    return _SPLIT_SYNONYMS.get(split, (split,))


def is_default_split(split: str) -> bool:
    """Whether it is one that nobody need have chosen, so that data without splits can stand for it."""
    return split in ("train", "test")
