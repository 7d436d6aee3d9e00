"""The driver's side of an episode worker: its calls under way, and what becomes of them when it ends."""

import asyncio
import itertools
import os
import pickle
import queue
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import psutil

from rltrain.rollout.episode_worker import Event
from rltrain.rollout.interruptible import INTERRUPT_SIGNAL
from rltrain.rpc import processes

_GRACE_S = 2.0
"""How long a worker has to answer a request to stop a call."""


@dataclass
class RemoteCall:
    number: int
    loop: asyncio.AbstractEventLoop
    events: asyncio.Queue[tuple[Event, Any]] = field(default_factory=asyncio.Queue)
    began_at: float | None = None
    on_main: bool = False
    returned: bool = False

    @property
    def is_running(self) -> bool:
        return self.began_at is not None and not self.returned

    async def next_event(self, deadline: float | None) -> tuple[Event, Any] | None:
        """None if `deadline`, by `time.monotonic`, passes first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None if deadline is None else deadline - monotonic()):
                return await self.events.get()
        return None if self.events.empty() else self.events.get_nowait()  # This loop may itself have been held up.


class EpisodeProcess:
    """Any thread's event loop may use it. Calls may be sent while it is still starting."""

    def __init__(self, first_message: bytes) -> None:
        # A proxy would be sent the policy's conversations, and could not reach the endpoint.
        bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        bypassed = bypassed if bypassed == "*" else ",".join(filter(None, [bypassed, "127.0.0.1"]))
        self._process = processes.start("rltrain.rollout.episode_worker", {"no_proxy": bypassed, "NO_PROXY": bypassed})
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._outbox.put(first_message)
        self._calls: dict[int, RemoteCall] = {}
        self._numbers, self._lock = itertools.count(1), threading.Lock()
        self._pid = self._process.pid
        self.episodes = 0
        self.is_retired = False
        """It holds something that only its end gets rid of, so it takes no more episodes."""
        self.heard_at: float | None = None
        """None until it has started."""
        self.refusal: str | None = None
        """Why it did not start."""
        self.end: str | None = None
        """Why it is gone."""
        self.running_at_end = 0
        self._threads = [
            threading.Thread(target=work, daemon=True, name="episodes") for work in (self._write, self._read)
        ]
        for thread in self._threads:
            thread.start()

    def call(self, episode: int, method: str, arguments: tuple[Any, ...]) -> RemoteCall:
        call, pickled = RemoteCall(next(self._numbers), asyncio.get_running_loop()), pickle.dumps(arguments)
        with self._lock:
            self._calls[call.number] = call
            if self.end:
                call.events.put_nowait((Event.LOST, self.end))
        self.send(call.number, Event.CALL, (episode, method, pickled))
        return call

    def send(self, number: int, event: Event, value: Any = None) -> None:
        self._outbox.put(pickle.dumps((number, event, value)))

    def forget(self, call: RemoteCall) -> None:
        with self._lock:
            del self._calls[call.number]

    async def stop(self, call: RemoteCall) -> bool:
        """Ends a call and its children. Returns false if the whole process had to go."""
        self.send(call.number, Event.STOP)
        if call.on_main and call.is_running and INTERRUPT_SIGNAL and not self.end:
            with suppress(psutil.Error):
                psutil.Process(self._pid).send_signal(INTERRUPT_SIGNAL)
        deadline = monotonic() + _GRACE_S
        while not self.end and (told := await call.next_event(deadline)):
            if told[0] is Event.STOPPED:
                ended, had_children = told[1]
                if call.on_main and not ended:
                    break
                self.is_retired |= had_children or not ended
                return True
        self.kill("its process was killed, since a call in it could not be stopped")
        return False

    def kill(self, why: str = "its process was closed") -> None:
        with self._lock:
            if self.end:
                return
            self.end, self.is_retired, calls = why, True, [*self._calls.values()]
            self.running_at_end = sum(call.is_running for call in calls)
        processes.kill(self._process)
        self._outbox.put(None)
        for call in calls:
            _tell(call, Event.LOST, why)

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def is_gone(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def _write(self) -> None:
        """In a thread, since a frozen worker reads nothing."""
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as requests:
            while message := self._outbox.get():
                requests.write(message)
                if self._outbox.empty():
                    requests.flush()

    def _read(self) -> None:
        assert self._process.stdout
        with suppress(OSError, EOFError, pickle.UnpicklingError), self._process.stdout as replies:
            while not self.end:
                self._dispatch(*pickle.load(replies))
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_S)
        why = f"its process ended with status {self._process.returncode}"
        if self.heard_at is None and not self.end:
            self.refusal = f"The code of the episodes did not load: {why}."
        self.kill(why)
        self._process.wait()

    def _dispatch(self, number: int, event: Event, value: Any) -> None:
        if event is Event.REFUSED:
            self.refusal = value
            return self.kill(value)
        self.heard_at = monotonic()
        if event is Event.BEAT:
            self._pid = value
        elif call := self._calls.get(number):
            if event is Event.BEGAN:
                call.began_at, call.on_main = monotonic(), value
            call.returned |= event in (Event.RETURNED, Event.RAISED, Event.LOST)
            _tell(call, event, value)


def _tell(call: RemoteCall, event: Event, value: Any) -> None:
    with suppress(RuntimeError):  # Its loop has closed.
        call.loop.call_soon_threadsafe(call.events.put_nowait, (event, value))
