"""Runs one function, environment or reward model in worker processes, each call under a deadline."""

import asyncio
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from rltrain.errors import InputError, LostError
from rltrain.rewards.call import RewardCall
from rltrain.rewards.outcome import RewardOutcome
from rltrain.rewards.sources import ModelSource, RewardSource
from rltrain.rewards.worker import RewardWorker, Traits, failed
from rltrain.rpc.client import ProcessClient, complete
from rltrain.rpc.startup import pack_startup
from rltrain.types import Failure

# For a worker's imports and a model's download, which do not count against a call's deadline.
_START_TIMEOUT_S = 300.0
_MODEL_START_TIMEOUT_S = 3600.0
_WAIT_S = 0.25
"""For a busy worker, before another is started. A start takes longer than that, and 50 MiB."""


class WorkerPool:
    """The worker processes of one reward.

    `start` starts one, to refuse a reward that cannot load. The others start when calls have to wait.
    A call that has a worker to itself holds one of `slots`, which several pools may share.
    """

    def __init__(self, source: RewardSource, timeout_s: float, workers: int, slots: threading.Semaphore) -> None:
        self._timeout_s, self._slots, self._closed = timeout_s, slots, threading.Event()
        self.is_model = isinstance(source, ModelSource)
        start_timeout_s = _MODEL_START_TIMEOUT_S if self.is_model else _START_TIMEOUT_S
        # The worker's own limit is the later one, since ours gives the better message.
        self._startup = pack_startup("env.id", RewardWorker, source, timeout_s=start_timeout_s + 2)
        self._workers = [_RewardProcess(self._startup, start_timeout_s, self._closed) for _ in range(workers)]
        self._idle: queue.LifoQueue[_RewardProcess] = queue.LifoQueue()
        self._unused = self._workers[:-1]
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="reward")
        self._lock = threading.Lock()
        self._shared: list[_SharedRewardProcess] = []
        """For an async reward. Only the last takes calls."""
        self.per_group = self._is_async = False

    def start(self) -> Future[None]:
        return self._threads.submit(self._start)

    def _start(self) -> None:
        first = self._workers[-1]
        self.per_group, self._is_async = first.start()
        if self._is_async and first.client:
            self._shared, first.client = [_SharedRewardProcess(first.client, self._timeout_s)], None
        self._idle.put(first)

    async def score(self, calls: Sequence[RewardCall]) -> list[RewardOutcome]:
        """One call, or those of a group if it is `per_group`."""
        if self._is_async and (sent := self._send(calls)) and (outcomes := await asyncio.wrap_future(sent)):
            return outcomes
        # If some async call crashed or blocked the shared process, running each alone shows which.
        return await asyncio.wrap_future(self._threads.submit(self._call, calls))

    def _send(self, calls: Sequence[RewardCall]) -> Future[list[RewardOutcome] | None] | None:
        with self._lock:
            if (sent := self._shared[-1].send(calls)) or self._closed.is_set():
                return sent
            alive = [shared for shared in self._shared if not shared.client.is_gone]
            self._shared = [*alive, _SharedRewardProcess(ProcessClient(self._startup, name="reward"), self._timeout_s)]
            return self._shared[-1].send(calls)

    def _call(self, calls: Sequence[RewardCall]) -> list[RewardOutcome]:
        worker = self._take()
        try:
            with self._slots:
                return worker.score(calls, self._timeout_s * (len(calls) if self.is_model else 1))
        finally:
            self._idle.put(worker)

    def _take(self) -> "_RewardProcess":
        with suppress(queue.Empty):
            return self._idle.get(timeout=_WAIT_S)
        with suppress(IndexError):
            return self._unused.pop()
        return self._idle.get()

    def stop(self) -> None:
        """Ends the calls that are running, and so frees their slots."""
        with self._lock:
            self._closed.set()
        for worker in self._workers:
            worker.close()
        for shared in self._shared:
            shared.client.close()

    def close(self) -> None:
        self.stop()
        self._threads.shutdown(cancel_futures=True)
        self.stop()  # A worker may have finished its start meanwhile.


class _RewardProcess:
    """A worker that takes one call at a time. It is killed when a call overruns, and starts again for the next."""

    def __init__(self, startup: bytes, start_timeout_s: float, closed: threading.Event) -> None:
        self._startup, self._start_timeout_s, self._closed = startup, start_timeout_s, closed
        self.client: ProcessClient | None = None

    def start(self) -> Traits:
        self.client = ProcessClient(self._startup, name="reward")
        try:
            traits: Traits = self._call(self._start_timeout_s, "traits")
        except (TimeoutError, LostError) as error:
            raise InputError(f"The reward did not load: {error}.") from None
        return traits

    def score(self, calls: Sequence[RewardCall], timeout_s: float) -> list[RewardOutcome]:
        try:
            if self.client is None:
                self.start()
            outcomes: list[RewardOutcome] = self._call(timeout_s, "score", calls, timeout_s)
        except TimeoutError as error:
            return failed(calls, Failure.TIMEOUT, str(error))
        except (InputError, LostError) as error:
            return failed(calls, Failure.ERROR, str(error), excused=True)
        return outcomes

    def close(self) -> None:
        """With whatever the reward has started. A call under way fails."""
        if client := self.client:
            client.close()

    def _call(self, timeout_s: float, method: str, *args: Any) -> Any:
        assert self.client
        reply = self.client.call(method, *args)
        try:
            return reply.result(0 if self._closed.is_set() else timeout_s)
        except Exception as error:
            self.close()
            self.client = None
            if isinstance(error, TimeoutError):
                raise TimeoutError(f"it was killed after {timeout_s:g} s") from None
            raise


class _SharedRewardProcess:
    """A worker in which the calls of an async reward overlap. The worker keeps their deadlines.

    After a call overruns, it takes no more, and is killed once the rest have ended, with what the call left behind.
    """

    def __init__(self, client: ProcessClient, timeout_s: float) -> None:
        self.client, self._timeout_s, self._lock = client, timeout_s, threading.Lock()
        self._running, self._is_retired = 0, False
        self._watching = self.client.call("watch_loop", timeout_s)
        self._watching.add_done_callback(lambda _: self.client.kill())

    def send(self, calls: Sequence[RewardCall]) -> Future[list[RewardOutcome] | None] | None:
        """None if it takes no more. The result is None if the calls were lost, perhaps through another's fault."""
        with self._lock:
            if self._is_retired or self._watching.done():
                return None
            reply = self.client.call("score_async", calls, self._timeout_s)
            self._running += 1
        reply.add_done_callback(partial(self._finish, result := Future[Any]()))
        return result

    def _finish(self, result: Future[list[RewardOutcome] | None], reply: Future[list[RewardOutcome] | None]) -> None:
        outcomes = None if reply.exception() else reply.result()
        with self._lock:
            self._running -= 1
            self._is_retired |= outcomes is None or outcomes[0].failure is Failure.TIMEOUT
            is_spent = self._is_retired and not self._running
        if is_spent:
            self.client.kill()
        complete(result, lambda: outcomes)
