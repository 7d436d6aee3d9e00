"""Holds a source's rows packed, on disk once they are many, and gives back any one of them."""

import hashlib
import pickle
import tempfile
import threading
import weakref
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

import pyarrow

from rltrain.data.formats.blocks import RowBlock, RowError
from rltrain.errors import InputError

_IN_MEMORY_BYTES = 2**23
_MAX_KINDS = 1000


class DataRow(NamedTuple):
    place: str
    """Where a user finds it, such as `train.csv row 14`."""
    values: dict[str, Any]
    folder: Path | None = None
    """That of its file, where the paths in it start from."""
    padded: bool = False
    """Whether it comes from Arrow, where an object has the keys of every other row's too, as nulls."""


class RowSource(Sequence[DataRow]):
    """Each is made when it is asked for, which may raise InputError."""

    def __init__(self) -> None:
        self.first_of_kind: dict[str, int] = {}
        """An index for each combination of values in the columns `Keys.kinds`."""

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


class _Entry(NamedTuple):
    start: int
    """The index of the block's first row."""
    path: Path
    offset: int
    packed_size: int
    size: int


class StoredRows(RowSource):
    """A copy, so a file may change or go while a run reads its rows. Any thread may read."""

    def __init__(self, kinds: Sequence[str]) -> None:
        super().__init__()
        self._kinds, self._count = kinds, 0
        self._entries: list[_Entry] = []
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        self._last: tuple[_Entry, RowBlock] | None = None
        weakref.finalize(self, self._file.close)

    def add(self, path: Path, block: RowBlock) -> None:
        content = pickle.dumps(block)
        self._note_kinds(self._count, block.kinds(self._kinds))
        packed = pyarrow.compress(content, "zstd", asbytes=True)
        self._entries.append(_Entry(self._count, path, self._file.tell(), len(packed), len(content)))
        self._count += len(block.numbers)
        try:
            self._file.write(packed)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot keep a packed copy of {path} in {tempfile.gettempdir()}: {error.strerror}. "
                "Make room there, or set TMPDIR to another folder."
            ) from None

    def __len__(self) -> int:
        return self._count

    def _row(self, index: int) -> DataRow:
        entry = self._entries[bisect_right(self._entries, index, key=lambda entry: entry.start) - 1]
        block, inside = self._block(entry), index - entry.start
        place = f"{entry.path.name} row {block.numbers[inside]}"
        try:
            return DataRow(place, block.values(inside), entry.path.parent, entry.path.suffix.lower() == ".parquet")
        except RowError as error:
            raise InputError(f"{place}: {error.args[1]}.") from None

    def _block(self, entry: _Entry) -> RowBlock:
        with self._lock:
            if self._last is None or self._last[0] is not entry:
                self._file.seek(entry.offset)
                content = pyarrow.decompress(self._file.read(entry.packed_size), entry.size, "zstd")
                self._last = entry, pickle.loads(content)
            return self._last[1]

    def digest(self) -> bytes:
        digests = []
        for path in dict.fromkeys(entry.path for entry in self._entries):
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").digest())
        return b"".join(digests)
