"""The system calls that a sandboxed program may not make, as a filter for the kernel.

Namespaces do the isolating. This closes what they leave open: memory that no process is charged for, sockets that
belong to no network namespace, new namespaces, and ways to slow or starve the supervisor.
"""

import errno
import struct

# Each pair of numbers is for these two, in this order. The values are the kernel's AUDIT_ARCH constants.
MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

_REFUSED = {
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "unshare": (272, 97),
    "ptrace": (101, 117),
    "setpriority": (141, 140),
    "sched_setscheduler": (144, 119),
    "sched_setattr": (314, 274),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "syslog": (103, 116),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_CLONE, _MMAP, _PRLIMIT, _SOCKET = (56, 220), (9, 222), (302, 261), (41, 198)
_CLONE3, _X32 = 435, 0x40000000
_NEW_USER_NAMESPACE, _SHARED_ANONYMOUS, _AF_UNIX, _ALL_BITS = 0x10000000, 0x21, 1, 0xFFFFFFFF

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06


def _step(operation: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, value)


_ALLOW = _step(_RETURN, 0x7FFF0000)
_DENY = _step(_RETURN, 0x00050000 | errno.EPERM)
_ABSENT = _step(_RETURN, 0x00050000 | errno.ENOSYS)


def _by_argument(call: int, index: int, mask: int, value: int, if_equal: bytes, otherwise: bytes) -> list[bytes]:
    test = [_step(_LOAD, 16 + 8 * index), _step(_AND, mask), _step(_IF_EQUAL, value, 0, 1), if_equal, otherwise]
    return [_step(_IF_EQUAL, call, 0, len(test)), *test]


def program(machine: str) -> bytes:
    """Classic BPF over `struct seccomp_data`: the call at offset 0, the architecture at 4, arguments from 16."""
    column = list(MACHINES).index(machine)
    steps = [_step(_LOAD, 4), _step(_IF_EQUAL, MACHINES[machine], 1, 0), _ABSENT]
    steps += [_step(_LOAD, 0), _step(_IF_AT_LEAST, _X32, 0, 1), _ABSENT]
    # A filter cannot read clone3's flags. Told that it is absent, the C library uses clone.
    steps += [_step(_IF_EQUAL, _CLONE3, 0, 1), _ABSENT]
    for numbers in _REFUSED.values():
        steps += [_step(_IF_EQUAL, numbers[column], 0, 1), _DENY]
    steps += _by_argument(_CLONE[column], 0, _NEW_USER_NAMESPACE, 0, _ALLOW, _DENY)
    steps += _by_argument(_MMAP[column], 3, _SHARED_ANONYMOUS, _SHARED_ANONYMOUS, _DENY, _ALLOW)
    steps += _by_argument(_PRLIMIT[column], 0, _ALL_BITS, 0, _ALLOW, _DENY)
    steps += _by_argument(_SOCKET[column], 0, _ALL_BITS, _AF_UNIX, _ALLOW, _DENY)
    return b"".join([*steps, _ALLOW])
