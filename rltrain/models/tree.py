"""Packs token sequences into a prefix tree, so that a prefix they share is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rltrain.types import Experts, TokenIds

Ints = NDArray[np.int64]
Keys = TokenIds | NDArray[np.integer[Any]]
"""A number, or a row of numbers, for each token of a sequence. Sequences share a prefix as far as these are equal."""


@dataclass(frozen=True)
class PrefixTree:
    """Token sequences with one node for each distinct prefix.

    Nodes are in depth-first order: node j is on node i's path iff j <= i < ends[j].
    """

    tokens: Ints
    positions: Ints
    ends: Ints
    paths: list[Ints]
    """For each sequence, in the order given, the node of each of its tokens."""

    def ancestors(self, node: int) -> Ints:
        return np.flatnonzero(self.ends[:node] > node)


def routed_keys(tokens: TokenIds, experts: Experts) -> Keys:
    """Equal tokens that went to different experts have different hidden states, so they cannot share a node."""
    halves = np.array(tokens, np.int32)[:, None].view(np.int16)
    return np.hstack([halves, experts.reshape(len(tokens), -1)])


def _in_order(keys: Sequence[Keys]) -> Iterator[tuple[int, int]]:
    """Each sequence's index in sorted order, and how many tokens it shares with the one before.

    It shares no more with any earlier one.
    """
    arrays = [own if isinstance(own, np.ndarray) else np.array(own, np.int32) for own in keys]
    # Big-endian bytes sort as their numbers do, and are compared in C.
    encoded = [own.astype(own.dtype.newbyteorder(">")).tobytes() for own in arrays]
    previous = None
    for index in sorted(range(len(arrays)), key=encoded.__getitem__):
        yield index, 0 if previous is None else _shared_length(previous, arrays[index])
        previous = arrays[index]


def _shared_length(a: NDArray[Any], b: NDArray[Any]) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) // differs[0].size if differs.any() else length


def _after_prefix(keys: Sequence[Keys]) -> Iterator[tuple[int, int]]:
    """As `_in_order`, but the first sequence is first, and only those that continue all of it share any of it."""
    length = len(keys[0])
    continues = [i == 0 or (len(own) > length and np.array_equal(own[:length], keys[0])) for i, own in enumerate(keys)]
    for indices in (np.flatnonzero(continues).tolist(), np.flatnonzero(np.logical_not(continues)).tolist()):
        yield from ((indices[number], shared) for number, shared in _in_order([keys[index] for index in indices]))


def build_tree(
    sequences: Sequence[TokenIds], keys: Sequence[Keys] | None = None, after_prefix: bool = False
) -> PrefixTree:
    """`keys` decide what is shared. By default the tokens do.

    With `after_prefix`, the first sequence has the first nodes, and branches leave it only at its end.
    """
    order = list((_after_prefix if after_prefix else _in_order)(keys or sequences))
    size = sum(len(sequences[index]) - shared for index, shared in order)
    tokens, positions, ends = (np.empty(size, np.int64) for _ in range(3))
    path, start = np.zeros(0, np.int64), 0
    paths = [path] * len(sequences)
    for index, shared in order:
        sequence = sequences[index]
        end = start + len(sequence) - shared
        tokens[start:end], positions[start:end] = sequence[shared:], np.arange(shared, len(sequence))
        paths[index] = path = np.concatenate([path[:shared], np.arange(start, end)])
        ends[path], start = end, end
    return PrefixTree(tokens, positions, ends, paths)
