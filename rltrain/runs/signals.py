"""Turns a signal, or the approach of a time limit, into a request to save and stop."""

import atexit
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from types import FrameType

from rltrain.errors import RltrainError, RunInterruptedError, RunStoppedError
from rltrain.user_code import deadlines


def _signals(*names: str) -> list[int]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


_WARNINGS = _signals("SIGUSR1")
_UNLESS_TAKEN = _signals("SIGHUP", "SIGUSR2", "SIGXCPU")
"""These stop a run only where they would otherwise kill it: not under nohup, nor where a program handles them."""
STOP_SIGNALS = [*_signals("SIGINT", "SIGTERM"), *_WARNINGS, *_UNLESS_TAKEN]
_ECHO_S = 0.1
"""A launcher that passes a signal on, as `timeout` does, may deliver it twice within this time."""
_TOO_SOON = "SIGUSR1 arrived before a step had finished. A requeued job would get no further: give it more time."
_OUT_OF_TIME = 10
"""SIGUSR1's number on Linux, so that a job script sees one exit status for both ways of running out of time."""


class ForcedInterrupt(KeyboardInterrupt):
    """A second Ctrl-C, which does not wait for a save."""


class StopRequest:
    """Whether the run should save and stop, for a signal or for its time limit. Call it to ask."""

    def __init__(self, started: float, limit_s: float | None, longest_save_s: Callable[[], float]) -> None:
        self.signal_number: int | None = None
        self._limit_s, self._longest_save_s = limit_s, longest_save_s
        # What is kept back covers a first save, whose length nothing foretells, and the end of the processes.
        self._deadline = started + limit_s - min(0.1 * limit_s, 300.0) if limit_s else math.inf
        self._longest_step_s, self._step_began = 0.0, math.inf
        self._late = False

    def __call__(self, needed_s: float = 0.0) -> bool:
        self._late = self._late or monotonic() + needed_s + 2 * self._longest_save_s() > self._deadline
        return self._late or self.signal_number is not None

    def before_step(self) -> bool:
        """Also true if a step like those before would not end in time."""
        now = monotonic()
        self._longest_step_s, self._step_began = max(self._longest_step_s, now - self._step_began), now
        return self(1.5 * self._longest_step_s)

    def error(self, done: int, began_after: int) -> RltrainError:
        number = self.signal_number
        if number is not None and (done > began_after or number not in _WARNINGS):
            return RunInterruptedError(
                f"Stopped after step {done}. The run received {signal.Signals(number).name}.", number
            )
        if done > began_after:
            return RunInterruptedError(f"Stopped after step {done}, ahead of run.time_limit_s.", _OUT_OF_TIME)
        if number is not None:
            return RunStoppedError(_TOO_SOON)
        return RunStoppedError(f"run.time_limit_s={self._limit_s:g} is too short to start up and finish a step.")


@contextmanager
def stopping_on_signals(request: StopRequest, call_began_at: Callable[[], float] | None = None) -> Iterator[None]:
    """`call_began_at` is of the user's calls that have no deadline. After a signal, one that lasts is interrupted."""
    first_at = math.inf

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal first_at
        if number == signal.SIGINT and monotonic() - first_at > _ECHO_S:
            raise ForcedInterrupt
        # A signal often arrives twice, from a scheduler and from a launcher that passes it on.
        if request.signal_number is not None:
            return
        request.signal_number, first_at = number, monotonic()
        if call_began_at:
            stack.enter_context(deadlines.interrupting_slow_call(call_began_at))
        atexit.register(_drop_unwritable_output)
        with suppress(OSError):  # Not through the log: the signal may have arrived in the middle of a write to it.
            os.write(2, b"\nSaving before stopping. Press Ctrl-C to stop at once.\n")

    with ExitStack() as stack, _handling(STOP_SIGNALS, handle), deadlines.abandoning_when(request):
        yield


def _drop_unwritable_output() -> None:
    """With text left over for a terminal or a pipe that has closed, Python would exit with status 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def failing_on_early_warning() -> Iterator[None]:
    """For start-up, which has nothing to save."""

    def handle(number: int, frame: FrameType | None) -> None:
        raise RunStoppedError(_TOO_SOON)

    with _handling(_WARNINGS, handle):
        yield


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """For work that has something to clean up. Python would exit on the spot, as it would on SIGHUP."""

    def handle(number: int, frame: FrameType | None) -> None:
        raise RunInterruptedError("Interrupted.", number)

    with _handling(_signals("SIGTERM", "SIGHUP"), handle):
        yield


@contextmanager
def deferring_signals() -> Iterator[None]:
    """For work that would leave processes behind if it were cut short."""
    arrived: list[int] = []
    try:
        with _handling(STOP_SIGNALS, lambda number, _: arrived.append(number)):
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


@contextmanager
def deferring_first_interrupt() -> Iterator[None]:
    """For a call that Ctrl-C would leave half done. A second one does not wait, and a program's own handler stays."""
    first_at = math.inf

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal first_at
        if monotonic() - first_at > _ECHO_S:
            raise KeyboardInterrupt
        first_at = monotonic()
        with suppress(OSError):
            os.write(2, b"\nFinishing this call. Press Ctrl-C to stop at once.\n")

    with _handling([signal.SIGINT] if signal.getsignal(signal.SIGINT) is signal.default_int_handler else [], handle):
        yield
    if first_at < math.inf:
        raise KeyboardInterrupt


@contextmanager
def _handling(numbers: list[int], handle: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    numbers = numbers if threading.current_thread() is threading.main_thread() else []
    numbers = [n for n in numbers if n not in _UNLESS_TAKEN or signal.getsignal(n) is signal.SIG_DFL]
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
