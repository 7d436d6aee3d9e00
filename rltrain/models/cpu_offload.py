"""Moves tensors to host memory while a colocated process needs their device."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

# torch rounds each pinned allocation up to a power of two, so one per tensor could take twice the memory.
_SLAB_BYTES = 2**26


class CpuOffload:
    """Host copies of offloaded tensors. Their storage is emptied and refilled in place, so references stay valid."""

    def __init__(self) -> None:
        self._offloaded: dict[UntypedStorage, list[Tensor]] = {}

    def offload(self, tensors: Iterable[Tensor]) -> None:
        slab = torch.empty(0, dtype=torch.uint8)
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if not (storage.nbytes() and storage.resizable()):
                continue
            left, pieces = _bytes(storage), []
            while len(left):
                if not len(slab):
                    slab = torch.empty(_SLAB_BYTES, dtype=torch.uint8, pin_memory=tensor.is_cuda)
                size = min(len(left), len(slab))
                pieces.append(slab[:size].copy_(left[:size]))
                left, slab = left[size:], slab[size:]
            self._offloaded[storage] = pieces
            storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Those tensors, or all."""
        for storage in list(self._offloaded) if tensors is None else [tensor.untyped_storage() for tensor in tensors]:
            if pieces := self._offloaded.get(storage):
                sizes = [len(piece) for piece in pieces]
                storage.resize_(sum(sizes))
                for part, piece in zip(_bytes(storage).split(sizes), pieces, strict=True):
                    part.copy_(piece)
                del self._offloaded[storage]  # Only now: `resize_` may run out of memory.


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
