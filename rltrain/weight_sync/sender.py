"""Sends weights to servers in buckets, by the shortest way that reaches them all.

| Each server's device             | GPU      | CPU           |
|----------------------------------|----------|---------------|
| is also some worker's            | CUDA IPC | shared memory |
| is not                           | NCCL     | gloo          |
"""

import itertools
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from rltrain.errors import LostError, describe
from rltrain.rpc.client import RpcClient
from rltrain.rpc.rendezvous import Address, Rendezvous
from rltrain.weight_sync.buckets import SyncManifest, WeightBucket, checksum, place

T = TypeVar("T")

BUCKET_BYTES = {"cpu": 2**26, "cuda": 2**29}
_ALIGNMENT = 256
# All ends of a broadcast were just seen alive, and a bucket takes seconds.
_BROADCAST_TIMEOUT_S = 300.0
_DEVICE_ARGUMENT = 6
"""The position of `storage_device` in `rebuild_cuda_tensor`."""


class Entry(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: torch.Size
    start: int
    stop: int


class Receiver(NamedTuple):
    link: RpcClient
    places: list[str]


@dataclass(frozen=True)
class BucketSender:
    receivers: Mapping[str, Receiver]
    host: str
    """An address of the first worker, which the servers can reach."""
    timeout_s: float
    through_cpu: bool = False
    bucket_bytes: int | None = None
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Names this set of receivers. Both ends keep their process group for as long as it stays the same."""

    def __call__(self, weights: Iterable[tuple[str, Tensor]], version: int) -> SyncManifest:
        weights, receipt = iter(weights), SyncManifest(version)
        first = next(weights)
        device, rank = first[1].device, dist.get_rank() if dist.is_initialized() else 0
        here, there = _gather(place(device)), {name for r in self.receivers.values() for name in r.places}
        route: _Sharing | _Broadcasting
        if there <= set(here) and not self.through_cpu:
            route = _Sharing(self, device, packs=here[rank] in there and here.index(here[rank]) == rank)
        else:
            # NCCL takes no two ranks on one GPU.
            by_nccl = device.type == "cuda" and not self.through_cpu and here[0] not in there
            route = _Broadcasting(self, device if by_nccl else torch.device("cpu"), packs=rank == 0)
        size = self.bucket_bytes or BUCKET_BYTES[device.type]
        for entries, tensors in _buckets(itertools.chain([first], weights), size):
            if rank == 0:
                receipt.checksums.update((e.name, checksum(t)) for e, t in zip(entries, tensors, strict=True))
            buffer = route.buffer(entries[-1].stop) if route.packs else None
            if buffer is not None:
                for (_, view), tensor in zip(_views(buffer, entries), tensors, strict=True):
                    view.copy_(tensor)
            tensors.clear()
            route.send(buffer, entries, rank, receipt.failures)
        return receipt

    def dispatch(self, parcels: Mapping[str, WeightBucket]) -> dict[str, Any]:
        return {name: self.receivers[name].link.call("receive", parcel) for name, parcel in parcels.items()}

    def collect(self, calls: Mapping[str, Any]) -> dict[str, str]:
        """Waits for those calls, and returns their failures."""
        deadline, failures = time.monotonic() + self.timeout_s, {}
        for name, call in calls.items():
            try:
                call.result(max(0.0, deadline - time.monotonic()))
            except (LostError, TimeoutError) as error:
                failures[name] = str(error) or f"it took no weights for {self.timeout_s:g} s"
        return failures


def _buckets(weights: Iterable[tuple[str, Tensor]], size: int) -> Iterator[tuple[list[Entry], list[Tensor]]]:
    """A tensor that is larger than `size` has a bucket to itself."""
    entries: list[Entry] = []
    tensors: list[Tensor] = []
    for name, tensor in weights:
        start = -(-entries[-1].stop // _ALIGNMENT) * _ALIGNMENT if entries else 0
        if entries and start + tensor.nbytes > size:
            yield entries, tensors
            entries, tensors, start = [], [], 0
        entries.append(Entry(name, tensor.dtype, tensor.shape, start, start + tensor.nbytes))
        tensors.append(tensor)
    yield entries, tensors


def _views(buffer: Tensor, entries: list[Entry]) -> list[tuple[str, Tensor]]:
    return [(e.name, buffer[e.start : e.stop].view(e.dtype).view(e.shape)) for e in entries]


def _gather(value: T) -> list[T]:
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


class _Sharing:
    """One worker on each device packs the bucket there, and the servers on that device read it where it lies."""

    def __init__(self, sender: BucketSender, device: torch.device, packs: bool) -> None:
        self._sender, self._device, self.packs = sender, device, packs

    def buffer(self, size: int) -> Tensor:
        if self._device.type == "cuda":
            return torch.empty(size, dtype=torch.uint8, device=self._device)
        return _MEMORY_FILE.at_least(size)

    def send(self, buffer: Tensor | None, entries: list[Entry], rank: int, failures: dict[str, str]) -> None:
        handle = None
        if buffer is not None and buffer.is_cuda:
            torch.cuda.synchronize(self._device)
            handle = reduce_tensor(buffer)[1]
        elif buffer is not None:
            handle = _MEMORY_FILE.handle
        handles = {where: given for where, given in _gather((place(self._device), handle)) if given}
        if rank == 0:
            receivers = self._sender.receivers.items()
            parcels = {n: _Shared(entries, [handles[p] for p in r.places]) for n, r in receivers if n not in failures}
            failures.update(self._sender.collect(self._sender.dispatch(parcels)))
        _gather(None)  # No worker may reuse its buffer before then.
        if self._device.type == "cuda":
            torch.cuda.ipc_collect()


@dataclass(frozen=True)
class _Shared:
    entries: list[Entry]
    handles: list[Any]
    """By tensor-parallel rank."""

    def open(self, rank: int, device: torch.device) -> list[tuple[str, Tensor]]:
        if device.type != "cuda":
            return _views(_map(*self.handles[rank]), self.entries)
        # The two processes number the same GPU differently.
        arguments = list(self.handles[rank])
        arguments[_DEVICE_ARGUMENT] = torch.cuda.current_device() if device.index is None else device.index
        return _views(rebuild_cuda_tensor(*arguments), self.entries)


class _MemoryFile:
    """Unlike a file in /dev/shm, it is not held to a container's 64 MB there, and a killed run leaves nothing."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self.handle = ("", 0, "")

    def at_least(self, size: int) -> Tensor:
        if size > self.handle[1]:
            if self._descriptor is not None:
                os.close(self._descriptor)
            self._descriptor = os.memfd_create("rltrain-weights")
            os.ftruncate(self._descriptor, size)
            self.handle = (f"/proc/{os.getpid()}/fd/{self._descriptor}", size, uuid.uuid4().hex)
        return _map(*self.handle)


_MEMORY_FILE = _MemoryFile()


@lru_cache(maxsize=1)
def _map(path: str, size: int, identity: str) -> Tensor:
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8)


