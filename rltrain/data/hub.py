"""Rows of a data set on the Hugging Face Hub, read from the cache that the datasets library keeps."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rltrain.data.formats.parquet import kinds_of
from rltrain.data.store import DataRow, RowSource
from rltrain.errors import InputError, describe

_SCANNED_AT_ONCE = 2**14
_revisions: dict[str, str] = {}


def read_hub(name: str, split: str, subset: str | None, kinds: Sequence[str]) -> RowSource:
    import datasets

    try:
        table = datasets.load_dataset(name, subset, split=split)
        # datasets keeps its copy in a folder that is named for the commit.
        if table.cache_files:
            _revisions[name] = Path(table.cache_files[0]["filename"]).parent.name
        return _HubRows(name, table, kinds)
    except Exception as error:
        raise InputError(f"{name} is not on disk, and did not load from the Hub: {_explain(error)}") from None


def revisions(names: Sequence[str]) -> dict[str, str]:
    """The commit that was last read, for those of the sources that are on the Hub."""
    return {name: _revisions[name] for name in names if name in _revisions}


def _explain(error: BaseException) -> str:
    import datasets
    import huggingface_hub.constants

    causes = list(_chain(error))
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    said = " ".join(map(str, causes))
    caches = f"{huggingface_hub.constants.HF_HUB_CACHE} and {datasets.config.HF_DATASETS_CACHE}"
    # That one says only that an error occurred.
    shown = causes[1] if type(error).__name__ == "DatasetGenerationError" and len(causes) > 1 else error
    if "Config name is missing" in said:
        advice = "Set `subset` to one of its configurations."
    elif "No space left" in said or "Not enough disk space" in said:
        advice = f"Make room for {caches}, or set HF_HOME to another disk."
    elif "OfflineModeIsEnabled" in said or "OfflineModeIsEnabled" in kinds:
        advice = "HF_HUB_OFFLINE is set, and it is not in the cache."
    elif "gated" in said:
        advice = "Accept its terms on the Hub, and run `hf auth login`."
    elif kinds & {"ConnectionError", "TimeoutError", "TransportError", "LocalEntryNotFoundError"} or (
        "Consistency check failed" in said
    ):
        advice = "The download did not finish. Check the connection, and run the same command again."
    elif kinds & {"ArrowInvalid", "NonMatchingSplitsSizesError"}:
        advice = f"Its copy may be damaged: delete its folders in {caches}, and run the same command again."
    else:
        advice = ""
    return f"{describe(shown).rstrip('.')}. {advice}".rstrip()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


class _HubRows(RowSource):
    def __init__(self, name: str, table: Any, kinds: Sequence[str]) -> None:
        super().__init__()
        self._name, self._stored = name, table.with_format("arrow")
        # datasets would decode every picture into memory, and fetch those that are addresses.
        self._pictured = [column for column, feature in table.features.items() if "Image(" in repr(feature)]
        self._rest = table.remove_columns(self._pictured) if len(self._pictured) < table.num_columns else None
        for start in range(0, len(table), _SCANNED_AT_ONCE):
            self._note_kinds(start, kinds_of(self._stored[start : start + _SCANNED_AT_ONCE], kinds))

    def __len__(self) -> int:
        return len(self._stored)

    def _row(self, index: int) -> DataRow:
        place = f"{self._name} row {index + 1}"
        try:
            pictures = self._stored[index].select(self._pictured).to_pylist()[0] if self._pictured else {}
            return DataRow(place, ({} if self._rest is None else self._rest[index]) | pictures, padded=True)
        except Exception as error:  # A column of sound or video needs its decoder.
            raise InputError(f"{place}: {describe(error)}") from None

    def digest(self) -> bytes:
        """Its sizes stand for it, since the cache's files differ between releases of datasets."""
        return repr((len(self), self._stored.info.download_size)).encode()
