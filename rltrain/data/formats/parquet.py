"""Parquet files. Rows stay in Arrow's form until one is asked for."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from rltrain.data.columns import ColumnKeys
from rltrain.data.formats.blocks import BLOCK_ROWS, BLOCK_SIZE, MAX_ROW_SIZE, RowBlock, RowError
from rltrain.errors import InputError, describe

MAX_ROWS = 10**8


def read(path: Path, keys: ColumnKeys, split: str) -> Iterator[RowBlock]:
    try:
        # Without a buffer's size, a whole row group is read at once, and a file may have only one.
        with pyarrow.parquet.ParquetFile(path, buffer_size=BLOCK_SIZE, pre_buffer=False) as file:
            _check(path, file)
            number = 1
            for batch in file.iter_batches(BLOCK_ROWS, use_threads=False):
                for part in _parts(_without_dictionaries(batch)):
                    if part.num_rows == 1 and part.nbytes > MAX_ROW_SIZE:
                        raise RowError(number, f"it is over the limit of {MAX_ROW_SIZE:,} bytes")
                    part.validate(full=True)
                    yield RowBlock(range(number, number + part.num_rows), part)
                    number += part.num_rows
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        advice = "" if isinstance(error, PermissionError) else " If it was copied or downloaded, get it again."
        raise InputError(f"Cannot read {path} as parquet: {describe(error).rstrip('.')}.{advice}") from None


def _check(path: Path, file: Any) -> None:
    if file.metadata.num_rows > MAX_ROWS:
        raise InputError(f"{path} has {file.metadata.num_rows:,} rows, over the limit of {MAX_ROWS:,} for one file.")
    names = file.schema_arrow.names
    if len(set(names)) < len(names):
        raise InputError(f'{path} has two columns called "{max(names, key=names.count)}". Rename one.')


def _without_dictionaries(batch: Any) -> Any:
    """Each block would carry a categorical column's whole dictionary."""
    for place, column in enumerate(batch.columns):
        if pyarrow.types.is_dictionary(column.type):
            batch = batch.set_column(place, batch.schema.names[place], column.dictionary_decode())
    return batch.replace_schema_metadata()


def _parts(batch: Any) -> Iterator[Any]:
    if batch.num_rows > 1 and batch.nbytes > BLOCK_SIZE:
        yield from _parts(batch[: batch.num_rows // 2])
        yield from _parts(batch[batch.num_rows // 2 :])
    elif batch.num_rows:
        yield batch