class _Broadcasting:
    """The first worker and every rank of every server form a process group of their own."""

    def __init__(self, sender: BucketSender, device: torch.device, packs: bool) -> None:
        self._sender, self._device, self.packs = sender, device, packs

    def buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def send(self, buffer: Tensor | None, entries: list[Entry], rank: int, failures: dict[str, str]) -> None:
        if buffer is None or failures:
            return
        sender = self._sender
        address = _meeting(sender.key, sender.host).address
        firsts = list(itertools.accumulate((len(r.places) for r in sender.receivers.values()), initial=1))
        timeout_s = min(sender.timeout_s, _BROADCAST_TIMEOUT_S)
        group = _Group(sender.key, address, 0, firsts[-1], self._device.type == "cuda", timeout_s)
        members = zip(sender.receivers, firsts, strict=False)
        calls = sender.dispatch({name: _Broadcast(entries, replace(group, rank=first)) for name, first in members})
        try:
            _join(group).broadcast(buffer, 0).wait()
        except RuntimeError as error:
            # Some of the others may now wait for ever.
            failures.update(dict.fromkeys(sender.receivers, f"the broadcast failed with {describe(error)}"))
            _join.cache_clear()
        else:
            failures.update(
                dict.fromkeys(sender.receivers, min(lost.values())) if (lost := sender.collect(calls)) else {}
            )


@dataclass(frozen=True)
class _Group:
    key: str
    address: Address
    rank: int
    size: int
    by_nccl: bool
    timeout_s: float


@dataclass(frozen=True)
class _Broadcast:
    entries: list[Entry]
    group: _Group
    """As the server's first rank sees it."""

    def open(self, rank: int, device: torch.device) -> list[tuple[str, Tensor]]:
        buffer = torch.empty(self.entries[-1].stop, dtype=torch.uint8, device=device if self.group.by_nccl else "cpu")
        _join(replace(self.group, rank=self.group.rank + rank)).broadcast(buffer, 0).wait()
        return _views(buffer.to(device), self.entries)


@lru_cache(maxsize=1)
def _meeting(key: str, host: str) -> Rendezvous:
    return Rendezvous(host)


@lru_cache(maxsize=1)
def _join(group: _Group) -> Any:
    backends: Any = dist
    store, timeout = group.address.connect(group.timeout_s), timedelta(seconds=group.timeout_s)
    if group.by_nccl:
        return backends.ProcessGroupNCCL(store, group.rank, group.size, timeout)
    options = backends.ProcessGroupGloo._Options()
    options._devices = [backends.ProcessGroupGloo.create_device(hostname=group.address.own_host())]
    options._timeout = timeout
    return backends.ProcessGroupGloo(store, group.rank, group.size, options)
