"""The transport to servers on other devices than the workers': a broadcast, by NCCL or by gloo."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rltrain.errors import describe
from rltrain.rpc.rendezvous import Address, Rendezvous
from rltrain.weight_sync.buckets import SyncTarget, TensorSlot, await_servers, views

# All ends of a broadcast were just seen alive, and a bucket takes seconds.
_TIMEOUT_S = 300.0


@dataclass
class BroadcastTransport:
    """Broadcasts each bucket in a process group of the first worker and all the servers' ranks. `key` names it."""

    targets: Mapping[str, SyncTarget]
    timeout_s: float
    device: torch.device
    rank: int
    host: str
    key: str
    failures: dict[str, str] = field(default_factory=dict)

    def buffer(self, size: int) -> Tensor | None:
        return torch.empty(size, dtype=torch.uint8, device=self.device) if self.rank == 0 else None

    def send(self, buffer: Tensor | None, slots: list[TensorSlot]) -> None:
        if buffer is None or self.failures:
            return
        *first_ranks, size = accumulate((len(target.devices) for target in self.targets.values()), initial=1)
        address = _rendezvous(self.key, self.host).address
        member = _Member(self.key, address, 0, size, self.device.type == "cuda", min(self.timeout_s, _TIMEOUT_S))
        calls = {
            server: target.rpc.call("receive", _BroadcastBucket(slots, replace(member, rank=first)))
            for (server, target), first in zip(self.targets.items(), first_ranks, strict=True)
        }
        try:
            _join(member).broadcast(buffer, 0).wait()
        except RuntimeError as error:
            causes = [f"the broadcast failed with {describe(error)}"]
            _join.cache_clear()
        else:
            causes = list(await_servers(calls, self.timeout_s).values())
        if causes:  # Some of the other servers may now wait for ever.
            self.failures = dict.fromkeys(self.targets, min(causes))


@dataclass(frozen=True)
class _Member:
    """What a process needs to join the group."""

    key: str
    address: Address
    rank: int
    size: int
    by_nccl: bool
    timeout_s: float


@dataclass(frozen=True)
class _BroadcastBucket:
    slots: list[TensorSlot]
    first: _Member
    """The server's first rank."""

    def open(self, rank: int, device: torch.device) -> list[tuple[str, Tensor]]:
        buffer = torch.empty(self.slots[-1].stop, dtype=torch.uint8, device=device if self.first.by_nccl else "cpu")
        _join(replace(self.first, rank=self.first.rank + rank)).broadcast(buffer, 0).wait()
        return views(buffer.to(device), self.slots)


@lru_cache(maxsize=1)
def _rendezvous(key: str, host: str) -> Rendezvous:
    return Rendezvous(host)


@lru_cache(maxsize=1)
def _join(member: _Member) -> Any:
    backends: Any = dist
    store, timeout = member.address.connect(member.timeout_s), timedelta(seconds=member.timeout_s)
    if member.by_nccl:
        return backends.ProcessGroupNCCL(store, member.rank, member.size, timeout)
    options = backends.ProcessGroupGloo._Options()
    options._devices = [backends.ProcessGroupGloo.create_device(hostname=member.address.own_host())]
    options._timeout = timeout
    return backends.ProcessGroupGloo(store, member.rank, member.size, options)
