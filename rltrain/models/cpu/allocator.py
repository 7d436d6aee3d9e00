"""Settings of glibc's allocator, which shorten a step on a CPU."""

import ctypes
import platform

from rltrain.models.cpu.rlimit import is_rlimited

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MAPPED_BYTES = 2**18


def keep_freed_memory() -> None:
    """glibc returns each large tensor's pages to the kernel, and the next one faults them all in again.

    This makes it reuse them. It lasts for the whole process, which then stays near its peak size. Under a `ulimit`
    it does the opposite: a heap that has once grown to the limit leaves no room for anything else.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if is_rlimited():
        libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_BYTES)
    else:
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """For when much is about to be mapped, or allocated by other threads. Neither can reuse what has been freed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
