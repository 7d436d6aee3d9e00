"""One copy of a model that samples in a process of its own. An `EnginePool` makes an `Engine` of several."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from rltrain.config.schema.model import ModelConfig
from rltrain.types import Completion, Request
from rltrain.weight_sync.buckets import WeightBucket


@dataclass(frozen=True)
class ServerSpec:
    kind: Literal["torch", "vllm"]
    model: ModelConfig
    """With `lora.rank`, what is synced is an adapter. Until then it samples from `path`, with any `lora.init`."""
    device: Literal["cpu", "cuda"]
    dtype: Literal["float32", "bfloat16"]
    max_length: int
    """Of a prompt and its answer."""
    tp: int = 1
    cache_tokens: int | None = None
    fp8: bool = False
    on_policy: bool = False
    """Use deterministic kernels, and apply the output head in fp32."""
    routing_replay: bool = False
    """Whether requests may ask it to record experts."""
    shares_device: bool = False
    """Whether it takes turns with the trainer, and so must be able to `sleep`."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """vLLM's own engine arguments."""


class Server(Protocol):
    """All calls run on one event loop. An update is `pause`, `begin_update`, any number of `receive`, `commit`."""

    async def start(self) -> list[str]:
        """Loads the model, as version 0. Returns the `transfer.place` of each tensor-parallel rank, in order."""

    async def generate(self, request: Request) -> Completion:
        """The result holds the new tokens only. Cancelling the call aborts the request."""

    async def pause(self) -> None:
        """Makes every `generate` that has been called return at once, with what it has. Later ones run as usual."""

    async def begin_update(self) -> None:
        """Also brings the weights back from `sleep`, but not the cache: the trainer still needs that memory."""

    async def receive(self, parcel: WeightBucket) -> None:
        """Opens the parcel on every rank at once, and is done with its memory on return."""

    async def commit(self, version: int, checksums: Mapping[str, int]) -> list[str]:
        """Serves what it received, with nothing cached from before. A version may be synced more than once.

        Returns the names in `checksums` of the tensors that it does not now hold exactly.
        """

    async def sleep(self) -> None:
        """Gives up the device's memory, and keeps its weights elsewhere. No request is running."""

    async def wake(self) -> None:
        """Takes back whatever it gave up, if anything."""

    async def check(self) -> None:
        """Raises if a process that it depends on has died."""
