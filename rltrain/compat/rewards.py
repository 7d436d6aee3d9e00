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

from rlgym.text.env import Message
from rltrain.rewards.call import RewardCall


def completion(call: RewardCall) -> str | list[Message]:
    """As in TRL: text for a prompt that is text, and otherwise the messages that follow the prompt."""
    return call.response if isinstance(call.task.row.get("prompt"), str) else completion_messages(call)


def completion_messages(call: RewardCall) -> list[Message]:
    """An agent may have put messages of its own before the prompt, so this begins at the policy's first."""
    later = call.conversation[len(call.task.messages) :]
    return list(dropwhile(lambda message: message["role"] != "assistant", later)) or call.conversation[-1:]


def extra_info(call: RewardCall) -> Any:
    """The row's, with the two keys that verl adds. The prompt counts as a turn, and so do a turn's tool results."""
    info = call.task.row.get("extra_info") or {}
    turns = 1 + len(list(groupby(message["role"] for message in completion_messages(call))))
    return {"num_turns": turns, "rollout_reward_scores": {}, **info} if isinstance(info, Mapping) else info


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class by which a reward can follow a run's progress."""

    global_step: int
    max_steps: int


class Logged:
    """TRL's two ways to log from a reward. Numbers become parts of the scores."""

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


def sample(call: RewardCall, prompt: Any) -> Any:
    kind = getattr(sys.modules.get("slime.utils.types"), "Sample", Sample)
    return kind(
        prompt=prompt,
        response=call.response,
        label=call.task.answer,
        metadata=dict(call.task.row.get("metadata") or {}),
        tokens=list(call.token_ids),
        response_length=len(call.response_ids),
        status=kind.Status.TRUNCATED if call.truncated else kind.Status.COMPLETED,
    )


def stand_in_for_slime() -> None:
    """Nearly every reward written for it imports `Sample`, if only for an annotation."""
    if "slime" not in sys.modules and not find_spec("slime"):
        sys.modules.update({name: ModuleType(name) for name in ("slime", "slime.utils", "slime.utils.types")})
        vars(sys.modules["slime.utils.types"])["Sample"] = Sample
