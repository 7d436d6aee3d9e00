"""A user's filter in a process of its own, for a run that samples ahead.

That run filters in threads. There, nothing could end a call that holds the interpreter, as a regular expression does.
"""

from concurrent.futures import wait

from rltrain.errors import AbandonedError, LostError, RunStoppedError
from rltrain.rollout.filters import ScoredGroup, load_filter
from rltrain.rpc.client import ProcessClient
from rltrain.rpc.server import RpcServer
from rltrain.rpc.startup import pack_startup
from rltrain.user_code import deadlines

_TICK_S = 0.1


class FilterProcess:
    """A `Filter` that runs in a child process, which takes one call at a time and keeps their deadline itself."""

    def __init__(self, name: str, timeout_s: float) -> None:
        self._client = ProcessClient(pack_startup("rollout.filter", _FilterWorker, name, timeout_s), name="filter")

    def __call__(self, group: ScoredGroup) -> bool:
        verdict = self._client.call("keeps", group)
        while not wait([verdict], _TICK_S).done:
            if deadlines.is_stopping():
                raise AbandonedError
        try:
            return bool(verdict.result())
        except LostError as error:
            row = group.trajectories[0].row
            raise RunStoppedError(f"rollout.filter failed on the group of row {row}: {error}.") from None

    def close(self) -> None:
        self._client.close()


class _FilterWorker(RpcServer):
    def __init__(self, name: str, timeout_s: float) -> None:
        self.keeps = load_filter(name, timeout_s)
