"""The seam between a run and whatever samples for it."""

from collections.abc import Mapping
from typing import Protocol

from rltrain.types import Completion, Request
from rltrain.weight_sync.buckets import SyncManifest, WeightSender


class Engine(Protocol):
    async def generate(self, request: Request) -> Completion:
        """Samples one completion. Concurrent calls are batched; cancelling a call aborts its request."""

    def sender(self) -> WeightSender:
        """Makes ready for new weights. Nothing more is sampled until `accept`."""

    def accept(self, receipt: SyncManifest, probe: Request) -> Mapping[str, Completion]:
        """Starts serving the version that was sent. Raises `RunStoppedError` unless it holds exactly those weights.

        Returns the answer to `probe` from each server that has a copy of the weights, by the server's name.
        """

    @property
    def needs_weights(self) -> bool:
        """Whether a server was lost. The next `sender` replaces it."""
