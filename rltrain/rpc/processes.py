"""The life of a server's process: its start, its supervisor, its pipes, and its end with all that it has started."""

import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import BinaryIO, NoReturn

import psutil

from rltrain.runs.signals import STOP_SIGNALS

_PR_SET_CHILD_SUBREAPER = 36


def start(name: str, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Runs `server.main` under a supervisor, in a process group of its own. `ps` shows it as rltrain-NAME."""
    code = f"from {__name__} import supervise; supervise(); from rltrain.rpc.server import main; main()"
    # Not multiprocessing: a fork copies torch's threads' locks, and a spawn runs the user's script again.
    return subprocess.Popen(
        [sys.executable, "-c", f"{code}  # rltrain-{name}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,
    )


def describe_exit(status: int | None) -> str:
    """A supervisor reports a signal as a shell does, by 128 plus its number."""
    if status is None:
        return "closed its connection"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-status if status < 0 else status - 128).name}"
    return f"ended with status {status}"


def exit_unless_renewed(seconds: float | None) -> None:
    """Ends this process after that long, even if a thread holds the GIL. A later call resets or stops the timer."""
    if seconds is None:
        faulthandler.cancel_dump_traceback_later()
    else:
        faulthandler.dump_traceback_later(seconds, exit=True, file=_null_device())


@cache
def _null_device() -> int:
    return os.open(os.devnull, os.O_RDWR)


def descendants(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def kill_each(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def kill(worker: subprocess.Popen[bytes]) -> None:
    """With all that it has started, in its process group or outside."""
    started = descendants(worker.pid) if worker.returncode is None else []
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            worker.kill()
        else:
            os.killpg(worker.pid, signal.SIGKILL)
    kill_each(started)


def end_self() -> NoReturn:
    """With its supervisor, which leads its process group, and the orphans that this has adopted."""
    leader = os.getpid() if sys.platform == "win32" else os.getpgrp()
    kill_each(process for process in descendants(leader) if process.pid != os.getpid())
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def supervise() -> None:
    """Forks, and returns in the child. The parent adopts its orphans, and kills them all when it or the run ends.

    So a daemon cannot outlive the run, and neither can a child that holds the GIL. Only Linux has the means.
    """
    if sys.platform != "linux":
        return
    _outlive_stop_signals()
    run = os.getppid()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if not (worker := os.fork()):
        return
    os.closerange(0, 2)
    ended, status = 0, 0
    while ended != worker and os.getppid() == run:
        ended, status = os.waitpid(-1, os.WNOHANG)
        time.sleep(0 if ended else 0.1)
    kill_each(descendants(os.getpid()))
    code = os.waitstatus_to_exitcode(status)
    os._exit(code if code >= 0 else 128 - code)


def take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """A server's requests and replies. The user's print() and input() reach neither pipe."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = _null_device()
    os.dup2(nowhere, 0)
    os.dup2(2, 1)
    _outlive_stop_signals()

    def after_fork() -> None:
        # multiprocessing ends its children with SIGTERM, so those must not inherit the handler.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        while pipes:  # A child that held them open would hide this process's end from the run.
            os.dup2(nowhere, pipes.pop(), inheritable=False)

    pipes = [requests.fileno(), replies.fileno()]
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=after_fork)
        threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    return requests, replies


def _outlive_stop_signals() -> None:
    """A scheduler signals every process of a job. The run saves and ends this one; dying first would spoil a step."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)


def _end_with_parent(parent: int) -> None:
    """A run that is killed cannot end this process, nor those that it has started."""
    while os.getppid() == parent:
        time.sleep(0.5)
    end_self()
