"""A process in which episodes run the user's code, so that none of it can freeze or crash the run.

The driver keeps the deadlines. It calls `EpisodeWorker` from `episode_process.py`.
"""

import asyncio
import itertools
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any, NoReturn

from rltrain.errors import AbandonedError
from rltrain.rollout.episode_spec import EpisodePlan
from rltrain.rollout.episode_state import EpisodeState, UserCode
from rltrain.rollout.interruptible import Interrupted, InterruptibleCall, MainThread, track_children
from rltrain.rollout.remote_policy import LimitError
from rltrain.rpc.processes import exit_unless_renewed
from rltrain.rpc.server import RpcServer
from rltrain.user_code.errors import locate
from rltrain.user_code.failures import is_excused

HEARTBEAT_S = 0.25
_THREADS = 256


class CallEvent(Enum):
    """What the driver hears about a call of an episode."""

    BEGAN = auto()
    """The user's code is about to run. The value says whether that is on the main thread."""
    REQUEST = auto()
    """A rollout function asks the policy or calls a tool."""
    RECEIVED = auto()
    """The function has got the response to a request."""
    WITHDRAWN = auto()
    """The function gave up on a request."""


Emit = Callable[[CallEvent, Any], None]


class EpisodeCodeError(Exception):
    """Stands for an exception of the user's code, which itself may not survive a pipe."""

    excused = False
    """It says nothing about the policy's response."""
    is_limit = False
    """It is, or comes from, a `LimitError`."""


class EpisodeWorker(RpcServer):
    """The server of many episodes at once or, if `alone`, of one at a time."""

    def __init__(self, plan: EpisodePlan, alone: bool) -> None:
        track_children()
        self._main, self._code, self._alone = MainThread(), UserCode(plan), alone
        self._episodes: dict[int, EpisodeState] = {}
        self._calls: dict[int, InterruptibleCall] = {}
        self._requests: dict[int, Future[tuple[Any, Exception | None]]] = {}
        self._request_numbers = itertools.count()

    def serve(self, dispatch: Callable[[], NoReturn]) -> NoReturn:
        threading.Thread(target=dispatch, daemon=True).start()
        self._main.serve()

    def pack_error(self, error: BaseException) -> Exception:
        if isinstance(error, Interrupted):
            # The signal may have been meant for the call before. If not, a `stop` is on its way.
            return AbandonedError("it was interrupted in place of another call")
        packed = EpisodeCodeError(locate(error))
        packed.excused, packed.is_limit = is_excused(error), _is_limit(error)
        return packed

    async def heartbeat(self, emit: Callable[[int], None], silence_s: float) -> None:
        """Never returns. Sends the process's id while the event loop runs, and ends the process if that stops."""
        # The default has a few threads, for which calls of asyncio.to_thread would wait against their deadlines.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        while True:
            exit_unless_renewed(silence_s)  # For a freeze outside any call.
            emit(os.getpid())
            await asyncio.sleep(HEARTBEAT_S)

    async def run(self, emit: Emit, number: int, episode: int, method: str, arguments: tuple[Any, ...]) -> Any:
        """Calls a method of an episode. `number` names the call for `stop`."""
        call = self._calls[number] = InterruptibleCall(partial(emit, CallEvent.BEGAN))

        def run_user_code(work: Callable[[], Any], is_async: bool = False, on_main: bool = False) -> Any:
            on_main = on_main or (self._alone and not self._main.running)
            return call.run(work, is_async, self._main if on_main else None)

        state = self._episodes.setdefault(episode, EpisodeState(self._code))
        ask = [partial(self._ask, emit)] if method == "call_function" else []
        try:
            return await getattr(state, method)(run_user_code, *ask, *arguments)
        finally:
            if not call.was_interrupted:
                self._calls.pop(number, None)

    async def stop(self, number: int) -> tuple[bool, bool]:
        """Returns whether the call has ended, and whether it had started processes."""
        call = self._calls.pop(number, None)
        return (await call.stop(), bool(call.children)) if call else (True, False)

    async def respond(self, request: int, result: Any, error: Exception | None) -> None:
        with suppress(KeyError, InvalidStateError):
            self._requests[request].set_result((result, error))

    async def forget(self, episode: int) -> None:
        self._episodes.pop(episode, None)

    async def _ask(self, emit: Emit, kind: str, arguments: tuple[Any, ...]) -> Any:
        # Pickled apart, so that what the driver cannot unpickle fails this request alone.
        request, pickled = next(self._request_numbers), pickle.dumps(arguments)
        response = self._requests[request] = Future()
        emit(CallEvent.REQUEST, (request, kind, pickled))
        try:
            result, error = await asyncio.wrap_future(response)
        except asyncio.CancelledError:
            emit(CallEvent.WITHDRAWN, request)
            raise
        finally:
            del self._requests[request]
        emit(CallEvent.RECEIVED, request)
        if error:
            raise error
        return result


def _is_limit(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_limit, error.exceptions))
    return isinstance(error, LimitError) or (error.__cause__ is not None and _is_limit(error.__cause__))
