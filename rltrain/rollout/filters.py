"""Decides which groups are worth training on."""

from collections.abc import Callable, Sequence
from concurrent.futures import wait
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rlgym import Task
from rltrain.algorithms.ties import is_tie
from rltrain.errors import AbandonedError, InputError, LostError, RunStoppedError, suggest
from rltrain.redaction import excerpt
from rltrain.rollout.event_loop import TICK_S
from rltrain.rollout.list_trajectory import with_lists
from rltrain.rpc.client import ProcessClient
from rltrain.rpc.server import RpcServer
from rltrain.rpc.startup import pack_startup
from rltrain.types import Trajectory
from rltrain.user_code import deadlines
from rltrain.user_code.function import RaisedError, UserFunction


@dataclass(frozen=True)
class ScoredGroup:
    """The scored trajectories of one prompt, as a filter judges them. There is at least one."""

    task: Task
    trajectories: Sequence[Trajectory]


Filter = Callable[[ScoredGroup], bool]
"""Whether to train on the group."""

_OFFERED: dict[str, Callable[[ScoredGroup], Any]] = {
    "rewards": lambda group: [trajectory.reward for trajectory in group.trajectories],
    "parts": lambda group: [dict(trajectory.reward_parts) for trajectory in group.trajectories],
    "responses": lambda group: [trajectory.response for trajectory in group.trajectories],
    "trajectories": lambda group: [with_lists(trajectory) for trajectory in group.trajectories],
    "messages": lambda group: deepcopy(group.task.messages),
    "answer": lambda group: deepcopy(group.task.answer),
    "row": lambda group: deepcopy(group.task.row),
}


def varied(group: ScoredGroup) -> bool:
    return not is_tie([trajectory.reward for trajectory in group.trajectories if trajectory.reward is not None])


def load_filter(name: str, timeout_s: float) -> Filter:
    if name == "varied":
        return varied
    if ":" not in name:
        raise InputError(f'rollout.filter: "{name}" should be varied or file.py:name.{suggest(name, ["varied"])}')
    return partial(_ask, UserFunction("rollout.filter", name, _OFFERED, timeout_s))


def _ask(function: UserFunction, group: ScoredGroup) -> bool:
    row = group.trajectories[0].row
    try:
        verdict = function({name: _OFFERED[name](group) for name in function.takes})
    except RaisedError as error:
        raise RunStoppedError(f"rollout.filter failed on the group of row {row}: {error}.") from error.__cause__
    # A forgotten `return` would otherwise reject every group, and a list of verdicts would keep every one.
    if not isinstance(verdict, bool | np.bool_):
        raise RunStoppedError(
            f"rollout.filter returned {excerpt(verdict)} for the group of row {row}. It should return True or False."
        )
    return bool(verdict)


class FilterProcess:
    """A `Filter` that runs in a child process, which takes one call at a time and keeps their deadline itself.

    A run that samples ahead filters in threads, where nothing could end a call that holds the interpreter, as a
    regular expression does.
    """

    def __init__(self, name: str, timeout_s: float) -> None:
        self._client = ProcessClient(pack_startup("rollout.filter", _FilterWorker, name, timeout_s), name="filter")

    def __call__(self, group: ScoredGroup) -> bool:
        verdict = self._client.call("keeps", group)
        while not wait([verdict], TICK_S).done:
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
