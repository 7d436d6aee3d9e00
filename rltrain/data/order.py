"""Which rows each step trains. A pure function of the step, so a resumed run needs no saved position."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

import numpy as np
from numpy.typing import NDArray

LARGE = 50_000
"""Past this many rows, nothing is held in memory for each."""


def derive_seed(*parts: int | str) -> int:
    """Unrelated 63-bit seeds for different parts, the same on every machine."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


@lru_cache(maxsize=4)
def permutation(size: int, seed: int) -> NDArray[np.int64]:
    # NumPy promises a fixed stream from its bit generators, but not from Generator.permutation.
    return np.argsort(np.random.PCG64(seed).random_raw(size), kind="stable")


def _shuffled(index: int, size: int, seed: int) -> int:
    """One item of a permutation of range(size)."""
    if size <= LARGE:
        return int(permutation(size, seed)[index])
    # A Feistel network permutes the numbers of 2 * bits bits. Applied until one is in range, it permutes the range.
    bits = ((size - 1).bit_length() + 1) // 2
    while True:
        high, low = divmod(index, 1 << bits)
        for number in range(4):
            high, low = low, high ^ (derive_seed(seed, number, low) % (1 << bits))
        if (index := high << bits | low) < size:
            return index


@dataclass(frozen=True)
class Order:
    """The batches of row indices that a run takes, by step."""

    rows: int
    batch_size: int
    seed: int
    shuffle: bool
    wraps: bool
    """Whether an epoch's last batch is filled from the next epoch, or is left short."""

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.batch_size)

    def steps(self, epochs: int) -> int:
        return -(-self.rows * epochs // self.batch_size) if self.wraps else self.steps_per_epoch * epochs

    def epochs(self, step: int) -> float:
        """How many passes over the rows have been made by the end of that step."""
        if self.wraps:
            return step * self.batch_size / self.rows
        whole, steps = divmod(step, self.steps_per_epoch)
        return whole + steps * self.batch_size / self.rows

    def batch(self, step: int) -> list[int]:
        if self.wraps:
            positions = range((step - 1) * self.batch_size, step * self.batch_size)
            return [self._row(*divmod(position, self.rows)) for position in positions]
        epoch, number = divmod(step - 1, self.steps_per_epoch)
        return [self._row(epoch, index) for index in range(self.rows)[number * self.batch_size :][: self.batch_size]]

    def spares(self, step: int) -> Iterator[int]:
        """Without end, rows to replace those of the step's batch. None repeats until the step has had them all.

        Later steps' batches stay as they are: else they would depend on what this one rejected.
        """
        batch = self.batch(step)
        used = set(batch)
        for lap in count():
            if self.shuffle:
                seed = derive_seed(self.seed, "spares", step, lap)
                rows = (_shuffled(index, self.rows, seed) for index in range(self.rows))
            else:
                rows = ((batch[-1] + 1 + index) % self.rows for index in range(self.rows))
            yield from (row for row in rows if lap or row not in used)

    def _row(self, epoch: int, index: int) -> int:
        return _shuffled(index, self.rows, derive_seed(self.seed, "epoch", epoch)) if self.shuffle else index
