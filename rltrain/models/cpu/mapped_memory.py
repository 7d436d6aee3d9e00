"""Gradients and moments on a CPU, in a memory mapping of their own.

In malloc's heap they would lie among activations, and leave holes that the next step's cannot fill: a quarter more
memory, for SmolLM2. A mapping goes back to the system whole, so that sampling can have it.
"""

import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor

_ALIGNMENT = 64


def mapped_zeros(like: Sequence[Tensor]) -> list[Tensor]:
    """`zeros_like` for each. On a CPU under Linux, a page takes memory from its first use until the last is freed."""
    if sys.platform != "linux" or not like or not all(t.is_cpu and t.is_contiguous() for t in like):
        return [torch.zeros_like(tensor) for tensor in like]
    *starts, size = accumulate((tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in like), initial=0)
    try:
        pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Cannot map {size:,} bytes: {error.strerror}.") from None
    with suppress(OSError):  # The kernel may be built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return [
        torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel(), offset=start).view(tensor.shape)
        if tensor.numel()
        else torch.zeros_like(tensor)
        for tensor, start in zip(like, starts, strict=True)
    ]
