"""A deadline for a call into the user's code that has to stay in this process, as a loss does with its gradient."""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from time import monotonic
from types import FrameType
from typing import TypeVar

import psutil

from rltrain.errors import AbandonedError

T = TypeVar("T")

_TICK_S = 0.1
_GRACE_S = 2.0
"""In a run that is stopping, a call that has lasted this long is not waited for."""
_stopping: ContextVar[Callable[[], bool]] = ContextVar("stopping", default=lambda: False)


class OverdueError(Exception):
    """A call passed its deadline."""


class Interrupt(BaseException):
    """Ends a call of the user's code that takes too long. No `except Exception` catches it."""


@contextmanager
def abandoning_when(stopping: Callable[[], bool]) -> Iterator[None]:
    """Tells the calls that this thread makes how to know that their run is stopping."""
    token = _stopping.set(stopping)
    try:
        yield
    finally:
        _stopping.reset(token)


def is_stopping() -> bool:
    return _stopping.get()()


def call(work: Callable[[], T], timeout_s: float) -> T:
    """Raises `OverdueError` or, if the run is stopping, `AbandonedError`. Either kills the processes that it began."""
    started, older, stopping = monotonic(), set(psutil.pids()), _stopping.get()

    def check() -> None:
        waited = monotonic() - started
        if waited > timeout_s or (waited > _GRACE_S and stopping()):
            for child in psutil.Process().children(recursive=True):
                if child.pid not in older:
                    with suppress(psutil.Error):
                        child.kill()
            raise Interrupt

    try:
        if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
            with _alarm(check):
                return work()
        return _in_thread(work, check)
    except Interrupt as interrupt:
        error = OverdueError(f"it took longer than {timeout_s:g} s")
        cause = error if monotonic() - started > timeout_s else AbandonedError()
        raise cause.with_traceback(interrupt.__traceback__) from None


def interrupting_slow_call(began_at: Callable[[], float]) -> AbstractContextManager[None]:
    """For the main thread of a run that is stopping. `began_at` is infinite between calls."""

    def check() -> None:
        if monotonic() - began_at() > _GRACE_S:
            raise Interrupt

    return nullcontext() if sys.platform == "win32" else _alarm(check)


@contextmanager
def _alarm(check: Callable[[], None]) -> Iterator[None]:
    """Only a signal interrupts a regular expression, which keeps every other thread from running."""
    assert sys.platform != "win32"
    armed = True

    def handle(number: int, frame: FrameType | None) -> None:
        if armed:
            check()

    handler = signal.signal(signal.SIGALRM, handle)
    timer = signal.setitimer(signal.ITIMER_REAL, _TICK_S, _TICK_S)
    try:
        yield
    finally:
        armed = False
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def _in_thread(work: Callable[[], T], check: Callable[[], None]) -> T:
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    (thread := threading.Thread(target=run, daemon=True, name="user-call")).start()
    try:
        while not wait([outcome], _TICK_S).done:
            check()
    except Interrupt:
        # A loop that was left to spin would slow the last save down.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Interrupt))
        raise
    return outcome.result()
