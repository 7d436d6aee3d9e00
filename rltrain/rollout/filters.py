"""Decides which groups are worth training on."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rlgym import Task
from rltrain.algorithms.ties import is_tie
from rltrain.errors import InputError, RunStoppedError, suggest
from rltrain.redaction import excerpt
from rltrain.rollout.list_trajectory import with_lists
from rltrain.types import Trajectory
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
