"""A process that scores responses, so that a reward that hangs or crashes can be ended alone."""

import asyncio
import inspect
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from rlgym import names
from rlgym.arguments import copy_args
from rltrain.compat.rewards import stand_in_for_slime
from rltrain.rewards.call import RewardCall
from rltrain.rewards.function import RewardFunction, SlimeFunction, read_list, read_score
from rltrain.rpc.processes import exit_unless_renewed
from rltrain.rpc.server import RpcServer
from rltrain.types import Failure
from rltrain.user_code.env_instances import EnvInstances, EnvSpec, seed_generators
from rltrain.user_code.errors import locate, user_code_errors
from rltrain.user_code.failures import TooLongError, is_excused

_BEAT_S = 0.1
_GRACE_S = 2.0
_THREADS = 256


@dataclass(frozen=True)
class Outcome:
    score: float | None = None
    parts: dict[str, float] = field(default_factory=dict)
    failure: Failure | None = None
    detail: str = ""
    final: bool = False
    """A rollout function gave the score, so nothing but the length penalty is added to it."""
    excused: bool = False
    """The failure is not the response's fault, so the response is left out of training."""
    refused: bool = False
    """A judge or a reward model works, but does not take this response, such as for its length."""

    @classmethod
    def of_error(cls, error: BaseException) -> "Outcome":
        refused = isinstance(error, TooLongError)
        return cls(failure=Failure.ERROR, detail=locate(error), excused=is_excused(error), refused=refused)


class Traits(NamedTuple):
    per_group: bool
    is_async: bool


class Scorer(Protocol):
    per_group: bool
    """Whether it takes a whole group and returns a list. Otherwise it is given one response at a time."""
    is_async: bool

    def __call__(self, calls: Sequence[RewardCall]) -> Any: ...


@dataclass(frozen=True)
class FunctionSource:
    key: str
    """The section that names it, for messages."""
    function: str
    args: dict[str, Any]
    columns: frozenset[str]
    has_answers: bool

    def load(self) -> Scorer:
        stand_in_for_slime()
        with user_code_errors(f"{self.key}.function"):
            if SlimeFunction.fits(loaded := names.load(self.function)):
                return SlimeFunction(loaded, copy_args(self.args))
            function = RewardFunction(loaded, copy_args(self.args))
        function.check(self.key, self.columns, self.has_answers)
        return function


@dataclass(frozen=True)
class EnvSource:
    spec: EnvSpec

    def load(self) -> Scorer:
        with user_code_errors("env.id"):
            return _EnvScorer(EnvInstances(self.spec))


@dataclass(frozen=True)
class ModelSource:
    key: str
    path: str
    device: str

    def load(self) -> Scorer:
        with user_code_errors(f"{self.key}.model"):
            # By name, so that only this worker loads torch.
            model: Scorer = names.load("rltrain.rewards.model:RewardModel")(self.key, self.path, self.device)
        return model


Source = FunctionSource | EnvSource | ModelSource


class _EnvScorer:
    """For episodes that have not called their environment yet, so that it can be made here."""

    def __init__(self, instances: EnvInstances) -> None:
        self._instances, self.per_group = instances, False
        self.is_async = inspect.iscoroutinefunction(instances.example.score)

    def __call__(self, calls: Sequence[RewardCall]) -> Any:
        [call] = calls
        instance = self._instances.make(call.task, call.seed)
        result = instance.env.score(call.response, call.task)

        async def later() -> Any:
            score = await result  # type: ignore[misc]
            return await self(calls) if self._instances.was_disturbed(instance) else score

        if inspect.iscoroutine(result):
            return later()
        return self(calls) if self._instances.was_disturbed(instance) else result


def failed(calls: Sequence[RewardCall], failure: Failure, detail: str, excused: bool = False) -> list[Outcome]:
    return [Outcome(failure=failure, detail=detail, excused=excused) for _ in calls]


def _begin(scorer: Scorer, calls: Sequence[RewardCall]) -> Any:
    seed_generators(calls[0].seed)
    return scorer(calls)


def _read(scorer: Scorer, result: Any, count: int) -> list[Outcome]:
    def read_one(item: Any) -> Outcome:
        if isinstance(item, Exception):
            return Outcome.of_error(item)
        try:
            return Outcome(*read_score(item))
        except ValueError as error:
            return read_one(error)

    return list(map(read_one, read_list(result, count) if scorer.per_group else [result]))


class RewardWorker(RpcServer):
    """The server of one reward. It gets either calls of `score`, or one of `watch_loop` and those of `score_async`."""

    def __init__(self, source: Source) -> None:
        self._scorer = source.load()
        self._runner = asyncio.Runner()  # One for all calls: an HTTP client or a semaphore binds to the first it meets.
        self._blocked_s = 0.0
        """How long calls have kept the event loop from running, in all."""

    def traits(self) -> Traits:
        return Traits(self._scorer.per_group, self._scorer.is_async)

    def score(self, calls: Sequence[RewardCall], timeout_s: float) -> list[Outcome]:
        """The caller keeps the deadline, by killing the process."""
        exit_unless_renewed(timeout_s + _GRACE_S)
        try:
            result = _begin(self._scorer, calls)
            return _read(self._scorer, self._runner.run(result) if inspect.iscoroutine(result) else result, len(calls))
        except BaseException as error:  # No signal raises one here.
            return [Outcome.of_error(error)] * len(calls)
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

    async def score_async(self, calls: Sequence[RewardCall], timeout_s: float) -> list[Outcome] | None:
        """None where other calls may have used up this one's time, so that it is run again alone."""
        began, blocked_s = time.monotonic(), self._blocked_s

        async def attempt() -> list[Outcome]:
            try:
                return _read(self._scorer, await _begin(self._scorer, calls), len(calls))
            except BaseException as error:
                return [Outcome.of_error(error)] * len(calls)

        task = asyncio.create_task(attempt())
        await asyncio.wait([task], timeout=timeout_s)  # Unlike wait_for, this ends even if the call will not.
        if task.done():
            return task.result() if time.monotonic() - began <= timeout_s else None
        task.cancel()
        await asyncio.sleep(_BEAT_S)  # For `watch_loop` to count a block that has only just ended.
        was_crowded = self._blocked_s - blocked_s > timeout_s / 4
        return None if was_crowded else failed(calls, Failure.TIMEOUT, f"it was ended after {timeout_s:g} s")
