"""`RpcClient`, and `ProcessClient`, which starts its server in a child process."""

import itertools
import pickle
import queue
import subprocess
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import cloudpickle

from rltrain.rpc import processes
from rltrain.rpc.messages import STARTUP, DiedError, MessageKind, error_reply, read_reply

_EXIT_STATUS_S = 2.0
"""How long a supervisor has to pass its child's exit status on."""
_CLOSE_S = 30.0


class RpcClient(ABC):
    """Calls the methods of an `RpcServer` in another process. Any thread may use it, and no call blocks."""

    def call(self, method: str, *args: Any) -> Future[Any]:
        """The future fails with the server's `pack_error`, or `DiedError`. Cancelling it cancels an async method."""
        return opened(self.exchange(cloudpickle.dumps((method, args))))

    @abstractmethod
    def exchange(self, request: bytes) -> Future[bytes]:
        """The reply to a request. A relay passes both on without unpickling them."""

    @abstractmethod
    def close(self) -> None:
        """Ends the process, and those that it started."""


def in_background(work: Callable[[], Any]) -> Future[Any]:
    """For a call that has no deadline of its own. If it never returns, the process can still end."""
    threading.Thread(target=complete, args=(future := Future[Any](), work), daemon=True).start()
    return future


def complete(future: Future[Any], work: Callable[[], Any]) -> None:
    """Gives the future what `work` returns or raises, unless it has been cancelled."""
    with suppress(InvalidStateError):
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)


def opened(reply: Future[bytes]) -> Future[Any]:
    """The result or the error in a reply. Cancelling this future cancels that one."""
    future: Future[Any] = Future()
    future.add_done_callback(lambda done: done.cancelled() and reply.cancel())
    reply.add_done_callback(lambda done: complete(future, lambda: read_reply(done.result())))
    return future


class _OpenCall(NamedTuple):
    future: Future[Any]
    read: Callable[[bytes], Any]
    on_event: Callable[..., None] | None

    def finish(self, reply: bytes) -> None:
        complete(self.future, partial(self.read, reply))


class ProcessClient(RpcClient):
    """The client of a server in a child process, which ends when this process does. Calls may precede its start."""

    def __init__(self, make_server: bytes, environment: Mapping[str, str] | None = None, name: str = "engine") -> None:
        """`make_server` is a pickled function for the child to call. If it raises, every call fails with that error."""
        self._process = processes.start(name, environment or {})
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._outbox.put(make_server)
        self._calls: dict[int, _OpenCall] = {}
        self._numbers, self._lock = itertools.count(STARTUP + 1), threading.Lock()
        self._last_reply: bytes | None = None
        """Once the process has ended: what every call gets."""
        self._reader = threading.Thread(target=self._read, daemon=True, name="rpc")
        self._reader.start()
        threading.Thread(target=self._write, daemon=True, name="rpc").start()

    def call(self, method: str, *args: Any, on_event: Callable[..., None] | None = None) -> Future[Any]:
        """With `on_event`, the method's first argument is a function that calls it here, in the reading thread."""
        return self._send(cloudpickle.dumps((method, args)), _OpenCall(Future(), read_reply, on_event))

    def exchange(self, request: bytes) -> Future[bytes]:
        return self._send(request, _OpenCall(Future(), bytes, None))

    def kill(self, why: str = "its process was closed") -> None:
        """As `close`, but does not wait. Calls fail with `why`."""
        self._end(error_reply(DiedError(why)))

    def close(self) -> None:
        self.kill()
        if threading.current_thread() is not self._reader:
            self._reader.join(_CLOSE_S)

    @property
    def is_gone(self) -> bool:
        return not self._reader.is_alive()

    def _send(self, request: bytes, call: _OpenCall) -> Future[Any]:
        with self._lock:
            if self._last_reply:
                call.finish(self._last_reply)
                return call.future
            self._calls[number := next(self._numbers)] = call
            self._outbox.put((number, int(MessageKind.STREAM if call.on_event else MessageKind.CALL), request))
        cancel = number, int(MessageKind.CANCEL), b""
        call.future.add_done_callback(lambda done: self._outbox.put(cancel) if done.cancelled() else None)
        return call.future

    def _write(self) -> None:
        """In a thread, since a frozen process reads nothing and its caller's deadline must still run."""
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as requests:
            while message := self._outbox.get():
                pickle.dump(message, requests)
                if self._outbox.empty():
                    requests.flush()

    def _read(self) -> None:
        assert self._process.stdout
        try:
            with suppress(OSError, EOFError, pickle.UnpicklingError), self._process.stdout as replies:
                while True:
                    self._receive(*pickle.load(replies))
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_STATUS_S)
        finally:
            self.kill(f"its process {processes.describe_exit(self._process.returncode)}")
            self._process.wait()

    def _receive(self, number: int, kind: int, body: bytes) -> None:
        if number == STARTUP:
            return self._end(body)
        with self._lock:
            call = self._calls.pop(number, None) if kind == MessageKind.REPLY else self._calls.get(number)
        if call and kind == MessageKind.REPLY:
            call.finish(body)
        elif call and call.on_event:
            call.on_event(*pickle.loads(body))

    def _end(self, last_reply: bytes) -> None:
        with self._lock:
            if self._last_reply:
                return
            self._last_reply, calls, self._calls = last_reply, self._calls, {}
        processes.kill(self._process)
        self._outbox.put(None)
        for call in calls.values():
            call.finish(last_reply)
