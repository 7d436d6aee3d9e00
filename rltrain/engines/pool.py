"""An engine made of servers in other processes."""

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from rltrain.data.order import derive_seed
from rltrain.engines.client import EngineClient
from rltrain.errors import LostError, RltrainError, RunStoppedError
from rltrain.rpc.client import RpcClient
from rltrain.types import Completion, Request
from rltrain.weight_sync.buckets import SyncTarget

log = logging.getLogger(__name__)
T = TypeVar("T")


class EnginePool:
    """Routes each request to one of several servers, and replaces those that are lost.

    A response that a weight sync interrupts goes on under the new weights, so each token is sampled by the version that
    it records, with nothing in the cache from another. One whose server is lost starts again from its last
    interruption.

    The servers of a `synced` pool serve only after a weight sync, which also replaces them. Where the trainer shares
    their devices, `rest_trainer` makes it give them up. The pool's state lives on an event loop in its own thread.
    """

    def __init__(
        self,
        launchers: Mapping[str, Callable[[], RpcClient]],
        timeout_s: float,
        max_restarts: int,
        synced: bool = False,
        rest_trainer: Callable[[], None] | None = None,
    ) -> None:
        self._launchers, self.timeout_s, self._max_restarts = launchers, timeout_s, max_restarts
        self._synced, self._rest_trainer = synced, rest_trainer
        self._clients: dict[str, EngineClient] = {}
        self._starts: list[asyncio.Task[None]] = []
        self._losses = Counter[str]()
        self._failure: RltrainError | None = None
        self._paused = self._asleep = self._closed = False
        self._changed, self._handing_over = asyncio.Event(), asyncio.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True, name="engine-pool")
        self._thread.start()

    # Sampling

    async def generate(self, request: Request) -> Completion:
        """May be called from any event loop."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._generate(request), self._loop))

    async def _generate(self, request: Request) -> Completion:
        completion = Completion([], [], [], stop_reason=None)
        while completion.stop_reason is None:
            rest = request
            if begun := len(completion.token_ids):
                seed = derive_seed(request.seed, begun)
                rest = replace(request, token_ids=request.token_ids + completion.token_ids, seed=seed, begun=begun)
            client = await self._choose(request.group)
            with suppress(LostError):
                completion = completion.followed_by(await client.generate(rest))
        return completion

    async def _choose(self, group: int) -> EngineClient:
        """The server that has the group's prompt cached, or else the least busy."""
        while not self._failure:
            serving = [client for client in self._clients.values() if client.serving]
            if self._paused or not serving:
                await self._changed.wait()
            elif self._asleep:
                await asyncio.shield(self._wake())
            else:
                return min(serving, key=lambda client: (not client.groups[group], client.load))
        raise self._failure

    # Starting, replacing and ending servers

    def launch(self) -> None:
        """Starts the servers, and does not wait for them."""
        self._loop.call_soon_threadsafe(self._launch_missing)

    def await_launch(self) -> None:
        self._run(self._await_starts())

    def close(self) -> None:
        self._run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _launch_missing(self) -> None:
        for name, launch in self._launchers.items():
            if name not in self._clients or self._clients[name].failure:
                self._clients[name] = client = EngineClient(name, launch(), self.timeout_s, self._on_loss)
                self._starts.append(asyncio.create_task(self._start(client)))

    async def _start(self, client: EngineClient) -> None:
        with suppress(LostError, RltrainError):
            await client.start()
            client.serving = not self._synced
            self._notify()

    async def _await_starts(self) -> None:
        await asyncio.gather(*self._starts)
        if self._failure:
            raise self._failure

    def _on_loss(self, client: EngineClient) -> None:
        name, failure = client.name, client.failure
        if self._closed or self._failure:
            return
        self._losses[name] += 1
        if isinstance(failure, RltrainError):
            self._failure = failure
        elif not client.devices and self._losses[name] == 1:
            self._failure = RunStoppedError(f"Engine {name} did not start: {failure}.")
        elif self._losses[name] > self._max_restarts:
            self._failure = RunStoppedError(
                f"Engine {name} was lost: {failure}. It has used up cluster.max_restarts={self._max_restarts}."
            )
        else:
            log.warning(f"Engine {name} was lost: {failure}. Restarting it, and reissuing its requests.")
            if not self._synced:
                self._launch_missing()
        self._notify()

    async def _close(self) -> None:
        self._closed = True
        for client in self._clients.values():
            client.lose(LostError("the run has ended"))
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    # Sharing devices with the trainer

    def sleep(self) -> None:
        """Leaves shared devices to the trainer. The next request takes them back."""
        self._run(self._sleep())

    async def _sleep(self) -> None:
        async with self._handing_over:
            if self._rest_trainer and not self._asleep:
                await asyncio.gather(*self._starts)
                with suppress(RltrainError):  # It is raised below, once the others have made room for a last save.
                    await self._each(EngineClient.pause)  # Requests that were abandoned may still be running.
                await self._each(lambda client: client.call("sleep"))
                self._asleep = True

    async def _wake(self) -> None:
        async with self._handing_over:
            if self._asleep:
                await self._make_room()
                await self._each(lambda client: client.call("wake"))
                self._asleep = False

    async def _make_room(self) -> None:
        if self._rest_trainer:
            await asyncio.to_thread(self._rest_trainer)

    # What `weight_sync.transfer` calls

    @property
    def has_lost_servers(self) -> bool:
        return any(client.failure for client in list(self._clients.values()))

    def pause(self) -> None:
        """Replaces lost servers, interrupts the requests under way, and holds all requests back until `resume`."""
        self._run(self._pause())

    def call_each(self, method: str, *args: Any) -> dict[str, Any]:
        """Each server's result, by its name."""
        return self._run(self._each(lambda client: client.call(method, *args)))

    def targets(self) -> dict[str, SyncTarget]:
        clients = self._clients.items()
        return {name: SyncTarget(client.rpc, client.devices) for name, client in clients if not client.failure}

    def drop(self, server: str, cause: str) -> None:
        """Treats that server as lost."""
        self._loop.call_soon_threadsafe(self._clients[server].lose, LostError(cause))

    def resume(self, probe: Request) -> dict[str, Completion]:
        """Has each server complete `probe`, before any other request."""
        return self._run(self._resume(probe))

    async def _pause(self) -> None:
        while len(self._clients) < len(self._launchers) or self.has_lost_servers or self._starts:
            if self._failure:
                raise self._failure
            await self._make_room()  # A starting server measures the free memory.
            await self._wake()
            self._launch_missing()
            await self._await_starts()
            self._starts.clear()
        self._paused = True
        await self._each(EngineClient.pause)
        await self._sleep()
        await self._make_room()  # The servers' weights need it, and the trainer has to keep only what it sends.

    async def _resume(self, probe: Request) -> dict[str, Completion]:
        await self._wake()
        completions = await self._each(lambda client: client.generate(probe))
        for client in self._clients.values():
            client.serving = client.failure is None
        self._paused = False
        self._notify()
        return completions

    # The event loop

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _notify(self) -> None:
        """Has the requests that wait for a server look again."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def _each(self, work: Callable[[EngineClient], Awaitable[T]]) -> dict[str, T]:
        """On every server at once. One that is lost on the way is left out."""
        results = {}

        async def one(client: EngineClient) -> None:
            with suppress(LostError, RltrainError):
                results[client.name] = await work(client)

        await asyncio.gather(*(one(client) for client in self._clients.values() if not client.failure))
        if self._failure:
            raise self._failure
        return dict(sorted(results.items()))
