"""A script that runs one program and holds it to its limits. The request is its stdin, and the report its stdout.

In the sandbox it is process 1: the program cannot signal it, and the kernel ends every other process when it exits.
It can import only the standard library.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time

MB = 2**20
TICK_S = 0.02
MAX_FILES = 10_000  # An empty file takes kernel memory, but none of a tmpfs's size.
MAX_OPEN_FILES = 128  # This bounds the buffers of pipes and sockets.
OWN_THREADS = 3
# A program that the kernel refuses something usually dies of it before the next tick.
LAST_WORDS = {
    "memory": ("MemoryError", "Cannot allocate memory"),
    "processes": ("BlockingIOError", "can't start new thread"),
    "files": ("No space left on device", "File too large"),
}


class Output(threading.Thread):
    """Keeps what is written to `self.end`, up to a byte more than the limit."""

    def __init__(self, limit: int) -> None:
        super().__init__(daemon=True)
        self.limit, self.data = limit, bytearray()
        self._source, self.end = os.pipe()
        self.start()

    def run(self) -> None:
        while not self.flooded() and (chunk := os.read(self._source, min(MB, self.limit + 1 - len(self.data)))):
            self.data += chunk

    def flooded(self) -> bool:
        return len(self.data) > self.limit

    def text(self) -> str:
        os.close(self.end)
        self.join(2)  # Without the sandbox, a process that got away may hold the pipe open.
        return self.data[: self.limit].decode(errors="replace")


class SandboxSupervisor:
    """Runs one program, and stops it at the first limit that it exceeds."""

    def __init__(self, contained: bool, timeout_s: float, limits: dict[str, int]) -> None:
        self.contained, self.timeout_s = contained, timeout_s
        self.memory, self.files = limits["memory_mb"] * MB, limits["files_mb"] * MB
        self.processes = limits["processes"]
        self.outputs = [Output(limits["output_kb"] * 1024) for _ in range(2)]
        self.reached: set[str] = set()

    def run(self, code: str, stdin: str) -> dict[str, object]:
        for name, text in (("main.py", code), (".stdin", stdin)):
            with open(name, "wb") as file:
                file.write(text.encode(errors="replace"))
        with open(".stdin", "rb") as source:
            program = subprocess.Popen(
                [sys.executable, "-u", "main.py"],
                stdin=source,
                stdout=self.outputs[0].end,
                stderr=self.outputs[1].end,
                start_new_session=True,
                preexec_fn=None if sys.platform == "win32" else self._restrict,
            )
        try:
            stopped = self._watch(program)
        finally:
            self._end(program)
        stdout, stderr = (output.text() for output in self.outputs)
        if any(output.flooded() for output in self.outputs):
            stopped = "output"
        if stopped:
            self.reached.add(stopped)
        elif program.returncode:
            last = stderr.rstrip().rpartition("\n")[2]
            self.reached.update(limit for limit, signs in LAST_WORDS.items() if any(sign in last for sign in signs))
        exit_code = None if stopped else program.returncode
        return {"stdout": stdout, "stderr": stderr, "exit_code": exit_code, "limits": sorted(self.reached)}

    def _restrict(self) -> None:
        import resource

        limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: self.files, resource.RLIMIT_NOFILE: MAX_OPEN_FILES}
        if sys.platform == "linux":
            limits[resource.RLIMIT_AS] = self.memory
        if self.contained:  # Outside a user namespace of its own, this would count all of the user's processes.
            limits[resource.RLIMIT_NPROC] = self.processes + OWN_THREADS
        for kind, wanted in limits.items():
            most = resource.getrlimit(kind)[1]
            value = wanted if most == resource.RLIM_INFINITY else min(wanted, most)
            resource.setrlimit(kind, (value, value))

    def _watch(self, program: subprocess.Popen[bytes]) -> str | None:
        """Returns once the program has ended, or with the limit for which it must be stopped."""
        deadline = time.monotonic() + self.timeout_s
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                program.wait(TICK_S)
            if _abandoned():
                sys.exit("The caller has gone.")
            if any(output.flooded() for output in self.outputs):
                return "output"
            exceeded = self._measure(program) if sys.platform == "linux" else None
            if exceeded or program.returncode is not None:
                return exceeded
            if time.monotonic() > deadline:
                return "time"

    def _measure(self, program: subprocess.Popen[bytes]) -> str | None:
        members = self._members(program.pid)
        count = sum(map(len, members)) + (program.returncode is not None)
        if count > self.processes + (program.returncode is not None):
            return "processes"
        if count >= self.processes > 1:
            self.reached.add("processes")
        # Resident sizes are cheap to read, but count a page once for each process that shares it.
        if all(sum(max(map(size, threads)) for threads in members) > self.memory for size in (_resident, _share)):
            return "memory"
        if self.contained:
            disk = os.statvfs("/tmp")
            if disk.f_files - disk.f_ffree > MAX_FILES:
                return "files"
            if not disk.f_bavail:
                self.reached.add("files")
        return None

    def _members(self, leader: int) -> list[list[str]]:
        """For each of the program's processes, the folders of its threads in /proc."""
        members = []
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            if self.contained and pid != leader:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)  # Orphans are left to process 1.
            with contextlib.suppress(OSError):
                if pid != 1 if self.contained else os.getsid(pid) == leader:
                    members.append([f"/proc/{pid}/task/{thread}" for thread in os.listdir(f"/proc/{pid}/task")])
        return [threads for threads in members if threads]

    def _end(self, program: subprocess.Popen[bytes]) -> None:
        if sys.platform != "win32":
            everyone = -1 if self.contained and os.getpid() == 1 else -program.pid
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(everyone, signal.SIGKILL)
        program.kill()
        program.wait()


def _resident(thread: str) -> int:
    try:
        with open(f"{thread}/statm", "rb") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except (OSError, IndexError):
        return 0


def _share(thread: str) -> int:
    try:
        with open(f"{thread}/smaps_rollup", "rb") as file:
            return int(file.read().split(b"\nPss:")[1].split()[0]) * 1024
    except (OSError, IndexError):
        return _resident(thread)


def _abandoned() -> bool:
    """The caller locks the request. Unlike a pipe's end, a lock does not live on in processes that it forked."""
    if sys.platform != "win32":
        with contextlib.suppress(BlockingIOError, PermissionError):
            os.lockf(0, os.F_TEST, 0)
            return True
    return False


def _shield(user: int | None) -> None:
    """Gives up root, and puts this process's memory and descriptors out of the program's reach."""
    import ctypes

    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # If the machine runs out of memory, the kernel takes the sandbox before the trainer.
    if user is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    set_dumpable = 4
    if ctypes.CDLL(None).prctl(set_dumpable, ctypes.c_ulong(0)):
        sys.exit("prctl(PR_SET_DUMPABLE) failed.")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Process 1 receives only the signals that it handles.


def main() -> None:
    request = json.load(sys.stdin.buffer)
    with contextlib.ExitStack() as stack:
        if request["contained"]:
            _shield(request["user"])
        else:
            import tempfile

            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rlgym-", ignore_cleanup_errors=True))
            stack.enter_context(contextlib.chdir(folder))
            os.environ.update(HOME=folder, TMPDIR=folder)
        supervisor = SandboxSupervisor(request["contained"], request["timeout_s"], request["limits"])
        json.dump(supervisor.run(request["code"], request["stdin"]), sys.stdout)


if __name__ == "__main__":
    main()
