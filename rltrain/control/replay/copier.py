"""Adds a few rows on the CPU as plain bytes.

At that size, an indexed assignment in PyTorch or a conversion to NumPy costs ten times the copy. So a batch that is
just like the last one is read straight from its tensors' addresses. Anything else takes the ordinary way.
"""

import ctypes
import math
import sys
from operator import attrgetter, itemgetter

import torch
from torch import Tensor

from rlgym.trees import Tree
from rltrain.control.replay.layout import Layout, collect

_MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).toreadonly().cast("B")
_FACTS = attrgetter("__class__", "is_cpu", "dtype", "shape")


class RowCopier:
    """Writes a batch into a buffer's columns as bytes, if it has the shape that `expect` announced."""

    def __init__(self, layout: Layout, columns: list[Tensor], capacity: int) -> None:
        self._layout, self._capacity = layout, capacity
        self._is_usable = all(column.is_cpu and column.numel() for column in columns) and not any(
            field.dtype.is_complex
            for field in layout.fields  # Their bytes may await a conjugation.
        )
        self._bytes = [column.view(-1).view(torch.uint8).numpy().data for column in columns if self._is_usable]
        numbers = layout.numbers
        is_flat = type(numbers) is dict and len(numbers) > 1 and all(type(part) is int for part in numbers.values())
        self._pick = itemgetter(*numbers) if is_flat else None
        self._rows = capacity + 1
        self._facts: list[object] = []
        self._targets: list[tuple[memoryview, int, int]] = []

    def expect(self, rows: int) -> None:
        if self._is_usable and rows != self._rows:
            widths = [math.prod(shape) * dtype.itemsize for dtype, shape in self._layout.fields]
            self._facts = [(Tensor, True, dtype, (rows, *shape)) for dtype, shape in self._layout.fields]
            self._targets = [(target, width, rows * width) for target, width in zip(self._bytes, widths, strict=True)]
            self._rows = rows

    def copy(self, batch: Tree, start: int, valid: Tensor | None) -> int:
        """How many rows it wrote from that slot on: all, or none."""
        rows = self._rows
        if start + rows > self._capacity or (valid is not None and (valid.dtype, valid.shape) != (torch.bool, (rows,))):
            return 0
        try:
            if self._pick and type(batch) is dict and len(batch) == len(self._facts):
                leaves = self._pick(batch)
            elif not collect(self._layout.numbers, batch, leaves := []):
                return 0
            if list(map(_FACTS, leaves)) != self._facts or not all(map(Tensor.is_contiguous, leaves)):
                return 0
            addresses = list(map(Tensor.data_ptr, leaves))
        except (KeyError, AttributeError, RuntimeError):  # A leaf is missing, is no tensor, or has no plain memory.
            return 0
        # The imaginary part of a conjugate has the wrong sign in memory. It is contiguous only as a single number.
        if 0 in addresses or (rows == 1 and any(map(Tensor.is_neg, leaves))):
            return 0
        for address, (target, width, size) in zip(addresses, self._targets):  # noqa: B905  # A keyword slows zip.
            first = start * width
            target[first : first + size] = _MEMORY[address : address + size]
        return rows
