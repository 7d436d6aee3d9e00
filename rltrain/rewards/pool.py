"""Runs one function, environment or reward model in worker processes, each call under a deadline."""

import asyncio
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from rltrain.errors import InputError
from rltrain.rewards.call import RewardCall
from rltrain.rewards.outcome import RewardOutcome
from rltrain.rewards.process import RewardProcess, SharedRewardProcess
from rltrain.rewards.sources import ModelSource, RewardSource
from rltrain.rewards.worker import RewardWorker
from rltrain.rpc.startup import pack_startup

# For a worker's imports and a model's download, which do not count against a call's deadline.
_START_TIMEOUT_S = 300.0
_MODEL_START_TIMEOUT_S = 3600.0


class WorkerPool:
    """The worker processes of one reward.

    `start` starts one, to refuse a reward that cannot load. The others start when they are needed.
    A call that has a worker to itself holds one of `slots`, which several pools may share.
    """

    def __init__(self, source: RewardSource, timeout_s: float, workers: int, slots: threading.Semaphore) -> None:
        self._timeout_s, self._slots, self._closed = timeout_s, slots, threading.Event()
        self.is_model = isinstance(source, ModelSource)
        start_timeout_s = _MODEL_START_TIMEOUT_S if self.is_model else _START_TIMEOUT_S
        startup = pack_startup("env.id", RewardWorker, source)
        self._new_worker = partial(RewardProcess, startup, start_timeout_s, self._closed)
        self._workers = [self._new_worker() for _ in range(workers)]
        self._idle: queue.LifoQueue[RewardProcess] = queue.LifoQueue()
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="reward")
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="reward-requests")
        self._shared: list[SharedRewardProcess] = []
        """For an async reward. Only the last takes calls."""
        self._starting: RewardProcess | None = None
        self.per_group = self._is_async = False

    def start(self) -> Future[None]:
        return self._sender.submit(self._start)

    def _start(self) -> None:
        first = self._workers[-1]
        self.per_group, self._is_async = first.start()
        if self._is_async:
            self._shared.append(SharedRewardProcess(first, self._timeout_s))
            self._workers[-1] = self._new_worker()
        for worker in self._workers:
            self._idle.put(worker)

    async def score(self, calls: Sequence[RewardCall]) -> list[RewardOutcome]:
        """One call, or those of a group if it is `per_group`."""
        if self._is_async:
            sent = await asyncio.wrap_future(self._sender.submit(self._send, calls))
            if sent and (outcomes := await asyncio.wrap_future(sent)):
                return outcomes
            # Some call crashed or blocked the shared process. Running each alone shows which.
        return await asyncio.wrap_future(self._threads.submit(self._call, calls))

    def _send(self, calls: Sequence[RewardCall]) -> Future[list[RewardOutcome] | None] | None:
        if sent := self._shared[-1].send(calls):
            return sent
        self._starting = self._new_worker()
        try:
            self._starting.start()
        except InputError:
            return None
        alive = [shared for shared in self._shared if not shared.client.is_gone]
        self._shared = [*alive, SharedRewardProcess(self._starting, self._timeout_s)]
        return self._shared[-1].send(calls)

    def _call(self, calls: Sequence[RewardCall]) -> list[RewardOutcome]:
        worker = self._idle.get()
        try:
            with self._slots:
                return worker.score(calls, self._timeout_s * (len(calls) if self.is_model else 1))
        finally:
            self._idle.put(worker)

    def stop(self) -> None:
        """Ends the calls that are running, and so frees their slots."""
        self._closed.set()
        for worker in filter(None, [*self._workers, self._starting]):
            worker.close()
        for shared in self._shared:
            shared.client.close()

    def close(self) -> None:
        self.stop()
        for threads in (self._sender, self._threads):
            threads.shutdown(cancel_futures=True)
        self.stop()  # A worker may have finished its start meanwhile.
