"""Rows from Python objects: a list, a dict of columns, a pandas DataFrame, a `Dataset` or a `DatasetDict`."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rltrain.data import fingerprint
from rltrain.data.columns import ColumnKeys, kinds_of_rows
from rltrain.data.hf_dataset import DatasetRows, choose_split
from rltrain.data.source import DataRow, RowSource, is_default_split
from rltrain.errors import InputError, describe

_SCANNED_AT_ONCE = 2**10


def rows_of_object(data: Any, name: str, split: str, keys: ColumnKeys) -> RowSource:
    if _is_a(data, "datasets", "IterableDataset") or _is_a(data, "datasets", "IterableDatasetDict"):
        raise InputError(
            f"{name} is an {type(data).__name__}, but a run must count its rows, and find them again when it resumes. "
            "Load it without streaming=True, or pass some of its rows, as with list(dataset.take(10_000))."
        )
    if _is_a(data, "datasets", "DatasetDict"):
        data = choose_split(name, data, split)
    elif not is_default_split(split):
        raise InputError(f"split={split} applies to a DatasetDict, but {name} is a {type(data).__name__}.")

    if _is_a(data, "datasets", "Dataset"):
        has_transform = data.format["type"] == "custom"  # What `with_transform` makes is not in its columns.
        return ListRows(name, data, keys) if has_transform else DatasetRows(name, data, keys.kinds)
    if _is_a(data, "pandas", "DataFrame"):
        return ListRows(name, _rows_of_frame(name, data), keys, labels=data.index)
    if isinstance(data, Mapping):
        return ListRows(name, _rows_of_columns(name, data), keys)
    if _is_column(data):
        return ListRows(name, list(data), keys)
    raise InputError(
        f"{name} should be a path, a Hub name, a list of dicts, a Dataset or a pandas DataFrame, not a "
        f"{type(data).__name__}. Make a list of its rows."
    )


class ListRows(RowSource):
    """Rows that Python already holds. Each is a dict of columns, or a bare prompt: a text or a list of messages."""

    def __init__(self, name: str, items: Sequence[Any], keys: ColumnKeys, labels: Sequence[Any] | None = None) -> None:
        """`labels` are those of a DataFrame's index."""
        super().__init__()
        self._name, self._items, self._prompt_key = name, items, keys.prompts[0]
        self._labels = range(len(items)) if labels is None else labels
        for start in range(0, len(items), _SCANNED_AT_ONCE):
            rows = list(map(self._columns, range(len(items))[start : start + _SCANNED_AT_ONCE]))
            self._note_kinds(start, kinds_of_rows(rows, keys.kinds))

    def __len__(self) -> int:
        return len(self._items)

    def _row(self, index: int) -> DataRow:
        columns = self._columns(index)
        # pandas makes arrays of Arrow's lists, and keeps the nulls that pad their objects.
        is_padded = any(isinstance(cell, np.ndarray) for cell in columns.values())
        try:
            return DataRow(self._place(index), _plain(dict(columns)), padded=is_padded)
        except RecursionError:
            raise InputError(f"{self._place(index)}: it holds itself, or is nested too deep.") from None

    def digest(self) -> bytes:
        return fingerprint.of_rows(row.values for row in self).encode()

    def _columns(self, index: int) -> Mapping[str, Any]:
        try:
            item = self._items[index]
        except Exception as error:  # A Dataset's transform is the user's code.
            raise InputError(f"{self._place(index)}: {describe(error)}") from None
        if isinstance(item, Mapping):
            return item
        if isinstance(item, str | list | np.ndarray):
            return {self._prompt_key: item}
        raise InputError(f'{self._place(index)}: expected named columns, such as {{"prompt": ...}}, not {item!r:.60}.')

    def _place(self, index: int) -> str:
        return f"{self._name} row {index + 1} (index {self._labels[index]!s:.40})"


def _rows_of_columns(name: str, columns: Mapping[Any, Any]) -> list[dict[str, Any]]:
    if not all(map(_is_column, columns.values())) or len(set(map(len, columns.values()))) > 1:
        raise InputError(f"{name} is a dict, so it should hold columns: lists of one length. Or pass a list of rows.")
    names = list(map(str, columns))
    return [dict(zip(names, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _rows_of_frame(name: str, frame: Any) -> list[dict[str, Any]]:
    """An index with a name is a column, as it is in a file."""
    if named := [level for level in frame.index.names if level is not None and level not in frame.columns]:
        frame = frame.reset_index(named)
    if frame.columns.has_duplicates:
        raise InputError(f'{name} has two columns called "{frame.columns[frame.columns.duplicated()][0]}". Rename one.')
    return _rows_of_columns(name, {column: _cells(series) for column, series in frame.items()})


def _cells(series: Any) -> list[Any]:
    """With None for what is missing. Whole numbers that pandas made floats, to fit a NaN among them, are ints again."""
    if series.dtype == np.float64 and series.hasnans:
        numbers = series.dropna()
        is_whole = (numbers % 1 == 0) & (numbers.abs() < 2**53)
        series = series.astype("Int64") if is_whole.all() else series
    return [None if is_missing else cell for cell, is_missing in zip(series.tolist(), series.isna(), strict=True)]


def _plain(value: Any) -> Any:
    """A copy with Python's own numbers and lists in place of NumPy's, as a file would give."""
    if isinstance(value, np.ndarray | np.generic):
        # In nanoseconds, a time would become a bare int.
        in_python = value.astype(f"{value.dtype.kind}8[us]") if value.dtype.kind in "mM" else value
        value = in_python.tolist()
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    pandas = sys.modules.get("pandas")
    return None if pandas and (value is pandas.NA or value is pandas.NaT) else value


def _is_column(value: Any) -> bool:
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return is_sequence or _is_a(value, "pandas", "Series") or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_a(value: Any, library: str, name: str) -> bool:
    """Without importing the library, which is slow: until something has, there is no such object."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))
