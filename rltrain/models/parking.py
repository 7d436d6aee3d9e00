"""Lends a device's memory to another process for a while."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Parking:
    """Empties the tensors' storage and later fills it again, so all that refers to them stays valid."""

    def __init__(self) -> None:
        self._parked: list[tuple[UntypedStorage, UntypedStorage]] = []

    def park(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage.nbytes() and storage.resizable():
                host = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=tensor.is_cuda).untyped_storage()
                self._parked.append((storage, host.copy_(storage)))
                storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        while self._parked:
            storage, host = self._parked.pop()
            storage.resize_(host.nbytes())
            storage.copy_(host)
