"""What the sandbox holds, and how bubblewrap is started."""

import contextlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import IO

from rlgym.text.sandbox import seccomp

SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
ENVIRONMENT = {
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    # Thread pools and their arenas would use up the limits on processes and address space.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}
_NOBODY = 65534
_SYSTEM = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo", "/etc/ld.so.cache"]
_INSTALL = "Install bubblewrap 0.7 or later, as with `apt-get install bubblewrap`."


def missing() -> str | None:
    """Why there is no point in trying, with the fix."""
    if sys.platform != "linux" or platform.machine() not in seccomp.MACHINES:
        return f"it needs Linux on x86-64 or ARM64, not {sys.platform} on {platform.machine()}. Use such a machine."
    return None if shutil.which("bwrap") else f"bwrap is not on the PATH. {_INSTALL}"


def advice(complaint: str) -> str:
    if "Unknown option" in complaint:
        return _INSTALL
    if re.search(r"namespace|uid map|RTM_NEW|mount proc|Operation not permitted", complaint):
        return (
            "Let bubblewrap create user namespaces: on Ubuntu 24.04 with an AppArmor profile, in Docker with "
            "--security-opt. docs/install.md has the commands."
        )
    return "See docs/sandbox.md for what it needs."


def user() -> int | None:
    """Whom root runs programs as, because the kernel's limit on processes does not bind root."""
    if os.geteuid() == 0 and any(first <= _NOBODY < first + count for first, count in _ids("uid_map")):
        return _NOBODY
    return None


def start(files_mb: int, stdin: IO[bytes], stdout: IO[bytes], stderr: IO[bytes]) -> subprocess.Popen[bytes]:
    """Starts the supervisor in a new sandbox, as a process group of its own.

    There is no --die-with-parent. It follows a thread, is forgotten when root changes user, and if it strikes while
    bubblewrap is starting, leaves a child that waits for ever. The supervisor watches the caller instead.
    """
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    command = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--unshare-user", "--as-pid-1", "--cap-drop", "ALL"]
    command += ["--hostname", "sandbox", *_mounts(python, files_mb), "--chdir", "/tmp"]
    with contextlib.ExitStack() as stack:
        (rules, write_rules), (info, write_info), (gate, open_gate) = (_pipe(stack) for _ in range(3))
        with write_rules:
            write_rules.write(seccomp.program(platform.machine()))
        command += ["--seccomp", str(rules.fileno())]
        passed, as_root = [rules], user() is not None
        if as_root:
            command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
            command += ["--info-fd", str(write_info.fileno()), "--userns-block-fd", str(gate.fileno())]
            passed += [write_info, gate, info]  # With both ends, bubblewrap gets no SIGPIPE if the caller dies now.
        process = subprocess.Popen(
            [*command, python, "-I", "-S", "/supervisor.py"],
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            env={**ENVIRONMENT, "HOME": "/tmp", "PATH": os.path.dirname(python), "PYTHONUSERBASE": "/packages"},
            pass_fds=[file.fileno() for file in passed],
            start_new_session=True,
        )
        if as_root:
            write_info.close()
            try:
                _map_all_users(info)
            except OSError as error:  # Without the map, bubblewrap fails by itself.
                os.write(stderr.fileno(), f"cannot write the uid map: {error}\n".encode())
            open_gate.write(b"1")
        return process


def _mounts(python: str, files_mb: int) -> list[str]:
    # Not the whole of a prefix, which may be the home folder.
    libraries = {os.path.realpath(sys.base_prefix) + f"/{name}" for name in ("lib", sys.platlibdir)}
    shown = {path: path for path in [*_SYSTEM, *sorted(libraries), python] if os.path.exists(path)}
    if sys.prefix != sys.base_prefix:  # A virtual environment's packages appear as the user's site-packages.
        packages = sysconfig.get_path("purelib", "posix_user", {"userbase": "/packages"})
        shown[packages] = sysconfig.get_path("purelib")
    shown["/supervisor.py"] = SUPERVISOR
    # First, in case the interpreter is under /tmp.
    mounts = ["--perms", "1777", "--size", str(files_mb * 2**20), "--tmpfs", "/tmp"]
    for inside, outside in shown.items():
        mounts += ["--dir", os.path.dirname(inside), "--ro-bind", outside, inside]
    # --dev would add a tmpfs without a limit, and /dev/zero, which can be mapped as shared memory.
    mounts += ["--proc", "/proc", "--dir", "/dev", "--symlink", "/tmp", "/dev/shm"]
    for name in ("null", "random", "urandom"):
        mounts += ["--dev-bind", f"/dev/{name}", f"/dev/{name}"]
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        mounts += ["--symlink", f"/proc/self/fd/{number}", f"/dev/{name}"]
    return [*mounts, "--remount-ro", "/"]


def _pipe(stack: contextlib.ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    read, write = os.pipe()
    return stack.enter_context(open(read, "rb", 0)), stack.enter_context(open(write, "wb", 0))


def _ids(table: str) -> list[tuple[int, int]]:
    """The first id and the length of each range that exists in this user namespace."""
    path = Path("/proc/self", table)
    lines = path.read_text().splitlines() if path.exists() else []
    return [(int(first), int(count)) for first, _, count in map(str.split, lines)]


def _map_all_users(info: IO[bytes]) -> None:
    """bubblewrap would map root alone. Root has to reach the interpreter, and then become someone else."""
    report = b""
    while not (found := re.search(rb'"child-pid": *(\d+)\D', report)):
        if not (more := info.read(4096)):
            return
        report += more
    for table in ("uid_map", "gid_map"):
        ranges = "".join(f"{first} {first} {count}\n" for first, count in _ids(table))
        Path(f"/proc/{int(found[1])}/{table}").write_text(ranges)
