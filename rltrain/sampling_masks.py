"""Sampling masks: for a sampled token, the set of tokens that the sampler could have drawn in its place.

The set itself is kept, since no count or threshold would find it again from other weights, or from logits that are
rounded otherwise. A mask is `bytes` in the shorter of two forms, so it takes at most a bit for each token of the
vocabulary: a byte 0 and then the ascending ids as little-endian int32, or a byte 1 and then a bitmap, in which token i
is bit i % 8 of byte i // 8. None stands for the whole vocabulary.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SamplingMasks = NDArray[np.object_]
"""A mask, or None, for each token."""

WORD_BITS = 64
_IDS, _BITMAP = b"\0", b"\1"
_ID = np.dtype("<i4")
_BITS_SET = np.array([byte.bit_count() for byte in range(256)], np.uint8)


def encode(bitmaps: NDArray[np.uint8]) -> list[bytes]:
    """A mask for each row, which is a bitmap of a multiple of `WORD_BITS`."""
    words = np.ascontiguousarray(bitmaps).view(np.uint64)
    rows, columns = np.nonzero(words)  # Most sets are small, so only the words that hold something are read again.
    used = words[rows, columns].view(np.uint8).reshape(-1, WORD_BITS // 8)
    sizes = np.bincount(rows, _BITS_SET[used].sum(1), len(words)).astype(np.int64)
    as_ids = sizes * _ID.itemsize < bitmaps.shape[1]
    word, bit = np.nonzero(np.unpackbits(used[as_ids[rows]], axis=1, bitorder="little"))
    ids = (columns[as_ids[rows]][word] * WORD_BITS + bit).astype(_ID).tobytes()
    bounds = pairwise([0, *np.cumsum(sizes * as_ids * _ID.itemsize).tolist()])
    return [_IDS + ids[a:b] if as_ids[row] else _BITMAP + bitmaps[row].tobytes() for row, (a, b) in enumerate(bounds)]


def token_ids(mask: bytes) -> NDArray[np.int32]:
    """Ascending."""
    if mask.startswith(_IDS):
        return np.frombuffer(mask[1:], _ID).astype(np.int32)
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask[1:], np.uint8), bitorder="little")).astype(np.int32)


def size(mask: bytes) -> int:
    return len(mask) // _ID.itemsize if mask.startswith(_IDS) else int.from_bytes(mask[1:]).bit_count()


def allows(mask: object, token: int) -> bool:
    """What is neither a mask nor None allows no token."""
    if not isinstance(mask, bytes):
        return mask is None
    if mask.startswith(_IDS):
        return len(mask) % _ID.itemsize == 1 and token in memoryview(mask)[1:].cast("i")
    return mask.startswith(_BITMAP) and 0 <= token < 8 * (len(mask) - 1) and bool(mask[1 + token // 8] >> token % 8 & 1)


class Columns(NamedTuple):
    """Masks by their form, cut to a range of the vocabulary. A row is a mask's index."""

    id_rows: NDArray[np.intp]
    ids: NDArray[np.int32]
    """Each allowed in that entry of `id_rows`, and counted from the start of the range."""
    bitmap_rows: NDArray[np.intp]
    bitmaps: NDArray[np.uint8]
    """From the byte that holds the start of the range."""
    unmasked_rows: NDArray[np.intp]


def columns(masks: Sequence[bytes | None] | SamplingMasks, start: int, stop: int) -> Columns:
    listed: dict[int, bytes] = {}
    mapped: dict[int, bytes] = {}
    unmasked, first, length = [], start // 8, -(-stop // 8) - start // 8
    for row, mask in enumerate(masks):
        if mask is None:
            unmasked.append(row)
        elif mask.startswith(_IDS):
            listed[row] = mask[1:]
        else:
            mapped[row] = mask[1 + first : 1 + first + length].ljust(length, b"\0")
    ids = np.frombuffer(b"".join(listed.values()), _ID)
    counts = np.array([len(own) // _ID.itemsize for own in listed.values()], np.intp)
    rows, within = np.array([*listed], np.intp).repeat(counts), (start <= ids) & (ids < stop)
    bitmaps = np.frombuffer(bytearray().join(mapped.values()), np.uint8).reshape(-1, length)
    mapped_rows, unmasked_rows = np.array([*mapped], np.intp), np.array(unmasked, np.intp)
    return Columns(rows[within], ids[within] - np.int32(start), mapped_rows, bitmaps, unmasked_rows)
