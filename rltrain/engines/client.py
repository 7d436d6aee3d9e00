"""The driver's end of one engine server."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rltrain.errors import LostError, RltrainError
from rltrain.rpc.client import RpcClient
from rltrain.types import Completion, Request

# Requests that arrive this close together travel together, so that the server can batch them from the start.
_GATHER_S = 0.003


class EngineClient:
    """Sends requests to an `EngineServer` in batches, polls it for completions, and notices when it is lost.

    It lives on the pool's event loop, for as long as the server's process.
    """

    def __init__(self, name: str, rpc: RpcClient, timeout_s: float, on_loss: Callable[["EngineClient"], None]) -> None:
        self.name, self.rpc, self._timeout_s, self._on_loss = name, rpc, timeout_s, on_loss
        self.devices: list[str] = []
        self.serving = False
        """Whether the server holds the current weights."""
        self.failure: LostError | RltrainError | None = None
        self.groups = Counter[int]()
        """How many of each group's requests are pending."""
        self._ids = itertools.count()
        self._pending: dict[int, asyncio.Future[Completion]] = {}
        self._unsent: dict[int, Request] = {}
        self._aborted: list[int] = []
        self._has_news, self._flushing, self._last_progress = asyncio.Event(), asyncio.Lock(), 0.0

    @property
    def load(self) -> float:
        return len(self._pending) / len(self.devices)

    async def start(self) -> None:
        self.devices = await self.call("start")
        self._tasks = [asyncio.create_task(self._keep_sending()), asyncio.create_task(self._keep_polling())]

    async def generate(self, request: Request) -> Completion:
        if self.failure:
            raise self.failure
        if not self._pending:
            self._last_progress = time.monotonic()
        request_id = next(self._ids)
        self._pending[request_id], self._unsent[request_id] = asyncio.get_running_loop().create_future(), request
        self.groups[request.group] += 1
        self._has_news.set()
        try:
            return await self._pending[request_id]
        except asyncio.CancelledError:
            if self._unsent.pop(request_id, None) is None:
                self._aborted.append(request_id)
                self._has_news.set()
            raise
        finally:
            del self._pending[request_id]
            self.groups[request.group] -= 1

    async def pause(self) -> None:
        await self._flush()
        await self.call("pause")

    async def call(self, method: str, *args: Any) -> Any:
        """Calls the server's method. If that fails or takes too long, the server is lost."""
        if not self.failure:
            try:
                return await asyncio.wait_for(asyncio.wrap_future(self.rpc.call(method, *args)), self._timeout_s)
            except TimeoutError:
                self.lose(LostError(f"it did not answer for {self._timeout_s:g} s (cluster.timeout_s)"))
            except (LostError, RltrainError) as error:
                self.lose(error)
        assert self.failure
        raise self.failure

    def lose(self, failure: LostError | RltrainError) -> None:
        """Ends the server, and fails its pending requests. Only a `LostError` can be mended by a restart."""
        if self.failure is None:
            self.failure, self.serving = failure, False
            self.rpc.close()
            for future in self._pending.values():
                if not future.done():
                    future.set_exception(failure)
            self._has_news.set()
            self._on_loss(self)

    async def _keep_sending(self) -> None:
        with suppress(LostError, RltrainError):
            while not self.failure:
                await self._has_news.wait()
                count = -1
                while count != len(self._unsent):
                    count = len(self._unsent)
                    await asyncio.sleep(_GATHER_S)
                await self._flush()

    async def _flush(self) -> None:
        async with self._flushing:
            self._has_news.clear()
            requests, aborted, self._unsent, self._aborted = self._unsent, self._aborted, {}, []
            if requests or aborted:
                await self.call("submit", requests, aborted)

    async def _keep_polling(self) -> None:
        with suppress(LostError, RltrainError):
            while not self._pending or time.monotonic() - self._last_progress <= self._timeout_s:
                for request_id, completion in (await self.call("poll")).items():
                    self._last_progress = time.monotonic()
                    if (future := self._pending.get(request_id)) and not future.done():
                        future.set_result(completion)
            self.lose(LostError(f"it finished no request for {self._timeout_s:g} s (cluster.timeout_s)"))
