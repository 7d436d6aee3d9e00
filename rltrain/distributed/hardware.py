"""How much memory there is: a GPU's, or a machine's within the limits of a container, a scheduler or `ulimit`."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Literal

import psutil

from rltrain.models.cpu.rlimit import rlimit_room

PROCESS_BYTES = 3 * 2**28
"""What Python, torch and transformers take before a model is loaded."""
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CGROUP_FILES = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))
"""In versions 2 and 1: the folder, the limit's file, and the line of memory.stat that the kernel cannot reclaim."""
_RLIMIT_STEP = 2**26


@dataclass(frozen=True)
class AvailableMemory:
    """The bytes that a run can have, beyond what the process that asked began with."""

    total: float
    """With the device to itself. It is the same from one run to the next."""
    free: float
    """Just now."""
    limit: float
    """At the very most, with swap."""

    def scaled(self, factor: float) -> "AvailableMemory":
        return AvailableMemory(*(size * factor for size in astuple(self)))

    @staticmethod
    def least(capacities: Iterable["AvailableMemory"]) -> "AvailableMemory":
        return AvailableMemory(*map(min, zip(*map(astuple, capacities), strict=True)))


@dataclass(frozen=True)
class Hardware:
    """What a run's memory depends on, beside its settings."""

    device: Literal["cpu", "cuda"]
    width: int
    """The bytes of a value that the models compute with."""
    with_vllm: bool
    memory: AvailableMemory
    """Of the run's smallest GPU. On CPUs, of the whole run."""
    host: AvailableMemory | None = None
    """Each GPU's part of its node's memory, if that is known."""


def gpu_memory() -> AvailableMemory:
    """Of this process's GPU."""
    import torch  # Not at the top: a node's host memory is asked for without it.

    free, total = torch.cuda.mem_get_info()
    unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    allowed = total * torch.cuda.get_per_process_memory_fraction()
    return AvailableMemory(allowed, min(free + unused, allowed - torch.cuda.memory_allocated()), allowed)


def host_memory() -> AvailableMemory:
    """What all the processes of this machine, or of this control group, share."""
    memory, swap = psutil.virtual_memory(), psutil.swap_memory().total
    bounds = [(memory.total, memory.available), *_cgroup_bounds()]
    return AvailableMemory.least(AvailableMemory(size - PROCESS_BYTES, free, size + swap) for size, free in bounds)


def process_memory() -> AvailableMemory:
    """What `ulimit` leaves this process."""
    if (room := rlimit_room()) == math.inf:
        return AvailableMemory(room, room, room)
    reusable = max(0, psutil.Process().memory_info().rss - PROCESS_BYTES)  # It may have freed that, and kept it.
    return AvailableMemory(room - room % _RLIMIT_STEP, room, room + reusable)


def _cgroup_bounds() -> Iterator[tuple[int, int]]:
    """The limit, and what is left of it, of each control group that holds this process."""
    with suppress(OSError):
        own = {Path(line.split(":", 2)[2].lstrip("/")) for line in _OWN_CGROUPS.read_text().splitlines()}
        for group in {each for path in own for each in (path, *path.parents)}:
            for version, name, held in _CGROUP_FILES:
                with suppress(OSError, ValueError):  # Without a limit, the file says "max".
                    folder = _CGROUPS / version / group
                    limit = int((folder / name).read_text())
                    usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    yield limit, limit - int(usage.get(held, 0))
