"""Turns SIGTERM and Ctrl-C into a request to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import write
from types import FrameType


@dataclass
class StopRequest:
    signal_number: int | None = None

    def __call__(self) -> bool:
        return self.signal_number is not None


@contextmanager
def stop_on_signals() -> Iterator[StopRequest]:
    request = StopRequest()

    def handle(number: int, frame: FrameType | None) -> None:
        # SIGTERM often arrives twice, from a scheduler and from a launcher that passes it on.
        if request() and number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal_number = number
        with suppress(OSError):  # Not through the log: the signal may have arrived in the middle of a write to it.
            write(2, b"\nSaving before stopping. Press Ctrl-C to stop at once.\n")

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
