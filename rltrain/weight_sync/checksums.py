"""Checksums of tensors, which the trainer and an engine compare after a sync, and what a mismatch means."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rltrain.errors import RunStoppedError

Checksums = Mapping[str, int]
"""By tensor name."""
_BLOCK = 2**24


def checksum(tensor: Tensor) -> int:
    """The sum of the elements' bit patterns, modulo 2**32.

    It does not change when elements are moved or zeros are added, and the checksums of parts add up to the whole's.
    So it can be compared across fused, transposed, padded and sharded layouts.
    """
    bits = tensor.detach().reshape(-1).view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])
    return int(sum(block.sum(dtype=torch.int32).long() for block in bits.split(_BLOCK))) % 2**32


def describe_mismatch(wrong: list[str], sent: Checksums, sent_before: Checksums) -> str:
    """Tells a dropped sync, after which all the changed tensors are `wrong`, from a corrupted one."""
    changed = {name for name, value in sent.items() if sent_before.get(name) != value}
    if len(wrong) > 1 and changed and changed <= set(wrong):
        stale = "a stale adapter" if ".lora_" in wrong[0] else "stale weights"
        return f"holds {stale}: the sync was dropped, and no changed tensor matches the trainer's checksum"
    others = f" and {len(wrong) - 1} more" if len(wrong) > 1 else ""
    return f"holds a corrupted tensor: {wrong[0]}{others} did not match the trainer's checksum"


def sync_error(version: int, server: str, fault: str) -> RunStoppedError:
    return RunStoppedError(f"The sampler check failed at version {version}. Engine {server} {fault}.")
