"""A process that scores responses, so that a reward that hangs or crashes can be ended alone."""

import asyncio
import inspect
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from rltrain.rewards.call import RewardCall
from rltrain.rewards.function import read_list, read_score
from rltrain.rewards.outcome import RewardOutcome
from rltrain.rewards.sources import LoadedReward, RewardSource
from rltrain.rpc.processes import exit_unless_renewed
from rltrain.rpc.server import RpcServer
from rltrain.types import Failure
from rltrain.user_code.env_instances import seed_generators

_BEAT_S = 0.1
_GRACE_S = 2.0
_THREADS = 256


class Traits(NamedTuple):
    """How a reward is to be called, which is known only once it has loaded."""

    per_group: bool
    is_async: bool


def failed(calls: Sequence[RewardCall], failure: Failure, detail: str, excused: bool = False) -> list[RewardOutcome]:
    return [RewardOutcome(failure=failure, detail=detail, excused=excused) for _ in calls]


def _begin(scorer: LoadedReward, calls: Sequence[RewardCall]) -> Any:
    seed_generators(calls[0].seed)
    return scorer(calls)


def _read(scorer: LoadedReward, result: Any, count: int) -> list[RewardOutcome]:
    def read_one(item: Any) -> RewardOutcome:
        if isinstance(item, Exception):
            return RewardOutcome.of_error(item)
        try:
            return RewardOutcome(*read_score(item))
        except ValueError as error:
            return read_one(error)

    return list(map(read_one, read_list(result, count) if scorer.per_group else [result]))


class RewardWorker(RpcServer):
    """The server of one reward. It gets either calls of `score`, or one of `watch_loop` and those of `score_async`."""

    def __init__(self, source: RewardSource) -> None:
        self._scorer = source.load()
        self._runner = asyncio.Runner()  # One for all calls: an HTTP client or a semaphore binds to the first it meets.
        self._blocked_s = 0.0
        """How long calls have kept the event loop from running, in all."""

    def traits(self) -> Traits:
        return Traits(self._scorer.per_group, self._scorer.is_async)

    def score(self, calls: Sequence[RewardCall], timeout_s: float) -> list[RewardOutcome]:
        """The caller keeps the deadline, by killing the process."""
        exit_unless_renewed(timeout_s + _GRACE_S)
        try:
            result = _begin(self._scorer, calls)
            return _read(self._scorer, self._runner.run(result) if inspect.iscoroutine(result) else result, len(calls))
        except BaseException as error:  # No signal raises one here.
            return [RewardOutcome.of_error(error)] * len(calls)
        finally:
            exit_unless_renewed(None)

    async def watch_loop(self, timeout_s: float) -> None:
        """Never returns. Counts the time for which the event loop is blocked, and ends the process if that lasts."""
        # The default has a few threads, for which calls of asyncio.to_thread would wait against their deadlines.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        while True:
            exit_unless_renewed(timeout_s + _GRACE_S)
            due = time.monotonic() + _BEAT_S
            await asyncio.sleep(_BEAT_S)
            if (late := time.monotonic() - due) > _BEAT_S / 10:
                self._blocked_s += late

    async def score_async(self, calls: Sequence[RewardCall], timeout_s: float) -> list[RewardOutcome] | None:
        """None where other calls may have used up this one's time, so that it is run again alone."""
        began, blocked_s = time.monotonic(), self._blocked_s

        async def attempt() -> list[RewardOutcome]:
            try:
                return _read(self._scorer, await _begin(self._scorer, calls), len(calls))
            except BaseException as error:
                return [RewardOutcome.of_error(error)] * len(calls)

        task = asyncio.create_task(attempt())
        await asyncio.wait([task], timeout=timeout_s)  # Unlike wait_for, this ends even if the call will not.
        if task.done():
            return task.result() if time.monotonic() - began <= timeout_s else None
        task.cancel()
        await asyncio.sleep(_BEAT_S)  # For `watch_loop` to count a block that has only just ended.
        was_crowded = self._blocked_s - blocked_s > timeout_s / 4
        return None if was_crowded else failed(calls, Failure.TIMEOUT, f"it was ended after {timeout_s:g} s")
