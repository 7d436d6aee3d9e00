"""Packs token sequences into a prefix tree, so that a prefix they share is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rltrain.types import Experts

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Tree:
    """One node per distinct prefix, in depth-first order: node j is on node i's path iff j <= i < ends[j]."""

    tokens: Ints
    positions: Ints
    ends: Ints
    paths: list[Ints]
    """For each sequence, in the order given, the node of each of its tokens."""

    def ancestors(self, node: int) -> Ints:
        return np.flatnonzero(self.ends[:node] > node)


def routed_keys(tokens: list[int], experts: Experts) -> list[bytes]:
    """Equal tokens that went to different experts have different hidden states, so they cannot share a node."""
    rows = np.hstack([np.array(tokens, np.int32)[:, None].view(np.int16), experts.reshape(len(tokens), -1)])
    keys: list[bytes] = rows.view(f"V{rows[0].nbytes}")[:, 0].tolist()
    return keys


def _shared(a: Sequence[Any], b: Sequence[Any]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def tree_size(sequences: Sequence[list[Any]]) -> int:
    """The number of nodes that `build_tree` would make."""
    return sum(len(b) - _shared(a, b) for a, b in pairwise([[], *sorted(sequences)]))


def build_tree(sequences: Sequence[list[int]], keys: Sequence[list[Any]] | None = None) -> Tree:
    """`keys`, one per token, decide what is shared. By default the tokens do."""
    keys = keys or sequences
    tokens: list[int] = []
    positions: list[int] = []
    ends = np.zeros(sum(map(len, sequences)), dtype=np.int64)
    path = np.zeros(0, dtype=np.int64)
    paths = [path] * len(sequences)
    previous: list[Any] = []
    # In sorted order, a sequence shares no more with any earlier one than with the one just before it.
    for index in sorted(range(len(sequences)), key=keys.__getitem__):
        sequence = sequences[index]
        shared = _shared(previous, keys[index])
        path = np.concatenate([path[:shared], len(tokens) + np.arange(len(sequence) - shared)])
        tokens += sequence[shared:]
        positions += range(shared, len(sequence))
        ends[path] = len(tokens)
        paths[index], previous = path, keys[index]
    return Tree(np.array(tokens, dtype=np.int64), np.array(positions, dtype=np.int64), ends[: len(tokens)], paths)
