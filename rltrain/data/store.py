"""`FileRows`: a copy of the rows of data files, as compressed Arrow batches that go to disk once they are many.

It uses pyarrow itself. The datasets library would take longer to import than most files take to read, and would not
compress its copy.
"""

import hashlib
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow

from rltrain.data.formats.blocks import RowBlock, RowError
from rltrain.data.source import DataRow, RowSource
from rltrain.errors import InputError

_IN_MEMORY_BYTES = 2**23
_COMPRESSED = pyarrow.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


class _StoredBlock(NamedTuple):
    start: int
    """The index of the block's first row."""
    path: Path
    block_type: type[RowBlock]
    offset: int
    size: int


class FileRows(RowSource):
    """The rows of data files, which may change or go once they are added. Any thread may read."""

    def __init__(self, kinds: Sequence[str]) -> None:
        super().__init__()
        self._kinds, self._count = kinds, 0
        self._blocks: list[_StoredBlock] = []
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        self._last: tuple[_StoredBlock, RowBlock] | None = None
        weakref.finalize(self, self._file.close)

    def add(self, path: Path, block: RowBlock) -> None:
        self._note_kinds(self._count, block.kinds(self._kinds))
        batch = block.batch.add_column(0, "row number", pyarrow.array(block.numbers, pyarrow.int64()))
        # A stream for each block, since files differ in their schemas.
        with pyarrow.ipc.new_stream(
            stream := pyarrow.BufferOutputStream(), batch.schema, options=_COMPRESSED
        ) as writer:
            writer.write_batch(batch)
        content = stream.getvalue()
        self._blocks.append(_StoredBlock(self._count, path, type(block), self._file.tell(), content.size))
        self._count += batch.num_rows
        try:
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot keep a packed copy of {path} in {tempfile.gettempdir()}: {error.strerror}. "
                "Make room there, or set TMPDIR to another folder."
            ) from None

    def __len__(self) -> int:
        return self._count

    def _row(self, index: int) -> DataRow:
        stored = self._blocks[bisect_right(self._blocks, index, key=lambda stored: stored.start) - 1]
        block, inside = self._load(stored), index - stored.start
        place = f"{stored.path.name} row {block.numbers[inside]}"
        try:
            return DataRow(place, block.values(inside), stored.path.parent, block.is_padded)
        except RowError as error:
            raise InputError(f"{place}: {error.args[1]}.") from None

    def _load(self, stored: _StoredBlock) -> RowBlock:
        with self._lock:
            if self._last is None or self._last[0] is not stored:
                self._file.seek(stored.offset)
                batch = pyarrow.ipc.open_stream(self._file.read(stored.size)).read_next_batch()
                self._last = stored, stored.block_type(batch.column(0).to_pylist(), batch.remove_column(0))
            return self._last[1]

    def digest(self) -> bytes:
        digests = []
        for path in dict.fromkeys(stored.path for stored in self._blocks):
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").digest())
        return b"".join(digests)
