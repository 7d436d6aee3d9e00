"""The trainer's side of a sync: sends weights to servers in buckets, by the shortest way that reaches them all.

| Each server's device             | GPU      | CPU           |
|----------------------------------|----------|---------------|
| is also some worker's            | CUDA IPC | shared memory |
| is not                           | NCCL     | gloo          |
"""

import itertools
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rltrain.backends.model_part import gather
from rltrain.weight_sync.broadcast import BroadcastTransport
from rltrain.weight_sync.buckets import BUCKET_BYTES, SyncTarget, split, views
from rltrain.weight_sync.checksums import Checksums, checksum
from rltrain.weight_sync.shared_memory import SharedMemoryTransport, device_uid


class SyncManifest(NamedTuple):
    """What the first worker sent."""

    checksums: Checksums
    failures: dict[str, str]
    """Why the transfer broke off, by the name of each server that it left in doubt."""


@dataclass(frozen=True)
class BucketSender:
    """The function that `Backend.send_weights` calls. Every worker calls it, with the same whole tensors in order."""

    targets: Mapping[str, SyncTarget]
    host: str
    """An address of the first worker, which the servers can reach."""
    timeout_s: float
    through_cpu: bool = False
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Names this set of targets. Both ends keep their process group for as long as it stays the same."""

    def __call__(self, weights: Iterable[tuple[str, Tensor]]) -> SyncManifest:
        weights, checksums = iter(weights), dict[str, int]()
        first = next(weights)
        device, rank = first[1].device, dist.get_rank() if dist.is_initialized() else 0
        transport = self._choose_transport(device, rank)
        for slots, tensors in split(itertools.chain([first], weights), BUCKET_BYTES[device.type]):
            if rank == 0:
                checksums |= {slot.name: checksum(tensor) for slot, tensor in zip(slots, tensors, strict=True)}
            buffer = transport.buffer(slots[-1].stop)
            if buffer is not None:
                for (_, view), tensor in zip(views(buffer, slots), tensors, strict=True):
                    view.copy_(tensor)
            tensors.clear()
            transport.send(buffer, slots)
        return SyncManifest(checksums, transport.failures)

    def _choose_transport(self, device: torch.device, rank: int) -> SharedMemoryTransport | BroadcastTransport:
        workers = gather(device_uid(device))
        servers = {uid for target in self.targets.values() for uid in target.devices}
        if servers <= set(workers) and not self.through_cpu:
            packs = workers[rank] in servers and workers.index(workers[rank]) == rank
            return SharedMemoryTransport(self.targets, self.timeout_s, device, rank, packs)
        if self.through_cpu or workers[0] in servers:  # NCCL takes no two ranks on one GPU.
            device = torch.device("cpu")
        return BroadcastTransport(self.targets, self.timeout_s, device, rank, self.host, self.key)
