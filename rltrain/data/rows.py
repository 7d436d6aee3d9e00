"""Opens a data set: a file or a folder (see `formats/`), a Hub name, or a Python object."""

import os
import re
from pathlib import Path
from typing import Any

from rltrain.data.columns import ColumnKeys
from rltrain.data.formats import READERS, json_files
from rltrain.data.formats.blocks import RowError
from rltrain.data.hf_dataset import is_saved_dataset, read_saved_dataset
from rltrain.data.hub import read_hub
from rltrain.data.python_rows import rows_of_object
from rltrain.data.source import RowSource, is_default_split, split_names
from rltrain.data.store import FileRows
from rltrain.errors import InputError, describe

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def read_rows(source: str, split: str, subset: str | None, keys: ColumnKeys | None = None) -> RowSource:
    """From a path or a Hub name. Refuses what is not a table of rows. `keys` tell a table's header from its title."""
    path, keys = Path(source), keys or ColumnKeys()
    if not os.path.exists(path):
        if path.suffix.lower() in READERS or not _HUB_NAME.fullmatch(source):
            raise InputError(f"{source} does not exist.")
        return _unless_empty(source, read_hub(source, split, subset, keys.kinds))
    if subset:
        raise InputError(f"subset={subset} applies to a Hub data set, but {source} is on disk.")
    if path.is_file() and not is_default_split(split) and path.suffix.lower() != ".xlsx":
        raise InputError(f"split={split} applies to a folder or a Hub data set, but {source} is one file.")
    rows = read_saved_dataset(path, split, keys.kinds) if is_saved_dataset(path) else _read_files(path, split, keys)
    return _unless_empty(source, rows)


def read_object(data: Any, name: str, split: str, subset: str | None, keys: ColumnKeys | None = None) -> RowSource:
    """From a list, a dict of columns, a DataFrame, a `Dataset` or a `DatasetDict`, which messages call `name`."""
    if subset:
        raise InputError(f"subset={subset} applies to a Hub data set, but {name} is a {type(data).__name__}.")
    return _unless_empty(name, rows_of_object(data, name, split, keys or ColumnKeys()))


def _unless_empty(name: str, rows: RowSource) -> RowSource:
    if not rows:
        raise InputError(f"{name} has no rows.")
    return rows


def _read_files(path: Path, split: str, keys: ColumnKeys) -> FileRows:
    rows, file = FileRows(keys.kinds), path
    try:
        for file in _split_files(path, split) if path.is_dir() else [path]:
            if (reader := READERS.get(file.suffix.lower())) is None:
                raise InputError(f"{file}: the file's name should end in {', '.join(READERS)}. Save it as one.")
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
    readable = sorted(file for file in folder.iterdir() if file.suffix.lower() in READERS)
    for name in split_names(split):
        files = [file for file in readable if re.fullmatch(rf"{re.escape(name.lower())}([-_]\d.*)?", file.stem.lower())]
        if len({file.suffix for file in files}) > 1:
            raise InputError(f"{folder} has {', '.join(file.name for file in files)}. Name the file to use.")
        if files:
            return files
    found = ", ".join(file.name for file in readable[:8]) or "no data file"
    raise InputError(f'{folder} has no file named for the split "{split}"; it holds {found}. Name the file to use.')
