"""Chooses the worker process for each episode, and replaces those that are lost."""

import os
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rltrain.rollout.episode_process import EpisodeProcess
from rltrain.rollout.episode_spec import EpisodePlan
from rltrain.rollout.episode_worker import EpisodeWorker
from rltrain.rollout.slots import Slots
from rltrain.rpc.startup import pack_startup

RECOVERY_WORKERS = min(max(os.cpu_count() or 1, 4), 8)
"""How many take over the episodes of a worker that was lost, and how many episodes may each have one alone."""


class EpisodePool:
    """A run's episode workers, for any thread's event loop. The first starts at once, and others when needed."""

    def __init__(self, plan: EpisodePlan, silence_s: float) -> None:
        """A worker whose event loop does not run for `silence_s` ends itself."""
        self._startups = {alone: pack_startup("env.id", EpisodeWorker, plan, alone) for alone in (False, True)}
        self._silence_s = silence_s
        self._kept, self._lock, self._slots = plan.workers, threading.Lock(), Slots(RECOVERY_WORKERS)
        self._all: list[EpisodeProcess] = []
        self._shared = [self._start(alone=False)]
        self._spare: list[EpisodeProcess] = []

    @asynccontextmanager
    async def shared(self, width: int) -> AsyncIterator[EpisodeProcess]:
        """The least busy of up to `width` workers."""
        with self._lock:
            self._shared = [worker for worker in self._shared if not worker.is_retired]
            if len(self._shared) < width and all(worker.episodes for worker in self._shared):
                self._shared.append(self._start(alone=False))
            worker = min(self._shared[:width], key=lambda worker: worker.episodes)
            worker.episodes += 1
        try:
            yield worker
        finally:
            with self._lock:
                worker.episodes -= 1
                if not worker.episodes and (worker.is_retired or worker not in self._shared[: self._kept]):
                    worker.kill()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[EpisodeProcess]:
        """A worker with no other episode in it, so that whatever befalls it is this one's doing."""
        async with self._slots:
            with self._lock:
                worker = self._spare.pop() if self._spare else self._start(alone=True)
            try:
                yield worker
            finally:
                with self._lock:
                    if worker.is_retired or not self._slots.is_wanted():
                        worker.kill()
                    else:
                        self._spare.append(worker)

    def close(self) -> None:
        for worker in self._all:
            worker.kill()
        for worker in self._all:
            worker.client.close()

    def _start(self, alone: bool) -> EpisodeProcess:
        self._all = [worker for worker in self._all if not worker.client.is_gone]
        self._all.append(EpisodeProcess(self._startups[alone], self._silence_s))
        return self._all[-1]
