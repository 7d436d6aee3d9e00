"""The collectives of a save, which go through new process groups once a worker has failed.

That worker's peers are left waiting inside a collective, and another on the same group would be paired with that one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch.distributed as dist
from torch import Tensor


class SpareGroups:
    """A gloo group for each set of ranks, made when its members first need it."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._groups: dict[str, Any] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """In this thread alone."""
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    def replacing(self, group: Any) -> Any:
        backends: Any = dist
        name = f"spare {dist.get_process_group_ranks(group)}"
        if name not in self._groups:
            store = backends.PrefixStore(name, self._store)
            self._groups[name] = backends.ProcessGroupGloo(store, group.rank(), group.size(), self._store.timeout)
        return self._groups[name]


_in_use: ContextVar[SpareGroups | None] = ContextVar("spare_groups", default=None)


def all_reduce(tensor: Tensor, group: Any) -> None:
    if spare := _in_use.get():
        spare.replacing(group).allreduce([on_host := tensor.cpu()]).wait()
        tensor.copy_(on_host)
    else:
        dist.all_reduce(tensor, group=group)


def all_gather_into_tensor(whole: Tensor, part: Tensor, group: Any) -> None:
    if spare := _in_use.get():
        on_host = whole.cpu()
        spare.replacing(group).allgather([list(on_host.chunk(group.size()))], [part.cpu()]).wait()
        whole.copy_(on_host)
    else:
        dist.all_gather_into_tensor(whole, part, group)
