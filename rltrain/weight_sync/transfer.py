"""One sync, as the driver leads it: to a pool of servers, or to an engine that shares the trainer's tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from rltrain.backends.protocol import NamedTensors
from rltrain.errors import RunStoppedError
from rltrain.models.network import Network
from rltrain.types import Completion, Request
from rltrain.weight_sync.buckets import SyncTarget
from rltrain.weight_sync.checksums import Checksums, describe_mismatch, sync_error
from rltrain.weight_sync.sender import BucketSender

SendWeights = Callable[[Callable[[NamedTensors], Any]], Any]
"""The policy's `Backend.send_weights`."""
Outcome = tuple[Checksums, dict[str, Completion]]
"""The checksums of what was sent, and each server's completion of the probe."""


class ServerPool(Protocol):
    """What a sync needs of an `EnginePool`, which documents it."""

    timeout_s: float

    @property
    def has_lost_servers(self) -> bool: ...
    def pause(self) -> None: ...
    def call_each(self, method: str, *args: Any) -> dict[str, Any]: ...
    def targets(self) -> dict[str, SyncTarget]: ...
    def drop(self, server: str, cause: str) -> None: ...
    def resume(self, probe: Request) -> dict[str, Completion]: ...


class PoolTransfer:
    """Copies the weights to each server of a pool. `host` is an address of the first worker, which they can reach."""

    def __init__(self, send: SendWeights, pool: ServerPool, host: str = "127.0.0.1", through_cpu: bool = False) -> None:
        self._send, self.pool, self._host, self._through_cpu = send, pool, host, through_cpu
        self._sender: BucketSender | None = None
        self._checksums: Checksums = {}

    def __call__(self, version: int, probe: Request) -> Outcome:
        while True:
            self.pool.pause()
            self._load(version)
            completions = self.pool.resume(probe)
            if not self.pool.has_lost_servers:  # Else the next pause replaces them, while restarts are left.
                return self._checksums, completions

    def _load(self, version: int) -> None:
        pool = self.pool
        pool.call_each("begin_update")
        targets = pool.targets()  # Only now: a broadcast would wait for a server that has just been lost.
        if self._sender is None or self._sender.targets != targets:
            self._sender = BucketSender(targets, self._host, pool.timeout_s, self._through_cpu)
        manifest = self._send(self._sender)
        for server, cause in manifest.failures.items():
            pool.drop(server, cause)
        for server, wrong in pool.call_each("commit", version, manifest.checksums).items():
            if wrong:
                raise sync_error(version, server, describe_mismatch(wrong, manifest.checksums, self._checksums))
        self._checksums = manifest.checksums


class LocalEngine(Protocol):
    """What a sync needs of a `TorchEngine` in the trainer's own process."""

    network: Network
    version: int


@dataclass(frozen=True)
class SharedTensors:
    """The transfer to an engine on the trainer's own tensors. It only makes sure that there is nothing to copy."""

    send: SendWeights
    engine: LocalEngine

    def __call__(self, version: int, probe: Request) -> Outcome:
        held = {parameter.data_ptr() for parameter in self.engine.network.model.parameters()}
        if missing := self.send(lambda weights: [name for name, tensor in weights if tensor.data_ptr() not in held]):
            raise RunStoppedError(f"The sampler check failed: the sampler does not hold the trainer's {missing[0]}.")
        self.engine.version = version
        return {}, {}
