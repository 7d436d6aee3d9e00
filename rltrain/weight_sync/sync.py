"""The weight sync, as a training loop sees it."""

from rltrain.backends.protocol import Scorer
from rltrain.types import Metrics, Request
from rltrain.weight_sync.probe import ProbeCheck
from rltrain.weight_sync.transfer import PoolTransfer, SharedTensors


class WeightSync:
    """Keeps an engine on the policy's weights. Without a `transfer`, they never change or nothing samples from them."""

    def __init__(
        self, transfer: PoolTransfer | SharedTensors | None, probe: Request, adapter: bool, full_precision: bool = True
    ) -> None:
        self._transfer, self._version = transfer, 0
        self._probe = ProbeCheck(probe, adapter, full_precision)

    def sync(self, version: int) -> None:
        """Has the engine sample from the policy's present weights, and mark its tokens with `version`.

        They may be newer than those of the last sync, older, or the same.
        """
        self._version = version
        if self._transfer:
            checksums, completions = self._transfer(version, self._probe.request)
            self._probe.record(version, checksums, completions)

    def mend(self) -> None:
        """Replaces any server that was lost. Call it only while the policy is as it was last synced."""
        if isinstance(self._transfer, PoolTransfer) and self._transfer.pool.has_lost_servers:
            self.sync(self._version)

    def check(self, policy: Scorer) -> Metrics:
        """Has the policy score what the engine sampled for the probe. Call it before the weights next change.

        It is no part of `sync`, since a shared device is then the engine's.
        """
        return self._probe.compare(policy)
