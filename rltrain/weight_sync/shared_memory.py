"""The transport to servers that are on the workers' own devices: CUDA IPC on a GPU, and a memory file on a CPU."""

import os
import socket
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from rltrain.backends.model_part import gather
from rltrain.weight_sync.buckets import SyncTarget, TensorSlot, await_servers, views

_DEVICE_ARGUMENT = 6
"""The position of `storage_device` in `rebuild_cuda_tensor`."""


def device_uid(device: torch.device) -> str:
    """A name that is equal for two processes that can share memory on `device`."""
    if device.type == "cuda":
        return str(torch.cuda.get_device_properties(device).uuid)
    if sys.platform != "linux":
        return f"{socket.gethostname()} {os.getpid()}"
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"


@dataclass
class SharedMemoryTransport:
    """Hands buckets over in place: one worker on each device packs them there, and that device's servers read them."""

    targets: Mapping[str, SyncTarget]
    timeout_s: float
    device: torch.device
    rank: int
    packs: bool
    failures: dict[str, str] = field(default_factory=dict)

    def buffer(self, size: int) -> Tensor | None:
        if not self.packs:
            return None
        if self.device.type == "cuda":
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        return _MEMORY_FILE.at_least(size)

    def send(self, buffer: Tensor | None, slots: list[TensorSlot]) -> None:
        handle = None
        if buffer is not None and buffer.is_cuda:
            torch.cuda.synchronize(self.device)
            handle = reduce_tensor(buffer)[1]
        elif buffer is not None:
            handle = _MEMORY_FILE.handle
        handles = {uid: given for uid, given in gather((device_uid(self.device), handle)) if given}
        if self.rank == 0:
            calls = {
                server: target.rpc.call("receive", _SharedBucket(slots, [handles[uid] for uid in target.devices]))
                for server, target in self.targets.items()
                if server not in self.failures
            }
            self.failures |= await_servers(calls, self.timeout_s)
        gather(None)  # No worker may reuse its buffer before then.
        if self.device.type == "cuda":
            torch.cuda.ipc_collect()


@dataclass(frozen=True)
class _SharedBucket:
    slots: list[TensorSlot]
    handles: list[Any]
    """By tensor-parallel rank."""

    def open(self, rank: int, device: torch.device) -> list[tuple[str, Tensor]]:
        if device.type != "cuda":
            return views(_map(*self.handles[rank]), self.slots)
        # The two processes number the same GPU differently.
        arguments = list(self.handles[rank])
        arguments[_DEVICE_ARGUMENT] = torch.cuda.current_device() if device.index is None else device.index
        return views(rebuild_cuda_tensor(*arguments), self.slots)


class _MemoryFile:
    """An anonymous file. Unlike /dev/shm, it is not held to a container's 64 MB, and a killed run leaves nothing."""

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
