"""A reader for each format of data file. To add a format, write its `read` in a module here, and list it below.

`read(path, keys, split)` goes through its file once, and yields the rows as `RowBlock`s.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

from rltrain.data.columns import ColumnKeys
from rltrain.data.formats import csv_files, excel, json_files, parquet
from rltrain.data.formats.blocks import RowBlock

READERS: dict[str, Callable[[Path, ColumnKeys, str], Iterator[RowBlock]]] = {
    ".jsonl": json_files.read,
    ".json": json_files.read,
    ".parquet": parquet.read,
    ".csv": csv_files.read,
    ".tsv": csv_files.read,
    ".xlsx": excel.read,
}
