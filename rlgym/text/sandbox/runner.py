"""The caller's side: settings, the check that the sandbox works, and one run."""

import contextlib
import functools
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from typing import IO

from rlgym.text.sandbox import bubblewrap

GRACE_S = 8.0
"""How much longer than its program a sandbox may take, to start and to stop."""

_LIMITS = ("memory_mb", "processes", "output_kb", "files_mb")
_PROBE = """
import os
try:
    os.fork() or os._exit(0)
except BlockingIOError:
    print("refused")
"""


class SandboxError(RuntimeError):
    """The sandbox itself failed. That says nothing about the program."""


@dataclass(frozen=True)
class Result:
    """What a program printed, and how it ended."""

    stdout: str
    stderr: str
    exit_code: int | None
    """None if the program was stopped at a limit. Negative for a signal."""
    limits: list[str]
    """Those that it reached, of `time`, `memory`, `processes`, `output` and `files`."""


@dataclass(frozen=True)
class Sandbox:
    """The limits that programs run under, for any thread. Raises SandboxError if they cannot be contained here."""

    timeout_s: float = 5.0
    memory_mb: int = 512
    """For all of a program's processes together."""
    processes: int = 16
    """Threads count too."""
    output_kb: int = 1024
    """For each of stdout and stderr."""
    files_mb: int = 64
    unsafe_no_sandbox: bool = False

    def __post_init__(self) -> None:
        if type(self.timeout_s) not in (int, float) or not 0 < self.timeout_s < math.inf:
            raise ValueError(f"timeout_s should be a number above 0, not {self.timeout_s!r}.")
        for name in _LIMITS:
            if type(value := getattr(self, name)) is not int or value < 1:
                raise ValueError(f"{name} should be a whole number above 0, not {value!r}.")
        if not isinstance(self.unsafe_no_sandbox, bool):
            raise ValueError(f"unsafe_no_sandbox should be true or false, not {self.unsafe_no_sandbox!r}.")
        _probe(not self.unsafe_no_sandbox, self.memory_mb)

    def run(self, code: str, stdin: str = "", timeout_s: float | None = None) -> Result:
        """Runs `code` as a script, in a sandbox of its own. None of its processes is left on return."""
        limits = {name: getattr(self, name) for name in _LIMITS}
        return _run(code, stdin, not self.unsafe_no_sandbox, self.timeout_s if timeout_s is None else timeout_s, limits)

    def describe(self, limit: str) -> str:
        """One of `Result.limits`, in words."""
        return {
            "time": f"time limit of {self.timeout_s:g} s",
            "memory": f"memory limit of {self.memory_mb} MB",
            "processes": f"limit of {self.processes} processes and threads",
            "output": f"output limit of {self.output_kb} KB",
            "files": f"limit on files, {self.files_mb} MB in all",
        }[limit]


@functools.cache
def _probe(contained: bool, memory_mb: int) -> None:
    """Python must start within the memory limit, and the kernel must refuse it a second process."""
    limits = {"memory_mb": memory_mb, "processes": 1, "output_kb": 64, "files_mb": 1}
    problem = bubblewrap.missing() if contained else None
    if problem is None:
        try:
            result = _run(_PROBE if contained else "", "", contained, 60, limits)
        except SandboxError as error:
            if not contained:
                raise
            problem = f"{str(error).partition(': ')[2]}. {bubblewrap.advice(str(error))}"
        else:
            if contained and result.stdout != "refused\n" and (result.exit_code == 0 or "processes" in result.limits):
                problem = "the kernel does not enforce the limit on processes. Run as a user other than root."
            elif result.exit_code != 0:
                last = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.exit_code}"
                raise SandboxError(f"Python does not start in the sandbox with memory_mb: {memory_mb} ({last}).")
    if problem:
        raise SandboxError(
            f"The sandbox for model-written code is unavailable: {problem} To run that code unprotected, with your "
            "files and network, set `unsafe_no_sandbox: true` in the tool's or environment's args."
        )


def _run(code: str, stdin: str, contained: bool, timeout_s: float, limits: dict[str, int]) -> Result:
    asked = {"code": code, "stdin": stdin, "contained": contained, "timeout_s": timeout_s, "limits": limits}
    with _scratch() as request, _scratch() as report, _scratch() as errors:
        request.write(json.dumps({**asked, "user": bubblewrap.user() if contained else None}).encode())
        request.seek(0)
        if sys.platform != "win32":
            os.lockf(request.fileno(), os.F_LOCK, 0)  # The supervisor ends the program as soon as this is released.
        files = request, report, errors
        try:
            process = bubblewrap.start(limits["files_mb"], *files) if contained else _start_unprotected(*files)
        except OSError as error:
            raise SandboxError(f"The sandbox failed: {error}") from None
        backstop = threading.Timer(timeout_s + GRACE_S, _kill, [process])
        backstop.daemon = True
        try:
            backstop.start()
            process.wait()
        finally:
            backstop.cancel()
            request.close()
            process.wait()
        report.seek(0)
        errors.seek(0)
        if process.returncode == 0:
            with contextlib.suppress(ValueError):
                return Result(**json.load(report))
        last = errors.read().decode(errors="replace").strip().rpartition("\n")[2].rstrip(".")
        raise SandboxError(f"The sandbox failed: {last or f'it gave no report (exit status {process.returncode})'}")


def _scratch() -> IO[bytes]:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return open(os.memfd_create("sandbox"), "w+b")
    return tempfile.TemporaryFile()


def _start_unprotected(stdin: IO[bytes], stdout: IO[bytes], stderr: IO[bytes]) -> subprocess.Popen[bytes]:
    needed = {name: os.environ[name] for name in ("PATH", "SYSTEMROOT", "TMPDIR", "TEMP") if name in os.environ}
    return subprocess.Popen(
        [sys.executable, "-I", "-S", bubblewrap.SUPERVISOR],
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        env={**needed, **bubblewrap.ENVIRONMENT},
        start_new_session=True,
    )


def _kill(process: subprocess.Popen[bytes]) -> None:
    if sys.platform != "win32" and process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
