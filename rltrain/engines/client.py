"""A pool's end of one server: the requests that it owes, and the watch on whether it still answers."""

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import Any

from rltrain.errors import LostError, RltrainError
from rltrain.rpc.client import RpcClient
from rltrain.types import Completion, Request

# Requests that arrive this close together travel together, so that the server can batch them from the start.
_GATHER_S = 0.003


class Replica:
    """Lives on the pool's event loop, from the launch of a server's process until that process is lost."""

    def __init__(self, name: str, link: RpcClient, timeout_s: float, on_loss: Callable[["Replica"], None]) -> None:
        self.name, self.link, self._timeout_s, self._on_loss = name, link, timeout_s, on_loss
        self.places: list[str] = []
        self.serving = False
        """Whether it holds the current weights."""
        self.failure: LostError | RltrainError | None = None
        self._numbers = itertools.count()
        self._owed: dict[int, asyncio.Future[Completion]] = {}
        self.groups: dict[int, int] = {}
        """How many requests it owes, by group."""
        self._unsent: dict[int, Request] = {}
        self._aborted: list[int] = []
        self._due, self._flushing, self._progress = asyncio.Event(), asyncio.Lock(), 0.0
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def load(self) -> float:
        return len(self._owed) / len(self.places)

    async def start(self) -> None:
        self.places = await self.call("start")
        self._tasks = [asyncio.create_task(self._until_lost(work)) for work in (self._send, self._receive)]

    async def call(self, method: str, *args: Any) -> Any:
        if self.failure:
            raise self.failure
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self.link.call(method, *args)), self._timeout_s)
        except TimeoutError:
            self.lose(LostError(f"it did not answer for {self._timeout_s:g} s (cluster.timeout_s)"))
        except (LostError, RltrainError) as error:
            self.lose(error)
        assert self.failure
        raise self.failure

    async def ask(self, request: Request) -> Completion:
        number, answer = next(self._numbers), asyncio.get_running_loop().create_future()
        if self.failure:
            raise self.failure
        if not self._owed:
            self._progress = time.monotonic()
        self._owed[number], self._unsent[number] = answer, request
        self.groups[request.group] = self.groups.get(request.group, 0) + 1
        self._due.set()
        try:
            completion: Completion = await answer
        except asyncio.CancelledError:
            if self._unsent.pop(number, None) is None:
                self._aborted.append(number)
                self._due.set()
            raise
        finally:
            del self._owed[number]
            self.groups[request.group] -= 1
        return completion

    async def pause(self) -> None:
        await self._flush()
        await self.call("pause")

    def lose(self, failure: LostError | RltrainError) -> None:
        """Fails all that it owes. Only a `LostError` can be mended by a restart."""
        if self.failure is None:
            self.failure, self.serving = failure, False
            self.link.close()
            for answer in self._owed.values():
                if not answer.done():
                    answer.set_exception(failure)
            self._due.set()
            self._on_loss(self)

    async def _until_lost(self, work: Callable[[], Any]) -> None:
        try:
            while True:
                await work()
        except (LostError, RltrainError) as error:
            self.lose(error)

    async def _send(self) -> None:
        await self._due.wait()
        count = -1
        while count != len(self._unsent):
            count = len(self._unsent)
            await asyncio.sleep(_GATHER_S)
        await self._flush()

    async def _flush(self) -> None:
        async with self._flushing:
            self._due.clear()
            requests, aborted, self._unsent, self._aborted = self._unsent, self._aborted, {}, []
            if requests or aborted or self.failure:
                await self.call("submit", requests, aborted)

    async def _receive(self) -> None:
        for number, completion in (await self.call("poll")).items():
            self._progress = time.monotonic()
            if number in self._owed and not (answer := self._owed[number]).done():
                answer.set_result(completion)
        if self._owed and time.monotonic() - self._progress > self._timeout_s:
            raise LostError(f"it finished no request for {self._timeout_s:g} s (cluster.timeout_s)")
