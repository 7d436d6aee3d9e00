"""What `ulimit -v` and `ulimit -d` leave this process. They count memory that is reserved, used or not."""

import math
import sys

import psutil


def rlimit_room() -> float:
    """In bytes. Only Linux enforces those limits."""
    room = math.inf
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                room = min(room, limit - size)
    return room


def is_rlimited() -> bool:
    """Whether an allocation can fail before the machine's memory is full."""
    return rlimit_room() < int(psutil.virtual_memory().total)
