"""`SumTree`'s methods as loops that Numba compiles. On the CPU, tensor operations spend most of their time starting."""

# mypy: disallow-untyped-decorators=False

import math
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from rltrain.control.replay.sum_constants import FAN, LARGEST, SMALLEST

Array = NDArray[Any]
_BITS = FAN.bit_length() - 1


@njit
def add(sums: Array, least: Array, largest: Array, starts: Array, slots: Array, capacity: int) -> None:
    for slot in slots:
        sums[slot] = largest[0] if slot < capacity else 0.0
    _refresh(sums, least, starts, slots)


@njit
def update(
    sums: Array, least: Array, largest: Array, starts: Array, slots: Array, priorities: Array, alpha: float, filled: int
) -> bool:
    for i in range(len(slots)):
        if not (0 <= priorities[i] < math.inf and 0 <= slots[i] < filled):
            return False
    for i in range(len(slots)):
        mass = min(max(priorities[i] ** alpha, SMALLEST), LARGEST) if priorities[i] > 0 else 0.0
        sums[slots[i]], largest[0] = mass, max(mass, largest[0])
    _refresh(sums, least, starts, slots)
    return True


@njit
def _refresh(sums: Array, least: Array, starts: Array, slots: Array) -> None:
    skipped = starts[1]
    for level in range(len(starts) - 1):
        done = -1
        for slot in slots:
            node = slot >> (_BITS * (level + 1))
            if node == done:
                continue
            done = node
            total, smallest, first = 0.0, math.inf, starts[level] + node * FAN
            for i in range(FAN):  # An unsigned index spares Numba's test for a negative one.
                total += sums[np.uint64(first + i)]
                mass = least[np.uint64(first + i - skipped)] if level else sums[np.uint64(first + i)]
                mass = mass if mass > 0 else math.inf
                smallest = mass if mass < smallest else smallest
            sums[starts[level + 1] + node], least[starts[level + 1] + node - skipped] = total, smallest


@njit
def draw(
    sums: Array, least: Array, largest: Array, starts: Array, chances: Array, beta: float
) -> tuple[Array, Array, bool]:
    n, top = chances.shape[1], starts[-1]
    nodes, weights, running = np.empty(n, np.int64), np.empty(n, np.float32), np.empty(len(sums) - top)
    total, smallest = 0.0, math.inf
    for i in range(len(running)):
        total, smallest = total + sums[top + i], min(smallest, least[top + i - starts[1]])
        running[i] = total
    if total == 0:
        return nodes, weights, False
    for j in range(n):
        low, size, target = 0, len(running), chances[-1, j] * total
        while size > 1:  # A bisection without branches, which the processor would mispredict.
            half = size >> 1
            low, size = low + half * (running[low + half - 1] <= target), size - half
        nodes[j] = low
    # The draws are the inner loop, so that the processor waits for many of their cache misses at once.
    below = np.zeros((FAN + 1, n))
    for level in range(len(starts) - 2, -1, -1):
        nodes *= FAN
        for i in range(FAN):
            for j in range(n):
                below[i + 1, j] = below[i, j] + sums[np.uint64(starts[level] + nodes[j] + i)]
        targets = chances[level] * below[FAN]
        for i in range(FAN):
            for j in range(n):
                nodes[j] += below[i + 1, j] <= targets[j]
    for j in range(n):
        weights[j] = (smallest / sums[nodes[j]]) ** beta
    return nodes, weights, True
