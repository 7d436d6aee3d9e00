"""The KV cache: a pool of token slots for each layer, and a table that lists each row's slots in order."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rltrain.models.decoding.state_pool import StatePool
from rltrain.models.upload import upload

Slots = NDArray[np.int32]


class FreeList:
    """Hands out the numbers from 1 up. It reuses one that was given back before it goes any higher."""

    def __init__(self) -> None:
        self._returned: list[int] = []
        self.end = 1
        """Above every number so far."""

    @property
    def in_use(self) -> int:
        return self.end - 1 - len(self._returned)

    def take(self, count: int) -> Slots:
        kept = max(0, len(self._returned) - count)
        reused, self._returned[kept:] = self._returned[kept:], []
        start, self.end = self.end, self.end + count - len(reused)
        return np.concatenate([np.array(reused, np.int32), np.arange(start, self.end, dtype=np.int32)])

    def give_back(self, numbers: list[int]) -> None:
        self._returned += numbers


@dataclass(eq=False)
class LayerCache:
    """A layer's keys and values, each [slots, key heads, dim]."""

    keys: Tensor
    values: Tensor
    writer: nn.Module
    """Other layers may read them too."""


class KVCache:
    """Keys and values by token slot. Rows with a common prefix list the same slots, so it is stored once.

    A slot is free once no row lists it and the prefix cache does not keep it. Slot 0 and row 0 are never handed out:
    they are for the rows that pad a step. The tensors grow as they fill, by doubling, up to `limit` slots and
    `row_limit` rows. Whoever asks for more than that gets them all the same.
    """

    def __init__(
        self, device: torch.device, limit: int, row_limit: int, recurrent_layers: Sequence[nn.Module] = ()
    ) -> None:
        self.limit, self.row_limit = limit, row_limit
        self.states = StatePool(recurrent_layers, 1, device) if recurrent_layers else None
        """Of layers with linear attention: for each row, the state after all its tokens."""
        self.layers: dict[nn.Module, LayerCache] = {}
        self.table = torch.zeros(1, 1, dtype=torch.int32, device=device)
        """[rows, positions]. A decoding step enters its own slots."""
        self.moves = 0
        """How often a tensor has been allocated. A CUDA graph is good only while this stays the same."""
        self.lengths = np.zeros(1, np.int32)
        """Of each row."""
        self.held = 0
        """How many slots some row lists."""
        self._table = np.zeros((1, 1), np.int32)  # The host's copy, so that nothing waits for the device.
        self._holders, self._kept = np.zeros(1, np.int32), np.zeros(1, np.bool_)
        self._slots, self._rows = FreeList(), FreeList()
        self._first_keys: list[tuple[weakref.ref[Tensor], weakref.ref[Tensor], LayerCache]] = []

    @property
    def size(self) -> int:
        """How many slots the tensors have."""
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.limit - self._slots.in_use

    @property
    def free_rows(self) -> int:
        return self.row_limit - self._rows.in_use

    def layer(self, layer: nn.Module, k: Tensor, v: Tensor) -> LayerCache:
        """Allocated at first sight, in the shape of k and v, which are [1, key heads, tokens, dim].

        A layer that is handed the very keys and values of an earlier one, as in Gemma 4, gets that layer's.
        """
        if layer not in self.layers:
            own = next((own for keys, values, own in self._first_keys if keys() is k and values() is v), None)
            if own is None:
                keys, values = (x.new_empty(self.size, x.shape[1], x.shape[3]) for x in (k, v))
                own, self.moves = LayerCache(keys, values, layer), self.moves + 1
                self._first_keys.append((weakref.ref(k), weakref.ref(v), own))
            self.layers[layer] = own
        return self.layers[layer]

    def slots(self, row: int, start: int = 0, end: int | None = None) -> Slots:
        return self._table[row, start : self.lengths[row] if end is None else end].copy()

    def open(self, prefix: Slots | None = None, state_of: int | None = None) -> int:
        """A new row, which begins with the slots of `prefix`, and with a copy of any recurrent state of that row."""
        row = int(self._rows.take(1)[0])
        self._grow_table(row + 1, 0)
        self.lengths[row] = 0
        if prefix is not None and len(prefix):
            self._append(row, prefix)
        if self.states and state_of is not None:
            self.states.copy([state_of], [row])
        return row

    def extend(self, row: int, count: int) -> Slots:
        """Gives the row that many new slots."""
        slots = self._take(count)
        self._append(row, slots)
        return slots

    def extend_each(self, rows: Slots) -> Slots:
        """Gives each row one new slot, for a decoding step."""
        slots, columns = self._take(len(rows)), self.lengths[rows]
        self._grow_table(0, int(columns.max()) + 1)
        self._table[rows, columns], self.lengths[rows], self._holders[slots] = slots, columns + 1, 1
        self.held += len(slots)
        return slots

    def close(self, row: int) -> None:
        slots = self.slots(row)
        self._holders[slots] -= 1
        unheld = slots[self._holders[slots] == 0]
        self.held -= len(unheld)
        self._slots.give_back(unheld[~self._kept[unheld]].tolist())
        self._rows.give_back([row])

    def count_unheld(self, slots: Slots) -> int:
        return int(np.count_nonzero(self._holders[slots] == 0))

    def keep(self, slots: Slots) -> None:
        """They stay when their rows are closed."""
        self._kept[slots] = True

    def discard(self, slots: Slots) -> None:
        """Undoes `keep`."""
        self._kept[slots] = False
        self._slots.give_back(slots[self._holders[slots] == 0].tolist())

    def reserve(self, slots: int, rows: int, length: int) -> None:
        """Grows now to what is expected, so that the tensors do not move later."""
        self._grow_pool(min(slots, self.limit) + 1)
        self._grow_table(min(rows, self.row_limit) + 1, length)

    def release(self) -> None:
        """Frees the tensors at once, even if an error's traceback still refers to the cache. It is then of no use."""
        self.layers, self._first_keys, self.states = {}, [], None

    def _append(self, row: int, slots: Slots) -> None:
        start, end = int(self.lengths[row]), int(self.lengths[row]) + len(slots)
        self._grow_table(0, end)
        self._table[row, start:end], self.lengths[row] = slots, end
        self.table[row, start:end] = upload(slots, self.table.device)
        self.held += self.count_unheld(slots)
        self._holders[slots] += 1

    def _take(self, count: int) -> Slots:
        slots = self._slots.take(count)
        self._grow_pool(self._slots.end)
        return slots

    def _grow_pool(self, size: int) -> None:
        if size <= self.size:
            return
        size = _doubled(self.size, size, self.limit + 1)
        for layer, own in self.layers.items():
            if own.writer is layer:
                own.keys = _resized(own.keys, size)
                own.values = _resized(own.values, size)
        added = (0, size - self.size)
        self._holders, self._kept = np.pad(self._holders, added), np.pad(self._kept, added)
        self.moves += 1

    def _grow_table(self, rows: int, length: int) -> None:
        shape = self._table.shape
        if rows <= shape[0] and length <= shape[1]:
            return
        down = _doubled(shape[0], rows, self.row_limit + 1) - shape[0]
        across = _doubled(shape[1], length, self.limit) - shape[1]
        self._table, self.lengths = np.pad(self._table, [(0, down), (0, across)]), np.pad(self.lengths, (0, down))
        self.table = nn.functional.pad(self.table, (0, across, 0, down))
        if self.states and down:
            self.states.grow(down)
        self.moves += 1


def _doubled(size: int, needed: int, limit: int) -> int:
    """The size that holds what is needed. It stops at the limit, unless that is too little."""
    if needed <= size:
        return size
    return max(needed, 2 * size if needed > limit else min(2 * size, limit))


def _resized(pool: Tensor, size: int) -> Tensor:
    """The new slots stay unwritten, so on a CPU they take no memory yet."""
    larger = pool.new_empty(size, *pool.shape[1:])
    larger[: len(pool)] = pool
    return larger
