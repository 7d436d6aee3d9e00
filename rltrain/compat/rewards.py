"""What reward functions written for TRL, verl and slime are given."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from importlib.util import find_spec
from itertools import dropwhile, groupby
from types import ModuleType
from typing import Any

from rlgym import Task
from rlgym.text.env import Message


def completion_messages(task: Task, conversation: list[Message]) -> list[Message]:
    """The messages from the policy's first on. An agent may have put messages of its own before the prompt."""
    later = conversation[len(task.messages) :]
    return list(dropwhile(lambda message: message["role"] != "assistant", later)) or conversation[-1:]


def extra_info(task: Task, conversation: list[Message]) -> Any:
    """The row's own, with the two keys that verl adds. The prompt counts as a turn, as do a turn's tool results."""
    info = task.row.get("extra_info") or {}
    roles = [message["role"] for message in completion_messages(task, conversation)]
    turns = 1 + len(list(groupby(roles)))
    return {"num_turns": turns, "rollout_reward_scores": {}, **info} if isinstance(info, Mapping) else info


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that tell a reward of the run's progress. Its own loads torch."""

    global_step: int
    """How many steps come before the one that this batch is for."""
    max_steps: int
    epoch: float
    """How many passes over the data those steps make, with a fraction."""
    num_train_epochs: int
    # Rewards ask these before they print or write, and a group is scored in one process only.
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


class TrlLog:
    """TRL's `log_metric` and `log_extra`, for one group. The numbers that they are given become parts of the scores."""

    def __init__(self, count: int) -> None:
        self._parts: list[dict[str, Any]] = [{} for _ in range(count)]

    def log_metric(self, name: str, value: float) -> None:
        self.log_extra(name, [value] * len(self._parts))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        for parts, value in zip(self._parts, values, strict=True):
            parts[column] = value

    def added_to(self, results: Sequence[Any]) -> list[Any]:
        """To TRL, NaN is the same as None."""
        scores = [None if isinstance(result, float) and math.isnan(result) else result for result in results]
        return [
            parts | (dict(score) if isinstance(score, Mapping) else {"score": score})
            for parts, score in zip(self._parts, scores, strict=True)
        ]


@dataclass
class Sample:
    """The fields of slime's `Sample` that are known before the reward is."""

    class Status(Enum):
        PENDING, COMPLETED, TRUNCATED, ABORTED, FAILED = "pending", "completed", "truncated", "aborted", "failed"

    prompt: str | list[Message] = ""
    response: str = ""
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    tokens: list[int] = field(default_factory=list)
    response_length: int = 0
    status: Any = Status.PENDING


def slime_sample(truncated: bool, **fields: Any) -> Any:
    """Of slime's own class, if the reward has imported that."""
    kind = getattr(sys.modules.get("slime.utils.types"), "Sample", Sample)
    return kind(**fields, status=kind.Status.TRUNCATED if truncated else kind.Status.COMPLETED)


def stand_in_for_slime() -> None:
    """Makes `slime.utils.types` importable. Nearly every reward for slime imports `Sample` from it."""
    if "slime" not in sys.modules and not find_spec("slime"):
        sys.modules.update({name: ModuleType(name) for name in ("slime", "slime.utils", "slime.utils.types")})
        vars(sys.modules["slime.utils.types"])["Sample"] = Sample
