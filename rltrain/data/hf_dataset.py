"""Rows of a `datasets.Dataset`, from Python, from a `save_to_disk` folder or from the Hub."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rltrain.data.formats.blocks import kinds_of_batch
from rltrain.data.source import DataRow, RowSource, is_default_split, split_names
from rltrain.errors import InputError, describe

_SCANNED_AT_ONCE = 2**10


class DatasetRows(RowSource):
    """The rows of a `datasets.Dataset` as plain Python values, whatever its format. Images stay undecoded."""

    def __init__(self, name: str, dataset: Any, kinds: Sequence[str], folder: Path | None = None) -> None:
        super().__init__()
        if not dataset.format["output_all_columns"]:
            dataset = dataset.select_columns(dataset.format["columns"])
        self._name, self._folder, self._arrow = name, folder, dataset.with_format("arrow")
        # datasets would decode every image into memory, and fetch those that are addresses.
        self._image_columns = [column for column, feature in dataset.features.items() if "Image(" in repr(feature)]
        has_others = len(self._image_columns) < dataset.num_columns
        self._others = dataset.with_format(None).remove_columns(self._image_columns) if has_others else None
        for number, batch in enumerate(self._arrow.iter(_SCANNED_AT_ONCE)):
            self._note_kinds(number * _SCANNED_AT_ONCE, kinds_of_batch(batch, kinds))

    def __len__(self) -> int:
        return len(self._arrow)

    def _row(self, index: int) -> DataRow:
        place = f"{self._name} row {index + 1}"
        try:
            others = {} if self._others is None else self._others[index]
            images = self._arrow[index].select(self._image_columns).to_pylist()[0] if self._image_columns else {}
        except Exception as error:  # A column of sound or video needs its decoder.
            raise InputError(f"{place}: {describe(error)}") from None
        return DataRow(place, others | images, self._folder, padded=True)

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for batch in self._arrow.iter(_SCANNED_AT_ONCE):
            digest.update(repr(batch.to_pydict()).encode())
        return digest.digest()


def choose_split(name: str, splits: Mapping[str, Any], split: str) -> Any:
    """From a `DatasetDict`."""
    for known in split_names(split):
        if known in splits:
            return splits[known]
    raise InputError(f'{name} has no split "{split}"; it has {", ".join(map(str, splits)) or "none"}. Set `split`.')


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it, for a `DatasetDict` or for a `Dataset`."""
    files = [["dataset_dict.json"], ["state.json", "dataset_info.json"]]
    return any(all(os.path.isfile(folder / name) for name in names) for names in files)


def read_saved_dataset(folder: Path, split: str, kinds: Sequence[str]) -> RowSource:
    import datasets

    try:
        saved = datasets.load_from_disk(str(folder.absolute()))
    except Exception as error:  # Those of json, fsspec and Arrow.
        cause = describe(error).rstrip(".")
        raise InputError(f"Cannot read {folder} as a saved data set: {cause}. Save or copy it again.") from None
    if isinstance(saved, datasets.DatasetDict):
        saved = choose_split(str(folder), saved, split)
    elif not is_default_split(split):
        raise InputError(f"split={split} applies to a DatasetDict, but {folder} holds one Dataset.")
    return DatasetRows(folder.name, saved, kinds, folder)
