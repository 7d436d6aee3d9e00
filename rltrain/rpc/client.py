"""Calls to an object in another process."""

import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from rltrain.errors import LostError


class RpcClient(ABC):
    """A message is a pickled (method, arguments), and a reply a pickled (error, result). A relay opens neither."""

    def call(self, method: str, *args: Any) -> Future[Any]:
        """The future fails with an `RltrainError` that the method raised, or with `LostError` for anything else."""
        return opened(self.exchange(cloudpickle.dumps((method, args))))

    @abstractmethod
    def exchange(self, message: bytes) -> Future[bytes]: ...

    @abstractmethod
    def close(self) -> None:
        """Ends the process, and those that it started."""


def pending() -> Future[Any]:
    """A future that a caller who gives up on it cannot cancel, so that it is always safe to complete."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def in_background(work: Callable[[], Any]) -> Future[Any]:
    """For a call that has no deadline of its own. If it never returns, the process can still end."""
    future = pending()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def opened(reply: Future[bytes]) -> Future[Any]:
    future = pending()

    def settle(reply: Future[bytes]) -> None:
        try:
            error, result = pickle.loads(reply.result())
        except Exception as failure:
            error, result = failure, None
        future.set_exception(error) if error else future.set_result(result)

    reply.add_done_callback(settle)
    return future


class ProcessClient(RpcClient):
    """To a server in a child process, which ends when this process does. `engines/host.py` is the other end."""

    def __init__(self, make_server: bytes, environment: Mapping[str, str]) -> None:
        """`make_server` is a pickled function, for the child to call."""
        ours, theirs = socket.socketpair()
        with theirs:
            # Not multiprocessing: a fork copies torch's threads' locks, and a spawn runs the user's script again.
            self._process = subprocess.Popen(
                [sys.executable, "-c", "from rltrain.rpc.server import main; main()", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self._connection.send_bytes(make_server)
        self._calls: dict[int, Future[bytes]] = {}
        self._numbers, self._sending = itertools.count(), threading.Lock()
        self._ended = threading.Event()
        for target in (self._read, self._watch):
            threading.Thread(target=target, daemon=True, name="engine-link").start()

    def exchange(self, message: bytes) -> Future[bytes]:
        number = next(self._numbers)
        future = self._calls[number] = pending()
        # A stopped process reads nothing, and a caller's deadline must still run.
        in_background(lambda: self._send(pickle.dumps((number, message))))
        if self._ended.is_set():
            self._fail_calls()
        return future

    def close(self) -> None:
        if not self._ended.is_set():
            self._kill()
            self._ended.wait(30)

    def _send(self, message: bytes) -> None:
        with self._sending, suppress(OSError):
            self._connection.send_bytes(message)

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, reply = self._connection.recv()
                if future := self._calls.pop(number, None):
                    future.set_result(reply)

    def _watch(self) -> None:
        self._process.wait()
        self._kill()
        assert self._process.stdin
        self._process.stdin.close()
        self._ended.set()
        self._fail_calls()

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _fail_calls(self) -> None:
        status = self._process.returncode
        cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        for number in list(self._calls):
            if future := self._calls.pop(number, None):
                future.set_exception(LostError(f"its process {cause}"))
