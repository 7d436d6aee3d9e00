"""The interface between a run and whatever samples for it."""

from typing import Protocol

from rltrain.types import Completion, Request


class Engine(Protocol):
    """A model that samples: a `TorchEngine` in this process, or an `EnginePool` of servers in others."""

    async def generate(self, request: Request) -> Completion:
        """Samples one completion. Concurrent calls are batched; cancelling a call aborts its request."""
