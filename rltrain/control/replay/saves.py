"""The stored format, which docs/replay.md describes: a JSON manifest, and a file of raw bytes for each column.

Every later release must open it. To change it, raise `FORMAT_VERSION` and keep reading the versions before.
"""

import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rltrain.control.replay.errors import ReplayError
from rltrain.runs import atomic
from rltrain.runs.checkpoints import manifest_crc, size_and_crc

FORMAT_VERSION = 1
_MANIFEST = "replay.json"
_OURS = re.compile(r"replay\.json|(field_\d+|gaps|priorities)\.bin")
_BLOCK = 2**24


def write(folder: Path, facts: dict[str, Any], columns: dict[str, Tensor]) -> None:
    if folder.exists() and not (folder.is_dir() and all(_OURS.fullmatch(path.name) for path in folder.iterdir())):
        raise ReplayError(f"{folder} holds something other than a saved replay buffer. Save to a folder of its own.")
    with atomic.staged(folder.resolve()) as partial:
        partial.mkdir()
        files = {f"{name}.bin": _write_column(partial / f"{name}.bin", column) for name, column in columns.items()}
        manifest = {"format_version": FORMAT_VERSION, **facts, "files": files}
        (partial / _MANIFEST).write_text(json.dumps({**manifest, "crc32": manifest_crc(manifest)}), encoding="utf-8")


def _write_column(path: Path, column: Tensor) -> dict[str, int]:
    crc = 0
    with path.open("wb") as file:
        for block in _blocks(column):
            data = block.numpy(force=True).data
            file.write(data)
            crc = zlib.crc32(data, crc)
        return {"bytes": file.tell(), "crc32": crc}


def _blocks(column: Tensor) -> Iterator[Tensor]:
    if column.numel():
        yield from column.view(-1).view(torch.uint8).split(_BLOCK)


class Save:
    """A saved replay buffer, open for reading."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.facts: dict[str, Any] = json.loads((folder / _MANIFEST).read_bytes())
            version = self.facts["format_version"]
            is_newer = version > FORMAT_VERSION
        except (FileNotFoundError, NotADirectoryError):
            raise ReplayError(f"{folder} is not a saved replay buffer: it has no {_MANIFEST}.") from None
        except (ValueError, KeyError, TypeError):
            raise self.damaged(f"{_MANIFEST} is unreadable") from None
        if is_newer:
            raise ReplayError(f"{folder} has format version {version}. Upgrade rltrain to open it.")
        if self.facts.pop("crc32", None) != manifest_crc(self.facts):
            raise self.damaged(f"{_MANIFEST} has changed")

    def damaged(self, how: str) -> ReplayError:
        return ReplayError(f"The replay buffer in {self.folder} is damaged: {how}.")

    def check(self) -> None:
        for name, expected in self.facts["files"].items():
            if not (_OURS.fullmatch(name) and (self.folder / name).is_file()):
                raise self.damaged(f"{name} is missing")
            size, crc = size_and_crc(self.folder / name)
            if expected != {"bytes": size, "crc32": crc}:
                raise self.damaged(f"{name} is cut short or has changed")

    def read(self, columns: dict[str, Tensor]) -> None:
        """Fills the columns. Call `check` first."""
        for name, column in columns.items():
            if self.facts["files"].get(f"{name}.bin", {}).get("bytes") != column.nbytes:
                raise self.damaged(f"{name}.bin does not match {_MANIFEST}")
        for name, column in columns.items():
            with (self.folder / f"{name}.bin").open("rb") as file:
                for block in _blocks(column):
                    staged = block if block.is_cpu else torch.empty_like(block, device="cpu")
                    file.readinto(staged.numpy().data)
                    block.copy_(staged)
