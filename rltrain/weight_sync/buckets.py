"""Buckets: many tensors packed into one buffer, so that a sync takes few messages and little extra memory."""

import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rltrain.errors import LostError
from rltrain.rpc.client import RpcClient

BUCKET_BYTES = {"cpu": 2**26, "cuda": 2**29}
_ALIGNMENT = 256


class TensorSlot(NamedTuple):
    """Where a tensor lies in a bucket's buffer, in bytes."""

    name: str
    dtype: torch.dtype
    shape: torch.Size
    start: int
    stop: int


class WeightBucket(Protocol):
    """A bucket as a server is told of it. This is small and picklable; the tensors travel by another way."""

    def open(self, rank: int, device: torch.device) -> list[tuple[str, Tensor]]:
        """Whole tensors, for the server's tensor-parallel `rank`. They are views of a buffer that is soon reused."""


class SyncTarget(NamedTuple):
    """A server that buckets are sent to."""

    rpc: RpcClient
    devices: list[str]
    """The `device_uid` of each tensor-parallel rank."""


def split(weights: Iterable[tuple[str, Tensor]], size: int) -> Iterator[tuple[list[TensorSlot], list[Tensor]]]:
    """Into buckets of at most `size` bytes. A larger tensor has a bucket to itself."""
    slots: list[TensorSlot] = []
    tensors: list[Tensor] = []
    for name, tensor in weights:
        used = slots[-1].stop if slots else 0
        start = used + -used % _ALIGNMENT
        if slots and start + tensor.nbytes > size:
            yield slots, tensors
            slots, tensors, start = [], [], 0
        slots.append(TensorSlot(name, tensor.dtype, tensor.shape, start, start + tensor.nbytes))
        tensors.append(tensor)
    yield slots, tensors


def views(buffer: Tensor, slots: list[TensorSlot]) -> list[tuple[str, Tensor]]:
    return [(slot.name, buffer[slot.start : slot.stop].view(slot.dtype).view(slot.shape)) for slot in slots]


def await_servers(calls: Mapping[str, Future[None]], timeout_s: float) -> dict[str, str]:
    """Waits for each server's call of `receive`. Returns the cause of each failure, by server."""
    deadline, failures = time.monotonic() + timeout_s, {}
    for server, call in calls.items():
        try:
            call.result(max(0.0, deadline - time.monotonic()))
        except (LostError, TimeoutError) as error:
            failures[server] = str(error) or f"it took no weights for {timeout_s:g} s"
    return failures
