"""A user's filter in a process of its own, for a run that samples ahead.

That run filters in threads. There, nothing could end a call that holds the interpreter, as a regular expression does.
"""

import io
import pickle
from concurrent.futures import wait
from functools import partial

from rltrain.errors import AbandonedError, LostError, RunStoppedError
from rltrain.rollout.filters import Group, load_filter
from rltrain.rpc import processes
from rltrain.rpc.client import ProcessClient
from rltrain.user_code import deadlines

_TICK_S = 0.1


class FilterProcess:
    """It takes one call at a time, and keeps their deadline itself."""

    def __init__(self, name: str, timeout_s: float) -> None:
        self._link = ProcessClient(pickle.dumps(partial(_Server, processes.first_message((name, timeout_s)))), {})

    def __call__(self, group: Group) -> bool:
        verdict = self._link.call("keeps", group)
        while not wait([verdict], _TICK_S).done:
            if deadlines.is_stopping():
                raise AbandonedError
        try:
            return bool(verdict.result())
        except LostError as error:
            row = group.trajectories[0].row
            raise RunStoppedError(f"rollout.filter failed on the group of row {row}: {error}.") from None

    def close(self) -> None:
        self._link.close()


class _Server:
    def __init__(self, first_message: bytes) -> None:
        self._filter = load_filter(*processes.read_first_message(io.BytesIO(first_message)))

    async def keeps(self, group: Group) -> bool:
        return self._filter(group)
