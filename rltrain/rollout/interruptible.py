"""Runs a worker's calls of the user's code, each so that it can be ended with the processes that it started."""

import asyncio
import ctypes
import inspect
import multiprocessing.process
import queue
import signal
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial, wraps
from typing import Any, NoReturn

import psutil

from rltrain.rpc import processes

INTERRUPT_SIGNAL: int | None = getattr(signal, "SIGVTALRM", None)
"""Ends the call on the main thread. Only a signal interrupts a regular expression, and only on that thread."""
_UNWIND_S = 0.5
_current: ContextVar["InterruptibleCall | None"] = ContextVar("call", default=None)


class Interrupted(BaseException):
    """Ends a plain call of an episode's code. No `except Exception` catches it."""


class MainThread:
    """Runs plain calls one after another."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.running: InterruptibleCall | None = None
        if INTERRUPT_SIGNAL:
            signal.signal(INTERRUPT_SIGNAL, self._interrupt)

    def serve(self) -> NoReturn:
        while True:
            self.jobs.get()()

    def _interrupt(self, *_: object) -> None:
        if call := self.running:
            self.running, call.was_interrupted = None, True
            call.find_processes()
            raise Interrupted


class InterruptibleCall:
    """The user's code that the present task runs, and the processes that this code starts.

    Async code runs on one event loop, since a client or a lock binds to the first loop that it meets.
    """

    def __init__(self, on_begin: Callable[[bool], None]) -> None:
        """`on_begin` is told, before any of the user's code runs, whether it runs on the main thread."""
        self.task = asyncio.current_task()
        self.children: list[int] = []
        self.was_interrupted = False
        """By the signal, which leaves its processes for `stop` to kill."""
        self._on_begin, self._thread = on_begin, 0
        self._plain: Future[tuple[Any, BaseException | None]] | None = None
        self._processes: set[psutil.Process] = set()

    async def run(self, work: Callable[[], Any], is_async: bool, main: MainThread | None) -> Any:
        """Plain work goes to `main`, or to a thread of its own."""
        _current.set(self)
        try:
            if is_async:
                self._on_begin(False)
            result = work() if is_async else await self._run_plain(work, main)
            return await result if inspect.isawaitable(result) else result
        except SystemExit as error:
            raise RuntimeError(f"it called exit({error.code!r})") from error
        except asyncio.CancelledError as error:
            if self.task and self.task.cancelling():
                raise
            raise RuntimeError("something that it waited for was cancelled") from error

    async def _run_plain(self, work: Callable[[], Any], main: MainThread | None) -> Any:
        self._plain = Future()
        job = partial(copy_context().run, self._perform, work, main)
        if main:
            main.jobs.put(job)
        else:
            self._on_begin(False)
            threading.Thread(target=job, daemon=True, name="user-call").start()
        # The error travels as a value: a future takes neither SystemExit nor StopIteration.
        result, error = await asyncio.wrap_future(self._plain)
        if error:
            raise error
        return result

    def _perform(self, work: Callable[[], Any], main: MainThread | None) -> None:
        assert self._plain
        if not self._plain.set_running_or_notify_cancel():
            return
        outcome: tuple[Any, BaseException | None]
        try:
            try:
                if main:
                    self._on_begin(True)
                    main.running = self
                else:
                    self._thread = threading.get_ident()
                outcome = work(), None
            finally:
                self._thread = 0
                if main:
                    main.running = None
        except BaseException as error:
            outcome = None, error
        self._plain.set_result(outcome)

    def find_processes(self) -> None:
        """Before the call unwinds: `subprocess.run` then kills its child, and the grandchildren are lost sight of."""
        for child in processes.descendants(psutil.Process().pid) if self.children else ():
            if child.pid in self.children:
                self._processes |= {child, *processes.descendants(child.pid)}

    async def stop(self) -> bool:
        """Returns whether it has ended. A thread that waits in a system call ends only once that returns."""
        assert self.task
        self.find_processes()
        self.task.cancel()
        if thread := self._thread:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Interrupted))
        processes.kill_each([*self._processes])
        ends: list[asyncio.Future[Any]] = [self.task, *([asyncio.wrap_future(self._plain)] if self._plain else [])]
        _, running = await asyncio.wait(ends, timeout=_UNWIND_S)
        self.find_processes()
        processes.kill_each([*self._processes])
        return not running


def track_children() -> None:
    """From now on, a process that a call starts is noted as that call's. The system does not say whose thread did."""

    def noting(start: Callable[..., None]) -> Callable[..., None]:
        @wraps(start)
        def noted(process: Any, *args: Any, **kwargs: Any) -> None:
            try:
                start(process, *args, **kwargs)
            finally:
                if call := _current.get():
                    with suppress(AttributeError):
                        call.children.append(process.pid)

        return noted

    for owner, name in ((subprocess.Popen, "__init__"), (multiprocessing.process.BaseProcess, "start")):
        setattr(owner, name, noting(getattr(owner, name)))
