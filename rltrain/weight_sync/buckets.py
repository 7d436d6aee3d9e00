"""How weights get from a backend to an engine, without either knowing the other's kind."""

import os
import socket
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

_CHECKSUM_BLOCK = 2**24


@dataclass(frozen=True)
class SyncManifest:
    """What a sender sent."""

    version: int
    checksums: dict[str, int] = field(default_factory=dict)
    """By tensor name. Empty where nothing was copied."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why the transfer broke off, by the name of each server that it left in doubt."""


class WeightSender(Protocol):
    """Made by an engine, pickled if need be, and called where the backend's weights live.

    Every worker of the default process group calls it, with the same whole tensors in the same order.
    """

    def __call__(self, weights: Iterable[tuple[str, Tensor]], version: int) -> SyncManifest: ...


class WeightBucket(Protocol):
    """A small picklable notice of a bucket of tensors, which themselves travel by another way."""

    def open(self, rank: int, device: torch.device) -> list[tuple[str, Tensor]]:
        """Whole tensors, for the server's tensor-parallel `rank`. They are views of a buffer that is soon reused."""


def checksum(tensor: Tensor) -> int:
    """The sum of the elements' bit patterns, modulo 2**32.

    It does not change when elements are moved or zeros are added, and the checksums of parts add up to the whole's.
    So it can be compared across fused, transposed, padded and sharded layouts.
    """
    bits = tensor.detach().reshape(-1).view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])
    return int(sum(block.sum(dtype=torch.int32).long() for block in bits.split(_CHECKSUM_BLOCK))) % 2**32


def place(device: torch.device) -> str:
    """Equal for two processes that can share memory on `device`."""
    if device.type == "cuda":
        return str(torch.cuda.get_device_properties(device).uuid)
    if sys.platform != "linux":
        return f"{socket.gethostname()} {os.getpid()}"
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
