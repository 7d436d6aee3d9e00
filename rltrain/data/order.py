"""Which rows each step trains. A pure function of the step, so a resumed run needs no saved position."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def derive_seed(*parts: int | str) -> int:
    """Unrelated 63-bit seeds for different parts, the same on every machine."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


@lru_cache(maxsize=4)
def permutation(size: int, seed: int) -> NDArray[np.int64]:
    # NumPy promises a fixed stream from its bit generators, but not from Generator.permutation.
    return np.argsort(np.random.PCG64(seed).random_raw(size), kind="stable")


@dataclass(frozen=True)
class Order:
    rows: int
    batch_size: int
    seed: int
    shuffle: bool
    wraps: bool
    """Whether an epoch's last batch is filled from the next epoch, or is left short."""

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.batch_size)

    def batch(self, step: int) -> list[int]:
        if self.wraps:
            positions = range((step - 1) * self.batch_size, step * self.batch_size)
            return [self._row(*divmod(position, self.rows)) for position in positions]
        epoch, number = divmod(step - 1, self.steps_per_epoch)
        return [self._row(epoch, index) for index in range(self.rows)[number * self.batch_size :][: self.batch_size]]

    def _row(self, epoch: int, index: int) -> int:
        return int(permutation(self.rows, derive_seed(self.seed, "epoch", epoch))[index]) if self.shuffle else index
