"""`RpcServer`, and the main function of a child process that holds one."""

import asyncio
import inspect
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from rltrain.errors import LostError
from rltrain.rpc import processes
from rltrain.rpc.messages import STARTUP, MessageKind, error_reply, pack_error, result_reply


class RpcServer:
    """The base class of an object whose methods an `RpcClient` calls from another process.

    In a child process, calls begin in the order in which they were made. Async methods overlap on one event loop.
    A plain method runs while that loop stands still, so it may run a loop of its own.
    """

    def pack_error(self, error: BaseException) -> Exception:
        """What the caller gets for an exception in a method. It must survive pickling."""
        return pack_error(error)

    def serve(self, dispatch: Callable[[], NoReturn]) -> NoReturn:
        """Runs on a child's main thread. A server that needs this thread calls `dispatch` in another."""
        dispatch()

    def handle(self, request: bytes) -> bytes:
        """Runs a plain method in the calling thread, and returns the reply. For a Ray actor, which has its own loop."""
        try:
            method, args = pickle.loads(request)
            return result_reply(getattr(self, method)(*args))
        except Exception as error:
            return error_reply(self.pack_error(error), error)


class _Dispatcher:
    """A child's end of the pipes. It makes the server, and runs the calls that arrive."""

    def __init__(self) -> None:
        self._requests, self._replies = processes.take_pipes()
        self._loop, self._sending, self._pid = asyncio.new_event_loop(), threading.Lock(), os.getpid()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._plain_calls: deque[tuple[int, Callable[[], Any]]] = deque()

    def start(self) -> None:
        try:
            self._server: RpcServer = pickle.loads(pickle.load(self._requests))()
        except Exception as error:
            return self._send(STARTUP, error_reply(pack_error(error), error))
        self._server.serve(self._run)

    def _run(self) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True, name="rpc").start()
        try:
            while True:
                self._loop.run_forever()
                while self._plain_calls:
                    self._call_plain(*self._plain_calls.popleft())
        finally:
            processes.end_self()  # After a SystemExit in a task, the interpreter would wait for other calls' threads.

    def _listen(self) -> None:
        try:
            while True:
                self._loop.call_soon_threadsafe(self._begin, *pickle.load(self._requests))
        finally:
            processes.end_self()

    def _begin(self, number: int, kind: int, request: bytes) -> None:
        if kind == MessageKind.CANCEL:
            if task := self._tasks.get(number):
                task.cancel()
            return
        try:
            name, args = pickle.loads(request)
            method = getattr(self._server, name)
        except Exception as error:
            return self._fail(number, error)
        emit = [partial(self._emit, number)] if kind == MessageKind.STREAM else []
        if inspect.iscoroutinefunction(method):
            self._tasks[number] = self._loop.create_task(self._call_async(number, partial(method, *emit, *args)))
            self._tasks[number].add_done_callback(partial(self._forget, number))
        else:
            self._plain_calls.append((number, partial(method, *emit, *args)))
            self._loop.stop()

    def _call_plain(self, number: int, call: Callable[[], Any]) -> None:
        try:
            self._send(number, result_reply(call()))
        except BaseException as error:
            self._fail(number, error)

    async def _call_async(self, number: int, call: Callable[[], Awaitable[Any]]) -> None:
        try:
            self._send(number, result_reply(await call()))
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            self._fail(number, error)

    def _forget(self, number: int, task: asyncio.Task[None]) -> None:
        del self._tasks[number]
        if task.cancelled():
            self._send(number, error_reply(LostError("the call was cancelled")))

    def _emit(self, number: int, *event: Any) -> None:
        self._send(number, pickle.dumps(event), MessageKind.EVENT)

    def _fail(self, number: int, error: BaseException) -> None:
        self._send(number, error_reply(self._server.pack_error(error), error))

    def _send(self, number: int, body: bytes, kind: MessageKind = MessageKind.REPLY) -> None:
        """From any thread."""
        if os.getpid() != self._pid:  # A method forked, and its child has returned from it too.
            os._exit(0)
        with suppress(OSError, ValueError):
            sys.stdout.flush()  # What a method printed would be lost when the process is killed.
        with self._sending:
            pickle.dump((number, int(kind), body), self._replies)
            self._replies.flush()


def main() -> None:
    _Dispatcher().start()
