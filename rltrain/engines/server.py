"""The far end of an `EngineClient`: a model that samples in a process of its own."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from rltrain.config.schema.model import ModelConfig
from rltrain.rpc.server import RpcServer
from rltrain.types import Completion, Request
from rltrain.weight_sync.buckets import WeightBucket
from rltrain.weight_sync.checksums import Checksums

_POLL_S = 0.5


@dataclass(frozen=True)
class ServerSpec:
    """What a server is to load, and how."""

    kind: Literal["torch", "vllm"]
    model: ModelConfig
    """With `lora.rank`, what is synced is an adapter. Until then it samples from `path`, with any `lora.init`."""
    device: Literal["cpu", "cuda"]
    dtype: Literal["float32", "bfloat16"]
    max_length: int
    """Of a prompt and its response."""
    tp: int = 1
    cache_tokens: int | None = None
    fp8: bool = False
    on_policy: bool = False
    """Use deterministic kernels, and apply the output head in fp32."""
    routing_replay: bool = False
    """Whether requests may ask it to record experts."""
    sampling_masks: bool = False
    """Whether requests may ask it to record those."""
    shares_device: bool = False
    """Whether it is colocated with the trainer, and so must be able to `sleep`."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """vLLM's own engine arguments."""


class EngineServer(RpcServer, ABC):
    """One copy of a model that samples. A new engine is a subclass, with its line in `launch.make_server`.

    Its `EngineClient` submits requests and polls for completions in batches, to keep the messages few. A weight sync is
    `pause`, `begin_update`, any number of `receive`, and `commit`. All calls run on one event loop.
    """

    def __init__(self, spec: ServerSpec) -> None:
        self._spec = spec
        self._submitted: dict[int, asyncio.Task[Completion]] = {}
        self._finished: dict[int, asyncio.Task[Completion]] = {}
        self._has_news = asyncio.Event()

    async def submit(self, requests: dict[int, Request], aborted: list[int]) -> None:
        for request_id, request in requests.items():
            self._submitted[request_id] = asyncio.create_task(self.generate(request))
            self._submitted[request_id].add_done_callback(partial(self._finish, request_id))
        for request_id in aborted:
            if task := self._submitted.get(request_id):
                task.cancel()
        await asyncio.sleep(0)  # Lets them begin, so that a later `pause` covers them.

    async def poll(self) -> dict[int, Completion]:
        """What has finished since the last call. It returns soon in any case, as a sign of life."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), _POLL_S)
        await self.check()
        self._has_news.clear()
        finished, self._finished = self._finished, {}
        return {request_id: task.result() for request_id, task in finished.items()}

    def _finish(self, request_id: int, task: asyncio.Task[Completion]) -> None:
        del self._submitted[request_id]
        if not task.cancelled():
            task.exception()  # Else asyncio would print each one that `poll` does not get to.
            self._finished[request_id] = task
            self._has_news.set()

    @abstractmethod
    async def start(self) -> list[str]:
        """Loads the model, as version 0. Returns the `device_uid` of each tensor-parallel rank, in order."""

    @abstractmethod
    async def generate(self, request: Request) -> Completion:
        """The result holds the new tokens only. Cancelling the call aborts the request."""

    @abstractmethod
    async def pause(self) -> None:
        """Makes every `generate` that has been called return at once, with what it has. Later ones run as usual."""

    @abstractmethod
    async def begin_update(self) -> None:
        """Also brings the weights back from `sleep`, but not the cache: the trainer still needs that memory."""

    @abstractmethod
    async def receive(self, bucket: WeightBucket) -> None:
        """Opens the bucket on every rank at once, and is done with its memory on return."""

    @abstractmethod
    async def commit(self, version: int, checksums: Checksums) -> list[str]:
        """Serves what it received, with nothing cached from before. A version may be synced more than once.

        Returns the names in `checksums` of the tensors that it does not now hold exactly.
        """

    @abstractmethod
    async def sleep(self) -> None:
        """Gives up the device's memory, and keeps its weights elsewhere. No request is running."""

    @abstractmethod
    async def wake(self) -> None:
        """Takes back whatever it gave up, if anything."""

    @abstractmethod
    async def check(self) -> None:
        """Raises if a process that it depends on has died."""
