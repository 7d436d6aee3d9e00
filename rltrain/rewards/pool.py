"""Runs one function, environment or reward model in worker processes, each call under a deadline."""

import asyncio
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from rltrain.rewards.call import RewardCall
from rltrain.rewards.outcome import RewardOutcome
from rltrain.rewards.process import RewardProcess, SharedRewardProcess
from rltrain.rewards.sources import ModelSource, RewardSource
from rltrain.rewards.worker import RewardWorker
from rltrain.rpc.client import ProcessClient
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
        # The worker's own limit is the later one, since ours gives the better message.
        self._startup = pack_startup("env.id", RewardWorker, source, timeout_s=start_timeout_s + 2)
        self._workers = [RewardProcess(self._startup, start_timeout_s, self._closed) for _ in range(workers)]
        self._idle: queue.LifoQueue[RewardProcess] = queue.LifoQueue()
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="reward")
        self._lock = threading.Lock()
        self._shared: list[SharedRewardProcess] = []
        """For an async reward. Only the last takes calls."""
        self.per_group = self._is_async = False

    def start(self) -> Future[None]:
        return self._threads.submit(self._start)

    def _start(self) -> None:
        first = self._workers[-1]
        self.per_group, self._is_async = first.start()
        if self._is_async and first.client:
            self._shared, first.client = [SharedRewardProcess(first.client, self._timeout_s)], None
        for worker in self._workers:
            self._idle.put(worker)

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
            self._shared = [*alive, SharedRewardProcess(ProcessClient(self._startup, name="reward"), self._timeout_s)]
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
