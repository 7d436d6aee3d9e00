"""The driver's side of an `EpisodeWorker`: its calls under way, and what they were doing when it ended."""

import asyncio
import itertools
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

import psutil

from rltrain.errors import InputError, LostError
from rltrain.rollout.episode_worker import HEARTBEAT_S, CallEvent, Emit
from rltrain.rollout.interruptible import INTERRUPT_SIGNAL
from rltrain.rpc.client import ProcessClient
from rltrain.rpc.messages import DiedError

_GRACE_S = 2.0
"""How long a worker has to stop a call."""


@dataclass(eq=False)
class RemoteCall:
    """What the driver has heard about a call of an episode's method."""

    number: int
    began_at: float | None = None
    on_main: bool = False
    returned: bool = False

    @property
    def is_running(self) -> bool:
        return self.began_at is not None and not self.returned


class EpisodeProcess:
    """One worker process. Any thread's event loop may use it, also while it is still starting."""

    def __init__(self, startup: bytes, silence_s: float) -> None:
        # A proxy would be sent the policy's conversations, and could not reach the endpoint.
        bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        bypassed = bypassed if bypassed == "*" else ",".join(filter(None, [bypassed, "127.0.0.1"]))
        self.client = ProcessClient(startup, {"no_proxy": bypassed, "NO_PROXY": bypassed}, name="episodes")
        self._calls: set[RemoteCall] = set()
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._pid: int | None = None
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
        heartbeat = self.client.call("heartbeat", silence_s, on_event=self._on_heartbeat)
        heartbeat.add_done_callback(lambda done: self._on_end(done.exception()))

    @contextmanager
    def calling(
        self, episode: int, method: str, arguments: tuple[Any, ...], on_event: Emit
    ) -> Iterator[tuple[RemoteCall, asyncio.Future[Any]]]:
        """A call and its result. Within the block, `on_event` gets the call's events on this thread's event loop."""
        call, loop = RemoteCall(next(self._numbers)), asyncio.get_running_loop()

        def hear(event: CallEvent, value: Any) -> None:
            self.heard_at = monotonic()
            if event is CallEvent.BEGAN:
                call.began_at, call.on_main = self.heard_at, value
            else:
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(lambda: on_event(event, value) if call in self._calls else None)

        with self._lock:
            reply = self.client.call("run", call.number, episode, method, arguments, on_event=hear)
            self._calls.add(call)
        reply.add_done_callback(partial(self._on_reply, call))
        try:
            yield call, _on_this_loop(reply)
        finally:
            with self._lock:
                self._calls.remove(call)

    def is_held_up(self, call: RemoteCall) -> bool:
        """Whether the process has fallen silent with another call on its main thread, which may hold the GIL."""
        with self._lock:
            on_main = [other for other in self._calls if other.on_main and other.is_running]
        # An earlier one has ended there, but could not say so.
        latest = max(on_main, key=lambda other: other.began_at or 0, default=call)
        return latest is not call and monotonic() - (self.heard_at or 0) > 2 * HEARTBEAT_S

    async def stop(self, call: RemoteCall) -> bool:
        """Ends a call and its children. Returns false if the whole process had to go."""
        stopping = self.client.call("stop", call.number)
        if call.on_main and call.is_running and INTERRUPT_SIGNAL and self._pid and not self.end:
            with suppress(psutil.Error):
                psutil.Process(self._pid).send_signal(INTERRUPT_SIGNAL)
        await asyncio.wait([_on_this_loop(stopping)], timeout=_GRACE_S)
        if stopping.done() and not stopping.exception():
            ended, had_children = stopping.result()
            if ended or not call.on_main:
                self.is_retired |= had_children or not ended
                return True
        self.kill("its process was killed, since a call in it could not be stopped")
        return False

    def kill(self, why: str = "its process was closed") -> None:
        with self._lock:
            if self.end:
                return
            self.running_at_end = sum(call.is_running for call in self._calls)
            self.is_retired, self.end = True, why
        self.client.kill(why)

    def _on_heartbeat(self, pid: int) -> None:
        self._pid, self.heard_at = pid, monotonic()

    def _on_reply(self, call: RemoteCall, reply: Future[Any]) -> None:
        error = reply.exception()
        if isinstance(error, DiedError | InputError):
            self._on_end(error)
        elif not isinstance(error, LostError):  # The code of a call that was cancelled may still be running.
            self.heard_at, call.returned = monotonic(), True

    def _on_end(self, error: BaseException | None) -> None:
        if self.heard_at is None and not self.end:
            is_explained = isinstance(error, InputError)
            self.refusal = str(error) if is_explained else f"The code of the episodes did not load: {error}."
        self.kill(str(error))


def _on_this_loop(reply: Future[Any]) -> asyncio.Future[Any]:
    future = asyncio.wrap_future(reply)
    future.add_done_callback(lambda done: done.exception())  # Else asyncio would print one that comes too late.
    return future
