"""A semaphore for several event loops: each batch that is sampled ahead has its own."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future


class Slots:
    """An async semaphore that any thread's event loop may wait for. Waiters get their slots in order."""

    def __init__(self, count: int) -> None:
        self._free, self._lock = count, threading.Lock()
        self._waiting: deque[Future[None]] = deque()

    async def __aenter__(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._waiting.append(turn := Future[None]())
        try:
            await asyncio.wrap_future(turn)
        except asyncio.CancelledError:
            if not turn.cancel():  # It was handed a slot at that very moment.
                self._release()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._release()

    def is_wanted(self) -> bool:
        return bool(self._waiting)

    def _release(self) -> None:
        with self._lock:
            while self._waiting:
                if (turn := self._waiting.popleft()).set_running_or_notify_cancel():
                    return turn.set_result(None)
            self._free += 1
