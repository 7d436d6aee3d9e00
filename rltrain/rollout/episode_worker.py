"""A process in which episodes run the user's code, so that none of it can freeze or crash the run.

It reads an `EpisodePlan`, then exchanges `(call's number, Event, value)` with the driver, which keeps the deadlines.
"""

import asyncio
import faulthandler
import itertools
import os
import pickle
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, BinaryIO

from rltrain.errors import InputError
from rltrain.rollout.hosted_episode import HostedEpisode, UserCode
from rltrain.rollout.interruptible import Call, Interrupted, MainThread, track_children
from rltrain.rollout.remote_policy import LimitError
from rltrain.rpc import processes
from rltrain.user_code.errors import locate, user_code_errors
from rltrain.user_code.failures import is_excused

BEAT_S = 0.25
_START_TIMEOUT_S = 3600.0
_THREADS = 256


class Event(Enum):
    CALL = auto()
    """From the driver: run a method of an episode."""
    STOP = auto()
    ANSWER = auto()
    """To an `ASK`."""
    FORGET = auto()
    """An episode is over."""

    BEAT = auto()
    """From the worker: its event loop runs, in the process with this id."""
    REFUSED = auto()
    """The user's code did not load."""
    BEGAN = auto()
    RETURNED = auto()
    RAISED = auto()
    STOPPED = auto()
    ASK = auto()
    """A rollout function asks the policy or calls a tool."""
    RECEIVED = auto()
    WITHDRAWN = auto()
    """The function gave up on what it asked."""
    LOST = auto()
    """The process has ended, or has disturbed a call."""


@dataclass(frozen=True)
class Raised:
    """An exception of the user's code, which itself may not survive a pipe."""

    detail: str
    excused: bool
    is_limit: bool


class _Server:
    def __init__(self, code: UserCode, alone: bool, main: MainThread, send: Callable[[int, Event, Any], None]) -> None:
        self._code, self._alone, self._main, self._send = code, alone, main, send
        self._episodes: dict[int, HostedEpisode] = {}
        self._calls: dict[int, Call] = {}
        self._asked: dict[int, Future[tuple[Any, Exception | None]]] = {}
        self._questions = itertools.count()
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self, requests: BinaryIO, silence_s: float, nowhere: int) -> None:
        loop = asyncio.get_running_loop()
        # The default has a few threads, for which calls of asyncio.to_thread would wait against their deadlines.
        loop.set_default_executor(ThreadPoolExecutor(_THREADS))

        def listen() -> None:
            while True:
                loop.call_soon_threadsafe(self._handle, *pickle.load(requests))

        _start_vital_thread(listen)
        while True:
            # For a freeze outside any call. This timer needs no GIL.
            faulthandler.dump_traceback_later(silence_s, exit=True, file=nowhere)
            self._send(0, Event.BEAT, os.getpid())
            await asyncio.sleep(BEAT_S)

    def _handle(self, number: int, event: Event, value: Any) -> None:
        if event is Event.FORGET:
            self._episodes.pop(value, None)
        elif event is Event.ANSWER:
            with suppress(KeyError, InvalidStateError):
                self._asked[value[0]].set_result(value[1:])
        elif event is Event.STOP:
            self._keep(asyncio.create_task(self._stop(number, self._calls.get(number))))
        else:
            call = self._calls[number] = Call(partial(self._send, number, Event.BEGAN))
            call.task = self._keep(asyncio.create_task(self._answer(number, call, *value)))
            call.task.add_done_callback(lambda _: call.was_interrupted or self._calls.pop(number, None))

    def _keep(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _answer(self, number: int, call: Call, key: int, method: str, arguments: bytes) -> None:
        def run(work: Callable[[], Any], is_async: bool = False, on_main: bool = False) -> Any:
            on_main = on_main or (self._alone and not self._main.running)
            return call.run(work, is_async, self._main if on_main else None)

        episode = self._episodes.setdefault(key, HostedEpisode(self._code))
        asking = [partial(self._ask, number)] if method == "play" else []
        try:
            result = await getattr(episode, method)(run, *asking, *pickle.loads(arguments))
            self._send(number, Event.RETURNED, pickle.dumps(result))
        except Interrupted:
            # The signal may have been meant for the call before. If not, a STOP is on its way.
            self._send(number, Event.LOST, "it was interrupted in place of another call")
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            self._send(number, Event.RAISED, Raised(locate(error), is_excused(error), _is_limit(error)))

    async def _stop(self, number: int, call: Call | None) -> None:
        ended = await call.stop() if call else True
        self._calls.pop(number, None)
        self._send(number, Event.STOPPED, (ended, bool(call and call.children)))

    async def _ask(self, number: int, kind: str, arguments: tuple[Any, ...]) -> Any:
        question, pickled = next(self._questions), pickle.dumps(arguments)
        answer = self._asked[question] = Future()
        self._send(number, Event.ASK, (question, kind, pickled))
        try:
            result, error = await asyncio.wrap_future(answer)
        except asyncio.CancelledError:
            self._send(number, Event.WITHDRAWN, question)
            raise
        finally:
            del self._asked[question]
        self._send(number, Event.RECEIVED, question)
        if error:
            raise error
        return result


def _is_limit(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_limit, error.exceptions))
    return isinstance(error, LimitError) or (error.__cause__ is not None and _is_limit(error.__cause__))


def _start_vital_thread(work: Callable[[], None]) -> None:
    def run() -> None:
        try:
            work()
        finally:
            processes.end_self()

    threading.Thread(target=run, daemon=True).start()


def main() -> None:
    requests, replies, nowhere = processes.take_pipes()
    writing, main_thread = threading.Lock(), MainThread()

    def send(number: int, event: Event, value: Any) -> None:
        message = pickle.dumps((number, event, value))
        sys.stdout.flush()
        with writing:
            replies.write(message)
            replies.flush()

    faulthandler.dump_traceback_later(_START_TIMEOUT_S, exit=True, file=nowhere)
    track_children()
    try:
        with user_code_errors("env.id"):
            plan, alone, silence_s = processes.read_first_message(requests)
        server = _Server(UserCode(plan), alone, main_thread, send)
    except InputError as error:
        return send(0, Event.REFUSED, str(error))
    # Not asyncio.run, which after a SystemExit in a task would wait for the other calls to end.
    _start_vital_thread(lambda: asyncio.new_event_loop().run_until_complete(server.serve(requests, silence_s, nowhere)))
    main_thread.serve()
