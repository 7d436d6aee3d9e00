"""Where the rows are: a column for each field, in memory or mapped from a file."""

import math
import mmap
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlgym.trees import Tree, map_leaves
from rltrain.control.replay.arrays import Viewing, view, zeros
from rltrain.control.replay.copier import RowCopier
from rltrain.control.replay.errors import ReplayError
from rltrain.control.replay.layout import Layout

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN = {torch.bool, torch.int8, *_INTEGERS.values(), torch.half, torch.float, torch.double, torch.cdouble}


class Storage(Viewing):
    """A buffer's columns."""

    def __init__(self, layout: Layout, slots: int, device: torch.device, folder: Path | None) -> None:
        """Rows are read to `device`, and kept there unless there is a folder."""
        self.layout, self.device = layout, device
        self.home = torch.device("cpu") if folder else device
        self.columns: list[Tensor] = []
        for dtype, shape in layout.fields:
            # NumPy lacks types such as bfloat16, and PyTorch cannot scatter those such as uint16: they go as integers.
            kept, size = dtype if dtype in _PLAIN else _INTEGERS[dtype.itemsize], (slots, *shape)
            if folder and all(size):
                self.columns.append(_mapped(folder, math.prod(size) * kept.itemsize).view(kept).view(size))
            else:
                self.columns.append(_allocated(size, kept, self.home))
        self._moves = self.home != device
        self._is_plain = all(field.dtype in _PLAIN for field in layout.fields)
        self._views = self._view()

    def _view(self) -> list[Any]:
        self.copier = RowCopier(self.layout, self.columns, len(self.columns[0]) - 1)
        return [view(column) for column in self.columns]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"copier": None}

    def deliver(self, array: Any) -> Tensor:
        """What `fastest` gives, as a tensor on `device`."""
        tensor = array if isinstance(array, Tensor) else torch.from_numpy(array)
        return tensor.to(self.device) if self._moves else tensor

    def write(self, slots: Tensor | slice, kept: Sequence[Tensor]) -> None:
        for column, leaf in zip(self.columns, kept, strict=True):
            column[slots] = leaf

    def as_kept(self, leaves: list[Tensor]) -> list[Tensor]:
        moved = [leaf.detach().to(self.home).to_dense() for leaf in leaves]
        if self._is_plain:
            return moved
        return [
            leaf.resolve_conj().resolve_neg().view(column.dtype)
            for leaf, column in zip(moved, self.columns, strict=True)
        ]

    def read(self, slots: Any, numbers: Tree) -> Tree:
        """Copies of the fields in `numbers`, which is `layout.numbers` or a part of it. `slots` has one axis."""
        is_tensor = isinstance(slots, Tensor)

        def column(number: int) -> Tensor:
            rows = self.deliver(self.columns[number][slots] if is_tensor else self._views[number].take(slots, 0))
            return rows if self._is_plain else rows.view(self.layout.fields[number].dtype)

        return map_leaves(column, numbers)


def _allocated(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    try:
        return zeros(size, dtype, device)
    except (MemoryError, torch.OutOfMemoryError):
        gib = math.prod(size) * dtype.itemsize / 2**30
        raise ReplayError(
            f"A field of the replay buffer needs {gib:,.1f} GiB, which {device} lacks. Lower its capacity, or keep it "
            "on disk."
        ) from None


def _mapped(folder: Path, size: int) -> Tensor:
    """The file has no name, so it cannot replace another, and its space is freed however the process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            if sys.platform == "linux":  # Without this, a disk that fills up later kills the process with SIGBUS.
                room = os.fstatvfs(file.fileno())
                if size > room.f_bavail * room.f_frsize:
                    raise OSError(0, "The disk has too little room")
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                file.truncate(size)
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
    except OSError as error:
        raise ReplayError(f"{folder} cannot take {size / 2**30:,.1f} GiB of replay: {error.strerror}.") from None
