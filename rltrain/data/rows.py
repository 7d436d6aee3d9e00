"""Reads rows from files, folders and the Hugging Face Hub."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from rltrain.data.columns import ColumnKeys
from rltrain.data.formats import csv_files, excel, json_files, parquet
from rltrain.data.formats.blocks import RowBlock, RowError
from rltrain.data.hub import read_hub
from rltrain.data.store import DataRow, RowSource, StoredRows
from rltrain.errors import InputError, describe

__all__ = ["DataRow", "RowSource", "read_rows"]

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SPLIT_SYNONYMS = {"test": ("test", "validation", "val", "dev")}
_READERS: dict[str, Callable[[Path, ColumnKeys, str], Iterator[RowBlock]]] = {
    ".jsonl": json_files.read,
    ".json": json_files.read,
    ".parquet": parquet.read,
    ".csv": csv_files.read,
    ".tsv": csv_files.read,
    ".xlsx": excel.read,
}


def read_rows(source: str, split: str, subset: str | None, keys: ColumnKeys | None = None) -> RowSource:
    """Goes through all of it, and refuses what is not a table of rows. `keys` tell a table's header from its title."""
    path, keys = Path(source), keys or ColumnKeys()
    if os.path.exists(path):
        if subset:
            raise InputError(f"subset={subset} applies to a Hub data set, but {source} is on disk.")
        if path.is_file() and split not in ("train", "test") and path.suffix.lower() != ".xlsx":
            raise InputError(f"split={split} applies to a folder or a Hub data set, but {source} is one file.")
        rows: RowSource = _read_files(path, split, keys)
    elif path.suffix.lower() in _READERS or not _HUB_NAME.fullmatch(source):
        raise InputError(f"{source} does not exist.")
    else:
        rows = read_hub(source, split, subset, keys.kinds)
    if not rows:
        raise InputError(f"{source} has no rows.")
    return rows


def _read_files(path: Path, split: str, keys: ColumnKeys) -> StoredRows:
    rows, file = StoredRows(keys.kinds), path
    try:
        for file in _split_files(path, split) if path.is_dir() else [path]:
            if (reader := _READERS.get(file.suffix.lower())) is None:
                raise InputError(f"{file}: the file's name should end in {', '.join(_READERS)}. Save it as one.")
            # In a folder, the file's name has chosen the split, and no sheet needs to.
            for block in reader(file, keys, split if file == path or split == "test" else "train"):
                rows.add(file, block)
    except RowError as error:
        raise InputError(f"{file.name} row {error.args[0]}: {error.args[1]}.") from None
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 30) : error.start + 10]
        raise InputError(f"{file} is not text in one encoding, near {near!r}. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"Cannot read {file}: it is nested more than {json_files.MAX_DEPTH} deep.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file}: {describe(error)}") from None
    return rows


def _split_files(folder: Path, split: str) -> list[Path]:
    """A folder's files for a split: `train.jsonl`, or shards such as `train-00000-of-00002.parquet`."""
    readable = sorted(file for file in folder.iterdir() if file.suffix.lower() in _READERS)
    for name in _SPLIT_SYNONYMS.get(split, (split,)):
        files = [file for file in readable if re.fullmatch(rf"{re.escape(name.lower())}([-_]\d.*)?", file.stem.lower())]
        if len({file.suffix for file in files}) > 1:
            raise InputError(f"{folder} has {', '.join(file.name for file in files)}. Name the file to use.")
        if files:
            return files
    found = ", ".join(file.name for file in readable[:8]) or "no data file"
    raise InputError(f'{folder} has no file named for the split "{split}"; it holds {found}. Name the file to use.')
