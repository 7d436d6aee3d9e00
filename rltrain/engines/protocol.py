"""The seam between a run and whatever samples for it."""

from collections.abc import Callable, Mapping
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

    def stop_reason(self, answer: list[int], decode: Callable[[list[int]], str]) -> StopReason | None:
        """Whether the answer's last token ends it."""
        if answer[-1] in self.stop_ids:
            return StopReason.STOP
        for stop in self.stop_strings:
            # A token is at least a byte. One more keeps the leading space, which some tokenizers drop from the first.
            if stop in decode(answer[-len(stop.encode()) - 1 :]):
                return StopReason.STOP
        return StopReason.LENGTH if len(answer) >= self.max_new_tokens else None


@dataclass(frozen=True)
class Request:
    token_ids: list[int]
    sampling: Sampling
    group: int
    """Requests of one group share a prompt, so an engine keeps them together."""
    seed: int
    begun: int = 0
    """How many of the last `token_ids` are the answer so far, from before an interruption. The limit counts them."""


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """What was sampled, up to and including the token that stopped it."""
    logprobs: list[float]
    """Under the distribution that was sampled from, temperature included."""
    versions: list[int]
    stop_reason: StopReason | None
    """None only from a `Server`, for an answer that `pause` interrupted."""
    cached: int = 0
    """How many of the prompt's tokens were served from the prefix cache."""


class Engine(Protocol):
    async def generate(self, request: Request) -> Completion:
        """Samples one completion. Concurrent calls are batched; cancelling a call aborts its request."""

    def sender(self) -> WeightSender:
        """Makes ready for new weights. Nothing more is sampled until `accept`."""

    def accept(self, receipt: Receipt, probe: Request) -> Mapping[str, Completion]:
        """Starts serving the version that was sent. Raises `RunStoppedError` unless it holds exactly those weights.

        Returns the answer to `probe` from each server that has a copy of the weights, by the server's name.
        """

    @property
    def needs_weights(self) -> bool:
        """Whether a server was lost. The next `sender` replaces it."""
