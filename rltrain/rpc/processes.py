"""Starts and kills the worker processes that run the user's code, and sets one up from the inside."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, BinaryIO

import psutil

from rlgym import names
from rltrain.errors import InputError, describe
from rltrain.runs.signals import STOP_SIGNALS
from rltrain.user_code import pickling

_PR_SET_CHILD_SUBREAPER = 36


def start(module: str, environment: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
    """Runs the module's `main` under a supervisor."""
    code = f"from {__name__} import supervise; supervise(); from {module} import main; main()"
    # Not multiprocessing: a fork copies torch's threads' locks, and a spawn runs the user's script again.
    return subprocess.Popen(
        [sys.executable, "-c", code],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **(environment or {}), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,
    )


def first_message(value: object) -> bytes:
    """`value`, after the user's source files as the run began with them. `read_first_message` reads both."""
    try:
        return pickle.dumps((names.pinned(), pickling.dumps(value)))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise InputError(
            "An environment, a tool or a function of your script uses something that cannot be sent to its worker "
            f"process: {describe(error)}. Define it in a file of its own, and name it as file.py:name."
        ) from None


def read_first_message(requests: BinaryIO) -> Any:
    sources, value = pickle.load(requests)
    names.pin(sources)
    return pickling.loads(value)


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


def end_self() -> None:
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


def take_pipes() -> tuple[BinaryIO, BinaryIO, int]:
    """The worker's requests, its replies, and the null device. The user's print() and input() reach neither pipe."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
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
    return requests, replies, nowhere


def _outlive_stop_signals() -> None:
    """A scheduler signals every process of a job. The run saves and ends this one; dying first would spoil a step."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)


def _end_with_parent(parent: int) -> None:
    """A run that is killed cannot end this process, nor those that it has started."""
    while os.getppid() == parent:
        time.sleep(0.5)
    end_self()
