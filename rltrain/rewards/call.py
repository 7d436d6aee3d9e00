"""What a reward is asked about: one response, and where the run stands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlgym import Task
from rlgym.text.env import Message
from rltrain.compat.rewards import TrainerState


class RunProgress(NamedTuple):
    """Where a run stands when an episode begins. The defaults are for where nothing trains."""

    total_steps: int = 1
    steps_per_epoch: float = 1.0
    step: int = 0
    """The step under which the episode is logged: the one that trains on it, or that an evaluation follows."""
    steps_done: int = 0

    def at(self, step: int, evaluating: bool) -> "RunProgress":
        return self._replace(step=step, steps_done=step if evaluating else step - 1)

    @property
    def trainer_state(self) -> TrainerState:
        epochs = math.ceil(round(self.total_steps / self.steps_per_epoch, 9))
        return TrainerState(self.steps_done, self.total_steps, self.steps_done / self.steps_per_epoch, epochs)


@dataclass(frozen=True)
class RewardCall:
    """One response to score, with all that a reward may ask about it."""

    response: str
    task: Task
    seed: int
    env: str | None = None
    """The key of the row's environment."""
    tokens: int | None = None
    """How many the episode sampled. None in evaluation, which has no length penalty."""
    token_ids: Sequence[int] = ()
    """Of the episode's last context."""
    response_start: int = 0
    """Where in those the policy first spoke."""
    truncated: bool = False
    progress: RunProgress = RunProgress()

    @property
    def conversation(self) -> list[Message]:
        return self.task.transcript or [*self.task.messages, {"role": "assistant", "content": self.response}]

    @property
    def response_ids(self) -> list[int]:
        return list(self.token_ids[self.response_start :])
