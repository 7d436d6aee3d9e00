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
from typing import Any, BinaryIO, NoReturn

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


class _Pipes:
    """A child's connection to its parent. Any thread may send."""

    def __init__(self, requests: BinaryIO, replies: BinaryIO) -> None:
        self.receive: Callable[[], Any] = partial(pickle.load, requests)
        self._replies, self._lock, self._pid = replies, threading.Lock(), os.getpid()

    def send(self, number: int, kind: MessageKind, body: bytes) -> None:
        if os.getpid() != self._pid:  # A method forked, and its child has returned from it too.
            os._exit(0)
        with suppress(OSError, ValueError):
            sys.stdout.flush()  # What a method printed would be lost when the process is killed.
        with self._lock:
            pickle.dump((number, int(kind), body), self._replies)
            self._replies.flush()


class _Dispatcher:
    """Runs the calls that arrive on the pipes."""

    def __init__(self, server: RpcServer, pipes: _Pipes) -> None:
        self._server, self._pipes, self._loop = server, pipes, asyncio.new_event_loop()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._plain_calls: deque[tuple[int, Callable[[], Any]]] = deque()

    def run(self) -> NoReturn:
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
                self._loop.call_soon_threadsafe(self._begin, *self._pipes.receive())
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
            self._pipes.send(number, MessageKind.REPLY, result_reply(call()))
        except BaseException as error:
            self._fail(number, error)

    async def _call_async(self, number: int, call: Callable[[], Awaitable[Any]]) -> None:
        try:
            self._pipes.send(number, MessageKind.REPLY, result_reply(await call()))
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            self._fail(number, error)

    def _forget(self, number: int, task: asyncio.Task[None]) -> None:
        del self._tasks[number]
        if task.cancelled():
            self._pipes.send(number, MessageKind.REPLY, error_reply(LostError("the call was cancelled")))

    def _emit(self, number: int, *event: Any) -> None:
        self._pipes.send(number, MessageKind.EVENT, pickle.dumps(event))

    def _fail(self, number: int, error: BaseException) -> None:
        self._pipes.send(number, MessageKind.REPLY, error_reply(self._server.pack_error(error), error))


def main() -> None:
    pipes = _Pipes(*processes.take_pipes())
    try:
        server: RpcServer = pickle.loads(pipes.receive())()
    except Exception as error:
        return pipes.send(STARTUP, MessageKind.REPLY, error_reply(pack_error(error), error))
    server.serve(_Dispatcher(server, pipes).run)
