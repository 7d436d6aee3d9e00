"""The seam between a run and whatever samples for it."""

from dataclasses import dataclass
from typing import Protocol

from rltrain.models.transfer import Receipt, WeightSender
from rltrain.trajectory import StopReason


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0
    """0 takes the most likely token."""
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    token_ids: list[int]
    sampling: Sampling
    group: int
    """Requests of one group share a prompt, so an engine keeps them together."""
    seed: int


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """What was sampled, up to and including the token that stopped it."""
    logprobs: list[float]
    """Under the distribution that was sampled from, temperature included."""
    versions: list[int]
    stop_reason: StopReason


class Engine(Protocol):
    async def generate(self, request: Request) -> Completion:
        """Samples one completion. Concurrent calls are batched; cancelling a call aborts its request."""

    def sender(self) -> WeightSender: ...

    def accept(self, receipt: Receipt) -> None:
        """Starts serving the version that was sent. Raises `RunStoppedError` unless it holds exactly those weights."""
