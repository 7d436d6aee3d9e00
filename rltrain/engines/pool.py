"""An engine made of servers in other processes. It routes requests, updates the servers, and replaces lost ones."""

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rltrain.data.order import derive_seed
from rltrain.engines.client import Replica
from rltrain.errors import LostError, RltrainError, RunStoppedError
from rltrain.rpc.client import RpcClient
from rltrain.types import Completion, Request
from rltrain.weight_sync.buckets import SyncManifest, WeightSender
from rltrain.weight_sync.sender import BucketSender, Receiver

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class Updates:
    """How a pool that is not frozen gets its weights."""

    host: str = "127.0.0.1"
    through_cpu: bool = False
    rest_trainer: Callable[[], None] | None = None
    """Where the trainer shares the servers' devices: makes it give them up."""


class EnginePool:
    """Its state lives on an event loop in its own thread. `generate` may be called from any other loop.

    An answer that new weights interrupt goes on under them, so each token is sampled by the version that it records,
    with nothing in the cache from another. An answer whose server is lost starts again from its last interruption.
    """

    def __init__(
        self,
        launchers: Mapping[str, Callable[[], RpcClient]],
        updates: Updates | None,
        timeout_s: float,
        max_restarts: int,
    ) -> None:
        self._launchers, self._updates = launchers, updates
        self._timeout_s, self._max_restarts = timeout_s, max_restarts
        self._rest_trainer = updates.rest_trainer if updates else None
        self._replicas: dict[str, Replica] = {}
        self._starts: list[asyncio.Task[None]] = []
        self._losses = Counter[str]()
        self._failure: RltrainError | None = None
        self._sender: BucketSender | None = None
        self._checksums: Mapping[str, int] = {}
        self._paused = self._asleep = self._closed = False
        self._changed, self._turn = asyncio.Event(), asyncio.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True, name="engine-pool")
        self._thread.start()

    def launch(self) -> None:
        """Starts the servers, and does not wait for them."""
        self._loop.call_soon_threadsafe(self._launch_missing)

    def await_launch(self) -> None:
        self._run(self._launched())

    async def generate(self, request: Request) -> Completion:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._generate(request), self._loop))

    def sender(self) -> WeightSender:
        return self._run(self._begin_update())

    def accept(self, receipt: SyncManifest, probe: Request) -> Mapping[str, Completion]:
        return self._run(self._finish_update(receipt, probe))

    @property
    def needs_weights(self) -> bool:
        return self._updates is not None and any(replica.failure for replica in list(self._replicas.values()))

    def sleep(self) -> None:
        """Leaves shared devices to the trainer. The next request takes them back."""
        self._run(self._sleep())

    def close(self) -> None:
        self._run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _generate(self, request: Request) -> Completion:
        answer = Completion([], [], [], stop_reason=None)
        while answer.stop_reason is None:
            rest = request
            if begun := len(answer.token_ids):
                seed = derive_seed(request.seed, begun)
                rest = replace(request, token_ids=request.token_ids + answer.token_ids, seed=seed, begun=begun)
            with suppress(LostError):
                answer = answer.followed_by(await (await self._choose(request.group)).ask(rest))
        return answer

    async def _choose(self, group: int) -> Replica:
        """The server that has the group's prompt cached, or else the least busy."""
        while True:
            if self._failure:
                raise self._failure
            serving = [replica for replica in self._replicas.values() if replica.serving]
            if self._paused or not serving:
                await self._changed.wait()
            elif self._asleep:
                await asyncio.shield(self._wake())
            else:
                return min(serving, key=lambda replica: (not replica.groups.get(group), replica.load))

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _launch_missing(self) -> None:
        for name, launch in self._launchers.items():
            if name not in self._replicas or self._replicas[name].failure:
                self._replicas[name] = replica = Replica(name, launch(), self._timeout_s, self._lost)
                self._starts.append(asyncio.create_task(self._start(replica)))

    async def _launched(self) -> None:
        await asyncio.gather(*self._starts)
        if self._failure:
            raise self._failure

    async def _start(self, replica: Replica) -> None:
        with suppress(LostError, RltrainError):
            await replica.start()
            replica.serving = self._updates is None
            self._announce()

    def _lost(self, replica: Replica) -> None:
        name, failure = replica.name, replica.failure
        if self._closed or self._failure:
            return
        self._losses[name] += 1
        if isinstance(failure, RltrainError):
            self._failure = failure
        elif not replica.places and self._losses[name] == 1:
            self._failure = RunStoppedError(f"Engine {name} did not start: {failure}.")
        elif self._losses[name] > self._max_restarts:
            self._failure = RunStoppedError(
                f"Engine {name} was lost: {failure}. It has used up cluster.max_restarts={self._max_restarts}."
            )
        else:
            log.warning(f"Engine {name} was lost: {failure}. Restarting it, and reissuing its requests.")
            if self._updates is None:
                self._launch_missing()
        self._announce()

    async def _each(self, work: Callable[[Replica], Awaitable[T]]) -> dict[str, T]:
        """On every server at once. One that is lost on the way is left out."""
        results = {}

        async def one(replica: Replica) -> None:
            with suppress(LostError, RltrainError):
                results[replica.name] = await work(replica)

        await asyncio.gather(*(one(replica) for replica in self._replicas.values() if not replica.failure))
        if self._failure:
            raise self._failure
        return dict(sorted(results.items()))

    async def _sleep(self) -> None:
        async with self._turn:
            if self._rest_trainer and not self._asleep:
                await asyncio.gather(*self._starts)
                with suppress(RltrainError):  # It is raised below, once the others have made room for a last save.
                    await self._each(Replica.pause)  # Requests that were abandoned may still be running.
                await self._each(lambda replica: replica.call("sleep"))
                self._asleep = True

    async def _wake(self) -> None:
        async with self._turn:
            if self._rest_trainer and self._asleep:
                await asyncio.to_thread(self._rest_trainer)
                await self._each(lambda replica: replica.call("wake"))
                self._asleep = False

    async def _begin_update(self) -> BucketSender:
        assert self._updates
        while len(self._replicas) < len(self._launchers) or self.needs_weights or self._starts:
            if self._failure:
                raise self._failure
            if self._rest_trainer:  # A starting server measures the free memory.
                await asyncio.to_thread(self._rest_trainer)
            await self._wake()
            self._launch_missing()
            await asyncio.gather(*self._starts)
            self._starts.clear()
        self._paused = True
        await self._each(Replica.pause)
        await self._sleep()
        if self._rest_trainer:  # The servers' weights need room, and the trainer has to keep only what it sends.
            await asyncio.to_thread(self._rest_trainer)
        await self._each(lambda replica: replica.call("begin_update"))
        # A broadcast would wait for one that has just been lost.
        receivers = {name: Receiver(r.link, r.places) for name, r in self._replicas.items() if not r.failure}
        if self._sender is None or self._sender.receivers != receivers:
            self._sender = BucketSender(receivers, self._updates.host, self._timeout_s, self._updates.through_cpu)
        return self._sender

    async def _finish_update(self, receipt: SyncManifest, probe: Request) -> dict[str, Completion]:
        for name, cause in receipt.failures.items():
            self._replicas[name].lose(LostError(cause))
        checked = await self._each(lambda replica: replica.call("commit", receipt.version, receipt.checksums))
        for name, wrong in checked.items():
            if wrong:
                raise RunStoppedError(_name_the_fault(name, wrong, receipt, self._checksums))
        await self._wake()
        answers = await self._each(lambda replica: replica.ask(probe))
        for replica in self._replicas.values():
            replica.serving = replica.failure is None
        self._checksums, self._paused = receipt.checksums, False
        self._announce()
        return answers

    async def _close(self) -> None:
        self._closed = True
        for replica in self._replicas.values():
            replica.lose(LostError("the run has ended"))
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _name_the_fault(engine: str, wrong: list[str], sent: SyncManifest, before: Mapping[str, int]) -> str:
    changed = {name for name, value in sent.checksums.items() if before.get(name) != value}
    if len(wrong) == 1 or not changed or not changed <= set(wrong):
        others = f" and {len(wrong) - 1} more" if len(wrong) > 1 else ""
        fault = f"holds a corrupted tensor: {wrong[0]}{others} did not match the trainer's checksum"
    elif ".lora_" in wrong[0]:
        fault = "holds a stale adapter: the sync was dropped, and no changed tensor matches the trainer's checksum"
    else:
        fault = "holds stale weights: the sync was dropped, and no changed tensor matches the trainer's checksum"
    return f"The sampler check failed at version {sent.version}. Engine {engine} {fault}."
