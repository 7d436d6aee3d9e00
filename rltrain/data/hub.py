"""Rows of a data set on the Hugging Face Hub, read from the cache that the datasets library keeps."""

from collections.abc import Sequence
from pathlib import Path

from rltrain.data.hf_dataset import DatasetRows
from rltrain.data.source import RowSource
from rltrain.errors import InputError, describe_with_cause

_revisions: dict[str, str] = {}


def read_hub(name: str, split: str, subset: str | None, kinds: Sequence[str]) -> RowSource:
    import datasets
    from huggingface_hub.constants import HF_HUB_CACHE

    try:
        dataset = datasets.load_dataset(name, subset, split=split)
        # datasets keeps its copy in a folder that is named for the commit.
        if dataset.cache_files:
            _revisions[name] = Path(dataset.cache_files[0]["filename"]).parent.name
        return _HubRows(name, dataset, kinds)
    except Exception as error:
        advice = (
            "If the download broke off, run the same command again. If its copy is damaged, delete that: it is in "
            f"{HF_HUB_CACHE} and {datasets.config.HF_DATASETS_CACHE}, and HF_HOME chooses another place."
        )
        if "Config name is missing" in str(error):  # Its word for a subset.
            advice = "Set `subset` to one of its configurations."
        cause = describe_with_cause(error)
        raise InputError(f"{name} is not on disk, and did not load from the Hub: {cause} {advice}") from None


def revisions(names: Sequence[str]) -> dict[str, str]:
    """The commit that was last read, for those of the sources that are on the Hub."""
    return {name: _revisions[name] for name in names if name in _revisions}


class _HubRows(DatasetRows):
    def digest(self) -> bytes:
        """Its sizes stand for it: its revision is recorded, and reading all of it could take long."""
        return repr((len(self), self._arrow.info.download_size)).encode()
